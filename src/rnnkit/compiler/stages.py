"""A scheduled time step: passes of matrix products and fused loops, and the places in memory of the values between."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rnnkit.compiler.geometry import Geometry, Shape, concrete
from rnnkit.compiler.graph import Node, walk
from rnnkit.compiler.phases import Phase

TYPICAL_LENGTH = 64  # stands for a free size in estimates of cost


class Weight(NamedTuple):
    """Locates a matrix in operand number `operand`: (outputs, inputs) from `start` on, with rows `stride` apart."""

    operand: int
    start: int
    stride: int
    backward: bool = False  # multiplies a gradient, from the outputs' side


# An array that a kernel is given: an area and a number within it, or "weight" and a Weight.
Array = tuple[str, int | Weight]


class Place(NamedTuple):
    """The memory location of a value: a buffer (`area` and `number`) and an offset in its rows.

    The areas, by what they have a row for:

    a token of the caller's batch       input, output, gradient (of an output), input gradient
    a sequence of the caller's batch    context, context gradient
    a token, in the order of work       tape (activations saved for the backward pass), deltas (gradients of products)
    a token of the current chunk        chunk; history and following (a replayed state, before and after the step)
    a sequence of the current block     state, next (the new states), work
    nothing: there is one row           parameter, sums (one thread's sum of the parameters' gradients)
    """

    area: str
    number: int = 0
    offset: int = 0

    def shifted(self, by: int) -> Place:
        return self._replace(offset=self.offset + by)


LOCAL_AREAS = "state", "next", "work", "history", "following"  # only one time loop sees these
OWN_AREAS = "chunk", *LOCAL_AREAS  # these lie in the kernel's workspace
ACCUMULATED_AREAS = "sums", "context gradient"


class Access(NamedTuple):
    """The elements of the value at `place` that a loop reads or writes. They move by `per_tile` from tile to tile."""

    place: Place
    geometry: Geometry
    per_tile: int = 0


class Write(NamedTuple):
    value: Node
    access: Access
    reduction: str = ""  # "sum" or "max", over the axes along which the access does not move


@dataclass
class Loop:
    """A fused loop nest over `shape`, with the graph nodes that it reads from and writes to memory."""

    shape: Shape
    writes: list[Write] = field(default_factory=list)
    reads: dict[Node, Access] = field(default_factory=dict)

    @property
    def accesses(self) -> list[Access]:
        return [*self.reads.values(), *(each.access for each in self.writes)]

    def nodes(self) -> list[Node]:
        """List the nodes that it reads or computes, in order. Those without sources are constants."""

        def below(each: Node) -> tuple[Node, ...]:
            return each.args if each.sources and each not in self.reads else ()

        return walk((each.value for each in self.writes), below)


class Product(NamedTuple):
    """A multiplication by one weight matrix of `shape` (inputs, outputs)."""

    weight: Weight
    shape: tuple[int, int]
    source: Place
    result: Place

    @property
    def array(self) -> Array:
        return f"weight {self.shape}", self.weight


class Cumsum(NamedTuple):
    """A running sum along the middle axis of an array of `shape` (outer, summed, inner)."""

    shape: tuple[int, int, int]
    from_end: bool
    source: Place
    result: Place


Stage = Loop | Product | Cumsum


def places_of(stage: Stage) -> list[Place]:
    """List the places that a stage reads or writes, each once."""
    return list(dict.fromkeys([each.place for each in stage.accesses] if isinstance(stage, Loop) else stage[-2:]))


def _may_overwrite(stages: Sequence[Stage], number: int) -> bool:
    def touching(area: str) -> list[int]:
        return [at for at, stage in enumerate(stages) if (area, number) in (place[:2] for place in places_of(stage))]

    last_read, first_write = max(touching("state"), default=-1), min(touching("next"))
    if last_read != first_write or not isinstance(loop := stages[first_write], Loop):
        return last_read < first_write
    own = [each for each in loop.accesses if each.place[:2] in (("state", number), ("next", number))]
    return len({each[1:] for each in own}) == 1 and 0 not in own[0].geometry.squeezed().strides


class Tile(NamedTuple):
    """Which elements of a flat value belong to tile t: those at t * `run` to (t + 1) * `run` in each `period`."""

    period: int
    run: int


@dataclass
class Pass:
    """The stages of one phase, which run for a chunk of time steps before the next phase starts.

    A pass in time may split its large values into independent `tiles`, and then takes each tile through the chunk's
    steps in turn. Its local values then lie tile by tile, as `layouts` says for each state.
    """

    phase: Phase
    stages: list[Stage]
    states: list[int] = field(default_factory=list)  # those that it advances
    replayed: list[int] = field(default_factory=list)  # the values of the history that `replay` computes for it
    replay: list[Stage] = field(default_factory=list)
    tiles: int = 1
    layouts: dict[tuple[str, int], Tile] = field(default_factory=dict)  # by ("state" or "history", number)

    @property
    def by_sequence(self) -> bool:
        """Whether it takes one sequence at a time through the chunk, to keep that sequence's values in cache."""
        return self.phase.is_large and not any(isinstance(stage, Product) for stage in self.stages)


@dataclass(eq=False)
class Schedule:
    """The execution plan for one time step of a recurrence."""

    passes: list[Pass]
    sizes: list[int]  # of the states, and then of any other values in the history
    states: int
    strides: dict[str, int]  # of the areas chunk, work and checkpoints
    segmented: bool  # whether chunks end at the checkpoints, as they do if a state is large
    checkpoints: dict[int, int]  # the offset in a checkpoint of each state that it holds
    saves_checkpoints: bool

    def stages(self) -> Iterator[Stage]:
        return (stage for each in self.passes for stage in (*each.replay, *each.stages))

    @cached_property
    def in_place(self) -> set[int]:
        """The states whose new value may overwrite the old one, since each element is last read where it is written."""
        return {number for work in self.passes for number in work.states if _may_overwrite(work.stages, number)}

    @cached_property
    def weights(self) -> dict[Array, tuple[Weight, int, int]]:
        """The distinct weight matrices that a time step multiplies by, each with its input and output size."""
        return {each.array: (each.weight, *each.shape) for each in self.stages() if isinstance(each, Product)}

    @cached_property
    def arrays(self) -> list[Array]:
        """The buffers whose addresses and strides the kernel takes as arguments, in order."""
        places = [place for stage in self.stages() for place in places_of(stage)]
        given: list[Array] = [(place.area, place.number) for place in places if place.area not in OWN_AREAS]
        return list(dict.fromkeys([*given, *[("checkpoints", 0)] * bool(self.checkpoints), *self.weights]))

    @cached_property
    def size(self) -> int:
        """The number of multiply-adds that the matrix products take per token."""
        return sum(each.shape[0] * each.shape[1] for each in self.stages() if isinstance(each, Product))

    @cached_property
    def recurrent_size(self) -> int:
        """The number of weights that are read again at every time step."""
        stages = (stage for each in self.passes if each.phase.in_time for stage in each.stages)
        return sum(each.shape[0] * each.shape[1] for each in stages if isinstance(each, Product))

    @cached_property
    def operations(self) -> int:
        """The number of loads and elementwise operations that the loops take per token."""
        loops = (each for each in self.stages() if isinstance(each, Loop))
        return sum(concrete(math.prod(each.shape), TYPICAL_LENGTH) * len(each.nodes()) for each in loops)
