"""Decides how a batch is shared among threads, and puts the calls of a pass together into one program."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Literal, NamedTuple

from rnnkit.compiler.emit import room_to_scan, scan
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Size
from rnnkit.compiler.schedule import Array, Schedule
from rnnkit.kernels import packing, products, team
from rnnkit.kernels.kernel import Call
from rnnkit.kernels.launch import Program, slot
from rnnkit.kernels.memory import Arena
from rnnkit.kernels.precision import VALUES_IN_WORD, Precision

Arrays = dict[Array, tuple[int, int]]  # an address and a stride, which for an unpacked weight is its matrix's
Weights = Precision | Literal["unpacked"]

# Every program is run with these first: the four of `Layout.slots`, and the address of its room.
INPUT_LAYOUT, OUTPUT_LAYOUT, BATCH, TOTAL, ROOM = map(slot, range(5))

_THREAD_WORK = 400_000  # multiply-adds that repay waking a thread
_READ_COST = 4  # a weight that is read for few rows costs as much as this many multiply-adds
_MEMBER_WORK = 30_000  # multiply-adds in one product that repay handing them to another member of a team
_CACHED_WORDS = 150_000  # weights that a core can be expected to keep in its own cache
_STREAMING_ROWS = 12  # rows that keep a core busy while larger weights stream past it


class Split(NamedTuple):
    """The threads of one direction: `groups` of sequences, each worked on by a team of `members`."""

    groups: int
    members: int
    parallel: bool  # whether the directions run side by side

    @property
    def threads(self) -> int:
        return self.groups * self.members


def choose_split(schedule: Schedule, size: Size, directions: int, precision: Precision, threads: int) -> Split:
    batch, total, longest = size
    in_word = VALUES_IN_WORD[precision]
    cost = schedule.size / in_word + 64 * sum(width for _, width in schedule.states)
    available = min(threads, int(directions * cost * max(total, _READ_COST * longest) / _THREAD_WORK))
    each = max(1, available // directions)
    streaming = schedule.recurrent_size > _CACHED_WORDS * in_word
    groups = max(1, min(each, batch // _STREAMING_ROWS if streaming else batch))
    return Split(groups, each // groups, available > 1)


def weight_words(schedule: Schedule, precision: Precision) -> tuple[dict[Array, int], int]:
    """Where each packed weight starts, and the size of them all."""
    arena = Arena()
    sizes = {
        array: packing.packed_size(depth, columns, precision) for array, (_, depth, columns) in schedule.weights.items()
    }
    return {array: arena.take(size) for array, size in sizes.items()}, arena.size


def bind_operands(
    graph: Graph, schedule: Schedule, operands: Sequence[int], weights: Weights, packed: int, parts: int
) -> tuple[Arrays, list[list[Call]]]:
    """The arrays for a direction's operands, and `parts` tasks that pack its weights at `packed`."""
    arrays: Arrays = {("parameter", number): (address, 0) for number, address in enumerate(operands)}
    tasks: list[list[Call]] = [[] for _ in range(parts)]
    starts = {} if weights == "unpacked" else weight_words(schedule, weights)[0]
    for array, (weight, depth, columns) in schedule.weights.items():
        matrix, stride = operands[weight.operand] + 4 * weight.start, graph.operands[weight.operand][1]
        arrays[array] = matrix, stride
        if weights != "unpacked":
            address = packed + 4 * starts[array]
            arrays[array] = address, 0
            packer = (packing.pack if weight.backward else packing.pack_transposed)(precision=weights)
            source = (matrix, stride, None) if weight.backward else (matrix, stride)
            for part, task in enumerate(tasks):
                task.append(packer.call(part, parts, address, *source, depth, columns))
    return arrays, tasks


class Assembly:
    """A program that is being put together, with the slots and the working memory that it needs."""

    def __init__(self) -> None:
        self.phases: list[list[list[Call]]] = []
        self._arena = Arena()
        self._slots: Iterator[int] = map(slot, count(5))

    def slots(self, number: int) -> list[int]:
        """The next numbers that the program will be run with."""
        return [next(self._slots) for _ in range(number)]

    def room(self, size: int) -> int:
        return ROOM + 4 * self._arena.take(size)

    def phase(self, tasks: list[list[Call]], parallel: bool) -> None:
        if any(tasks):
            self.phases.append(tasks if parallel else [[call for task in tasks for call in task]])

    def with_operands(
        self,
        graph: Graph,
        schedule: Schedule,
        operands: Sequence[Sequence[int]],
        weights: Weights,
        split: Split,
        beside: Sequence[list[Call]] = (),
    ) -> list[Arrays]:
        """Pack each direction's weights into this program's own room, in one phase with the tasks `beside`."""
        size = 0 if weights == "unpacked" else weight_words(schedule, weights)[1]
        bound = [bind_operands(graph, schedule, each, weights, self.room(size), split.threads) for each in operands]
        own = [task for _, tasks in bound for task in tasks]
        self.phase([task + other for task, other in zip(own, beside, strict=True)] if beside else own, split.parallel)
        return [arrays for arrays, _ in bound]

    def multiplier(self, weights: Weights, depth: int, backward: bool) -> tuple[int, int]:
        """The address of the product kernel, and the room that one thread needs for it."""
        if weights == "unpacked":
            return products.multiply_unpacked(transposed=not backward).address, 0
        return products.multiply(precision=weights).address, products.room_to_multiply(depth, weights)

    def scan(
        self,
        schedule: Schedule,
        directions: Sequence[Mapping[Array, tuple[int, int]]],
        descending: Sequence[bool],
        weights: Weights,
        split: Split,
        visited: int = 0,
        inner: bool = False,
    ) -> None:
        """Add the time loop. The "sums" array, if there is one, has a row for each group.

        An `inner` layer reads the output of an earlier one, and so finds its input in the output's layout.
        """
        layouts = OUTPUT_LAYOUT if inner else INPUT_LAYOUT, OUTPUT_LAYOUT
        depth = max((depth for _, depth, _ in schedule.weights.values()), default=0)
        backward = any(weight.backward for weight, _, _ in schedule.weights.values())
        multiply, multiply_room = self.multiplier(weights, depth, backward)
        member_work = _MEMBER_WORK * (1 if weights == "unpacked" else VALUES_IN_WORD[weights])
        preparations: list[Call] = []
        tasks: list[list[Call]] = []
        for number, (arrays, down) in enumerate(zip(directions, descending, strict=True)):
            for group in range(split.groups):
                further = []
                for array in schedule.arrays:
                    address, stride = arrays[array]
                    further += [address + 4 * stride * group if array[0] == "sums" else address, stride]
                board = self.room(team.board_size(split.members))
                call = scan(schedule=schedule).call(
                    group, split.groups, *layouts, BATCH, TOTAL, down, self.room(room_to_scan(schedule)),
                    multiply, self.room(multiply_room * split.members), board, split.members, member_work,
                    0 if number else visited, further=further,
                )  # fmt: skip
                tasks.append([call])
                if split.members > 1:
                    preparations.append(team.prepare().call(board, split.members))
                    tasks[-1].append(team.dismiss().call(board, split.members))
                    tasks += [[team.assist().call(board, member)] for member in range(1, split.members)]
        self.phase([preparations], parallel=False)
        self.phase(tasks, split.parallel)

    def finish(self) -> tuple[Program, int]:
        """The program, and the size of the room that it must be given."""
        return Program(*self.phases), self._arena.size
