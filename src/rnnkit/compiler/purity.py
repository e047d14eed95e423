"""Watches a step while it is traced, for what would not be the same at every time step.

An operation on parameters alone runs once, in PyTorch. So it may neither draw random numbers nor write to a tensor that
outlives the step.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _is_fwd_grad_enabled, _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
from torch.overrides import TorchFunctionMode

from rnnkit.compiler.noise import Noise
from rnnkit.compiler.plain import Step, Tensors
from rnnkit.compiler.refusal import REWRITE, UnsupportedError, place_in
from rnnkit.kernels.random import Distribution

# What these do to a parameter would happen once instead of at every step, and PyTorch's dispatcher does not see it.
_UNSEEN_EFFECTS = {"__set__", "register_hook", "retain_grad", "requires_grad_", "backward", "grad"}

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
        self.autograd_saves = False  # whether a Function may be saving its result, which autograd detaches for that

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
        is_saving = self.autograd_saves and name == "detach"
        if not is_saving and any(map(self._is_traced, leaves((*args, *kwargs.values())))):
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


class Monitor(TorchFunctionMode):
    """Base class of the function modes that a step runs under. `like` gives the floating type and the device."""

    def __init__(self, like: Tensor, is_traced: Callable[[object], bool]) -> None:
        super().__init__()
        self.watcher, self._noise = Watcher(is_traced, self.refuse), Noise(self.draw, like)
        self._refusal: UnsupportedError | None = None  # kept, since the step may catch the exception
        self._arrays: list[tuple[Any, Any]] = []  # each result of `.numpy()`, and the copy that the step got instead
        self.needs_gradients, self._forward_ad = torch.is_grad_enabled(), _is_fwd_grad_enabled()

    def draw(self, distribution: Distribution, sizes: Sequence[int]) -> Tensor:
        """Return a tensor that stands for new noise at each step."""
        raise NotImplementedError

    def refuse(self, reason: str, remedy: str = REWRITE) -> NoReturn:
        self._refusal = self._refusal or UnsupportedError(reason, remedy, place_in(traceback.walk_stack(None)))
        raise self._refusal

    def is_in_function(self) -> bool:
        """Tell whether the forward method of an autograd.Function is running. Nothing else turns this flag off."""
        return self.needs_gradients and self._forward_ad and not _is_fwd_grad_enabled()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self, self._noise:
            _push_on_torch_dispatch_stack(self.watcher)  # type: ignore[arg-type]
            try:
                yield
            finally:
                _pop_torch_dispatch_stack(None)

    def unwatched[Result](self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        watcher = _pop_torch_dispatch_stack(None)
        try:
            return function(*args, **kwargs)
        finally:
            _push_on_torch_dispatch_stack(watcher)

    def untraced(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a PyTorch call that reads no traced tensor."""
        if function.__name__ in _UNSEEN_EFFECTS:
            self.refuse(f"{function.__name__.strip('_')} on a tensor that outlives the step", NO_WRITES)
        result = function(*args, **kwargs)
        if function.__name__ in ("numpy", "__array__"):  # the dispatcher would not see a write through the array
            self._arrays.append((result, result.copy()))
            return self._arrays[-1][1]
        return result

    def run(self, step: Step, arguments: Sequence[Tensors]) -> tuple[Tensors, Tensors]:
        """Run a step under this mode, or raise UnsupportedError."""
        try:
            with self.watching():
                results = step(*arguments)
        except Exception as error:  # if the fault is the step's own, it comes up again in the plain loop
            place = place_in(reversed(list(traceback.walk_tb(error.__traceback__))))
            failure = UnsupportedError(f"something that fails when traced ({error})", place=place)
            raise self._refusal or failure from error
        if self._refusal:
            raise self._refusal
        if any(array.tobytes() != copy.tobytes() for array, copy in self._arrays):
            raise UnsupportedError("a change to the cell through a NumPy array", NO_WRITES)
        return results
