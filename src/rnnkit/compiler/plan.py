"""Holds what is the same whenever one layer runs on batches of one size, so that each call has little left to do."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from torch import Tensor

from rnnkit.compiler import passes, schedule
from rnnkit.compiler.assemble import Weights, plan_threads
from rnnkit.compiler.geometry import concrete
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Size
from rnnkit.compiler.training import Training, training_of
from rnnkit.compiler.workspace import checkpoint_count
from rnnkit.kernels.launch import Program
from rnnkit.kernels.memory import allocator, empty, workspace
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import Target

# Up to here, packing the weights costs more than it gains.
_MAX_UNPACKED_POSITIONS = 32
_MAX_UNPACKED_STEPS = 4


class Buffer(NamedTuple):
    """A gradient that the backward pass writes, for the tensor at `position` in the plan's list."""

    position: int
    is_input: bool  # padding is not written
    is_set: bool  # every number is written, so it need not start at zero


class Backward(NamedTuple):
    """A backward program. Each direction's `slots` give, for each of its tensors, an index into `buffers` or None."""

    program: tuple[Program, int]
    training: Training
    buffers: list[Buffer]
    slots: list[list[int | None]]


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
        length: int,
        precision: Precision,
        target: Target,
        threads: int,
        size: Size,
    ) -> None:
        (batch, total, longest), directions = size, len(reverse)
        thread_plan = plan_threads(schedule.inference(graph), size, directions, precision, threads)
        few = precision == "float32" and total <= _MAX_UNPACKED_POSITIONS and longest <= _MAX_UNPACKED_STEPS
        weights: Weights = "unpacked" if few else precision
        self.setting = passes.Setting(graph, reverse, weights, thread_plan, length, target)
        self.resized = partial(plan_of, graph, reverse, stacked, length, precision, target, threads)
        self.graph, self.directions, self.total = graph, directions, total
        self.checkpoints = checkpoint_count(batch, total)
        each = len(graph.inputs) - 1 + len(graph.contexts) + len(graph.operands)
        self.first_state = 1 + directions * each
        # For each direction, the positions in the list of its inputs, contexts and parameters.
        self.own = [[0, *range(1 + at * each, 1 + (at + 1) * each)] for at in range(directions)]
        self.widths = [directions * concrete(output.size, length) for output in graph.outputs]
        self.stacked, leading = stacked, (directions, batch) if stacked else (batch,)
        self.states = [
            allocator((*leading, concrete(each.size, length))) for each in graph.states * (1 if stacked else directions)
        ]
        self.forward = cache(partial(passes.forward, self.setting))
        self._backward: dict[tuple[bool, ...], Backward] = {}

    def backward(self, needed: tuple[bool, ...]) -> Backward:
        """Return the backward pass that gives the gradients of the tensors flagged as `needed`."""
        return self._backward.get(needed) or self._backward.setdefault(needed, self._built(needed))

    def training(self, needed: tuple[bool, ...]) -> Training:
        if known := self._backward.get(needed):
            return known.training
        count = len(self.graph.inputs) + len(self.graph.contexts)
        return training_of(self.graph, tuple(any(needed[own[at]] for own in self.own) for at in range(count)))

    def _built(self, needed: tuple[bool, ...]) -> Backward:
        training, buffers, slots = self.training(needed), list[Buffer](), list[list[int | None]]()
        names = "input gradient", "context gradient", "operand"
        leaves = [
            (name, number) for name, sizes in zip(names, self.graph[:3], strict=True) for number in range(len(sizes))
        ]
        for own in self.own:
            slots.append([])
            for position, (name, number) in zip(own, leaves, strict=True):
                in_loop = (name, number) in training.written
                if name == "operand":
                    wanted, is_set = needed[position] and number in training.reached, number in training.covered
                else:
                    wanted = needed[position] or in_loop
                    is_set = name == "input gradient" and (in_loop or number in training.set_by_products)
                # Directions share the first input's gradient, unless their concurrent time loops write it.
                is_shared = position == 0 and len(slots) > 1 and not in_loop
                if wanted and not is_shared:
                    buffers.append(Buffer(position, name == "input gradient", is_set))
                slots[-1].append(None if not wanted else 0 if is_shared else len(buffers) - 1)
        flags = tuple(slot is not None for each in slots for slot in each)
        return Backward(passes.backward(self.setting, training, flags), training, buffers, slots)

    def tape(self, training: Training) -> Tensor:
        """Allocate, for each direction, the saved activations of all tokens and then the checkpoints."""
        stride = concrete(training.forward.strides["checkpoints"], self.setting.length)
        checkpoints = self.checkpoints * stride * bool(training.forward.checkpoints)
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


plan_of: Callable[..., Plan] = lru_cache(maxsize=1024)(Plan)
