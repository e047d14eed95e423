"""Trains a large state over long sequences span by span, so that saved activations take the memory of one span.

The forward pass keeps only the states between spans. The backward pass runs each span forward again, and then
backward. A span is a layout of its own over the caller's tensors, so nothing is sliced or joined.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler import engine
from rnnkit.compiler.checkpoints import SEGMENT
from rnnkit.compiler.geometry import concrete
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Layout, end_to_end
from rnnkit.compiler.plan import Plan, plan_of
from rnnkit.compiler.training import training_of
from rnnkit.kernels.calls import as_buffer, can_use_kernel, save, saved
from rnnkit.kernels.launch import threads
from rnnkit.kernels.memory import empty
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import host

SPAN = 4 * SEGMENT
LONG = 1024  # steps. A shorter sequence keeps its activations, and saves the time of a second forward pass


def are_worthwhile(graph: Graph, tensors: Sequence[Tensor], length: int) -> bool:
    """Tell whether training on long sequences would keep several times as much for its steps as for its checkpoints."""
    if not torch.is_grad_enabled() or not any(each.requires_grad for each in tensors):
        return False
    training = training_of(graph, tuple(each.requires_grad for each in tensors[: len(graph.inputs + graph.contexts)]))
    kept = SEGMENT * (training.tape_stride + training.deltas_stride)
    return training.forward.segmented and kept > 2 * concrete(training.forward.strides["checkpoints"], length)


def _spans(plan: Plan, layout: Layout) -> list[tuple[Plan, Layout]]:
    """List the spans in the order of the forward pass."""
    layouts = [layout.span(first, first + SPAN) for first in range(0, layout.longest, SPAN)]
    return [(plan.resized(each.size), each) for each in layouts[:: -1 if plan.setting.reverse[0] else 1]]


def _forward(
    plan: Plan, slots: Sequence[int], tensors: Sequence[Tensor], outputs: Sequence[Tensor], needed: tuple[bool, ...]
) -> tuple[Tensor, list[Tensor]]:
    """Run one span, from the states at the end of `tensors`. Returns its tape and its final states."""
    training, final = plan.training(needed), [allocate() for allocate in plan.states]
    tape = plan.tape(training)
    plan.launch(plan.forward(training), slots, tensors, outputs, (training, tape), (tensors[plan.first_state :], final))
    return tape, final


class InSpans(torch.autograd.Function):
    """Takes the tensors of `engine.Scan`, for one direction."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, layout: Layout, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = [empty(*tensors[0].shape[:-1], width).zero_() for width in plan.widths]
        states, starts = [*tensors[plan.first_state :]] or [allocate().zero_() for allocate in plan.states], []
        for own, span in _spans(plan, layout):
            starts += states
            given = *tensors[: plan.first_state], *states
            states = _forward(own, span.slots(), given, outputs, ctx.needs_input_grad[2:])[1]
        ctx.job = plan, layout, len(tensors)
        save(ctx, *tensors, *starts)
        ctx.set_materialize_grads(False)
        return *outputs, *states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (plan, layout, count), kept, needed = ctx.job, [*saved(ctx)], ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or not can_use_kernel(*(each for each in gradients if each is not None)):
            return None, None, *engine.backward_in_pytorch(plan, layout, kept[:count], gradients, needed)
        kept, first, states = list(map(as_buffer, kept)), plan.first_state, len(plan.states)
        of_outputs = [
            kept[0].new_zeros(*kept[0].shape[:-1], width) if given is None else as_buffer(given)
            for width, given in zip(plan.widths, gradients, strict=False)
        ]
        carried = gradients[len(of_outputs) :]
        totals: list[Tensor | None] = [None] * first
        for at, (own, span) in reversed(list(enumerate(_spans(plan, layout)))):
            tensors = [*kept[:first], *kept[count + at * states :][:states]]
            dense = end_to_end(span.lengths)  # the outputs are not needed again, so they go to a small scratch
            slots = span.address, *dense.slots()[1:]
            tape, _ = _forward(own, slots, tensors, [empty(span.total, width) for width in plan.widths], needed)
            found = engine.backward(own, span, tensors, tape, [*of_outputs, *carried], needed, totals)
            totals, carried = found[:first], tuple(found[first:])
            del tape  # so that the next span reuses its memory
        return None, None, *totals, *carried[: count - first]


def _share(tensors: Sequence[Tensor], direction: int, directions: int) -> Sequence[Tensor]:
    count = len(tensors) // directions
    return tensors[direction * count :][:count]


def run(
    graph: Graph, reverse: tuple[bool, ...], x: Tensor, own: Sequence[Tensor], initial: Sequence[Tensor],
    layout: Layout, precision: Precision, length: int,
) -> engine.Results:  # fmt: skip
    """Do what `engine.run` does, one direction at a time."""
    outputs, final = [], []
    for at, backwards in enumerate(reverse):
        plan = plan_of(graph, (backwards,), False, length, precision, host(), threads(), layout.size)
        given = [each for some in (own, initial) for each in _share(some, at, len(reverse))]
        results = InSpans.apply(plan, layout, *map(Tensor.contiguous, (x, *given)))
        outputs.append(results[: len(graph.outputs)])
        final += results[len(graph.outputs) :]
    return [torch.cat(each, -1) if each[1:] else each[0] for each in zip(*outputs, strict=True)], final
