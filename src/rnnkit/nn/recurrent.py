"""`Recurrent`: a stack of recurrent layers built from any cell."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnkit.cells import CELLS, Cell, CellFactory
from rnnkit.compiler import engine, plain, printing
from rnnkit.compiler.functions import UnsupportedError
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.snapshot import Layer
from rnnkit.compiler.trace import Trace
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import can_use_kernel
from rnnkit.kernels.precision import Precision
from rnnkit.nn import cudnn
from rnnkit.nn.batches import as_float32, like, read_batch, reset_masks
from rnnkit.nn.frozen import FrozenRecurrent
from rnnkit.nn.noise import check_probability, dropout
from rnnkit.nn.probing import needs_whole_batch
from rnnkit.nn.ragged import Lengths, Ragged
from rnnkit.nn.steps import MaskedStep
from rnnkit.nn.tracing import trace_step
from rnnkit.symbolic import Symbolic

State = list[tuple[Tensor, ...]]


class NotCompiledWarning(UserWarning):
    """Warns that a cell runs in plain PyTorch: correctly, but slowly."""


class Recording(NamedTuple):
    """The result of `Recurrent.record`: an RNN's output and final state, with its states and gates at every time step.

    `states` and `gates` have an entry for each layer and direction, and each value has the input's batch format.
    """

    output: Any
    state: State
    states: list[tuple[Any, ...]]  # after every step
    gates: list[dict[str, Any]]  # the sigmoids and tanhs that the cell's `forward` gives a name


class _Run(NamedTuple):
    """The results of running one direction of one recurrent layer: outputs, final states and the gates' names."""

    outputs: Sequence[Tensor]  # the output; if recording, all the states and then the gates
    final: tuple[Tensor, ...]
    gates: Sequence[str]


class Recurrent(torch.nn.Module):
    """A multi-layer RNN built from any cell: compiled for float32 on the CPU, else run on cuDNN or in a PyTorch loop.

    Args:
        cell: a built-in cell's name, or any callable `(input_size, hidden_size) -> Cell`.
        hidden_size: one width, or a width for each layer.
        num_layers: by default, as many as there are widths.
        dropout: applied to the output of each layer but the last.
        recurrent_dropout: applied to the first state wherever it enters a linear map, with one mask per sequence.
        zoneout: the probability that a unit of a state keeps its old value in a step.
            In evaluation it keeps that share of it.
    """

    def __init__(
        self,
        cell: str | CellFactory,
        input_size: int,
        hidden_size: int | Sequence[int],
        num_layers: int | None = None,
        *,
        bidirectional: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
    ) -> None:
        super().__init__()
        factory = CELLS.get(cell) if isinstance(cell, str) else cell
        if not callable(factory) or isinstance(factory, torch.nn.Module):
            raise OptionError(f"cell must be a Cell class or one of {', '.join(CELLS)}, not {cell!r}")
        depth = 1 if num_layers is None else num_layers
        widths = list(hidden_size) if isinstance(hidden_size, Iterable) else [hidden_size] * depth
        if not widths or not all(isinstance(size, Integral) and size > 0 for size in (input_size, *widths)):
            raise OptionError("input_size, hidden_size and num_layers must be positive whole numbers")
        if num_layers not in (None, len(widths)):
            raise OptionError(f"there are {len(widths)} hidden sizes for num_layers={num_layers}")
        self.input_size, self.hidden_size, self.num_layers = int(input_size), hidden_size, len(widths)
        self.bidirectional, self.batch_first = bool(bidirectional), bool(batch_first)
        self.dropout = check_probability("dropout", dropout)
        self.recurrent_dropout = check_probability("recurrent_dropout", recurrent_dropout)
        self.zoneout = check_probability("zoneout", zoneout)

        self.cells: Any = torch.nn.ModuleList()  # by layer and then direction, as the state is
        self.output_size = self.input_size
        for width in widths:
            cells = [factory(self.output_size, int(width)) for _ in range(self.directions)]
            if not all(isinstance(each, Cell) for each in cells):
                raise OptionError(f"cell must make an rnnkit.Cell, but made a {type(cells[0]).__name__}")
            self.cells.extend(cells)
            self.output_size = sum(each.state_sizes[0] for each in cells)
        self._warned = False

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def forward[Batch: (Tensor, PackedSequence, Ragged)](
        self, x: Batch, state: State | None = None, lengths: Lengths | None = None, reset: Any = None
    ) -> tuple[Batch, State]:
        """Run the RNN. Returns the last layer's output at every time step, and each sequence's final state.

        Args:
            x: (time, batch, features), or (batch, time, features) if `batch_first`; a PackedSequence; or Ragged.
            state: a tuple of (batch, size) tensors for each layer and direction. Zeros by default.
            lengths: for padded input. The output is zero past each length; a row of length 0 keeps its state.
            reset: true at each position that starts an episode, where the state is set to zero before the step.
        """
        if isinstance(data := x.data if isinstance(x, Ragged) else x, Symbolic):
            return data.translate(Recurrent.forward, self, x, state, lengths, reset)
        run = torch.compiler.disable(self._stack) if torch.compiler.is_dynamo_compiling() else self._stack
        output, runs = run(x, state, lengths, reset, False)
        return like(x, output), [each.final for each in runs]

    def record[Batch: (Tensor, PackedSequence, Ragged)](
        self, x: Batch, state: State | None = None, lengths: Lengths | None = None, reset: Any = None
    ) -> Recording:
        """Run the layer, and also return every step's states and gates, all differentiable."""
        output, runs = self._stack(x, state, lengths, reset, True)
        states, gates = [], []
        for run in runs:
            values = [like(x, each) for each in run.outputs]
            states.append(tuple(values[: len(run.final)]))
            gates.append(dict(zip(run.gates, values[len(run.final) :], strict=True)))
        return Recording(like(x, output), [each.final for each in runs], states, gates)

    def freeze(self, precision: Precision = "float32") -> FrozenRecurrent:
        """Return an inference-only copy, called like this layer. Later changes to the weights do not affect it."""
        return FrozenRecurrent(self, precision)

    def explain(self, stage: printing.Stage = "graph") -> str:
        """Show as text how the first cell is compiled: its "graph", its "schedule", "llvm" IR or "assembly"."""
        try:
            return printing.explain(trace_step(self._steps(reset=False)[0][0]).graph, stage)
        except UnsupportedError as error:
            return f"not compiled, because it uses {error}"

    def extra_repr(self) -> str:
        options = ("bidirectional", "batch_first", "dropout", "recurrent_dropout", "zoneout")
        chosen = [f"{name}={getattr(self, name)}" for name in options if getattr(self, name)]
        return ", ".join([str(self.input_size), str(self.hidden_size), *chosen])

    def _steps(self, reset: bool) -> list[list[MaskedStep]]:
        """Wrap each cell with its reset, dropout and zoneout settings, in a list indexed by layer and direction."""
        layers, size, cells = [], self.input_size, list(self.cells)
        for first in range(0, len(cells), self.directions):
            both = cells[first : first + self.directions]
            layers.append(
                [MaskedStep(cell, size, reset, self.recurrent_dropout, self.zoneout, self.training) for cell in both]
            )
            size = sum(cell.state_sizes[0] for cell in both)
        return layers

    def _warn(self, reasons: list[str]) -> None:
        if reasons and not self._warned:
            self._warned = True
            warnings.warn(reasons[0], NotCompiledWarning, stacklevel=7)  # the line that called the layer

    def _snapshot_layers(self, reset: bool) -> list[Layer] | None:
        layers = []
        for steps in self._steps(reset):
            traces = [each for step in steps if (each := _trace(step, [])) and can_use_kernel(*each.operands)]
            if len(traces) < len(steps) or traces[0].graph != traces[-1].graph:
                return None
            layers.append(Layer(traces[0].graph, [each.operands for each in traces]))
        return layers

    def _checked(self, state: State, batch: int) -> State:
        expected = [[(batch, size) for size in cell.state_sizes] for cell in self.cells]
        nested = isinstance(state, tuple | list) and all(isinstance(entry, tuple | list) for entry in state)
        if not nested or not all(isinstance(each, Tensor) for entry in state for each in entry):
            raise OptionError("expected a state as the layer gives it: a tuple of tensors for each layer and direction")
        found = [[tuple(each.shape) for each in entry] for entry in state]
        if found != expected:
            raise OptionError(
                f"expected a state with, for each layer and direction, tensors of {expected}, not {found}"
            )
        return [tuple(map(as_float32, entry)) for entry in state]

    def _stack[Batch: (Tensor, PackedSequence, Ragged)](
        self, batch: Batch, state: State | None, lengths: Lengths | None, reset: Any, recording: bool
    ) -> tuple[Tensor, list[_Run]]:
        x, layout = read_batch(batch, lengths, self.batch_first, self.input_size)
        x = as_float32(x)
        initial = [()] * len(self.cells) if state is None else self._checked(state, layout.batch)
        resets = [] if reset is None else reset_masks(reset, x, layout, self.directions)
        precision = engine.autocast_precision()
        runs: list[_Run] = []
        with engine.without_autocast():
            for steps in self._steps(reset is not None):
                x = dropout(x, self.dropout, self.training) if runs else x
                masks = [resets[at : at + 1] + step.draw_masks(x, layout.batch) for at, step in enumerate(steps)]
                states = initial[len(runs) : len(runs) + len(steps)]
                x, more = self._layer(steps, x, masks, states, layout, precision, recording)
                runs += more
        return x, runs

    def _layer(
        self,
        steps: list[MaskedStep],
        x: Tensor,
        masks: list[list[Tensor]],
        initial: Sequence[tuple[Tensor, ...]],
        layout: Layout,
        precision: Precision,
        recording: bool,
    ) -> tuple[Tensor, list[_Run]]:
        if cudnn.serves(x) and not (recording or self.zoneout or any(masks)):
            cells = [step.cell for step in steps]
            kinds = {(cudnn.operator_for(cell), cell.state_sizes) for cell in cells}
            if len(kinds) == 1 and kinds.pop()[0]:
                output, finals = cudnn.run_layer(cells, x, initial, layout)
                return output, [_Run([], final, []) for final in finals]

        compiled = layout.total > 0 and can_use_kernel(x, *chain(*initial, *masks))
        reasons: list[str] = []
        traces = [
            _trace(step, reasons, recording, layout.batch, x) if compiled or recording else None for step in steps
        ]
        if recording:
            traces = [each and _with_everything(each) for each in traces]
        ready = [each for each in traces if each and compiled and can_use_kernel(*each.operands)]
        if len(ready) < len(steps) or ready[0].graph != ready[-1].graph:
            if len(ready) == len(steps):
                reasons.append("the layer runs in plain PyTorch, not compiled, because its two directions differ")
            directions = zip(steps, traces, masks, initial, (False, True), strict=False)
            runs = [_in_pytorch(*each, x, layout, recording, reasons) for each in directions]
            self._warn(reasons)  # only now, since a step with a mistake in it fails above
            return torch.cat([run.outputs[0] for run in runs], -1), runs

        own = [tensor for each, traced in zip(masks, ready, strict=True) for tensor in (*each, *traced.operands)]
        given, count = [each for states in initial for each in states], len(ready[0].graph.states)
        outputs, final = engine.run(ready[0].graph, len(steps), x, own, given, layout, precision, stacked=False)
        halves = [each.chunk(len(steps), -1) for each in outputs if recording]
        return outputs[0], [
            _Run([each[at] for each in halves], tuple(final[at * count :][:count]), list(traced.gates))
            for at, traced in enumerate(ready)
        ]


def _trace(
    step: MaskedStep, reasons: list[str], with_gates: bool = False, batch: int | None = None, like: Tensor | None = None
) -> Trace | None:
    try:
        return trace_step(step, with_gates, batch, like)
    except UnsupportedError as error:
        reasons.append(f"{type(step.cell).__name__} runs in plain PyTorch, not compiled, because it uses {error}")
        return None


def _with_everything(traced: Trace) -> Trace:
    return traced._replace(graph=traced.graph._replace(outputs=(*traced.graph.states, *traced.gates.values())))


def _in_pytorch(
    step: MaskedStep,
    traced: Trace | None,
    masks: list[Tensor],
    initial: tuple[Tensor, ...],
    reverse: bool,
    x: Tensor,
    layout: Layout,
    recording: bool,
    reasons: list[str],
) -> _Run:
    def own_forward(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        new = step(inputs[0], inputs[1:], states)
        return new if recording else new[:1], new

    function = plain.interpreted(traced.graph, traced.operands) if traced and recording else own_forward
    states = initial or [x.new_zeros(layout.batch, size) for size in step.cell.state_sizes]
    ragged = 0 < layout.total < layout.batch * layout.longest
    may_keep_rows = ragged and not traced and type(step.cell) not in CELLS.values()
    whole_batch = may_keep_rows and needs_whole_batch(step, layout.batch, x)
    if whole_batch and reasons:
        reasons[0] += ". It keeps a row for each sequence, so it also gets filler rows for sequences that have ended"
    outputs, final = plain.loop(function, [x, *masks], step.per_sequence, states, layout, reverse, whole_batch)
    return _Run(outputs, tuple(final), list(traced.gates) if traced else [])
