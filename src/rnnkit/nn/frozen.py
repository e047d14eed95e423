"""Inference-only copies of recurrent layers. One step takes microseconds, so `forward` minimises Python overhead."""

import copy
from abc import ABC, abstractmethod
from itertools import chain
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rnnkit.compiler import layout as layouts
from rnnkit.compiler.callers import Caller, caller
from rnnkit.compiler.engine import without_autocast
from rnnkit.compiler.snapshot import Snapshot
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import as_buffer, can_use_kernel
from rnnkit.kernels.kernel import Call
from rnnkit.kernels.memory import empty
from rnnkit.kernels.precision import Precision
from rnnkit.nn.batches import as_float32, like, read_batch, reset_masks
from rnnkit.nn.ragged import Lengths, Ragged

_MAX_SHAPES = 256


def private_copy(layer: Any) -> Any:
    """Copy a layer for inference: in evaluation mode, in float32 on the CPU, and without gradients."""
    owner = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    if "freeze" not in vars(owner):
        raise OptionError(f"{owner.__name__} has a forward of its own, which a snapshot would leave out")
    return _refreshed(deep_copy(layer).eval().requires_grad_(False).to("cpu", torch.float32))


def deep_copy(layer: Any) -> Any:
    """Deep-copy a layer, including the non-leaf tensors of weight_norm and pruning that `deepcopy` refuses."""
    values = (value for module in layer.modules() for value in vars(module).values())
    flat = chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
    computed = {id(each): each.detach().clone() for each in flat if isinstance(each, Tensor) and not each.is_leaf}
    return copy.deepcopy(layer, computed)


def _refreshed(layer: Any) -> Any:
    if layer._forward_pre_hooks:  # weight_norm and pruning bring the weights up to date in one
        layer(torch.zeros(1, 1, layer.input_size, dtype=torch.float32, device="cpu"))
    return layer


def _plain(value: Any) -> Any:
    """Convert the tensors of an RNN's input or state to plain contiguous float32, where that changes no value."""
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, Tensor) and value._is_zerotensor():  # which torch.nn.LSTM would misread
        return as_buffer(value)
    if isinstance(value, Tensor) and can_use_kernel(value := as_float32(value)):
        return (value if type(value) is Tensor else value.data).contiguous()
    return value


class Stepper(NamedTuple):
    """An encoded kernel `call` that advances a frozen RNN by one time step, for use in a compiled sampling loop.

    The call updates `states` in place and writes `output`. `held` keeps the memory that it uses alive.
    """

    call: Call
    output: Tensor
    states: list[Tensor]
    held: object


class PackedModule(torch.nn.Module, ABC):
    """Base class of inference layers whose weights are prepacked for the kernels. `state_dict` has the originals."""

    _layer: Any  # a private copy, kept out of the module tree so that `train` and `to` leave it alone

    @abstractmethod
    def _pack(self, layer: Any) -> None:
        """Store the source `layer` as `_layer`, and rearrange its weights for the matrix multiplication kernels."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # These are copies, because a change in place would not reach the packed weights.
        destination.update(copy.deepcopy(self._layer.state_dict(prefix=prefix)))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        layer = deep_copy(self._layer)
        try:
            missing, unexpected = layer.load_state_dict(own, strict=False)
        except RuntimeError as error:
            error_msgs.append(f"{prefix.removesuffix('.') or self._get_name()}: {error}")
        else:
            missing_keys += [prefix + key for key in missing]
            unexpected_keys += [prefix + key for key in unexpected]
            self._pack(_refreshed(layer))


class Frozen(PackedModule):
    """An inference-only copy of a recurrent layer, called like the layer, with weights prepacked in one precision."""

    def __init__(self, layer: Any, precision: Precision, nesting: str, stacked: bool) -> None:
        super().__init__()
        if precision not in get_args(Precision):
            raise OptionError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")
        self.precision, self._nesting, self._stacked = precision, nesting, stacked
        self.input_size: int = layer.input_size
        self.hidden_size, self.num_layers = layer.hidden_size, layer.num_layers
        self.bidirectional, self.batch_first = bool(layer.bidirectional), bool(layer.batch_first)
        self._pack(private_copy(layer))

    def _pack(self, layer: Any) -> None:
        vars(self)["_layer"] = layer
        self._snapshots: dict[bool, Snapshot | None] = {}
        self._callers: dict[tuple[int, ...], Caller] = {}
        self._snapshot(reset=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._layer, self.precision)

    def extra_repr(self) -> str:
        return f"{self._layer._get_name()}({self._layer.extra_repr()}), precision={self.precision}"

    def _snapshot(self, reset: bool) -> Snapshot | None:
        if reset not in self._snapshots:
            with torch.no_grad(), without_autocast():
                layers = self._layer._snapshot_layers(reset)
            self._snapshots[reset] = Snapshot(layers, self.precision, self._stacked) if layers else None
        return self._snapshots[reset]

    def stepper(self, x: Tensor) -> Stepper | None:
        """Prepare a native call that runs one time step on whatever `x` (batch, features) holds when it is made.

        The state starts at zero and carries over between calls. Returns None if the layer is not compiled.
        """
        if not (can_use_kernel(x) and x.is_contiguous() and x.shape[1:] == (self._layer.input_size,) and len(x)):
            raise OptionError(f"expected a contiguous float32 matrix of {self._layer.input_size} columns")
        if (snapshot := self._snapshot(reset=False)) is None:
            return None
        layout = layouts.rectangular(1, len(x), False)
        program, size = snapshot.program(layout)
        outputs = [empty(*shape) for shape in snapshot.output_shapes([len(x)])]
        states = [empty(*shape).zero_() for shape in snapshot.state_shapes(len(x))]
        tensors = empty(size), x, *states, outputs[0], *states, *outputs[1:]
        call = program.call(*layout.slots(), *map(Tensor.data_ptr, tensors))
        return Stepper(call, outputs[0], states, (snapshot, layout, tensors))

    def _general(self, input: Any, state: Any, lengths: Lengths | None, reset: Any) -> tuple[Any, Any] | None:
        """Run the compiled layers on any kind of batch. Returns None if the original layer must handle the call."""
        x, layout = read_batch(input, lengths, self.batch_first, self._layer.input_size)
        x, snapshot = _plain(x), self._snapshot(reset is not None)
        if not (snapshot and layout.total and can_use_kernel(x)):
            return None
        masks = [] if reset is None else reset_masks(reset, x, layout, snapshot.directions)
        if masks and not can_use_kernel(*masks):
            return None
        state, rectangular = _plain(state), isinstance(input, Tensor) and lengths is None and reset is None
        if rectangular and (known := self._callers.get(x.shape)) and (result := known(x, state)):
            return result
        transposed = rectangular and self._stacked and self.batch_first  # as torch.nn's output is
        call = caller(snapshot, layout, x.shape, self._nesting, masks, transposed)
        if rectangular:
            if len(self._callers) >= _MAX_SHAPES:
                self._callers.clear()
            self._callers[x.shape] = call
        result = call(x, state)
        return (like(input, result[0]), result[1]) if result else None


def _is_one_sequence(x: Ragged) -> bool:
    data, lengths = x
    tensors = type(data) is type(lengths) is Tensor and data.ndim == 2 and lengths.dtype is torch.int64
    return tensors and lengths.shape == (1,) and lengths.item() == data.shape[0] > 0


class FrozenRecurrent(Frozen):
    def __init__(self, layer: Any, precision: Precision) -> None:
        entries = ("(" + "{}, " * len(cell.state_sizes) + ")" for cell in layer.cells)
        super().__init__(layer, precision, nesting=f"[{', '.join(entries)}]", stacked=False)
        self.output_size: int = layer.output_size

    def forward(
        self, x: Any, state: Any = None, lengths: Lengths | None = None, reset: Any = None, context: Any = None
    ) -> tuple[Any, Any]:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(x, state, lengths, reset, context)
        if context is not None or type(x) is tuple:  # the packed weights serve a step that has neither
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, self.precision == "bfloat16"):
                return self._layer(x, state, lengths, reset, context)
        if type(x) is Ragged and lengths is None and reset is None and _is_one_sequence(x):
            axis = int(not self.batch_first)  # as a rectangle, it finds a call that is ready for its shape
            output, state = self.forward(x.data.unsqueeze(axis), state)
            return Ragged(output.squeeze(axis), x.lengths), state
        call = type(x) is Tensor and lengths is None and reset is None and self._callers.get(x.shape)
        if result := (call and call(x, state)) or self._general(x, state, lengths, reset):
            return result
        with torch.no_grad():
            return self._layer(x, state, lengths, reset)

    __call__ = forward  # without Module's hooks, which are slow next to one step


class FrozenDropIn(Frozen):
    def __init__(self, layer: Any, precision: Precision) -> None:
        super().__init__(layer, precision, nesting="({}, {})" if layer.mode == "LSTM" else "{}", stacked=True)

    def forward(self, input: Any, hx: Any = None, lengths: Lengths | None = None, reset: Any = None) -> tuple[Any, Any]:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(input, hx, lengths, reset)
        call = type(input) is Tensor and lengths is None and reset is None and self._callers.get(input.shape)
        if call and (result := call(input, hx)):
            return result
        if isinstance(input, Tensor) and input.dim() == 2:
            result = self._layer._unbatched(self, input, hx, lengths, reset)
        else:
            try:
                result = self._general(input, hx, lengths, reset)
            except OptionError:  # the layer has torch.nn's words for it
                result = None
        with torch.no_grad():
            return result or self._layer(input, hx, lengths, reset)

    __call__ = forward

    def flatten_parameters(self) -> None:
        """Do nothing. This exists because models call it on torch.nn's recurrent layers, for cuDNN."""
