"""Decides which values of a time step lie in memory and where, and when each write may happen.

Within a phase, a value's *level* counts the loops and products that must end before it can be computed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rnnkit.compiler.geometry import Geometry, contiguous, moved
from rnnkit.compiler.graph import REDUCTIONS, Node, distinct, walk
from rnnkit.compiler.phases import REPLAY, Phase, assign_phases
from rnnkit.compiler.stages import (
    ACCUMULATED_AREAS,
    LOCAL_AREAS,
    Access,
    Cumsum,
    Place,
    Product,
    Weight,
    Write,
)
from rnnkit.kernels.memory import Arena


class Job(NamedTuple):
    """A piece of work, which may run at any level of its phase from `earliest` to `latest`."""

    work: Write | Product | Cumsum
    phase: Phase
    earliest: int
    latest: float


def weights_of(product: Node) -> list[Weight]:
    """Locate the matrix of each of a product's groups. `lowering` has made them rows of one operand."""
    (groups, depth, columns, backward), weights = product.attr, product.args[1]
    inputs, outputs = (columns, depth) if backward else (depth, columns)
    stride = inputs if weights.geometry.is_contiguous else weights.geometry.strides[0]
    first = weights.geometry.offset
    return [Weight(weights.base.attr, first + group * outputs * stride, stride, backward) for group in range(groups)]


class Placement:
    """Plans the `writes` of values to places, starting from the values that are `given`.

    `states` maps each old state to its new value. Without it, all work is one phase, as in a replay. The values `kept`
    are stored for the whole chunk.
    """

    def __init__(
        self,
        given: Mapping[Node, Place],
        writes: Sequence[tuple[Node, Place]],
        arenas: Mapping[str, Arena],
        limit: int,
        states: Mapping[Node, Node] | None = None,
        kept: Sequence[Node] = (),
    ) -> None:
        self._given, self._arenas = given, arenas
        writes = [(self._unshaped(value), place) for value, place in writes]
        local = [each for each, place in given.items() if place.area in LOCAL_AREAS]
        roots = [*local, *map(self._holder, [*(value for value, _ in writes), *kept])]
        reached = walk(roots, lambda each: [holder for holder, _ in self._reads(each)])
        nodes = dict.fromkeys(each for each in reached if each in local or (each.sources and each not in given))
        if states is None:
            self.phases = dict.fromkeys(nodes, REPLAY)
        else:
            reads = {each: [holder for holder, _ in self._reads(each)] for each in nodes}
            reads |= {old: [self._holder(self._unshaped(new))] for old, new in states.items()}
            self.phases = assign_phases({each: [*filter(reads.__contains__, reads[each])] for each in reads}, limit)

        self._levels: dict[Node, int] = {}
        self._deadlines: dict[Node, float] = {}  # of each value that is stored
        self._lasting: set[Node] = set()  # those of them that a later phase reads
        for each in nodes:
            self._levels[each] = 0 if each in given else self._level(self._reads(each), self.phases[each])
            if each.has_background:
                self._levels[each] = max(self._levels[each], self._background_level(each) + 1)
        for each in kept:
            self._level([(self._holder(each), True)], None)

        owners = {given[old]._replace(area="next"): self.phases[old] for old in states or ()}
        self._roots: defaultdict[Node, list[Place]] = defaultdict(list)
        self._copies: list[Job] = []
        for value, place in writes:
            own = self.phases.get(self._holder(value), REPLAY if states is None else Phase())
            self._add_root(value, place, owners.get(place, own))
        self.homes = {each: self._home(each) for each in self._deadlines}

    def _unshaped(self, value: Node) -> Node:
        """Look through a view that changes only the shape, since its elements lie in memory as its base's do."""
        whole = value.size == value.base.size and value.geometry.is_contiguous
        return value.base if whole and value not in self._given else value

    def _holder(self, value: Node) -> Node:
        """Return the node whose memory or registers a value is taken from."""
        if value.op != "view" or value in self._given or value.base in self._given:
            return value if value in self._given else value.base
        return distinct(value) if distinct(value) in self._given else value.base

    def _geometry(self, value: Node) -> Geometry:
        """Return where the elements of a value lie in its holder."""
        holder = self._holder(value)
        if holder is value or holder is value.base:
            return contiguous(value.shape) if holder is value else value.geometry
        inside = moved(value.geometry, holder.geometry, contiguous(holder.shape))
        assert inside
        return inside

    def _read(self, value: Node) -> tuple[Node, bool]:
        """Return the node that a loop takes a value from, and whether it must be in memory for that."""
        return self._holder(value), not value.is_elementwise

    def _reads(self, value: Node) -> list[tuple[Node, bool]]:
        if value in self._given or not value.sources:
            return []
        if value.op in ("product", "cumsum"):  # they read one contiguous run
            source = value.args[0]
            return [(self._holder(source) if self._geometry(source).is_contiguous else source, True)]
        return [self._read(value)] if value.op == "view" else list(map(self._read, value.args))

    def _level(self, reads: Sequence[tuple[Node, bool]], phase: Phase | None) -> int:
        """Return the first level of `phase` at which all of `reads` can happen, and note what they need stored."""
        level, waited_for = 0, []
        for holder, from_memory in reads:
            if (own := self.phases.get(holder)) is None or (own == phase and holder in self._given):
                continue
            if own == phase:
                level = max(level, self._levels[holder] + from_memory)
                waited_for += [holder] * from_memory
            elif from_memory or own.in_time:  # else it is computed again, from values that are still in memory
                self._deadlines.setdefault(holder, math.inf)
                self._lasting.add(holder)
        for holder in waited_for:
            self._deadlines[holder] = min(self._deadlines.get(holder, math.inf), level - 1)
        return level

    def _background_level(self, joined: Node) -> int:
        return self._level([self._read(joined.args[0])], self.phases[joined])

    def _add_root(self, value: Node, place: Place, phase: Phase) -> None:
        """Plan a write that the caller asked for: by computing the value into that place, or else as a copy."""
        own, accumulated = self.phases.get(value) == phase, place.area in ACCUMULATED_AREAS
        if value.op in ("product", "cumsum", *REDUCTIONS) and value not in self._given:  # too costly to repeat
            direct = own and not accumulated and value not in self._roots
        else:
            direct = own and value.op != "view" and not (accumulated and value.has_background)
        if direct:
            self._roots[value].append(place)
        else:
            write = Write(value, Access(place, contiguous(value.shape)))
            self._copies.append(Job(write, phase, self._level([self._read(value)], phase), math.inf))

    def _home(self, value: Node) -> Place:
        """Choose where a stored value is read from: a place that it is written to anyway, or else scratch memory."""
        lasting = value in self._lasting or not self.phases[value].in_time
        for place in self._roots.get(value, ()):
            if place.area not in ACCUMULATED_AREAS and not (lasting and place.area in LOCAL_AREAS):
                return place
        return self.scratch(value, lasting)

    def scratch(self, value: Node, lasting: bool) -> Place:
        area = "chunk" if lasting else "work"
        return Place(area, 0, self._arenas[area].take(value.size))

    def holds(self, place: Place, value: Node) -> bool:
        """Tell whether `value` is all that is written to `place`, and not a piece of it."""
        return place == self.homes.get(value) or place in self._roots.get(value, ())

    def _place(self, holder: Node, phase: Phase) -> Place:
        is_there = holder in self._given and self.phases.get(holder, phase) == phase
        return self._given[holder] if is_there else self.homes[holder]

    def access(self, value: Node, phase: Phase) -> Access | None:
        """Tell how a loop reads a value that it cannot compute. None for a constant or an elementwise operation."""
        if not value.sources or (value.is_elementwise and value not in self._given):
            return None
        return Access(self._place(self._holder(value), phase), self._geometry(value))

    def _run_of(self, value: Node) -> Place:
        """Return the start of the contiguous run that a product or a running sum reads."""
        ((holder, _),), source = self._reads(value), value.args[0]
        return self._place(holder, self.phases[value]).shifted(0 if holder is source else self._geometry(source).offset)

    def _producing(self, value: Node, place: Place, latest: float) -> Iterator[Job]:
        phase, level = self.phases[value], self._levels[value]
        if value in self._given or value.is_elementwise or value.op == "view":
            yield Job(Write(value, Access(place, contiguous(value.shape))), phase, level, latest)
        elif value.op == "join":
            for at, (piece, geometry) in enumerate(zip(value.args, value.attr, strict=True)):
                span = (level - 1, level - 1) if value.has_background and not at else (level, latest)
                yield Job(Write(piece, Access(place, geometry)), phase, *span)
        elif value.op in REDUCTIONS:
            strides, shape = iter(contiguous(value.shape).strides), value.args[0].shape
            geometry = Geometry(shape, tuple(0 if axis in value.attr else next(strides) for axis in range(len(shape))))
            yield Job(Write(value.args[0], Access(place, geometry), value.op), phase, level, latest)
        elif value.op == "cumsum":
            (axis, from_end), shape = value.attr, value.shape
            sizes = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
            yield Job(Cumsum(sizes, from_end, self._run_of(value), place), phase, level, level)
        else:
            _, depth, columns, _ = value.attr
            for group, weight in enumerate(weights_of(value)):
                places = self._run_of(value).shifted(group * depth), place.shifted(group * columns)
                yield Job(Product(weight, (depth, columns), *places), phase, level, level)

    def jobs(self) -> Iterator[Job]:
        for value, home in self.homes.items():
            yield from self._producing(value, home, self._deadlines[value])
        for value, places in self._roots.items():
            for place in places:
                yield from self._producing(value, place, math.inf) if place != self.homes.get(value) else ()
        yield from self._copies
