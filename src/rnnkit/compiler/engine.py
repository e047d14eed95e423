"""Runs a traced RNN cell over a batch under autograd: in compiled kernels, or in PyTorch for higher derivatives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler import plain
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.interpreter import interpreted
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.plan import Plan, plan_of
from rnnkit.compiler.training import Training
from rnnkit.kernels.calls import as_buffer, can_use_kernel, save, saved
from rnnkit.kernels.launch import threads
from rnnkit.kernels.memory import allocator, empty
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import host

Results = tuple[Sequence[Tensor], Sequence[Tensor]]


_requires_grad = attrgetter("requires_grad")


def autocast_precision() -> Precision:
    lowered = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16
    return "bfloat16" if lowered else "float32"


def without_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()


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


def forward(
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


def backward(
    plan: Plan,
    layout: Layout,
    tensors: Sequence[Tensor],
    tape: Tensor,
    gradients: Sequence[Tensor | None],
    needed: tuple[bool, ...],
    totals: Sequence[Tensor | None] = (),
) -> list[Tensor | None]:
    """Run the backward kernels. `totals` has the gradients so far, from other time steps, of all but the states."""
    (program, training, buffers, slots), x = plan.backward(needed), tensors[0]
    kept, x_transposed = len(plan.widths), _is_transposed(x)
    transposed = kept > 0 and all(each is not None and _is_transposed(each) for each in gradients[:kept])
    gradients = [
        each if each is None or (transposed and at < kept) else each.contiguous() for at, each in enumerate(gradients)
    ]
    of_outputs = [
        x.new_zeros(*x.shape[:-1], width) if given is None else given
        for width, given in zip(plan.widths, gradients, strict=False)
    ]
    of_initial = [allocate() for allocate in plan.states]
    deltas, visited = empty(plan.directions, plan.total, training.deltas_stride), empty(2 * plan.total)
    written = []
    for position, is_input, is_set in buffers:
        if is_input and totals and (total := totals[position]) is not None:  # each step has rows of its own
            written.append(total)
            continue
        result = allocator(tuple(tensors[position].shape), x_transposed and not position)()
        written.append(result if is_set and not (is_input and layout.padded) else result.zero_())
    more = [visited.data_ptr()]
    for direction, own in enumerate(slots):
        more.append(deltas.data_ptr() + direction * deltas.nbytes // 2)
        more += [0 if each is None else written[each].data_ptr() for each in own]
    states = gradients[len(of_outputs) :], of_initial
    plan.launch(program, layout.slots(x_transposed, transposed), tensors, of_outputs, (training, tape), states, *more)

    results: list[Tensor | None] = [*totals] or [None] * plan.first_state
    for (position, _, _), result in zip(buffers, written, strict=True):
        earlier = results[position]
        results[position] = result if earlier is None or earlier is result else earlier.add_(result)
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


def backward_in_pytorch(
    plan: Plan, layout: Layout, tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Run the steps again in PyTorch and ask autograd, for a gradient that must be differentiable or batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast():
        tensors = [each.view_as(each) for each in tensors]  # one tensor may stand in two places
        results = zip(_in_pytorch(plan, layout, tensors), gradients, strict=True)
        pairs = [(result, each) for result, each in results if each is not None and result.requires_grad]
        sources = [each for each, wanted in zip(tensors, needed, strict=True) if wanted]
        ends, seeds = [result for result, _ in pairs], [each for _, each in pairs]
        found = iter(torch.autograd.grad(ends, sources, seeds, create_graph=differentiable, allow_unused=True))
    return [next(found) if wanted else None for wanted in needed]


class Scan(torch.autograd.Function):
    """The autograd function of a compiled recurrent layer. Its forward pass saves activations in one buffer."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Plan, Layout, bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        training = job[0].training(ctx.needs_input_grad[1:])
        tape = job[0].tape(training)
        ctx.job = job
        save(ctx, tape, *tensors)
        ctx.set_materialize_grads(False)
        return forward(*job, tensors, (training, tape))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, layout, _ = ctx.job
        tape, *tensors = saved(ctx)
        needed = ctx.needs_input_grad[1:]
        given = [each for each in gradients if each is not None]
        if not torch.is_grad_enabled() and ((fit := can_use_kernel(tape, *tensors, *given)) or can_use_kernel(*given)):
            contiguous = Tensor.contiguous if fit else as_buffer
            return None, *backward(
                plan, layout, _buffers(plan, tensors, contiguous), contiguous(tape), gradients, needed
            )
        return None, *backward_in_pytorch(plan, layout, tensors, gradients, needed)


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
    plan = plan_of(graph, reverse, stacked, length, precision, host(), threads(), layout.size)
    tensors = _buffers(plan, (x, *own, *initial), Tensor.contiguous)
    if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
        results = _apply((plan, layout, transposed), *tensors)
    else:
        results = forward(plan, layout, transposed, tensors, None)
    return results[: len(graph.outputs)], results[len(graph.outputs) :]
