"""Drop-in replacements for torch.nn's RNN, GRU and LSTM that run on compiled CPU kernels.

Whatever the kernels do not cover, wrong arguments included, is handed to the class in torch.nn, so those cases behave
and fail exactly as they do there.
"""

from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from rnnkit.compiler import engine
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.signature import Signature, Spec
from rnnkit.compiler.snapshot import Layer, snapshot_layer
from rnnkit.compiler.trace import trace
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import can_use_kernel
from rnnkit.kernels.precision import Precision
from rnnkit.nn import cudnn
from rnnkit.nn.batches import as_float32, like, read_batch
from rnnkit.nn.frozen import Frozen, FrozenDropIn
from rnnkit.nn.ragged import Lengths, Ragged
from rnnkit.nn.substitutes import Substitute
from rnnkit.nn.torch_cells import torch_step
from rnnkit.symbolic import Symbolic

# For a mode, input size, state sizes and weights' shapes: the traced graph, and which weight each of its operands is.
_graphs: dict[tuple[Any, ...], tuple[Graph, list[int]] | None] = {}


def _trace(mode: str, input_size: int, sizes: tuple[int, ...], weights: list[Tensor]) -> tuple[Graph, list[int]] | None:
    weights = [each.detach() for each in weights]

    def step(inputs: Any, _: object, states: Any) -> Any:
        new = torch_step(mode, inputs[0], states, weights)
        return ([new[0]], new) if mode == "LSTM" else ([new], [new])

    try:
        traced = trace(step, Signature((Spec((input_size,)),), (), tuple(Spec((size,)) for size in sizes)))
    except UnsupportedError:  # somebody has put in weights of the wrong shape
        return None
    return traced.graph, [list(map(id, weights)).index(id(operand)) for operand in traced.operands]


class _DropIn(torch.nn.RNNBase, metaclass=Substitute):
    _original: ClassVar[Any]  # the class in torch.nn

    def forward(self, input: Any, hx: Any = None, lengths: Lengths | None = None) -> tuple[Any, Any]:
        """Run the layer as torch.nn does. `input` may also be Ragged, or padded with `lengths` given.

        The output is then zero past each length, and a row of length 0 keeps its initial state.
        """
        if isinstance(data := input.data if isinstance(input, Ragged) else input, Symbolic):
            return data.translate(_DropIn.forward, self, input, hx, lengths)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._run)(input, hx, lengths)
        return self._run(input, hx, lengths)

    def freeze(self, precision: Precision = "float32") -> Frozen:
        """Return an inference-only copy, called like this layer. Later changes to the weights do not affect it."""
        return FrozenDropIn(self, precision)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """Give TorchScript the equivalent torch.nn layer to compile, which shares this layer's parameters."""
        twin = object.__new__(self._original)
        vars(twin).update(vars(self))
        return twin

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def _state_sizes(self) -> tuple[int, ...]:
        return (self.proj_size or self.hidden_size, self.hidden_size) if self.mode == "LSTM" else (self.hidden_size,)

    def _snapshot_layers(self, reset: bool = False) -> list[Layer] | None:
        held = self._parameters  # a weight that is computed, as by weight_norm, is an attribute instead
        weights: Any = [held[name] if name in held else getattr(self, name) for name in self._flat_weights_names]
        if not can_use_kernel(*weights):
            return None
        directions, sizes, width, layers = self._directions, self._state_sizes, self.input_size, []
        each = len(weights) // (self.num_layers * directions)
        for first in range(0, len(weights), each * directions):
            both = [weights[start : start + each] for start in range(first, first + each * directions, each)]
            shapes = [[weight.shape for weight in own] for own in both]
            key = self.mode, width, sizes, *shapes[0]
            if key not in _graphs:
                _graphs[key] = _trace(self.mode, width, sizes, both[0])
            if not (traced := _graphs[key]) or shapes[0] != shapes[-1]:
                return None
            layers.append(snapshot_layer(traced[0], [[own[at] for at in traced[1]] for own in both], ()))
            width = directions * sizes[0]
        return layers

    def _states(self, hx: Any, batch: int) -> list[Tensor] | None:
        """Convert the initial state `hx` to a list of tensors: empty if `hx` is None, and None if it is invalid."""
        if hx is None:
            return []
        states = hx if self.mode == "LSTM" else [hx]
        expected = [(self.num_layers * self._directions, batch, size) for size in self._state_sizes]
        if isinstance(states, tuple | list) and [getattr(each, "shape", None) for each in states] == expected:
            return list(map(as_float32, states))
        return None

    def _run(self, input: Any, hx: Any, lengths: Lengths | None) -> Any:
        unbatched = isinstance(input, Tensor) and input.dim() == 2
        if unbatched and (result := self._unbatched(self._run, input, hx, lengths)):
            return result
        ragged = lengths is not None or isinstance(input, Ragged)
        data = input.data if isinstance(input, PackedSequence | Ragged) else input
        compiled = isinstance(data, Tensor) and can_use_kernel(data := as_float32(data))
        if isinstance(input, torch.fx.Proxy):  # torch.fx keeps torch.nn's layers whole, and should keep these so
            arguments = (input, hx) if lengths is None else (input, hx, lengths)
            return input.tracer.create_proxy("call_module", cast(Any, input.tracer).path_of_module(self), arguments, {})
        if not (compiled or ragged):
            with cudnn.any_length(self._steps_on_gpu(input)):
                return self._original.forward(self, input, hx)
        try:
            _, layout = read_batch(input, lengths, bool(self.batch_first), self.input_size)
        except OptionError:
            if ragged:
                raise
            return self._original.forward(self, input, hx)
        x, states, layers = data, self._states(hx, layout.batch), compiled and self._snapshot_layers()
        if not layout.total or states is None or not layers or (states and not can_use_kernel(*states)):
            return self._packed(input, x, hx, layout) if ragged else self._original.forward(self, input, hx)

        finals, directions, precision = [], self._directions, engine.autocast_precision()
        transposed = bool(self.batch_first) and isinstance(input, Tensor) and not ragged  # as torch.nn's output is
        for depth, (graph, operands, _) in enumerate(layers):
            if depth:
                x = functional.dropout(x, self.dropout, self.training)
            initial = (
                states if len(layers) == 1 else [each.narrow(0, depth * directions, directions) for each in states]
            )
            own = [each for direction in operands for each in direction]
            (x,), final = engine.run(
                graph, (False, True)[:directions], x, own, initial, layout, precision, True, transposed
            )
            finals.append(final)
        final = finals[0] if len(layers) == 1 else [torch.cat(each) for each in zip(*finals, strict=True)]
        return like(input, x), tuple(final) if self.mode == "LSTM" else final[0]

    def _steps_on_gpu(self, input: Any) -> int:
        """Return the number of time steps in `input` if it is a batch on a GPU, and 0 otherwise."""
        if isinstance(input, PackedSequence):
            return len(input.batch_sizes) if cudnn.serves(input.data) else 0
        if isinstance(input, Tensor) and input.dim() == 3 and cudnn.serves(input):
            return input.shape[1 if self.batch_first else 0]
        return 0

    def _unbatched(self, run: Any, input: Tensor, hx: Any, lengths: Lengths | None) -> tuple[Any, Any] | None:
        batched = _each_state(hx, lambda state: state.unsqueeze(1) if getattr(state, "ndim", 0) == 2 else None)
        if (hx is not None and not self._states(batched, 1)) or not len(input) or input.shape[1] != self.input_size:
            return None
        axis = 0 if self.batch_first else 1
        output, final = run(input.unsqueeze(axis), batched, lengths)
        return output.squeeze(axis), _each_state(final, lambda state: state.squeeze(1))

    def _packed(self, input: Any, x: Tensor, hx: Any, layout: Layout) -> tuple[Any, Any]:
        """Run variable-length sequences through the original torch.nn layer, by way of a PackedSequence."""
        count, paired = self.num_layers * self._directions, self.mode == "LSTM"
        if hx is None:
            states = [x.new_zeros(count, layout.batch, size) for size in self._state_sizes]
        elif self._states(hx, layout.batch) is None:
            raise OptionError(f"expected initial states of {count} x {layout.batch} x {self._state_sizes}")
        else:
            states = list(hx) if paired else [hx]

        def run(packed: PackedSequence, initial: list[Tensor]) -> list[Tensor]:
            result, final = self._original.forward(self, packed, tuple(initial) if paired else initial[0])
            return [result.data, *(final if paired else [final])]

        output, states = cudnn.run_packed(run, x, states, layout, self._directions * self._state_sizes[0])
        return like(input, output), tuple(states) if paired else states[0]


def _each_state(hx: Any, function: Any) -> Any:
    """Apply `function` to an RNN's hidden state, or to each of an LSTM's (h, c). None stays None."""
    if isinstance(hx, tuple | list):
        return tuple(map(function, hx))
    return hx if hx is None else function(hx)


class RNN(_DropIn, torch.nn.RNN):
    """A drop-in replacement for `torch.nn.RNN` that runs on compiled kernels on the CPU."""

    _original = torch.nn.RNN


class GRU(_DropIn, torch.nn.GRU):
    """A drop-in replacement for `torch.nn.GRU` that runs on compiled kernels on the CPU."""

    _original = torch.nn.GRU


class LSTM(_DropIn, torch.nn.LSTM):
    """A drop-in replacement for `torch.nn.LSTM` that runs on compiled kernels on the CPU."""

    _original = torch.nn.LSTM


_REPLACEMENTS: dict[type, type] = {kind._original: kind for kind in (RNN, GRU, LSTM)}


def accelerate[Model: torch.nn.Module](model: Model) -> Model:
    """Turn each torch.nn RNN, GRU and LSTM in a model into rnnkit's, in place, and return the model.

    Parameters and hooks stay the same objects, so an optimizer keeps working. Other people's subclasses are left alone.
    """
    for module in model.modules():
        if replacement := _REPLACEMENTS.get(parametrize.type_before_parametrizations(module)):
            if parametrize.is_parametrized(module):  # its class was generated, and is shared with its deep copies
                replacement = type(type(module).__name__, (replacement,), dict(vars(type(module))))
            module.__class__ = replacement
    return model
