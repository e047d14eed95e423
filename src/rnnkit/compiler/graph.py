"""The compiler's intermediate representation: one time step of one sequence, as a graph of arrays.

Nodes are interned, so equal expressions are one object. They have no batch axis and no axis of size 1. The constructors
keep a normal form, in which the arguments of an elementwise operation have its shape, and slices and transpositions
have sunk down to values that lie in memory. A whole elementwise expression can then become a single loop. Any other
view, such as a broadcast, makes its base lie in memory, so that nothing is computed twice.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter, itemgetter
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from rnnkit.compiler.geometry import Geometry, Shape, contiguous, indices_in, moved, overlap

REDUCTIONS = "sum", "max"
_NOT_ELEMENTWISE = frozenset({"view", "join", "product", "cumsum", "custom", *REDUCTIONS})


class Matrices(NamedTuple):
    """The sizes of a product: `groups` vectors of `depth` numbers, each times a matrix, to give `columns` numbers.

    The weights are (groups, columns, depth), or one such matrix for all groups.
    """

    groups: int
    depth: int
    columns: int
    backward: bool = False  # multiplies a gradient, so the weights are (groups, depth, columns)


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Node:
    """One operation in the graph of a time step. `op` is a key of `primitives.PRIMITIVES`, or one of these:

    op          arguments                       attr
    constant                                    its hexadecimal spelling
    input, context, state, parameter            an index. Leaves are flat
    gradient, carry                             the index of the output or the state whose gradient this is
    view        the base                        a Geometry, in the base's row-major order
    join        the pieces                      a Geometry for each. The first may be a background that the others cover
    sum, max    the value                       the axes
    cumsum      the value                       the axis, and whether it runs from the end
    product     the vectors, the weights        Matrices
    custom      the value, some inputs, then the gradient of each in terms of the `cotangent` leaf with the index attr
    """

    op: str
    args: tuple[Node, ...]
    shape: Shape
    attr: Any
    sources: frozenset[str]  # the kinds of leaf that it depends on
    memory_order: tuple[int, Shape]  # how much the order of axes in memory matters to it, and that order

    def __add__(self, other: Term) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Term) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Term) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Term) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Term) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Term) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __repr__(self) -> str:
        return f"<{self.op} of shape {self.shape}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.args, self.shape, self.attr)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> float:
        return float.fromhex(self.attr)

    @property
    def is_elementwise(self) -> bool:
        return bool(self.args) and self.op not in _NOT_ELEMENTWISE

    @property
    def base(self) -> Node:
        """The node that this one is a view of, or this node itself if it is not a view."""
        return self.args[0] if self.op == "view" else self

    @property
    def geometry(self) -> Geometry:
        """Where its elements lie in its `base`."""
        return self.attr if self.op == "view" else contiguous(self.shape)

    @property
    def has_background(self) -> bool:
        return self.op == "join" and len(self.args) > 1 and self.args[0].size == self.size


Term = Node | float
Piece = tuple[Node, Geometry]  # a value, and where its elements go in a larger one


class Graph(NamedTuple):
    """The computation graph of a time step, with the size of each of its leaves."""

    inputs: tuple[int, ...]  # these have a row for each position
    contexts: tuple[int, ...]  # these have a row for each sequence
    operands: tuple[int, ...]  # the parameters, which all sequences share
    states: tuple[Node, ...]  # the new states
    outputs: tuple[Node, ...]  # what is kept at every position

    @property
    def results(self) -> tuple[Node, ...]:
        return (*self.states, *self.outputs)

    def with_results(self, results: Sequence[Node]) -> Graph:
        return self._replace(states=tuple(results[: len(self.states)]), outputs=tuple(results[len(self.states) :]))


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_interning = Lock()
CACHED_NODES = 8192  # bounded, since a step may use a new number on every call


def _read(op: str, args: tuple[Node, ...]) -> tuple[Node, ...]:
    return args[: (len(args) + 1) // 2] if op == "custom" else args


def dependencies(each: Node) -> Sequence[Node]:
    """Return the arguments that a node's value is computed from, which leaves out the gradients of a custom node."""
    return _read(each.op, each.args)


def node(op: str, args: tuple[Node, ...], shape: Shape, attr: Hashable = None) -> Node:
    """Create a graph node, or return the existing one with the same fields, so that equal expressions are shared."""
    key = op, args, shape, attr
    if found := _interned.get(key):
        return found
    is_source = op == "custom" or (not args and op != "constant")  # a custom rule applies to each step's gradient
    sources = frozenset([op] * is_source).union(*(arg.sources for arg in _read(op, args)))
    order = 1, tuple(range(len(shape)))
    if isinstance(attr, Geometry):
        order = (0, order[1]) if 0 in attr.strides else (1 + (args[0].op in ("state", "carry")), attr.by_stride)
    elif args and op not in _NOT_ELEMENTWISE:
        order = max((arg.memory_order for arg in args), key=itemgetter(0))
    elif op == "join":
        order = max((order, *(arg.memory_order for arg in args if len(arg.shape) == len(shape))), key=itemgetter(0))
    with _interning:
        return _interned.setdefault(key, Node(*key, sources, order))


def leaf(op: str, number: int, size: int) -> Node:
    return node(op, (), () if size == 1 else (size,), number)


def constant(value: Term) -> Node:
    return value if isinstance(value, Node) else node("constant", (), (), float(value).hex())


def filled(value: Term, shape: Shape) -> Node:
    """Broadcast a number, or a node with one element, to `shape`."""
    return view(constant(value), Geometry(shape, (0,) * len(shape)))


def reshape(value: Node, shape: Shape) -> Node:
    return view(value, contiguous(shape))


def permute(value: Node, order: Iterable[int]) -> Node:
    return view(value, contiguous(value.shape).picked(order))


def spread(value: Node, shape: Shape, axes: Sequence[int]) -> Node:
    """Broadcast a node to `shape`, of which its own axes become the `axes`."""
    strides = dict(zip(axes, contiguous(value.shape).strides, strict=True))
    return view(value, Geometry(shape, tuple(strides.get(axis, 0) for axis in range(len(shape)))))


@lru_cache(CACHED_NODES)
def view(value: Node, geometry: Geometry) -> Node:
    """Pick the elements `geometry` of a node, counted in its row-major order."""
    geometry, whole = geometry.squeezed(), contiguous(value.shape)
    if geometry == whole:
        return value
    if value.op == "view":
        if composed := moved(geometry, whole, value.attr):
            return view(value.base, composed)
    elif value.op == "join":
        for piece, place in list(zip(value.args, value.attr, strict=True))[value.has_background :]:
            if inside := moved(geometry, place, contiguous(piece.shape)):
                return view(piece, inside)
        if (
            sorted(geometry.strides) == sorted(whole.strides)
            and geometry.size == whole.size
            and indices_in(geometry, whole)
        ):
            return _transposed_join(value, geometry)
    elif value.is_elementwise:
        slices_or_permutes = geometry.size < whole.size or len(geometry.shape) == len(whole.shape)
        if slices_or_permutes and 0 not in geometry.strides and indices_in(geometry, whole):
            return apply(value.op, *(view(arg, geometry) for arg in value.args))
        stored = whole.picked(value.memory_order[1])
        if stored != whole and (composed := moved(geometry, stored, contiguous(stored.shape))):
            value, geometry = view(value, stored), composed
            return value if geometry == contiguous(value.shape) else node("view", (value,), geometry.shape, geometry)
    return node("view", (value,), geometry.shape, geometry)


def _transposed_join(value: Node, geometry: Geometry) -> Node:
    pieces = []
    for piece, place in zip(value.args, value.attr, strict=True):
        if not (new := moved(place, geometry, contiguous(geometry.shape))):
            return node("view", (value,), geometry.shape, geometry)
        pieces.append((permute(piece, new.by_stride), new.picked(new.by_stride)))
    return join(geometry.shape, pieces[value.has_background :], pieces[0][0] if value.has_background else 0)


def distinct(value: Node) -> Node:
    """Return a view of the elements that a view reads: each of them once, in the order of its base."""
    geometry = value.geometry.picked(value.geometry.by_stride)
    ascending = min(geometry.strides, default=1) > 0
    return node("view", (value.base,), geometry.shape, geometry) if ascending else value.base


def join(shape: Shape, pieces: Iterable[Piece], background: Term = 0) -> Node:
    """Build an array from pieces that do not overlap. Elements that lie in none of them are those of `background`."""
    pieces, shape = list(pieces), contiguous(shape).squeezed().shape
    rest = background if isinstance(background, Node) else filled(background, shape)
    if rest.op == "join":  # keep its pieces, but for those that are replaced
        old = list(zip(rest.args, rest.attr, strict=True))[rest.has_background :]
        kept = [(piece, place) for piece, place in old if place not in [new.squeezed() for _, new in pieces]]
        if not any(overlap(new, place) for _, new in pieces for _, place in kept):
            pieces, rest = pieces + kept, rest.args[0]
    flat: list[Piece] = []
    for piece, place in pieces:
        place = place.squeezed()
        inner = [moved(each, contiguous(piece.shape), place) for each in piece.attr] if piece.op == "join" else [None]
        nested = [(each, at) for each, at in zip(piece.args, inner, strict=False) if at]
        flat += nested if None not in inner and not piece.has_background else [(piece, place)]
    flat.sort(key=lambda each: each[1].offset)
    if sum(place.size for _, place in flat) < math.prod(shape):
        flat.insert(0, (rest, contiguous(shape)))
    elif len(flat) == 1:
        return reshape(permute(flat[0][0], flat[0][1].by_stride), shape)
    return node("join", tuple(piece for piece, _ in flat), shape, tuple(place for _, place in flat))


def concat(values: Iterable[Node]) -> Node:
    """Lay values end to end, each in its row-major order."""
    pieces, size = [], 0
    for each in values:
        pieces.append((each, contiguous(each.shape, size)))
        size += each.size
    return join((size,), pieces)


def segments(value: Node) -> list[tuple[int, Node]]:
    """List the nodes that lie end to end in a join, as (offset, node). Any other node is its own only segment."""
    if value.op == "join" and not value.has_background and all(place.is_contiguous for place in value.attr):
        return [(place.offset, piece) for piece, place in zip(value.args, value.attr, strict=True)]
    return [(0, value)]


def is_constant(value: Node, number: float) -> bool:
    return value.base.op == "constant" and value.base.value == number


def apply(op: str, *terms: Term) -> Node:
    """Build the node that applies the elementwise operation `op`, such as "add", to nodes of one shape and numbers."""
    return _apply(op, tuple(map(constant, terms)))


@lru_cache(CACHED_NODES)
def _apply(op: str, args: tuple[Node, ...]) -> Node:
    (shape,) = {arg.shape for arg in args if arg.shape} or {()}
    args = tuple(arg if arg.shape else filled(arg, shape) for arg in args)
    if op == "mul" and (is_constant(args[0], 1) or is_constant(args[1], 1)):
        return args[is_constant(args[0], 1)]
    varying = sorted({axis for arg in args for axis in arg.geometry.by_stride})
    if len(varying) < len(shape):
        return spread(apply(op, *(permute(arg, varying) for arg in args)), shape, varying)
    return node(op, args, shape)


def add_all(terms: Sequence[Node]) -> Node:
    return sum(terms[1:], start=terms[0])


def reduce(op: str, value: Node, axes: Sequence[int]) -> Node:
    """Build the "sum" or "max" of a node over `axes`. It runs over the elements in their order in memory."""
    if not axes:
        return value
    order = value.memory_order[1]
    kept = [axis for axis in order if axis not in axes]
    reduced = tuple(at for at, axis in enumerate(order) if axis in axes)
    result = node(op, (permute(value, order),), tuple(value.shape[axis] for axis in kept), reduced)
    return permute(result, map(kept.index, sorted(kept)))


def unreduced(value: Node, reduction: Node) -> Node:
    """Broadcast a node that is shaped like the result of `reduction` to the shape of its argument."""
    shape = reduction.args[0].shape
    return spread(value, shape, [axis for axis in range(len(shape)) if axis not in reduction.attr])


def product(vectors: Node, weights: Node, sizes: Matrices) -> Node:
    """Build the product of vectors and weight matrices. Only the sizes of the two matter, and the result is flat."""
    return node("product", (vectors, weights), contiguous([sizes.groups * sizes.columns]).squeezed().shape, sizes)


def walk(roots: Iterable[Node], below: Callable[[Node], Sequence[Node]] = attrgetter("args")) -> list[Node]:
    """List `roots` and their dependencies in topological order. `below` gives the nodes that one depends on."""
    seen: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        current, expanded = pending.pop()
        if current in seen:
            continue
        if expanded:
            seen[current] = None
        else:
            pending += [(current, True), *((arg, False) for arg in reversed(below(current)))]
    return list(seen)


def with_arguments(old: Node, args: tuple[Node, ...]) -> Node:
    """Build the operation of `old` on other arguments of the same shapes, in normal form."""
    if args == old.args:
        return old
    if old.op == "view":
        return view(args[0], old.attr)
    if old.op in REDUCTIONS:
        return reduce(old.op, args[0], old.attr)
    return apply(old.op, *args) if old.is_elementwise else node(old.op, args, old.shape, old.attr)


def rewritten(
    roots: Iterable[Node], replacements: Mapping[Node, Node], rule: Callable[[Node], Node] = lambda each: each
) -> list[Node]:
    """Rebuild `roots` with some nodes replaced, and with `rule` applied to every other node after its arguments."""
    roots, new = list(roots), dict(replacements)
    for each in walk(roots, lambda each: () if each in new else each.args):
        if each not in new:
            new[each] = rule(with_arguments(each, tuple(new[arg] for arg in each.args)))
    return [new[root] for root in roots]
