"""A cell's step together with the masks round it, written once for tensors and for the compiler's symbols."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnkit.cells import CELLS, Cell
from rnnkit.compiler import plain
from rnnkit.compiler.functions import UnsupportedError
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.trace import Symbol, Trace, trace
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import readable
from rnnkit.nn.noise import random_mask, scale_of_kept


class _MaskedProducts(TorchFunctionMode):
    """Masks a state wherever it enters a linear map, also inside a gated or joined value.

    Masking the state itself would also drop what a cell carries over unchanged, and scale it up at every step.
    """

    def __init__(self, state: Any, mask: Any) -> None:
        super().__init__()
        self._masks = {id(state): (state, mask)}  # holding a value keeps its id its own

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        def call(*args: Any) -> Any:
            if Symbol in types:
                return Symbol.__torch_function__(function, types, args, kwargs)
            return function(*args, **(kwargs or {}))

        def mask_of(value: Any) -> Any:
            return self._masks.get(id(value), (None, None))[1]

        name = function.__name__.strip("_")
        if name in ("linear", "matmul", "mm", "addmm"):
            return call(*(each if mask_of(each) is None else each * mask_of(each) for each in args))
        result = call(*args)
        found = [mask_of(each) for each in args if mask_of(each) is not None]
        if name in ("cat", "concat", "concatenate", "hstack") and any(mask_of(each) is not None for each in args[0]):
            masks = call(
                [torch.ones_like(each) if mask_of(each) is None else mask_of(each) for each in args[0]], *args[1:]
            )
        elif found and name in ("chunk", "split", "narrow", "getitem"):
            masks = call(found[0], *args[1:])
        elif found and isinstance(result, Tensor | Symbol) and result.shape == found[0].shape:
            masks = found[0]
        else:
            return result
        for pair in zip(result, masks, strict=True) if isinstance(result, tuple) else [(result, masks)]:
            self._masks[id(pair[0])] = pair
        return result


@dataclass
class Step:
    """Its masks are, where they apply and in this order: the reset, the recurrent dropout, and each state's zoneout."""

    cell: Cell
    input_size: int
    reset: bool
    dropout: float
    zoneout: float
    training: bool

    @property
    def _dropping(self) -> bool:
        return self.training and self.dropout > 0

    @property
    def _zoning(self) -> bool:
        return self.training and self.zoneout > 0

    @property
    def per_sequence(self) -> frozenset[int]:
        return frozenset([1 + self.reset] * self._dropping)

    def draw_masks(self, x: Tensor, batch: int) -> list[Tensor]:
        """All but the reset."""
        sizes = self.cell.state_sizes
        masks = [random_mask(x, (batch, sizes[0]), self.dropout, scale_of_kept(self.dropout))] if self._dropping else []
        return masks + [random_mask(x, (*x.shape[:-1], size), self.zoneout, 1.0) for size in sizes if self._zoning]

    def __call__(self, x: Any, masks: Sequence[Any], states: Sequence[Any]) -> Sequence[Any]:
        masks = list(masks)
        if self.reset:
            cleared = masks.pop(0) > 0
            states = [state.masked_fill(cleared, 0) for state in states]
        with _MaskedProducts(states[0], masks.pop(0)) if self._dropping else nullcontext():
            result = self.cell(x, *states)
        new = result if isinstance(result, tuple | list) else (result,)
        shapes, expected = [getattr(each, "shape", None) for each in new], [state.shape for state in states]
        if shapes != expected:
            found = ", ".join("no tensor" if shape is None else str(tuple(shape)) for shape in shapes)
            raise OptionError(
                f"{type(self.cell).__name__}.forward must return a (batch, size) tensor for each of its state_sizes "
                f"{self.cell.state_sizes}, but returned {found}"
            )
        if self._zoning:
            return [torch.where(mask > 0, now, old) for mask, now, old in zip(masks, new, states, strict=True)]
        if self.zoneout:
            return [torch.lerp(now, old, self.zoneout) for now, old in zip(new, states, strict=True)]
        return new

    def trace(self, with_gates: bool = False) -> Trace:
        """Raises UnsupportedError, and then leaves the cell's attributes as they were."""
        modules = list(self.cell.modules())
        if any(map(_hooked, modules)) or any(getattr(torch.nn.modules.module, f"_global{kind}") for kind in _HOOKS):
            raise UnsupportedError("a hook")
        if not _SEALED.issuperset(map(type, modules)):
            return self._trace(modules, with_gates)
        # These read nothing but their own attributes and parameters, so a trace holds until one is replaced.
        parameters = [each for module in modules for each in module._parameters.values() if each is not None]
        read = [*parameters, *modules[1:], *(value for module in modules for value in vars(module).values())]
        settings = self.input_size, self.reset, self.dropout, self.zoneout, self.training, with_gates
        key = settings, list(map(id, read)), [each.shape for each in parameters]
        if (last := _last_traces.get(self.cell)) and last[0] == key:
            return last[1]
        traced = self._trace(modules, with_gates)
        if all(each in _ACTIVATIONS for each in read if callable(each) and not isinstance(each, torch.nn.Module)):
            _last_traces[self.cell] = key, traced, read  # holding what was read keeps the ids its own
        return traced

    def _trace(self, modules: list[torch.nn.Module], with_gates: bool) -> Trace:
        sizes = self.cell.state_sizes
        inputs = (self.input_size, *[1] * self.reset, *sizes[:1] * self._dropping, *sizes * self._zoning)
        code = getattr(self.cell.forward, "__code__", None) if with_gates else None
        before = [vars(module).copy() for module in modules]
        try:
            traced = trace(self, inputs, sizes, self.per_sequence, code)
            key = type(self.cell), traced.graph
            if key not in _confirmed and readable(*traced.operands):
                _confirm(self, traced)
                _confirmed.add(key)
        except UnsupportedError:
            for module, attributes in zip(modules, before, strict=True):
                vars(module).clear()
                vars(module).update(attributes)
            raise
        return traced


_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_SEALED = frozenset({*CELLS.values(), torch.nn.Linear, torch.nn.LayerNorm})
_ACTIVATIONS = torch.tanh, torch.relu, torch.sigmoid
_last_traces: WeakKeyDictionary[Cell, tuple[object, Trace, object]] = WeakKeyDictionary()
_confirmed: set[tuple[type, Graph]] = set()


def _hooked(module: torch.nn.Module) -> bool:
    return any(map(vars(module).get, _HOOKS))


def _confirm(step: Callable[..., Sequence[Tensor]], traced: Trace) -> None:
    """Check, the first time a graph is seen, that it is what the step does to real tensors."""
    graph, generator = traced.graph, torch.Generator().manual_seed(0)
    (
        x,
        *masks,
    ) = (torch.randn(3, width, generator=generator, dtype=torch.float32) for width in graph.inputs)
    states = [torch.rand(3, state.width, generator=generator, dtype=torch.float32) for state in graph.states]
    with torch.no_grad():
        try:
            first, second = (torch.cat(list(step(x, masks, states)), 1) for _ in range(2))
        except Exception as error:  # it comes up again in the plain loop
            raise UnsupportedError(f"something that fails on tensors ({error})") from error
        expected = torch.cat(list(plain.interpreted(graph, traced.operands)([x, *masks], states)[1]), 1)
    if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
        raise UnsupportedError("random numbers, or a value that changes from call to call")
    if first.dtype != expected.dtype or not torch.allclose(first, expected, rtol=1e-2, atol=1e-2, equal_nan=True):
        raise UnsupportedError("something that tracing cannot see")
