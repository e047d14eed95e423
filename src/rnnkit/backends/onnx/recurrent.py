"""Translates a stack of recurrent layers into ONNX nodes: RNN, GRU or LSTM operators where they fit, or else Scans."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rnnkit.backends.onnx import standard
from rnnkit.backends.onnx.builder import Value, op
from rnnkit.backends.onnx.shapes import arange, full
from rnnkit.backends.onnx.traced import scanned
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.signature import Spec, unflattened
from rnnkit.errors import OptionError
from rnnkit.nn import Recurrent
from rnnkit.nn.steps import MaskedStep
from rnnkit.nn.tracing import trace_cell

State = list[tuple[Value, ...]]
"""An RNN's state during ONNX export: for each layer and direction, a tuple of symbolic (batch, size) tensors."""


class _Direction(NamedTuple):
    graph: Graph
    operands: Sequence[Tensor]
    standard: standard.Standard | None
    states: Sequence[Spec] = ()  # if they may be other than vectors


def _directions(layer: Any) -> list[list[_Direction]]:
    """Collect the cell graph and weights of each layer and direction of an RNN module, for export to ONNX."""
    if not isinstance(layer, Recurrent):
        if (layers := layer._snapshot_layers()) is None:
            raise OptionError(f"this {type(layer).__name__} cannot be exported: its weights do not fit its sizes")
        specs = iter(standard.of_drop_in(layer))
        return [[_Direction(graph, operands, next(specs)) for operands in both] for graph, both, _ in layers]
    try:
        return [list(map(_direction, steps)) for steps in layer._steps(reset=False)]
    except UnsupportedError as error:
        name = type(layer.cells[0]).__name__
        raise OptionError(f"{name} cannot be exported, because it uses {error.explanation()}") from error


def _direction(step: MaskedStep) -> _Direction:
    traced = trace_cell(step)
    if traced.noise:
        raise UnsupportedError("random numbers", "Draw them only in training")
    return _Direction(
        traced.graph, traced.operands, None if step.zoneout else standard.of_cell(step.owner), traced.signature.states
    )


def time_major(layer: Any, x: Value, lengths: Value, initial: State | None = None) -> tuple[Value, State]:
    """Emit the ONNX nodes that run an RNN module on `x` (time, batch, features). Returns its output and final state.

    The output is zero past each length, and a sequence of length 0 keeps its initial state.
    """
    mask = (arange(x.size(0))[:, None] < lengths)[..., None]
    final: State = []
    for both in _directions(layer):
        given = initial and initial[len(final) : len(final) + len(both)]
        given = given and [tuple(state.flatten(1) if state.ndim > 2 else state for state in each) for each in given]
        states = given or [tuple(full((x.size(1), new.size), 0.0) for new in each.graph.states) for each in both]
        specs = [each.standard for each in both if each.standard]
        if len(specs) == len(both) and both[0].graph == both[-1].graph:
            x, ends = standard.fused(specs, x, lengths.clamp(min=1), given)  # runtimes differ on a length of 0
            for new, old in zip(ends, states, strict=True):
                final.append(tuple(op.Where(mask[0], *pair) for pair in zip(new, old, strict=True)))
        else:
            runs = [scanned(*each[:2], x, mask, states[at], reverse=at == 1) for at, each in enumerate(both)]
            x = op.Concat(*(outputs for outputs, _ in runs), axis=-1)
            final += [
                tuple(unflattened(ends, each.states)) if each.states else tuple(ends)
                for (_, ends), each in zip(runs, both, strict=True)
            ]
    return op.Where(mask, x, 0.0), final
