"""`Recurrent`: a stack of recurrent layers built from any cell."""

import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import keystr

from rnnkit.cells import CELLS, Cell, CellFactory, output_size_of
from rnnkit.compiler import engine, printing
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.running import Direction
from rnnkit.compiler.signature import Spec
from rnnkit.compiler.snapshot import Layer, snapshot_layer
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import can_use_kernel
from rnnkit.kernels.precision import Precision
from rnnkit.nn.batches import as_float32, like, named_leaves, per_sequence, read_batches, reset_masks
from rnnkit.nn.execution import NotCompiledWarning
from rnnkit.nn.frozen import FrozenRecurrent
from rnnkit.nn.layer import Run, run_layer
from rnnkit.nn.noise import check_probability, dropout
from rnnkit.nn.ragged import Lengths, Ragged
from rnnkit.nn.steps import NO_EXTRAS, Extras, MaskedStep
from rnnkit.nn.tracing import trace_cell
from rnnkit.symbolic import Symbolic

State = list[tuple[Tensor, ...]]


class Recording(NamedTuple):
    """The result of `Recurrent.record`: an RNN's output and final state, with its states and gates at every time step.

    `states` and `gates` have an entry for each layer and direction, and each value has the input's batch format.
    """

    output: Any
    state: State
    states: list[tuple[Any, ...]]  # after every step
    gates: list[dict[str, Any]]  # the sigmoids and tanhs that the cell's `forward` gives a name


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
            self.output_size = sum(map(output_size_of, cells))
        self._warned = False

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def forward[Batch: (Tensor, PackedSequence, Ragged)](
        self,
        x: Batch | tuple[Batch, ...],
        state: State | None = None,
        lengths: Lengths | None = None,
        reset: Any = None,
        context: Any = None,
    ) -> tuple[Batch, State]:
        """Run the RNN. Returns the last layer's output at every time step, and each sequence's final state.

        Args:
            x: (time, batch, features), or (batch, time, features) if `batch_first`; a PackedSequence; or Ragged.
                In a tuple, further inputs may follow it. Each cell then gets a tuple, with those after its features.
            state: a tuple of (batch, size) tensors for each layer and direction. Zeros by default.
            lengths: for padded input. The output is zero past each length; a row of length 0 keeps its state.
            reset: true at each position that starts an episode, where the state is set to zero before the step.
            context: a (batch, ...) tensor, or a tuple or dict of them, which each cell gets as the keyword `context`.
        """
        first = _features(x)
        if isinstance(data := first.data if isinstance(first, Ragged) else first, Symbolic):
            return data.translate(Recurrent.forward, self, x, state, lengths, reset, context)
        run = torch.compiler.disable(self._stack) if torch.compiler.is_dynamo_compiling() else self._stack
        output, runs = run(x, state, lengths, reset, context, False)
        return like(first, output), [each.final for each in runs]

    def record[Batch: (Tensor, PackedSequence, Ragged)](
        self,
        x: Batch | tuple[Batch, ...],
        state: State | None = None,
        lengths: Lengths | None = None,
        reset: Any = None,
        context: Any = None,
    ) -> Recording:
        """Run the layer, and also return every step's states and gates, all differentiable."""
        output, runs = self._stack(x, state, lengths, reset, context, True)
        states, gates = [], []
        for run in runs:
            values = [like(_features(x), each) for each in run.outputs[1:]]
            states.append(tuple(values[: len(run.final)]))
            gates.append(dict(zip(run.gates, values[len(run.final) :], strict=True)))
        return Recording(like(_features(x), output), [each.final for each in runs], states, gates)

    def freeze(self, precision: Precision = "float32") -> FrozenRecurrent:
        """Return an inference-only copy, called like this layer. Later changes to the weights do not affect it."""
        return FrozenRecurrent(self, precision)

    def explain(self, stage: printing.Stage = "graph") -> str:
        """Show as text how the first cell is compiled: its "graph", its "schedule", "llvm" IR or "assembly"."""
        try:
            return printing.explain(trace_cell(self._steps(reset=False)[0][0]).graph, stage)
        except UnsupportedError as error:
            return f"not compiled, because it uses {error.explanation()}"

    def extra_repr(self) -> str:
        options = ("bidirectional", "batch_first", "dropout", "recurrent_dropout", "zoneout")
        chosen = [f"{name}={getattr(self, name)}" for name in options if getattr(self, name)]
        return ", ".join([str(self.input_size), str(self.hidden_size), *chosen])

    def _steps(self, reset: bool, extras: Extras = NO_EXTRAS) -> list[list[MaskedStep]]:
        """Wrap each cell with its reset, dropout and zoneout settings, in a list indexed by layer and direction."""
        cells, directions = list(self.cells._modules.values()), self.directions
        settings = reset, self.recurrent_dropout, self.zoneout, self.training, extras
        layers = []
        for first in range(0, len(cells), directions):
            size = sum(map(output_size_of, cells[first - directions : first])) if first else self.input_size
            layers.append([MaskedStep(cell, size, *settings) for cell in cells[first : first + directions]])
        return layers

    def _snapshot_layers(self, reset: bool) -> list[Layer] | None:
        try:
            layers = [list(map(trace_cell, steps)) for steps in self._steps(reset)]
        except UnsupportedError:
            return None
        for traces in layers:
            if traces[0].graph != traces[-1].graph or any(
                each.noise or each.integers or not can_use_kernel(*each.operands) for each in traces
            ):
                return None
        return [
            snapshot_layer(each[0].graph, [one.operands for one in each], each[0].signature.states) for each in layers
        ]

    def _checked(self, state: State, batch: int) -> State:
        expected = [[(batch, *shape) for shape in cell.state_shapes] for cell in self.cells]
        nested = isinstance(state, tuple | list) and all(isinstance(entry, tuple | list) for entry in state)
        if not nested or not all(isinstance(each, Tensor) for entry in state for each in entry):
            raise OptionError("expected a state as the layer gives it: a tuple of tensors for each layer and direction")
        found = [[tuple(each.shape) for each in entry] for entry in state]
        if found != expected:
            raise OptionError(
                f"expected a state with, for each layer and direction, tensors of {expected}, not {found}"
            )
        return [tuple(map(as_float32, entry)) for entry in state]

    def _stack(
        self, batch: Any, state: State | None, lengths: Lengths | None, reset: Any, context: Any, recording: bool
    ) -> tuple[Tensor, list[Run]]:
        several = _features(batch) is not batch
        tensors, layout = read_batches(batch if several else [batch], lengths, self.batch_first, self.input_size)
        x, *others = map(as_float32, tensors)
        contexts, extras = [], NO_EXTRAS
        if several or context is not None:
            given, tree = ([], None) if context is None else named_leaves(context)
            contexts = [per_sequence(each, layout.batch, "context" + keystr(path)) for path, each in given]
            specs = tuple(Spec.of(each, x.ndim - 1) for each in others) if several else None
            extras = Extras(specs, tuple(Spec.of(each, 1) for each in contexts), tree)
        initial = [()] * len(self.cells) if state is None else self._checked(state, layout.batch)
        resets = [] if reset is None else reset_masks(reset, x, layout, self.directions)
        precision = engine.autocast_precision()
        runs: list[Run] = []
        with engine.without_autocast():
            for steps in self._steps(reset is not None, extras):
                x, directions = dropout(x, self.dropout, self.training) if runs else x, []
                for at, step in enumerate(steps):
                    zoneout, dropped = step.draw_masks(x, layout.batch)
                    inputs = [x, *others, *resets[at : at + 1], *zoneout]
                    directions.append(Direction(inputs, contexts + dropped, initial[len(runs) + at], bool(at)))
                x, more, reason = run_layer(steps, directions, layout, precision, recording)
                if reason and not self._warned:  # only now, since a step with a mistake in it fails above
                    self._warned = True
                    warnings.warn(reason, NotCompiledWarning, stacklevel=5)  # the line that called the layer
                runs += more
        return x, runs


def _features(x: Any) -> Any:
    """Return the first of several inputs, or the only one."""
    return x[0] if type(x) is tuple and x else x
