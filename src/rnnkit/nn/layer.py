"""Runs one layer of a `Recurrent`, in one or two directions: on cuDNN, on compiled kernels, or in a plain loop."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler import running
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.plain import Step, Tensors
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.running import Direction
from rnnkit.compiler.signature import Spec, unflattened
from rnnkit.compiler.trace import Trace
from rnnkit.kernels.precision import Precision
from rnnkit.nn import cudnn
from rnnkit.nn.execution import explained, in_pytorch, on_kernels
from rnnkit.nn.steps import MaskedStep
from rnnkit.nn.tracing import trace_cell


class Run(NamedTuple):
    """The results of running one direction of one recurrent layer: outputs, final states and the gates' names."""

    outputs: Sequence[Tensor]  # the output; if recording, then all the states and then the gates
    final: tuple[Tensor, ...]
    gates: Sequence[str]


def _trace_everything(step: MaskedStep, batch: int, like: Tensor) -> Trace:
    """Trace a cell so that its outputs go on with all its states and gates."""
    traced = trace_cell(step, True, batch, like)
    graph, gates = traced.graph, traced.gates.values()
    outputs = *graph.outputs, *graph.states, *(each.node for each in gates)
    specs = *traced.outputs, *traced.signature.states, *(Spec(each.shape[1:]) for each in gates)
    return traced._replace(graph=graph._replace(outputs=outputs), outputs=specs)


def _in_pytorch(step: MaskedStep, direction: Direction, layout: Layout, recording: bool) -> tuple[Run, str]:
    def with_states(*arguments: Tensors) -> tuple[Tensors, Tensors]:
        output, new = step(*arguments)
        return [*output, *new], new

    x, gates = direction.inputs[0], []
    function: Step | None = with_states if recording else None
    with suppress(UnsupportedError):
        if recording and not (traced := _trace_everything(step, layout.batch, x)).noise:  # only a trace has the gates
            gates, function = list(traced.gates), running.as_function(traced, x.dtype)
    initial = direction.initial or [x.new_zeros(layout.batch, *shape) for shape in step.owner.state_shapes]
    outputs, final, remark = in_pytorch(step, direction._replace(initial=initial), layout, x.ndim - 1, function)
    return Run(outputs, tuple(final), gates), remark


def run_layer(
    steps: list[MaskedStep], directions: list[Direction], layout: Layout, precision: Precision, recording: bool
) -> tuple[Tensor, list[Run], str]:
    """Return the layer's output, each direction's results, and the reason to warn of if it is not compiled."""
    x, *masks = *directions[0].inputs, *directions[0].contexts
    if cudnn.serves(x) and not (recording or steps[0].zoneout or masks):
        cells = [step.owner for step in steps]
        kinds = {(cudnn.operator_for(cell), cell.state_sizes) for cell in cells}
        if len(kinds) == 1 and kinds.pop()[0]:
            output, finals = cudnn.run_layer(cells, x, [tuple(each.initial) for each in directions], layout)
            return output, [Run([], final, []) for final in finals], ""

    trace = partial(_trace_everything if recording else trace_cell, batch=layout.batch, like=x)
    try:
        compiled, reason = on_kernels(steps, directions, layout, x.ndim - 1, precision, trace), ""
    except UnsupportedError as error:
        compiled, reason = None, explained(steps[0], error)
    if compiled:
        traces, outputs, ends = compiled
        runs = [Run((), tuple(final), ()) for final in ends]
        for at, traced in enumerate(traces if recording else ()):
            own = (each.chunk(len(traces), -1)[at] for each in outputs)
            runs[at] = Run(unflattened(own, traced.outputs, traced.signature.length), runs[at].final, [*traced.gates])
        return outputs[0], runs, ""
    plain = [_in_pytorch(*each, layout, recording) for each in zip(steps, directions, strict=True)]
    return (
        torch.cat([run.outputs[0] for run, _ in plain], -1),
        [run for run, _ in plain],
        reason and reason + plain[0][1],
    )
