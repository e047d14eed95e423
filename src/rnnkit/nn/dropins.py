"""Drop-in replacements for torch.nn's RNN, GRU and LSTM that run on compiled CPU kernels.

Whatever the kernels do not cover, wrong arguments included, is handed to the class in torch.nn, so those cases behave
and fail exactly as they do there.
"""

from collections.abc import Callable
from functools import partial
from itertools import batched
from operator import itemgetter
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from rnnkit.compiler import engine, plain
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.lowering import lower
from rnnkit.compiler.plain import Tensors
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.signature import Signature, Spec
from rnnkit.compiler.snapshot import Layer
from rnnkit.compiler.trace import FLOAT32, trace
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import can_use_kernel
from rnnkit.kernels.precision import Precision
from rnnkit.nn import cudnn
from rnnkit.nn.batches import as_float32, like, read_batch, reset_flags, reset_masks
from rnnkit.nn.frozen import Frozen, FrozenDropIn
from rnnkit.nn.ragged import Lengths, Ragged
from rnnkit.nn.steps import cleared
from rnnkit.nn.substitutes import Substitute
from rnnkit.nn.torch_cells import torch_step
from rnnkit.symbolic import Symbolic

_Traced = tuple[Graph, Callable[[Tensors], Tensors]]  # a lowered graph, and how to get its operands from the weights

_graphs: dict[tuple[Any, ...], _Traced | None] = {}  # by mode, reset, input size, state sizes and weights' shapes


def _step(mode: str, weights: Tensors, inputs: Tensors, _: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
    """Run one time step. A second input, if there is one, flags the sequences whose state is first set to zero."""
    new = torch_step(mode, inputs[0], cleared(states, inputs[1]) if inputs[1:] else states, weights)
    return ([new[0]], new) if mode == "LSTM" else ([new], [new])


def _trace(mode: str, reset: bool, input_size: int, sizes: tuple[int, ...], weights: Tensors) -> _Traced | None:
    weights = [each.detach() for each in weights]
    signature = Signature((Spec((input_size,)), *[Spec((1,))] * reset), (), tuple(Spec((size,)) for size in sizes))
    try:
        traced = trace(partial(_step, mode, weights), signature)
    except UnsupportedError:  # somebody has put in weights of the wrong shape
        return None
    order = [list(map(id, weights)).index(id(operand)) for operand in traced.operands]
    lowered = lower(traced.graph, choose_layouts=False)
    if all(each.op == "parameter" for each in lowered.operands):  # the same as below, in much less time
        return lowered.graph, itemgetter(*(order[each.attr] for each in lowered.operands))
    return lowered.graph, lambda own: lowered.tensors((), [own[at] for at in order], FLOAT32)


class _DropIn(torch.nn.RNNBase, metaclass=Substitute):
    _original: ClassVar[Any]  # the class in torch.nn

    def forward(self, input: Any, hx: Any = None, lengths: Lengths | None = None, reset: Any = None) -> tuple[Any, Any]:
        """Run the layer as torch.nn does. `input` may also be Ragged, or padded with `lengths` given.

        The output is then zero past each length, and a row of length 0 keeps its initial state.
        `reset` is true at each position that starts an episode, where the state is set to zero before the step.
        """
        if isinstance(data := input.data if isinstance(input, Ragged) else input, Symbolic):
            return data.translate(_DropIn.forward, self, input, hx, lengths, reset)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._run)(input, hx, lengths, reset)
        return self._run(input, hx, lengths, reset)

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

    def _weights(self) -> list[Any]:
        held = self._parameters  # a weight that is computed, as by weight_norm, is an attribute instead
        return [held[name] if name in held else getattr(self, name) for name in self._flat_weights_names]

    def _snapshot_layers(self, reset: bool = False) -> list[Layer] | None:
        weights = self._weights()
        if not can_use_kernel(*weights):
            return None
        directions, sizes, width, layers = self._directions, self._state_sizes, self.input_size, []
        each = len(weights) // (self.num_layers * directions)
        for first in range(0, len(weights), each * directions):
            both = [weights[start : start + each] for start in range(first, first + each * directions, each)]
            shapes = [[weight.shape for weight in own] for own in both]
            key = self.mode, reset, width, sizes, *shapes[0]
            if key not in _graphs:
                _graphs[key] = _trace(self.mode, reset, width, sizes, both[0])
            if not (traced := _graphs[key]) or shapes[0] != shapes[-1]:
                return None
            layers.append(Layer(traced[0], list(map(traced[1], both)), ()))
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

    def _run(self, input: Any, hx: Any, lengths: Lengths | None, reset: Any) -> Any:
        unbatched = isinstance(input, Tensor) and input.dim() == 2
        if unbatched and (result := self._unbatched(self._run, input, hx, lengths, reset)):
            return result
        extended = lengths is not None or reset is not None or isinstance(input, Ragged)  # beyond what torch.nn takes
        data = input.data if isinstance(input, PackedSequence | Ragged) else input
        compiled = isinstance(data, Tensor) and can_use_kernel(data := as_float32(data))
        if isinstance(input, torch.fx.Proxy):  # torch.fx keeps torch.nn's layers whole, and should keep these so
            arguments = (input, hx, lengths, reset) if extended else (input, hx)
            return input.tracer.create_proxy("call_module", cast(Any, input.tracer).path_of_module(self), arguments, {})
        if not (compiled or extended):
            with cudnn.any_length(self._steps_on_gpu(input)):
                return self._original.forward(self, input, hx)
        try:
            _, layout = read_batch(input, lengths, bool(self.batch_first), self.input_size)
        except OptionError:
            if extended:
                raise
            return self._original.forward(self, input, hx)
        x, states, directions = data, self._states(hx, layout.batch), self._directions
        masks = [] if reset is None else reset_masks(reset, x, layout, directions)
        layers = compiled and self._snapshot_layers(reset is not None)
        if (
            not layout.total
            or states is None
            or not layers
            or ((states or masks) and not can_use_kernel(*states, *masks))
        ):
            return (
                self._in_pytorch(input, x, hx, layout, masks) if extended else self._original.forward(self, input, hx)
            )

        finals, reverse, precision = [], (False, True)[:directions], engine.autocast_precision()
        transposed = bool(self.batch_first) and isinstance(input, Tensor) and not extended  # as torch.nn's output is
        for depth, (graph, operands, _) in enumerate(layers):
            if depth:
                x = functional.dropout(x, self.dropout, self.training)
            initial = (
                states if len(layers) == 1 else [each.narrow(0, depth * directions, directions) for each in states]
            )
            own = [each for at, some in enumerate(operands) for each in ((masks[at], *some) if masks else some)]
            (x,), final = engine.run(graph, reverse, x, own, initial, layout, precision, True, transposed)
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

    def _unbatched(
        self, run: Any, input: Tensor, hx: Any, lengths: Lengths | None, reset: Any
    ) -> tuple[Any, Any] | None:
        """Run one sequence as a batch. Returns None for a call that is wrong in a way that torch.nn has words for."""
        state = _each_state(hx, lambda each: each.unsqueeze(1) if getattr(each, "ndim", 0) == 2 else None)
        if (hx is not None and not self._states(state, 1)) or not len(input) or input.shape[1] != self.input_size:
            if reset is None:
                return None
            states = f"{self.num_layers * self._directions} x {self._state_sizes}"
            raise OptionError(f"expected a sequence of shape (time, {self.input_size}), and initial states of {states}")
        axis = 0 if self.batch_first else 1
        reset = reset if reset is None else reset_flags(reset, input).unsqueeze(axis)
        output, final = run(input.unsqueeze(axis), state, lengths, reset)
        return output.squeeze(axis), _each_state(final, lambda each: each.squeeze(1))

    def _in_pytorch(self, input: Any, x: Tensor, hx: Any, layout: Layout, masks: Tensors) -> tuple[Any, Any]:
        """Run a call that neither the kernels nor torch.nn take: as a PackedSequence or, with resets, step by step."""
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

        if masks:
            output, states = self._step_by_step(x, states, layout, masks)
        else:
            output, states = cudnn.run_packed(run, x, states, layout, self._directions * self._state_sizes[0])
        return like(input, output), tuple(states) if paired else states[0]

    def _step_by_step(self, x: Tensor, states: Tensors, layout: Layout, masks: Tensors) -> tuple[Tensor, list[Tensor]]:
        weights, finals = self._weights(), list[Tensors]()
        steps = (
            partial(_step, self.mode, own) for own in batched(weights, len(weights) // len(states[0]), strict=True)
        )
        for depth in range(self.num_layers):
            x, outputs = functional.dropout(x, self.dropout, self.training) if depth else x, []
            for backwards, mask in enumerate(masks):
                initial = [each[len(finals)] for each in states]
                output, final = plain.loop(next(steps), [x, mask], [], initial, layout, x.shape[:-1], bool(backwards))
                outputs += output
                finals.append(final)
            x = torch.cat(outputs, -1)
        return x, [torch.stack(each) for each in zip(*finals, strict=True)]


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
