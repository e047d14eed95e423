"""Runs a traced RNN cell over a batch under autograd: in compiled kernels, or in PyTorch for higher derivatives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler import passes, plain, schedule
from rnnkit.compiler.assemble import Weights, plan_threads
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Layout, Size
from rnnkit.compiler.training import Training, training_of
from rnnkit.kernels.calls import as_buffer, can_use_kernel, save, saved
from rnnkit.kernels.launch import Program, threads
from rnnkit.kernels.memory import allocator, empty, workspace
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import Target, host

# Up to here, packing the weights costs more than it gains.
_MAX_UNPACKED_POSITIONS = 32
_MAX_UNPACKED_STEPS = 4

Results = tuple[Sequence[Tensor], Sequence[Tensor]]


def autocast_precision() -> Precision:
    lowered = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16
    return "bfloat16" if lowered else "float32"


def without_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()


class Plan:
    """The compiled programs, thread split and allocators that run one recurrent layer on batches of one size.

    Its tensors come in one list: x; each direction's masks and parameters; the initial states, if they are given.
    """

    def __init__(
        self,
        graph: Graph,
        directions: int,
        stacked: bool,
        size: Size,
        precision: Precision,
        target: Target,
        threads: int,
    ) -> None:
        batch, total, longest = size
        thread_plan = plan_threads(schedule.inference(graph), size, directions, precision, threads)
        few = precision == "float32" and total <= _MAX_UNPACKED_POSITIONS and longest <= _MAX_UNPACKED_STEPS
        weights: Weights = "unpacked" if few else precision
        self.setting = passes.Setting(graph, (False, True)[:directions], weights, thread_plan, target)
        self.graph, self.directions, self.total = graph, directions, total
        self.each = len(graph.inputs) - 1 + len(graph.operands)  # the tensors of a direction
        self.first_state = 1 + directions * self.each
        self.widths = [directions * output.width for output in graph.outputs]
        self.stacked, leading = stacked, (directions, batch) if stacked else (batch,)
        self.states = [allocator((*leading, state.width)) for state in graph.states * (1 if stacked else directions)]

    @cached_property
    def training(self) -> Training:
        return training_of(self.graph)

    @cached_property
    def untaped(self) -> tuple[Program, int]:
        return passes.forward(self.setting, False)

    @cached_property
    def taped(self) -> tuple[Program, int]:
        return passes.forward(self.setting, True)

    def launch(
        self,
        compiled: tuple[Program, int],
        slots: Sequence[int],
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        tape: Tensor | None,
        states: tuple[Sequence[Tensor | None], Sequence[Tensor]],
        *more: int,
    ) -> None:
        """Run a compiled forward or backward pass. `slots` describe the batch; `states` are (initial, final)."""
        ends, count = [], len(self.graph.states)
        for direction in range(self.directions):
            ends.append(0 if tape is None else tape.data_ptr() + direction * tape.nbytes // 2)
            first, half = (0, direction) if self.stacked else (direction * count, 0)
            for each in (*states[0][first : first + count], *states[1][first : first + count]):
                ends.append(0 if each is None else each.data_ptr() + half * each.nbytes // 2)
        addresses = map(Tensor.data_ptr, (*outputs, *tensors[: self.first_state]))
        program, size = compiled
        address, _held = workspace(size)
        program(*slots, address, *addresses, *ends, *more)


_plan = lru_cache(maxsize=1024)(Plan)


def _is_transposed(tensor: Tensor) -> bool:
    """Tell whether a 3-D tensor is contiguous only with its first two axes, time and batch, swapped."""
    if tensor.is_contiguous() or tensor.ndim != 3:
        return False
    rows, _, width = tensor.shape
    return tensor.stride() == (width, rows * width, 1)


def _buffers(plan: Plan, tensors: Sequence[Tensor], contiguous: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Make a layer's tensors contiguous for the kernels. A transposed input is kept as it is if there are no masks."""
    x, *others = tensors
    stays = len(plan.graph.inputs) == 1 and _is_transposed(x) and can_use_kernel(x)
    return [x if stays else contiguous(x), *map(contiguous, others)]


def _forward(
    plan: Plan, layout: Layout, transposed: bool, tensors: Sequence[Tensor], tape: Tensor | None
) -> tuple[Tensor, ...]:
    *positions, _ = tensors[0].shape
    outputs = [allocator((*positions, width), transposed)() for width in plan.widths]
    if layout.padded:
        for each in outputs:
            each.zero_()
    final = [allocate() for allocate in plan.states]
    initial: Sequence[Tensor | None] = tensors[plan.first_state :] or [None] * len(final)
    slots = layout.slots(_is_transposed(tensors[0]), transposed)
    plan.launch(plan.untaped if tape is None else plan.taped, slots, tensors, outputs, tape, (initial, final))
    return *outputs, *final


def _backward(
    plan: Plan,
    layout: Layout,
    tensors: Sequence[Tensor],
    tape: Tensor,
    gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    graph, training, x = plan.graph, plan.training, tensors[0]
    transposed = all(each is not None and _is_transposed(each) for each in gradients[: len(plan.widths)])
    kept = len(plan.widths) if transposed else 0
    gradients = [*gradients[:kept], *(None if each is None else each.contiguous() for each in gradients[kept:])]
    of_outputs = [
        x.new_zeros(*x.shape[:-1], width) if given is None else given
        for width, given in zip(plan.widths, gradients, strict=False)
    ]
    of_initial = [allocate() for allocate in plan.states]
    deltas, visited = empty(plan.directions, plan.total, training.deltas_stride), empty(2 * plan.total)

    results: list[Tensor | None] = [None] * plan.first_state
    wanted, more = [needed[0]], [visited.data_ptr(), 0]
    if needed[0]:
        results[0] = result = allocator(tuple(x.shape), _is_transposed(x))()
        more[1] = (result if training.input_covered and not layout.padded else result.zero_()).data_ptr()
    for direction in range(plan.directions):
        more.append(deltas.data_ptr() + direction * deltas.nbytes // 2)
        for number, shape in enumerate(graph.operands):
            at = (direction + 1) * plan.each + 1 - len(graph.operands) + number
            wanted.append(needed[at] and number in training.reached)
            more.append(0)
            if wanted[-1]:
                results[at] = result = allocator(shape)()
                more[-1] = (result if number in training.tiled else result.zero_()).data_ptr()

    states = gradients[len(of_outputs) :], of_initial
    slots = layout.slots(_is_transposed(x), transposed)
    plan.launch(passes.backward(plan.setting, tuple(wanted)), slots, tensors, of_outputs, tape, states, *more)
    if results[0] is not None and (direct := training.gradients.input):
        columns = deltas.narrow(2, training.deltas[direct].offset, direct.width).sum(0)
        rows = results[0].transpose(0, 1) if _is_transposed(x) else results[0]
        rows.view(-1, direct.width).index_add_(0, visited.view(torch.int64), columns)
    return results + of_initial[: len(tensors) - plan.first_state]


def _in_pytorch(plan: Plan, layout: Layout, tensors: Sequence[Tensor]) -> list[Tensor]:
    (graph, reverse, *_), x = plan.setting, tensors[0]
    initial = tensors[plan.first_state :] or [allocate().zero_() for allocate in plan.states]
    masks, count = len(graph.inputs) - 1, len(graph.states)
    runs = []
    for direction, backwards in enumerate(reverse):
        own = tensors[1 + direction * plan.each :][: plan.each]
        states = [state[direction] for state in initial] if plan.stacked else initial[direction * count :][:count]
        step = plain.interpreted(graph, own[masks:])
        runs.append(plain.loop(step, [x, *own[:masks]], graph.per_sequence, states, layout, backwards))
    outputs, finals = zip(*runs, strict=True)
    final = map(torch.stack, zip(*finals, strict=True)) if plan.stacked else chain(*finals)
    return [*(torch.cat(each, -1) for each in zip(*outputs, strict=True)), *final]


class Scan(torch.autograd.Function):
    """The autograd function of a compiled recurrent layer. Its forward pass saves activations in one buffer."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Plan, Layout, bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        plan = job[0]
        tape = empty(plan.directions, plan.total, plan.training.tape_stride)
        ctx.job = job
        save(ctx, tape, *tensors)
        ctx.set_materialize_grads(False)
        return _forward(*job, tensors, tape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, layout, _ = ctx.job
        tape, *tensors = saved(ctx)
        needed = ctx.needs_input_grad[1:]
        given = [each for each in gradients if each is not None]
        if not torch.is_grad_enabled() and can_use_kernel(*given):
            buffers = _buffers(plan, tensors, as_buffer)
            return None, *_backward(plan, layout, buffers, as_buffer(tape), gradients, needed)
        # The gradient must itself be differentiable, or batched: run the step again in PyTorch and ask autograd.
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast():
            tensors = [each.view_as(each) for each in tensors]  # one tensor may stand in two places
            results = zip(_in_pytorch(plan, layout, tensors), gradients, strict=True)
            pairs = [(result, each) for result, each in results if each is not None and result.requires_grad]
            sources = [each for each, wanted in zip(tensors, needed, strict=True) if wanted]
            ends, seeds = [result for result, _ in pairs], [each for _, each in pairs]
            found = iter(torch.autograd.grad(ends, sources, seeds, create_graph=differentiable, allow_unused=True))
        return None, *(next(found) if wanted else None for wanted in needed)


# Scan.apply first looks for torch.func's wrappers, which `can_use_kernel` has ruled out.
_apply = super(torch.autograd.Function, Scan).apply


def run(
    graph: Graph,
    directions: int,
    x: Tensor,
    own: Sequence[Tensor],
    initial: Sequence[Tensor],
    layout: Layout,
    precision: Precision,
    stacked: bool,
    transposed: bool = False,
) -> Results:
    """Run one compiled recurrent layer, in one or two directions, over a non-empty batch of float32 CPU tensors.

    `own` has each direction's masks and then its parameters. States are a (batch, size) tensor for each direction and
    state or, if `stacked`, a (directions, batch, size) tensor for each state; `initial` may be empty, for zeros.
    Returns the outputs, with the directions side by side, and the final states. If `transposed`, the batch is padded,
    and the outputs have their time and batch axes swapped in memory. All tensors must pass `can_use_kernel`.
    """
    plan = _plan(graph, directions, stacked, layout.size, precision, host(), threads())
    tensors = _buffers(plan, (x, *own, *initial), Tensor.contiguous)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        results = _apply((plan, layout, transposed), *tensors)
    else:
        results = _forward(plan, layout, transposed, tensors, None)
    return results[: len(graph.outputs)], results[len(graph.outputs) :]
