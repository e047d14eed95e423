"""Divides an RNN's batch among threads, and assembles the kernel calls of a forward or backward pass into a program."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Literal, NamedTuple

from rnnkit.compiler.driver import State, drive
from rnnkit.compiler.emit import run_chunk
from rnnkit.compiler.geometry import concrete
from rnnkit.compiler.layout import Size
from rnnkit.compiler.stages import Array, Schedule
from rnnkit.compiler.workspace import block_size, chunk_capacity, own_areas, second_buffer
from rnnkit.kernels import packing, products, work_sharing
from rnnkit.kernels.kernel import Call
from rnnkit.kernels.launch import Program, slot
from rnnkit.kernels.memory import Arena
from rnnkit.kernels.precision import VALUES_IN_WORD, Precision

Arrays = dict[Array, tuple[int, int]]  # an address and a stride, which for an unpacked weight is its matrix's
Weights = Precision | Literal["unpacked"]

# Every program is run with these first: the four of `Layout.slots`, and the address of its workspace.
INPUT_LAYOUT, OUTPUT_LAYOUT, BATCH, TOTAL, WORKSPACE = map(slot, range(5))

_MIN_THREAD_WORK = 400_000  # the minimum number of multiply-adds per thread
_READ_COST = 4  # a weight that is read for few rows costs as much as this many multiply-adds
_OPERATION_COST = 3  # and an elementwise operation as much as this many
_MIN_WORKER_WORK = 30_000  # the minimum number of multiply-adds per worker thread in one matmul
_CACHED_WORDS = 150_000  # weights that a core can be expected to keep in its own cache
_STREAMING_ROWS = 12  # rows that keep a core busy while larger weights stream past it


class ThreadPlan(NamedTuple):
    """How one direction of an RNN layer is parallelised: `groups` of sequences, each run by `workers` threads."""

    groups: int
    workers: int
    parallel: bool  # whether the directions run side by side
    block: int  # the most sequences that a group runs together

    @property
    def threads(self) -> int:
        return self.groups * self.workers


def plan_threads(schedule: Schedule, size: Size, directions: int, precision: Precision, threads: int) -> ThreadPlan:
    """Choose how many threads an RNN layer's work justifies, and divide them among sequences, then within matmuls."""
    batch, total, longest = size
    in_word = VALUES_IN_WORD[precision]
    cost = schedule.size / in_word + _OPERATION_COST * schedule.operations
    available = min(threads, int(directions * cost * max(total, _READ_COST * longest) / _MIN_THREAD_WORK))
    each = max(1, available // directions)
    streaming = schedule.recurrent_size > _CACHED_WORDS * in_word
    groups = max(1, min(each, batch // _STREAMING_ROWS if streaming else batch))
    return ThreadPlan(groups, each // groups if schedule.size else 1, available > 1, block_size(schedule, longest))


def weight_words(schedule: Schedule, precision: Precision) -> tuple[dict[Array, int], int]:
    """Lay out a cell's packed weight matrices in one buffer. Return their offsets and its size, in 32-bit words."""
    arena = Arena()
    sizes = {array: packing.packed_size(each[1], each[2], precision) for array, each in schedule.weights.items()}
    return {array: arena.take(size) for array, size in sizes.items()}, arena.size


def bind_operands(
    schedule: Schedule, operands: Sequence[int], weights: Weights, packed: int, parts: int
) -> tuple[Arrays, list[list[Call]]]:
    """Return the address and stride of each of a cell's parameters, and `parts` tasks that pack its weight matrices."""
    arrays: Arrays = {("parameter", number): (address, 0) for number, address in enumerate(operands)}
    tasks: list[list[Call]] = [[] for _ in range(parts)]
    starts = {} if weights == "unpacked" else weight_words(schedule, weights)[0]
    for array, (weight, depth, columns) in schedule.weights.items():
        matrix, stride = operands[weight.operand] + 4 * weight.start, weight.stride
        arrays[array] = matrix, stride
        if weights != "unpacked":
            address = packed + 4 * starts[array]
            arrays[array] = address, 0
            packer = (packing.pack if weight.backward else packing.pack_transposed)(precision=weights)
            source = (matrix, stride, None) if weight.backward else (matrix, stride)
            for part, task in enumerate(tasks):
                task.append(packer.call(part, parts, address, *source, depth, columns))
    return arrays, tasks


def _states(
    schedule: Schedule, arrays: Arrays, areas: Mapping[tuple[str, int], tuple[int, int]], workspace: int, length: int
) -> Iterator[int]:
    """Encode, for the driver, where each state lies."""
    for work in schedule.passes:
        for number in work.states:
            size, (start, stride) = concrete(schedule.sizes[number], length), areas["state", number]
            ends = arrays["initial", number][0], arrays["final", number][0]
            second, tile = concrete(second_buffer(schedule, number), length), work.layouts.get(("state", number))
            yield from State(*ends, size, workspace + 4 * start, stride, second, *tile or (size, size))


class Assembly:
    """A builder for a `Program` of kernel calls, which also allocates its run-time arguments and scratch memory."""

    def __init__(self) -> None:
        self.phases: list[list[list[Call]]] = []
        self._arena = Arena()
        self._slots: Iterator[int] = map(slot, count(5))

    def slots(self, number: int) -> list[int]:
        """Reserve the program's next `number` run-time arguments, and return placeholders to use in kernel calls."""
        return [next(self._slots) for _ in range(number)]

    def workspace(self, size: int) -> int:
        """Reserve `size` floats of the program's scratch memory, and return a placeholder for their address."""
        return WORKSPACE + 4 * self._arena.take(size)

    def phase(self, tasks: list[list[Call]], parallel: bool) -> None:
        if any(tasks):
            self.phases.append(tasks if parallel else [[call for task in tasks for call in task]])

    def with_operands(
        self,
        schedule: Schedule,
        operands: Sequence[Sequence[int]],
        weights: Weights,
        thread_plan: ThreadPlan,
        beside: Sequence[list[Call]] = (),
    ) -> list[Arrays]:
        """Add the calls that pack each RNN direction's weights, and return where its parameters will then be."""
        size = 0 if weights == "unpacked" else weight_words(schedule, weights)[1]
        parts, parallel = thread_plan.threads, thread_plan.parallel
        bound = [bind_operands(schedule, each, weights, self.workspace(size), parts) for each in operands]
        own = [task for _, tasks in bound for task in tasks]
        self.phase([task + other for task, other in zip(own, beside, strict=True)] if beside else own, parallel)
        return [arrays for arrays, _ in bound]

    def multiplier(self, weights: Weights, depth: int, backward: bool) -> tuple[int, int]:
        """Return the address of the matmul kernel for this format of weights, and its scratch floats per thread."""
        if weights == "unpacked":
            return products.multiply_unpacked(transposed=not backward).address, 0
        return products.multiply(precision=weights).address, products.multiply_workspace_size(depth, weights)

    def scan(
        self,
        schedule: Schedule,
        directions: Sequence[Mapping[Array, tuple[int, int]]],
        descending: Sequence[bool],
        weights: Weights,
        thread_plan: ThreadPlan,
        length: int = 0,
        visited: int = 0,
        inner: bool = False,
    ) -> None:
        """Add the kernel calls that run a recurrent layer over all time steps, for each direction and thread.

        The "sums" array, if any, has a row per group of sequences. An `inner` layer's input has the output's layout.
        `length` is the size of the free axis.
        """
        layouts = OUTPUT_LAYOUT if inner else INPUT_LAYOUT, OUTPUT_LAYOUT
        depth = max((depth for _, depth, _ in schedule.weights.values()), default=0)
        backward = any(weight.backward for weight, _, _ in schedule.weights.values())
        multiply, multiply_workspace = self.multiplier(weights, depth, backward)
        min_work = _MIN_WORKER_WORK * (1 if weights == "unpacked" else VALUES_IN_WORD[weights])
        groups, workers, parallel, block = thread_plan
        areas, size = own_areas(schedule, block, length)
        preparations: list[Call] = []
        tasks: list[list[Call]] = []
        for number, (arrays, down) in enumerate(zip(directions, descending, strict=True)):
            for group in range(groups):
                own = dict(arrays)
                sums, stride = own.get(("sums", 0), (0, 0))
                own["sums", 0] = sums + 4 * stride * group, stride
                workspace, work_queue = self.workspace(size), self.workspace(work_sharing.queue_size(workers))
                inner_call = run_chunk(schedule=schedule).call(
                    0, down, block, length, workspace, multiply, self.workspace(multiply_workspace * workers),
                    work_queue, workers, min_work, further=[word for each in schedule.arrays for word in own[each]],
                )  # fmt: skip
                call = drive().call(
                    group, groups, *layouts, BATCH, TOTAL, down, block, chunk_capacity(schedule), schedule.segmented,
                    0 if number else visited, own["sums", 0][0], stride // 3 * (("sums", 0) in schedule.arrays),
                    schedule.states, further=[*_states(schedule, own, areas, workspace, length), *inner_call],
                )  # fmt: skip
                tasks.append([call])
                if workers > 1:
                    preparations.append(work_sharing.prepare().call(work_queue, workers))
                    tasks[-1].append(work_sharing.dismiss().call(work_queue, workers))
                    tasks += [[work_sharing.assist().call(work_queue, worker)] for worker in range(1, workers)]
        self.phase([preparations], parallel=False)
        self.phase(tasks, parallel)

    def finish(self) -> tuple[Program, int]:
        """Return the finished program of kernel calls, and the number of scratch floats that it must be given."""
        return Program(*self.phases), self._arena.size
