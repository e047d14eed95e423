"""The compiler's intermediate representation: one time step of a recurrent cell as a graph of (batch, width) values.

Nodes are interned, so equal expressions are one object. The constructors keep a normal form: slices reach down to
values that lie in memory, and concatenations rise to the top. Everything between is elementwise and of one width,
which is what lets it become a single loop. Width 1 broadcasts.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakValueDictionary


class Weight(NamedTuple):
    """Identifies a matmul's weights: the columns from `start` on of the cell's (out, in) parameter number `operand`."""

    operand: int
    start: int
    backward: bool = False  # multiplies a gradient, from the outputs' side


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Node:
    """One operation in the graph of an RNN cell's time step. Its result has `width` features per sequence.

    `op` is a key of `primitives.PRIMITIVES`, or one of the following, with what `attr` holds: input, state, parameter,
    gradient, carry (an index; the last two are the gradients of an output and of a state); constant (its hexadecimal
    spelling); slice (the start); product (a Weight); concat, sum, broadcast.
    """

    op: str
    args: tuple[Node, ...]
    width: int
    attr: Any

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
        return f"<{self.op} of width {self.width}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.args, self.width, self.attr)

    @property
    def value(self) -> float:
        return float.fromhex(self.attr)

    @property
    def base(self) -> Node:
        """The node that this one slices, or this node itself if it is not a slice."""
        return self.args[0] if self.op == "slice" else self

    @property
    def start(self) -> int:
        return int(self.attr) if self.op == "slice" else 0


Term = Node | float


class Graph(NamedTuple):
    """The computation graph of an RNN cell's time step. Input 0 is the data; others are masks, without gradient."""

    inputs: tuple[int, ...]  # widths
    per_sequence: frozenset[int]  # the inputs that have a row for each sequence, not for each position
    operands: tuple[tuple[int, ...], ...]  # shapes: a vector or a matrix each
    states: tuple[Node, ...]  # the new states
    outputs: tuple[Node, ...]  # what is kept at every position


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_interning = Lock()
_CACHED_NODES = 4096  # bounded, since a step may use a new number on every call


def node(op: str, args: tuple[Node, ...], width: int, attr: Hashable = None) -> Node:
    """Create a graph node, or return the existing one with the same fields, so that equal expressions are shared."""
    key = op, args, width, attr
    if found := _interned.get(key):
        return found
    with _interning:
        return _interned.setdefault(key, Node(*key))


def constant(value: Term) -> Node:
    return value if isinstance(value, Node) else node("constant", (), 1, float(value).hex())


def widen(value: Node, width: int) -> Node:
    return value if value.width == width else node("broadcast", (value,), width)


def segments(value: Node) -> list[tuple[int, Node]]:
    """List the nodes that a concatenation joins, as (first column, node). Any other node is its own only segment."""
    pieces = value.args if value.op == "concat" else (value,)
    return list(zip(accumulate((piece.width for piece in pieces), initial=0), pieces, strict=False))


def concat(values: Iterable[Node]) -> Node:
    pieces = tuple(piece for value in values for _, piece in segments(value))
    return pieces[0] if len(pieces) == 1 else node("concat", pieces, sum(piece.width for piece in pieces))


@lru_cache(_CACHED_NODES)
def cut(value: Node, start: int, stop: int) -> Node:
    """Slice a graph node to the feature columns from `start` to `stop`, of which there is at least one."""
    width = stop - start
    if width == value.width:
        return value
    if value.op == "concat":
        spans = ((piece, max(start - at, 0), min(stop - at, piece.width)) for at, piece in segments(value))
        return concat(cut(piece, first, last) for piece, first, last in spans if first < last)
    if value.op == "broadcast":
        return widen(value.args[0], width)
    if value.op in ("slice", "product") or not value.args:
        return node("slice", (value.base,), width, value.start + start)
    return node(value.op, tuple(arg if arg.width == 1 else cut(arg, start, stop) for arg in value.args), width)


def apply(op: str, *terms: Term) -> Node:
    """Build the graph node that applies the elementwise operation `op`, such as "add", to nodes or numbers."""
    return _apply(op, tuple(map(constant, terms)))


@lru_cache(_CACHED_NODES)
def _apply(op: str, args: tuple[Node, ...]) -> Node:
    width = max(arg.width for arg in args)
    if any(arg.width not in (1, width) for arg in args):
        raise ValueError(f"{op} of widths {[arg.width for arg in args]}")
    edges = sorted({at for arg in args for at, _ in segments(arg)} | {width})
    if len(edges) > 2:
        columns = ([arg if arg.width == 1 else cut(arg, *span) for arg in args] for span in pairwise(edges))
        return concat(apply(op, *column) for column in columns)
    args = tuple(arg.args[0] if arg.op == "broadcast" else arg for arg in args)
    if op == "mul" and constant(1) in args:
        return widen(args[args[0] is constant(1)], width)
    return widen(node(op, args, max(arg.width for arg in args)), width)


def add_all(terms: Sequence[Node]) -> Node:
    return sum(terms[1:], start=terms[0])


def total(value: Node) -> Node:
    """Build the graph node that sums `value` over its features, giving width 1."""
    return add_all([piece if piece.width == 1 else node("sum", (piece,), 1) for _, piece in segments(value)])


def is_layer_input(value: Node) -> bool:
    return value.base.op == "input" and value.base.attr == 0


def linear(value: Node, operand: int, width: int) -> Node:
    """Build `value @ W.T` for weight number `operand`. Input columns get their own matmul, to leave the time loop."""
    runs: list[tuple[int, list[Node]]] = []
    for at, piece in segments(value):
        if not runs or is_layer_input(piece) or is_layer_input(runs[-1][1][-1]):
            runs.append((at, []))
        runs[-1][1].append(piece)
    return add_all([node("product", (concat(run),), width, Weight(operand, at)) for at, run in runs])


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """List `roots` and their dependencies in topological order, without descending below nodes that `stop` accepts."""
    seen: dict[Node, None] = {}

    def visit(current: Node) -> None:
        if current not in seen:
            if not stop(current):
                for arg in current.args:
                    visit(arg)
            seen[current] = None

    for root in roots:
        visit(root)
    return list(seen)
