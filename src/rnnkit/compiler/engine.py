"""Runs a traced RNN cell over a batch under autograd: in compiled kernels, or in PyTorch for higher derivatives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler import passes, plain, schedule
from rnnkit.compiler.assemble import Weights, plan_threads
from rnnkit.compiler.geometry import concrete
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.interpreter import interpreted
from rnnkit.compiler.layout import Layout, Size
from rnnkit.compiler.training import Training, training_of
from rnnkit.compiler.workspace import checkpoint_count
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

    Its tensors come in one list: the first input; each direction's other inputs, contexts and parameters; the initial
    states, if they are given.
    """

    def __init__(
        self,
        graph: Graph,
        reverse: tuple[bool, ...],
        stacked: bool,
        size: Size,
        length: int,
        precision: Precision,
        target: Target,
        threads: int,
    ) -> None:
        (batch, total, longest), directions = size, len(reverse)
        thread_plan = plan_threads(schedule.inference(graph), size, directions, precision, threads)
        few = precision == "float32" and total <= _MAX_UNPACKED_POSITIONS and longest <= _MAX_UNPACKED_STEPS
        weights: Weights = "unpacked" if few else precision
        self.setting = passes.Setting(graph, reverse, weights, thread_plan, length, target)
        self.graph, self.directions, self.total = graph, directions, total
        self.checkpoints = checkpoint_count(batch, total)
        each = len(graph.inputs) - 1 + len(graph.contexts) + len(graph.operands)
        self.first_state = 1 + directions * each
        # For each direction, the positions in the list of its inputs, contexts and parameters.
        self.own = [[0, *range(1 + at * each, 1 + (at + 1) * each)] for at in range(directions)]
        self.widths = [directions * concrete(output.size, length) for output in graph.outputs]
        self.stacked, leading = stacked, (directions, batch) if stacked else (batch,)
        self.states = [allocator((*leading, state.size)) for state in graph.states * (1 if stacked else directions)]
        self.forward = cache(partial(passes.forward, self.setting))
        self.training = cache(self._training)

    def _training(self, needed: tuple[bool, ...]) -> Training:
        """Return the schedules that give the gradients of the tensors flagged as `needed`."""
        count = len(self.graph.inputs) + len(self.graph.contexts)
        return training_of(self.graph, tuple(any(needed[own[at]] for own in self.own) for at in range(count)))

    def tape(self, training: Training) -> Tensor:
        """Allocate, for each direction, the saved activations of all tokens and then the checkpoints."""
        checkpoints = self.checkpoints * training.forward.strides["checkpoints"] * bool(training.forward.checkpoints)
        return empty(self.directions, self.total * training.tape_stride + checkpoints)

    def launch(
        self,
        compiled: tuple[Program, int],
        slots: Sequence[int],
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        taping: tuple[Training, Tensor] | None,
        states: tuple[Sequence[Tensor | None], Sequence[Tensor]],
        *more: int,
    ) -> None:
        """Run a compiled forward or backward pass. `slots` describe the batch; `states` are (initial, final)."""
        ends, count = [], len(self.graph.states)
        for direction in range(self.directions):
            tape = taping[1].data_ptr() + direction * taping[1].nbytes // 2 if taping else 0
            ends += [tape, tape + 4 * self.total * taping[0].tape_stride if taping else 0]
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
    """Make a layer's tensors contiguous for the kernels. A transposed input is kept as it is if it is the only one."""
    x, *others = tensors
    stays = len(plan.graph.inputs) == 1 and _is_transposed(x) and can_use_kernel(x)
    return [x if stays else contiguous(x), *map(contiguous, others)]


def _forward(
    plan: Plan, layout: Layout, transposed: bool, tensors: Sequence[Tensor], taping: tuple[Training, Tensor] | None
) -> tuple[Tensor, ...]:
    *positions, _ = tensors[0].shape
    outputs = [allocator((*positions, width), transposed)() for width in plan.widths]
    if layout.padded:
        for each in outputs:
            each.zero_()
    final = [allocate() for allocate in plan.states]
    initial: Sequence[Tensor | None] = tensors[plan.first_state :] or [None] * len(final)
    slots = layout.slots(_is_transposed(tensors[0]), transposed)
    plan.launch(plan.forward(taping and taping[0]), slots, tensors, outputs, taping, (initial, final))
    return *outputs, *final


def _backward(
    plan: Plan,
    layout: Layout,
    tensors: Sequence[Tensor],
    tape: Tensor,
    gradients: Sequence[Tensor | None],
    needed: tuple[bool, ...],
) -> list[Tensor | None]:
    graph, training, x = plan.graph, plan.training(needed), tensors[0]
    transposed = bool(plan.widths) and all(
        each is not None and _is_transposed(each) for each in gradients[: len(plan.widths)]
    )
    kept = len(plan.widths) if transposed else 0
    gradients = [*gradients[:kept], *(None if each is None else each.contiguous() for each in gradients[kept:])]
    of_outputs = [
        x.new_zeros(*x.shape[:-1], width) if given is None else given
        for width, given in zip(plan.widths, gradients, strict=False)
    ]
    of_initial = [allocate() for allocate in plan.states]
    deltas, visited = empty(plan.directions, plan.total, training.deltas_stride), empty(2 * plan.total)

    def of_input(number: int, like: Tensor) -> Tensor:
        result = allocator(tuple(like.shape), _is_transposed(like))()
        complete = number in training.set_by_products or ("input gradient", number) in training.written
        return result if complete and not layout.padded else result.zero_()

    results: list[Tensor | None] = [None] * plan.first_state
    results[0] = shared = of_input(0, x) if needed[0] else None
    # The time loops of two directions run side by side, so they cannot write to one gradient.
    second = (
        of_input(0, x) if needed[0] and plan.directions == 2 and ("input gradient", 0) in training.written else None
    )
    wanted, more = [], [visited.data_ptr(), 0 if shared is None else shared.data_ptr()]
    for direction, own in enumerate(plan.own):
        more.append(deltas.data_ptr() + direction * deltas.nbytes // 2)
        positions = iter(own)
        for kind, sizes in zip(("input", "context", "operand"), graph[:3], strict=True):
            for number, at in zip(range(len(sizes)), positions, strict=False):
                result = None
                if not at:
                    result = second if direction and second is not None else shared
                elif kind == "operand":
                    if needed[at] and number in training.reached:
                        results[at] = result = allocator(tuple(tensors[at].shape))()
                        result = result if number in training.covered else result.zero_()
                elif needed[at] or (f"{kind} gradient", number) in training.written:
                    like = tensors[at]
                    results[at] = result = of_input(number, like) if kind == "input" else empty(*like.shape).zero_()
                wanted.append(result is not None)
                more.append(0 if result is None else result.data_ptr())

    states = gradients[len(of_outputs) :], of_initial
    slots = layout.slots(_is_transposed(x), transposed)
    program = passes.backward(plan.setting, training, tuple(wanted))
    plan.launch(program, slots, tensors, of_outputs, (training, tape), states, *more)
    if shared is not None and second is not None:
        shared += second
    return results + of_initial[: len(tensors) - plan.first_state]


def _in_pytorch(plan: Plan, layout: Layout, tensors: Sequence[Tensor]) -> list[Tensor]:
    graph, count = plan.graph, len(plan.graph.states)
    initial = tensors[plan.first_state :] or [allocate().zero_() for allocate in plan.states]
    runs = []
    for direction, backwards in enumerate(plan.setting.reverse):
        own = (tensors[at] for at in plan.own[direction])
        inputs, contexts, operands = (list(islice(own, len(sizes))) for sizes in graph[:3])
        states = [state[direction] for state in initial] if plan.stacked else initial[direction * count :][:count]
        step = interpreted(graph, operands, plan.setting.length)
        runs.append(plain.loop(step, inputs, contexts, states, layout, inputs[0].shape[:-1], backwards))
    outputs, finals = zip(*runs, strict=True)
    final = map(torch.stack, zip(*finals, strict=True)) if plan.stacked else chain(*finals)
    return [*(torch.cat(each, -1) for each in zip(*outputs, strict=True)), *final]


class Scan(torch.autograd.Function):
    """The autograd function of a compiled recurrent layer. Its forward pass saves activations in one buffer."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Plan, Layout, bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        training = job[0].training(ctx.needs_input_grad[1:])
        tape = job[0].tape(training)
        ctx.job = job
        save(ctx, tape, *tensors)
        ctx.set_materialize_grads(False)
        return _forward(*job, tensors, (training, tape))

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
    reverse: tuple[bool, ...],
    x: Tensor,
    own: Sequence[Tensor],
    initial: Sequence[Tensor],
    layout: Layout,
    precision: Precision,
    stacked: bool = False,
    transposed: bool = False,
    length: int = 0,
) -> Results:
    """Run a lowered graph, in each direction that `reverse` lists, over a non-empty batch of float32 CPU tensors.

    `x` is the first input, and `own` has each direction's other inputs, contexts and parameters. All but the parameters
    have flat rows. States are a (batch, size) tensor for each direction and state or, if `stacked`, a (directions,
    batch, size) tensor for each state; `initial` may be empty, for zeros. Returns the outputs, with the directions side
    by side, and the final states. If `transposed`, the batch is padded, and the outputs have their time and batch axes
    swapped in memory. `length` is the size of the free axis. All tensors must pass `can_use_kernel`.
    """
    plan = _plan(graph, reverse, stacked, layout.size, length, precision, host(), threads())
    tensors = _buffers(plan, (x, *own, *initial), Tensor.contiguous)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        results = _apply((plan, layout, transposed), *tensors)
    else:
        results = _forward(plan, layout, transposed, tensors, None)
    return results[: len(graph.outputs)], results[len(graph.outputs) :]
