"""Snapshots of layers for inference. A call of one step is a few microseconds, so `forward` avoids all it can."""

import copy
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from rnnkit.compiler import layout as layouts
from rnnkit.compiler.engine import without_autocast
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.snapshot import Snapshot
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import readable
from rnnkit.kernels.kernel import Call
from rnnkit.kernels.precision import Precision
from rnnkit.nn.batches import Lengths, as_float32, like, read_batch, reset_masks

_MOST_PLANS = 256


def _private_copy(layer: Any) -> Any:
    """In evaluation mode, in float32 on the CPU, and without gradients."""
    values = (value for module in layer.modules() for value in vars(module).values())
    flat = chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
    computed = {id(each): each.detach().clone() for each in flat if isinstance(each, Tensor) and not each.is_leaf}
    layer = copy.deepcopy(layer, computed).eval().requires_grad_(False).to("cpu", torch.float32)
    if layer._forward_pre_hooks:  # weight_norm and pruning bring the weights up to date in one
        layer(torch.zeros(1, 1, layer.input_size, dtype=torch.float32, device="cpu"))
    return layer


class _Plan:
    """All that can be worked out from the shape of a call."""

    def __init__(self, snapshot: Snapshot, layout: Layout, x: Tensor, states: Sequence[tuple[int, ...]]) -> None:
        self.layout, self.run, self.states = layout, snapshot.runner(layout), states
        self.outputs = [(*x.shape[:-1], snapshot.directions * graph.states[0].width) for graph in snapshot.graphs]
        self.threads = torch.get_num_threads()


class Stepper(NamedTuple):
    """A `call` that takes one step from the state it last left, and writes `output`. It uses what is `held`."""

    call: Call
    output: Tensor
    held: object


class Frozen(torch.nn.Module):
    """A layer's weights as they were, packed for one precision. It is called like the layer, and has no gradient."""

    _layer: Any

    def __init__(self, layer: Any, precision: Precision) -> None:
        super().__init__()
        if precision not in get_args(Precision):
            raise OptionError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")
        self.precision = precision
        self.input_size: int = layer.input_size
        self.batch_first = bool(layer.batch_first)
        # The copy is kept out of the module tree, so that `train` and `to` leave it alone.
        vars(self)["_layer"] = _private_copy(layer)
        self._snapshots: dict[bool, Snapshot | None] = {}
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._snapshot(reset=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._layer, self.precision)

    def extra_repr(self) -> str:
        return f"{self._layer._get_name()}({self._layer.extra_repr()}), precision={self.precision}"

    def _snapshot(self, reset: bool) -> Snapshot | None:
        if reset not in self._snapshots:
            with torch.no_grad(), without_autocast():
                layers = self._layer._snapshot_layers(reset)
            self._snapshots[reset] = layers and Snapshot(layers, self.precision)
        return self._snapshots[reset]

    def _state_shapes(self, batch: int) -> list[tuple[int, ...]]:
        raise NotImplementedError

    def _flatten(self, state: Any) -> Sequence[Any]:
        """The tensors of a state as the layer takes it, or nothing if it has not the right form."""
        raise NotImplementedError

    def _nest(self, tensors: list[Tensor]) -> Any:
        raise NotImplementedError

    def _addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """Of each layer's, direction's and state's (batch, size) matrix."""
        raise NotImplementedError

    def _launch(self, plan: _Plan, x: Tensor, masks: Sequence[int], state: Any) -> tuple[Tensor, Any] | None:
        """None if the arguments are not just what the kernels take."""
        given = () if state is None else self._flatten(state)
        if not readable(x, *given) or (state is not None and [each.shape for each in given] != plan.states):
            return None
        x, given = x.contiguous(), [each.contiguous() for each in given]
        allocate = x.new_zeros if plan.layout.padded else x.new_empty
        outputs = list(map(allocate, plan.outputs))
        final = list(map(x.new_empty, plan.states))
        ends = self._addresses(final)
        starts = self._addresses(given) if given else [0] * len(ends)
        plan.run(plan.layout, x.data_ptr(), *masks, *map(Tensor.data_ptr, outputs), *starts, *ends)
        return outputs[-1], self._nest(final)

    def stepper(self, x: Tensor) -> Stepper | None:
        """For a kernel that loops over this layer: a step on whatever the matrix `x` then holds, from a zero state.

        None if the layer is not compiled.
        """
        if not (readable(x) and x.is_contiguous() and x.shape[1:] == (self.input_size,) and len(x)):
            raise OptionError(f"expected a contiguous float32 matrix of {self.input_size} columns")
        if (snapshot := self._snapshot(reset=False)) is None:
            return None
        plan = _Plan(snapshot, layouts.rectangular(1, len(x), False), x, self._state_shapes(len(x)))
        outputs, states = list(map(x.new_empty, plan.outputs)), list(map(x.new_zeros, plan.states))
        addresses = x.data_ptr(), *map(Tensor.data_ptr, outputs), *self._addresses(states) * 2
        call, room = plan.run.call(plan.layout, *addresses)
        return Stepper(call, outputs[-1], (self, plan, x, outputs, states, room))

    def _call(self, input: Any, state: Any, lengths: Lengths | None, reset: Any) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(input, state, lengths, reset)
        rectangular = type(input) is Tensor and lengths is None and reset is None
        plan = self._plans.get(input.shape) if rectangular else None
        if plan and plan.threads == torch.get_num_threads() and (result := self._launch(plan, input, (), state)):
            return result

        x, layout = read_batch(input, lengths, self.batch_first, self.input_size)
        x, snapshot = as_float32(x), self._snapshot(reset is not None)
        if snapshot and layout.total:
            plan = _Plan(snapshot, layout, x, self._state_shapes(layout.batch))
            if rectangular:
                if len(self._plans) >= _MOST_PLANS:
                    self._plans.clear()
                self._plans[x.shape] = plan
            masks = [] if reset is None else reset_masks(reset, x, layout, snapshot.directions)
            if result := self._launch(plan, x, [mask.data_ptr() for mask in masks], state):
                return like(input, result[0]), result[1]
        with torch.no_grad():  # the layer either copes or says what is wrong
            return self._layer(input, state, lengths, *([] if reset is None else [reset]))


class FrozenRecurrent(Frozen):
    def __init__(self, layer: Any, precision: Precision) -> None:
        super().__init__(layer, precision)
        self.output_size: int = layer.output_size
        self._sizes = [size for cell in layer.cells for size in cell.state_sizes]
        self._counts = [len(cell.state_sizes) for cell in layer.cells]

    def forward(self, x: Any, state: Any = None, lengths: Lengths | None = None, reset: Any = None) -> tuple[Any, Any]:
        return self._call(x, state, lengths, reset)

    __call__ = forward

    def _state_shapes(self, batch: int) -> list[tuple[int, ...]]:
        return [(batch, size) for size in self._sizes]

    def _flatten(self, state: Any) -> Sequence[Any]:
        try:
            return list(chain(*state)) if list(map(len, state)) == self._counts else ()
        except TypeError:
            return ()

    def _nest(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        return [tuple(islice(remaining, count)) for count in self._counts]

    def _addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors))


class FrozenDropIn(Frozen):
    def __init__(self, layer: Any, precision: Precision) -> None:
        super().__init__(layer, precision)
        self._sizes, self._count = layer.state_sizes, layer.num_layers * layer.directions
        self._paired = len(self._sizes) == 2

    def forward(self, input: Any, hx: Any = None, lengths: Lengths | None = None) -> tuple[Any, Any]:
        if type(input) is Tensor and input.dim() == 2 and (result := self._layer._unbatched(self, input, hx, lengths)):
            return result
        return self._call(input, hx, lengths, None)

    __call__ = forward

    def _state_shapes(self, batch: int) -> list[tuple[int, ...]]:
        return [(self._count, batch, size) for size in self._sizes]

    def _flatten(self, state: Any) -> Sequence[Any]:
        return (state if isinstance(state, tuple | list) else ()) if self._paired else (state,)

    def _nest(self, tensors: list[Tensor]) -> Any:
        return tuple(tensors) if self._paired else tensors[0]

    def _addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        if self._count == 1:
            return list(map(Tensor.data_ptr, tensors))
        return [each.data_ptr() + at * each.nbytes // self._count for at in range(self._count) for each in tensors]
