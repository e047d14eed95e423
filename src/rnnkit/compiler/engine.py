"""Runs a traced step over a batch, under autograd: compiled where the kernels apply, and in PyTorch elsewhere."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler import passes, plain, schedule
from rnnkit.compiler.assemble import choose_split
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Layout
from rnnkit.kernels.calls import readable
from rnnkit.kernels.memory import scratch
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import host, use

_FEW_POSITIONS = 4  # up to here, packing the weights costs more than it gains

Results = tuple[Sequence[Tensor], Sequence[Tensor]]


def autocast_precision() -> Precision:
    lowered = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16
    return "bfloat16" if lowered else "float32"


def without_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()


class _Job(NamedTuple):
    """A scan's tensors come in one list: x; each direction's masks and operands; the initial states, if given."""

    setting: passes.Setting
    layout: Layout

    @property
    def each(self) -> int:
        """How many tensors a direction has."""
        return len(self.setting.graph.inputs) - 1 + len(self.setting.graph.operands)

    @property
    def first_state(self) -> int:
        return 1 + len(self.setting.reverse) * self.each

    def new_states(self, like: Tensor) -> list[Tensor]:
        directions = len(self.setting.reverse)
        return [like.new_empty(directions, self.layout.batch, state.width) for state in self.setting.graph.states]

    def addresses(
        self,
        room: Tensor,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        tape: Tensor | None,
        initial: Sequence[Tensor | None],
        final: Sequence[Tensor],
    ) -> list[int]:
        """What the programs of both passes start with."""
        layout, directions = self.layout, len(self.setting.reverse)
        table = [layout.address, layout.batch, layout.total, room.data_ptr(), tensors[0].data_ptr()]
        table += [each.data_ptr() for each in (*outputs, *tensors[1 : self.first_state])]
        stacked = [tape, *(initial or [None] * len(final)), *final]
        first = [0 if each is None else each.data_ptr() for each in stacked]
        table += first
        if directions == 2:
            table += [0 if each is None else at + 2 * each.numel() for at, each in zip(first, stacked, strict=True)]
        return table


def _forward(job: _Job, tensors: Sequence[Tensor], tape: Tensor | None) -> tuple[Tensor, ...]:
    x, directions = tensors[0], len(job.setting.reverse)
    allocate = x.new_zeros if job.layout.padded else x.new_empty
    outputs = [allocate(*x.shape[:-1], directions * output.width) for output in job.setting.graph.outputs]
    final = job.new_states(x)
    program, size = passes.forward(job.setting, tape is not None)
    room = scratch(size)
    program(*job.addresses(room, tensors, outputs, tape, tensors[job.first_state :], final))
    return *outputs, *final


def _backward(
    job: _Job, tensors: Sequence[Tensor], tape: Tensor, gradients: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    (graph, reverse, *_), layout, x = job.setting, job.layout, tensors[0]
    training, directions, masks = schedule.training(graph), len(reverse), len(graph.inputs) - 1
    gradients = [None if each is None else each.contiguous() for each in gradients]
    of_outputs = [
        x.new_zeros(*x.shape[:-1], directions * output.width) if given is None else given
        for output, given in zip(graph.outputs, gradients, strict=False)
    ]
    of_initial = job.new_states(x)
    deltas = scratch(directions * layout.total * training.deltas_stride)
    visited = x.new_empty(layout.total, dtype=torch.int64)

    results: list[Tensor | None] = [None] * job.first_state
    wanted = [needed[0]]
    if needed[0]:
        results[0] = torch.empty_like(x) if training.input_covered and not layout.padded else torch.zeros_like(x)
    more = [visited.data_ptr(), 0 if results[0] is None else results[0].data_ptr()]
    for direction in range(directions):
        more.append(deltas.data_ptr() + direction * 2 * deltas.numel())
        for number in range(len(graph.operands)):
            at = 1 + direction * job.each + masks + number
            wanted.append(needed[at] and number in training.reached)
            more.append(0)
            if wanted[-1]:
                results[at] = result = (torch.empty_like if number in training.tiled else torch.zeros_like)(tensors[at])
                more[-1] = result.data_ptr()

    program, size = passes.backward(job.setting, tuple(wanted))
    room = scratch(size)
    program(*job.addresses(room, tensors, of_outputs, tape, gradients[len(graph.outputs) :], of_initial), *more)
    if results[0] is not None and (direct := training.gradients.input):
        columns = deltas.view(directions, layout.total, -1).narrow(2, training.deltas[direct].offset, direct.width)
        results[0].view(-1, direct.width).index_add_(0, visited, columns.sum(0))
    return results + of_initial[: len(tensors) - job.first_state]


def _in_pytorch(job: _Job, tensors: Sequence[Tensor]) -> list[Tensor]:
    (graph, reverse, *_), x = job.setting, tensors[0]
    initial = tensors[job.first_state :] or [state.zero_() for state in job.new_states(x)]
    masks = len(graph.inputs) - 1
    runs = []
    for direction, backwards in enumerate(reverse):
        own = tensors[1 + direction * job.each :][: job.each]
        step, states = plain.interpreted(graph, own[masks:]), [state[direction] for state in initial]
        runs.append(plain.loop(step, [x, *own[:masks]], graph.per_sequence, states, job.layout, backwards))
    outputs, final = (zip(*each, strict=True) for each in zip(*runs, strict=True))
    return [torch.cat(each, -1) for each in outputs] + [torch.stack(each) for each in final]


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        stride = schedule.training(job.setting.graph).tape_stride
        tape = scratch(len(job.setting.reverse) * job.layout.total * stride)
        ctx.job = job
        ctx.save_for_backward(tape, *tensors)
        ctx.set_materialize_grads(False)
        return _forward(job, tensors, tape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *tensors = ctx.saved_tensors
        needed = ctx.needs_input_grad[1:]
        given = [each for each in gradients if each is not None]
        if not torch.is_grad_enabled() and readable(tape, *tensors, *given):
            with use(ctx.job.setting.target):
                return None, *_backward(ctx.job, [each.contiguous() for each in tensors], tape, gradients, needed)
        # The gradient must itself be differentiable, or batched: run the step again in PyTorch and ask autograd.
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast():
            tensors = [each.view_as(each) for each in tensors]  # one tensor may stand in two places
            results = zip(_in_pytorch(ctx.job, tensors), gradients, strict=True)
            pairs = [(result, each) for result, each in results if each is not None and result.requires_grad]
            sources = [each for each, wanted in zip(tensors, needed, strict=True) if wanted]
            ends, seeds = [result for result, _ in pairs], [each for _, each in pairs]
            found = iter(torch.autograd.grad(ends, sources, seeds, create_graph=differentiable, allow_unused=True))
        return None, *(next(found) if wanted else None for wanted in needed)


def run(
    graph: Graph,
    directions: int,
    x: Tensor,
    own: Sequence[Tensor],
    initial: Sequence[Tensor],
    layout: Layout,
    precision: Precision,
) -> Results:
    """Run one or two directions of a graph over a batch with at least one position. The tensors are `readable`.

    `own` has each direction's masks and then its operands. `initial` is empty for zeros, or has a (directions, batch,
    size) tensor for each state. Gives the outputs, with the directions side by side, and the final states.
    """
    split = choose_split(schedule.inference(graph), layout, directions, precision)
    unpacked = precision == "float32" and layout.total <= _FEW_POSITIONS
    job = _Job(
        passes.Setting(graph, (False, True)[:directions], "unpacked" if unpacked else precision, split, host()), layout
    )
    tensors = [each.contiguous() for each in (x, *own, *initial)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        results = Scan.apply(job, *tensors)
    else:
        results = _forward(job, tensors, None)
    return results[: len(graph.outputs)], results[len(graph.outputs) :]
