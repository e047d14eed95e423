"""Watches PyTorch's dispatcher while a step is traced, for what would not be the same at every time step.

An operation on parameters alone runs once, in PyTorch. So it may neither draw random numbers nor write to a tensor that
outlives the step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

SHARED_NOISE = "Draw noise with a row for each sequence, from PyTorch's default generator, or pass it as an input"
NO_WRITES = "Make it a state, or change it outside the step"


def leaves(values: Iterable[Any]) -> list[Any]:
    """List what nested lists, tuples and slices hold."""
    found = []
    for value in values:
        parts = (value.start, value.stop, value.step) if type(value) is slice else value
        found += leaves(parts) if isinstance(parts, (list, tuple)) else [value]
    return found


def storages(values: Iterable[Any]) -> set[int]:
    """Return the ids of the storages behind the dense tensors in `values`, to detect tensors that share memory."""
    return {x.untyped_storage()._cdata for x in leaves(values) if isinstance(x, Tensor) and x.layout is torch.strided}


class Watcher:
    """A dispatch mode that sees the operators which run on untraced tensors.

    It is no subclass of TorchDispatchMode, which would import the whole of torch.compile.
    """

    def __init__(self, is_traced: Callable[[object], bool], refuse: Callable[[str, str], NoReturn]) -> None:
        self._is_traced, self._refuse = is_traced, refuse
        self._local: dict[int, Any] = {}  # the storages that the step made, until the graph reads them

    def seal(self, arguments: Iterable[Any]) -> set[int]:
        """Forbid later writes to the untraced tensors that a graph node reads. Return its arguments' storage ids."""
        found = storages(arguments)
        for storage in found:
            self._local.pop(storage, None)
        return found

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator._schema.name.partition("::")[2]
        if any(map(self._is_traced, leaves((*args, *kwargs.values())))):
            self._refuse(f"{name} inside code that is not Python", "Write that part in Python")
        named = {each.name: value for each, value in zip(operator._schema.arguments, args, strict=False)} | {**kwargs}
        if torch.Tag.nondeterministic_seeded in operator.tags and named.get("train", named.get("training", True)):
            self._refuse(f"random numbers ({name})", SHARED_NOISE)
        with torch._C.DisableTorchFunction():
            written = storages(named.get(each.name) for each in operator._schema.arguments if each.is_write)
            if not written <= self._local.keys():
                self._refuse(f"a change to the cell itself ({name} on a tensor that outlives the step)", NO_WRITES)
            result = operator(*args, **kwargs)
            # `torch.tensor` hands its new tensor to lift_fresh. So does `from_numpy`, whose storage is not resizable.
            fresh = name == "lift_fresh" and result.untyped_storage().resizable()
            self._local |= dict.fromkeys(storages([result]) - storages(() if fresh else named.values()), result)
        return result
