"""Translates scans and recurrent layers into ONNX nodes: RNN, GRU or LSTM operators where they fit, or else Scans."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rnnkit import nn
from rnnkit.backends.onnx import standard
from rnnkit.backends.onnx.builder import Value, as_value, op, translates, unsupported
from rnnkit.backends.onnx.sequences import Sequences, per_sequence
from rnnkit.backends.onnx.shapes import full, stack
from rnnkit.backends.onnx.steps import context_specs, exportable, input_specs, specs
from rnnkit.backends.onnx.traced import scanned
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.running import Direction
from rnnkit.compiler.signature import Signature, Spec, unflattened
from rnnkit.compiler.trace import FLOAT32
from rnnkit.errors import OptionError
from rnnkit.nn.batches import like, named_leaves
from rnnkit.nn.scanning import FunctionStep, Leaves, scan_leaves
from rnnkit.nn.steps import Extras, MaskedStep
from rnnkit.nn.tracing import trace_cell, trace_step

State = list[tuple[Any, ...]]
"""An RNN's state during ONNX export: for each layer and direction, a tuple of symbolic (batch, ...) tensors."""


@translates(scan_leaves)
def _scan(
    step: FunctionStep, batches: Any, given: Leaves, pairs: Leaves, lengths: Any, reverse: bool, batch_first: bool
) -> tuple[list[Any], list[Any]]:
    sequences, contexts = Sequences(batches, lengths, batch_first), per_sequence(given, "context")
    states = per_sequence(pairs, "state")
    of_states = specs(states, 1, "a state that has a free axis other than the batch")
    step.signature = Signature(input_specs(sequences.inputs), context_specs(contexts), of_states)
    traced, length = exportable(step, partial(trace_step, batch=sequences.inputs[0].dims[1], like=FLOAT32), contexts)
    if any(each.parts > 1 for each in traced.outputs):
        unsupported("a recurrence with a complex output; return the real and imaginary parts")
    direction = Direction(sequences.inputs, contexts, states, reverse)
    outputs, final = scanned(traced.graph, traced.operands, direction, sequences.mask, length)
    restored: list[Any] = list(map(sequences.restored, outputs))
    return list(unflattened(restored, traced.outputs, length)), list(unflattened(final, of_states))


class _Cell(NamedTuple):
    graph: Graph
    operands: Sequence[Tensor]
    standard: standard.Standard | None
    states: Sequence[Spec]
    length: Any = 0  # of the contexts' free axis


def _cells(layer: Any, extras: Extras, contexts: Sequence[Value]) -> list[list[_Cell]]:
    """Collect the cell graph and weights of each layer and direction of an RNN module."""

    def of_step(step: MaskedStep) -> _Cell:
        traced, length = exportable(step, trace_cell, contexts)
        operator = None if step.zoneout else standard.of_cell(step.owner)
        return _Cell(traced.graph, traced.operands, operator, traced.signature.states, length)

    if isinstance(layer, nn.Recurrent):
        return [list(map(of_step, steps)) for steps in layer._steps(False, extras)]
    if (layers := layer._snapshot_layers()) is None:
        raise OptionError(f"this {type(layer).__name__} cannot be exported: its weights do not fit its sizes")
    operators, states = iter(standard.of_drop_in(layer)), [Spec((size,)) for size in layer._state_sizes]
    return [[_Cell(graph, operands, next(operators), states) for operands in both] for graph, both, _ in layers]


@translates(nn.Recurrent.forward)
def _recurrent(layer: Any, batch: Any, state: Any, lengths: Any, reset: Any, context: Any = None) -> tuple[Any, State]:
    if reset is not None:
        unsupported("a recurrent layer with reset=")
    batches = batch if type(batch) is tuple else [batch]
    sequences = Sequences(batches, lengths, layer.batch_first)
    given, tree = ([], None) if context is None else named_leaves(context)
    contexts, (x, *others), mask = per_sequence(given, "context"), sequences.inputs, sequences.mask
    extras = Extras(input_specs(others) if batches is batch else None, context_specs(contexts), tree)
    final: State = []
    for both in _cells(layer, extras, contexts):
        initial = state and [tuple(map(as_value, each)) for each in state[len(final) : len(final) + len(both)]]
        states = initial or [tuple(full((sequences.batch, *new.shape), 0.0) for new in each.states) for each in both]
        operators = [each.standard for each in both if each.standard]
        if len(operators) == len(both) and both[0].graph == both[-1].graph:
            counts = full([sequences.batch], sequences.steps) if sequences.lengths is None else sequences.lengths
            x, ends = standard.fused(operators, x, counts.clamp(min=1), initial)  # runtimes differ on a length of 0
            for new, old in zip(ends, states, strict=True):
                pairs = zip(new, old, strict=True)
                final.append(tuple(new if mask is None else (op.Where(mask[0], *pair) for pair in pairs)))
        else:
            outputs = []
            for at, each in enumerate(both):
                direction = Direction([x, *others], contexts, states[at], at == 1)
                (output,), last = scanned(each.graph, each.operands, direction, mask, each.length)
                outputs.append(output)
                final.append(tuple(unflattened(last, each.states)))
            x = op.Concat(*outputs, axis=-1)
    restored: Any = sequences.restored(x)
    return like(batches[0], restored), final


@translates(nn.LSTM.forward)
def _drop_in(layer: Any, x: Any, hx: Any, lengths: Any, reset: Any) -> tuple[Any, Any]:
    """Translate rnnkit's RNN, GRU or LSTM into ONNX nodes, with states stacked by layer and direction."""
    if not isinstance(x, nn.Ragged) and x.ndim != 3:
        unsupported(f"{type(layer).__name__} on input without a batch axis")
    paired = layer.mode == "LSTM"
    state = None if hx is None else list(zip(*map(as_value, hx if paired else [hx]), strict=True))
    output, final = _recurrent(layer, x, state, lengths, reset)
    stacked = tuple(map(stack, zip(*final, strict=True)))
    return output, stacked if paired else stacked[0]
