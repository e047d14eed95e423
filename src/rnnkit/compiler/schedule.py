"""Schedules an RNN cell's graph as matmuls and fused elementwise loops, and assigns memory to the values between."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from rnnkit.compiler.graph import Graph, Node, Weight, is_layer_input, node, segments, walk
from rnnkit.kernels.memory import Arena

# An array that a kernel is given: an area and a number within it, or "weight" and a Weight.
Array = tuple[str, int | Weight]


class Place(NamedTuple):
    """The memory location of a value in a compiled RNN: a buffer (`area` and `number`) and an offset in its rows.

    The areas, by what they have a row for:

    a token of the caller's batch       input, output, gradient
    a sequence of the caller's batch    mask
    a token, in the order of work       tape (activations saved for the backward pass), deltas (gradients of matmuls)
    a token of the current chunk        hoisted (results of matmuls that need only the input)
    a sequence of the current block     state, next (the new states), work
    nothing: there is one row           parameter, sums (one thread's sum of the vector parameters' gradients)
    """

    area: str
    number: int = 0
    offset: int = 0

    def shifted(self, by: int) -> Place:
        return self._replace(offset=self.offset + by)


OWN_AREAS = ("hoisted", "state", "next", "work")


class Product(NamedTuple):
    """A scheduled matrix multiplication: its graph node, and the memory locations of its input and its result."""

    node: Node
    source: Place
    result: Place

    @property
    def shape(self) -> tuple[int, int]:
        """The size of this matrix multiplication's weights, as (input features, output features)."""
        return self.node.args[0].width, self.node.width


@dataclass
class Loop:
    """A fused elementwise loop over `width` features, with the graph nodes that it reads from and writes to memory."""

    width: int
    writes: list[tuple[Node, Place]] = field(default_factory=list)  # a `sum` is reduced; the area `sums` accumulates
    reads: dict[Node, Place] = field(default_factory=dict)


def computed(value: Node) -> Node:
    """Return the node that a fused loop evaluates per element to get `value`: a sum's argument, or else `value`."""
    return value.args[0] if value.op == "sum" else value


@dataclass(eq=False)
class Schedule:
    """The execution plan for one time step of an RNN cell: its matmuls and fused elementwise loops, in order."""

    hoisted: list[Product]  # they need only the input, so each is done for many steps at once
    stages: list[Product | Loop]
    states: list[tuple[int, int]]  # the offset and width of each
    strides: dict[str, int]  # of the kernel's own areas

    @cached_property
    def products(self) -> list[Product]:
        return self.hoisted + [stage for stage in self.stages if isinstance(stage, Product)]

    @cached_property
    def weights(self) -> dict[Array, tuple[Weight, int, int]]:
        """The distinct weight matrices that a time step multiplies by, each with its input and output size."""
        return {weight_array(each): (each.node.attr, *each.shape) for each in self.products}

    @cached_property
    def arrays(self) -> list[Array]:
        """The buffers whose addresses and strides the RNN's kernel takes as arguments, in order."""
        places = [place for each in self.products for place in (each.source, each.result)]
        for loop in (stage for stage in self.stages if isinstance(stage, Loop)):
            places += [*loop.reads.values(), *(place for _, place in loop.writes)]
        given: list[Array] = [(place.area, place.number) for place in places if place.area not in OWN_AREAS]
        ends: list[Array] = [(end, number) for end in ("initial", "final") for number in range(len(self.states))]
        return list(dict.fromkeys([*given, *ends, *self.weights]))

    @cached_property
    def size(self) -> int:
        """The number of multiply-adds that the cell's matrix multiplications take per token."""
        return sum(each.shape[0] * each.shape[1] for each in self.products)

    @cached_property
    def recurrent_size(self) -> int:
        """The number of weights that are read at every time step, which excludes those applied to the input alone."""
        return self.size - sum(each.shape[0] * each.shape[1] for each in self.hoisted)


def weight_array(product: Product) -> Array:
    return f"weight {product.shape}", product.node.attr


def _find(places: dict[Node, Place], value: Node) -> Place | None:
    if value not in places and value.base in places:
        return places[value.base].shifted(value.start)
    return places.get(value)


class _Scheduler:
    def __init__(self, given: dict[Node, Place], writes: Iterable[tuple[Node, Place]]) -> None:
        self.given = given
        self.writes = list(writes)
        self.arenas = {"hoisted": Arena(), "work": Arena()}
        self.levels: dict[Node, int] = {}  # how many products or sums must be finished before a value is known
        self.products: list[Product] = []
        self.places = dict(given)  # of the values that no loop computes in its lanes
        for each in walk([value for value, _ in self.writes], lambda value: bool(_find(given, value))):
            self._visit(each)

    def _take(self, value: Node, area: str = "work") -> Place:
        return Place(area, 0, self.arenas[area].take(value.width))

    def _home(self, value: Node, writes: list[tuple[Node, Place]]) -> Place:
        """Return the memory location that `writes` stores `value` in, adding a write to scratch if there is none."""
        for written, place in writes:
            if written is value and place.area != "sums":
                return place
        writes.append((value, self._take(value)))
        return writes[-1][1]

    def _visit(self, value: Node) -> None:
        if _find(self.given, value):
            self.levels[value] = 0
            return
        self.levels[value] = max((self.levels[arg] for arg in value.args), default=0)
        if value.op == "product" and is_layer_input(value.args[0]):
            self.places[value] = self._take(value, "hoisted")
        elif value.op in ("product", "sum"):
            self.levels[value] += 1
            self.places[value] = self._home(value, self.writes)
        if value.op == "product":
            source = _find(self.places, value.args[0]) or self._home(value.args[0], self.writes)
            self.products.append(Product(value, source, self.places[value]))

    def _loops(self) -> dict[tuple[int, int], Loop]:
        """Group the values to be stored into fused elementwise loops, keyed by (dependency level, width)."""
        loops: dict[tuple[int, int], Loop] = {}
        copies = []
        needed = {product.source for product in self.products}
        for whole, start in self.writes:
            for at, value in segments(whole):
                place = start.shifted(at)
                if self.places.get(value) == place:
                    if value.op == "sum":
                        key = self.levels[value] - 1, computed(value).width
                        loops.setdefault(key, Loop(key[1])).writes.append((value, place))
                elif _find(self.places, value) and start not in needed:
                    copies.append((value, place))
                else:
                    key = self.levels.get(value, 0), value.width
                    loops.setdefault(key, Loop(key[1])).writes.append((_copy(value), place))
        for value, place in copies:  # nothing waits for these, so they join a loop that is there anyway
            level = max([self.levels.get(value, 0), *(level for level, width in loops if width == value.width)])
            loops.setdefault((level, value.width), Loop(value.width)).writes.append((_copy(value), place))
        return dict(sorted(loops.items()))

    def stages(self) -> list[Product | Loop]:
        by_level: defaultdict[int, list[Product | Loop]] = defaultdict(list)
        first_in: dict[Node, Loop] = {}
        for (level, _), loop in self._loops().items():
            roots = [computed(value) for value, _ in loop.writes]
            for value in walk(roots, lambda value: value in first_in or bool(_find(self.places, value))):
                if place := _find(self.places, value):
                    loop.reads[value] = place
                elif value in first_in:  # an earlier loop had it, and now keeps it for this one
                    loop.reads[value] = self._home(value, first_in[value].writes)
            for value in walk(roots, loop.reads.__contains__):
                if value.width > 1 and value.op != "broadcast" and value not in loop.reads:
                    first_in[value] = loop
            by_level[level].append(loop)
        for product in self.products:
            if product.result.area != "hoisted":
                by_level[self.levels[product.node] - 1].append(product)
        return [stage for level in sorted(by_level) for stage in by_level[level]]


def _copy(value: Node) -> Node:
    """Wrap a sum node in a no-op, so that a fused loop copies its stored result and does not reduce it again."""
    return node("broadcast", (value,), 1) if value.op == "sum" else value


def schedule(
    graph: Graph, kind: str, states: tuple[Node, ...], given: dict[Node, Place], writes: list[tuple[Node, Place]]
) -> Schedule:
    """Order one forward or backward time step into matmuls and fused loops that compute `states` and `writes`.

    `given` locates the values already in memory. `kind` is the op of the incoming states: "state" or "carry".
    """
    arena = Arena()
    spans = [(arena.take(new.width), new.width) for new in states]
    for number, width in enumerate(graph.inputs):
        given[node("input", (), width, number)] = Place("mask" if number in graph.per_sequence else "input", number)
    for number, shape in enumerate(graph.operands):
        given[node("parameter", (), shape[0], number)] = Place("parameter", number)
    for number, (offset, width) in enumerate(spans):
        given[node(kind, (), width, number)] = Place("state", 0, offset)
    new_states = [(new, Place("next", 0, offset)) for new, (offset, _) in zip(states, spans, strict=True)]
    scheduler = _Scheduler(given, new_states + writes)
    stages = scheduler.stages()
    strides = {area: each.stride() for area, each in (scheduler.arenas | {"state": arena, "next": arena}).items()}
    return Schedule([each for each in scheduler.products if each.result.area == "hoisted"], stages, spans, strides)


def outputs(graph: Graph) -> list[tuple[Node, Place]]:
    return [(output, Place("output", number)) for number, output in enumerate(graph.outputs)]


@cache
def inference(graph: Graph) -> Schedule:
    """Schedule a cell's forward time step for inference, which saves no activations for a backward pass."""
    return schedule(graph, "state", graph.states, {}, outputs(graph))
