"""Snapshots of layers for inference. A call of one step is a few microseconds, so `forward` avoids all it can."""

import copy
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from operator import call
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, float32, get_num_threads
from torch.compiler import is_dynamo_compiling

from rnnkit.compiler import layout as layouts
from rnnkit.compiler.engine import without_autocast
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.snapshot import Snapshot
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import readable, watched
from rnnkit.kernels.kernel import Call
from rnnkit.kernels.memory import allocator, empty, room
from rnnkit.kernels.precision import Precision
from rnnkit.nn.batches import Lengths, as_float32, like, read_batch, reset_masks

_MOST_SHAPES = 256
_SEQUENCES = tuple, list


def _private_copy(layer: Any) -> Any:
    """In evaluation mode, in float32 on the CPU, and without gradients."""
    values = (value for module in layer.modules() for value in vars(module).values())
    flat = chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
    computed = {id(each): each.detach().clone() for each in flat if isinstance(each, Tensor) and not each.is_leaf}
    layer = copy.deepcopy(layer, computed).eval().requires_grad_(False).to("cpu", torch.float32)
    if layer._forward_pre_hooks:  # weight_norm and pruning bring the weights up to date in one
        layer(torch.zeros(1, 1, layer.input_size, dtype=torch.float32, device="cpu"))
    return layer


_Run = Callable[[Tensor, Sequence[Any]], list[Tensor] | None]


def _runner(snapshot: Snapshot, layout: Layout, shape: Sequence[int], masks: Sequence[Tensor] = ()) -> _Run:
    """Works out all that follows from the shape of a call, and gives a function for the rest.

    That takes the input and the states' tensors, or none for zeros, and gives the output and the final states. It gives
    None if the arguments are not just what the kernels take.
    """
    (program, size), states, for_threads = snapshot.program(layout), snapshot.state_shapes(layout.batch), get_num_threads()
    shapes, last = [shape, *states], len(snapshot.graphs) - 1
    allocators = list(map(allocator, [*snapshot.output_shapes(shape[:-1]), *states]))
    header, padded = (layout.address, layout.batch, layout.total), layout.padded
    launch, address = program.__call__, Tensor.data_ptr

    def run(x: Tensor, given: Sequence[Any], _held: object = layout) -> list[Tensor] | None:
        tensors = x, *(given or [allocator(each)().zero_() for each in states])
        if watched() or get_num_threads() != for_threads or len(tensors) != len(shapes):
            return None
        for tensor, expected in zip(tensors, shapes):  # noqa: B905
            ordinary = type(tensor) is Tensor and tensor.dtype is float32 and tensor.is_cpu
            if not (ordinary and tensor.shape == expected and tensor.is_contiguous()):
                return None
        results = [*map(call, allocators)]
        if padded:
            results[last].zero_()
        memory, _kept = room(size)
        launch(*header, memory, *map(address, (*tensors, *results, *masks)))
        return results[last:]

    return run


class Stepper(NamedTuple):
    """A `call` that takes one step from the state it last left, and writes `output`. It uses what is `held`."""

    call: Call
    output: Tensor
    held: object


class Frozen(torch.nn.Module):
    """A layer's weights as they were, packed for one precision. It is called like the layer, and has no gradient."""

    _layer: Any

    def __init__(self, layer: Any, precision: Precision, stacked: bool) -> None:
        super().__init__()
        if precision not in get_args(Precision):
            raise OptionError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")
        self.precision, self._stacked = precision, stacked
        self.input_size: int = layer.input_size
        self.batch_first = bool(layer.batch_first)
        # The copy is kept out of the module tree, so that `train` and `to` leave it alone.
        vars(self)["_layer"] = _private_copy(layer)
        self._snapshots: dict[bool, Snapshot | None] = {}
        self._runs: dict[tuple[int, ...], _Run] = {}
        self._snapshot(reset=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._layer, self.precision)

    def extra_repr(self) -> str:
        return f"{self._layer._get_name()}({self._layer.extra_repr()}), precision={self.precision}"

    def _snapshot(self, reset: bool) -> Snapshot | None:
        if reset not in self._snapshots:
            with torch.no_grad(), without_autocast():
                layers = self._layer._snapshot_layers(reset)
            self._snapshots[reset] = layers and Snapshot(layers, self.precision, self._stacked)
        return self._snapshots[reset]

    def stepper(self, x: Tensor) -> Stepper | None:
        """For a kernel that loops over this layer: a step on whatever the matrix `x` then holds, from a zero state.

        None if the layer is not compiled.
        """
        if not (readable(x) and x.is_contiguous() and x.shape[1:] == (self.input_size,) and len(x)):
            raise OptionError(f"expected a contiguous float32 matrix of {self.input_size} columns")
        if (snapshot := self._snapshot(reset=False)) is None:
            return None
        layout = layouts.rectangular(1, len(x), False)
        program, size = snapshot.program(layout)
        outputs = [empty(*shape) for shape in snapshot.output_shapes([len(x)])]
        states = [empty(*shape).zero_() for shape in snapshot.state_shapes(len(x))]
        tensors = empty(size), x, *states, *outputs, *states
        call = program.call(layout.address, layout.batch, layout.total, *map(Tensor.data_ptr, tensors))
        return Stepper(call, outputs[-1], (self, layout, tensors))

    def _general(self, input: Any, given: Sequence[Any], lengths: Lengths | None, reset: Any) -> list[Any] | None:
        """The output and the final states' tensors, or None if the layer itself must cope or say what is wrong."""
        x, layout = read_batch(input, lengths, self.batch_first, self.input_size)
        snapshot = self._snapshot(reset is not None)
        tensors = [as_float32(each) for each in (x, *given) if isinstance(each, Tensor)]
        if not (snapshot and layout.total and len(tensors) > len(given) and readable(*tensors)):
            return None
        masks = [] if reset is None else reset_masks(reset, tensors[0], layout, snapshot.directions)
        run = _runner(snapshot, layout, x.shape, masks)
        if x is input and lengths is None and reset is None:
            if len(self._runs) >= _MOST_SHAPES:
                self._runs.clear()
            self._runs[x.shape] = run
        x, *given = (each.contiguous() if type(each) is Tensor else each.data.contiguous() for each in tensors)
        results = run(x, given)
        return results and [like(input, results[0]), *results[1:]]


class FrozenRecurrent(Frozen):
    def __init__(self, layer: Any, precision: Precision) -> None:
        super().__init__(layer, precision, stacked=False)
        self.output_size: int = layer.output_size
        self._counts = [len(cell.state_sizes) for cell in layer.cells]
        self._entries = [slice(*span) for span in pairwise(accumulate(self._counts, initial=1))]

    def forward(self, x: Any, state: Any = None, lengths: Lengths | None = None, reset: Any = None) -> tuple[Any, Any]:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(x, state, lengths, reset)
        try:
            given = () if state is None else [*chain(*state)] if [*map(len, state)] == self._counts else [None]
        except TypeError:
            given = [None]
        run = type(x) is Tensor and lengths is None and reset is None and self._runs.get(x.shape)
        if results := (run and run(x, given)) or self._general(x, given, lengths, reset):
            return results[0], [*map(tuple, map(results.__getitem__, self._entries))]
        with torch.no_grad():
            return self._layer(x, state, lengths, reset)

    __call__ = forward  # without Module's hooks, which cost a fifth of a step


class FrozenDropIn(Frozen):
    def __init__(self, layer: Any, precision: Precision) -> None:
        super().__init__(layer, precision, stacked=True)

    def forward(self, input: Any, hx: Any = None, lengths: Lengths | None = None) -> tuple[Any, Any]:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(input, hx, lengths)
        paired = isinstance(hx, _SEQUENCES) and len(hx) == 2
        given = hx if paired else () if hx is None else (hx,)
        run = type(input) is Tensor and lengths is None and self._runs.get(input.shape)
        if not (results := run and run(input, given)):
            if isinstance(input, Tensor) and (input.dim() != 3 or input.shape[2] != self.input_size):
                if input.dim() == 2 and (result := self._layer._unbatched(self, input, hx, lengths)):
                    return result
            else:
                results = self._general(input, given, lengths, None)
        if results:
            return results[0], results[1] if len(results) == 2 else (results[1], results[2])
        with torch.no_grad():
            return self._layer(input, hx, lengths)

    __call__ = forward
