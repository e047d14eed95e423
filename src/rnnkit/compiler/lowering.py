"""Prepares a traced graph for scheduling: chooses each state's layout, and takes out all work that is done once.

What depends only on parameters and contexts becomes a new parameter or context, which PyTorch computes on each call.
That includes any copy that gives a weight the layout in which a kernel reads it.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

from rnnkit.compiler.geometry import Geometry, contiguous, is_free
from rnnkit.compiler.graph import (
    Graph,
    Node,
    leaf,
    permute,
    product,
    reduce,
    reshape,
    rewritten,
    spread,
    view,
    walk,
    with_arguments,
)
from rnnkit.compiler.interpreter import Interpreter, is_shared, leaf_values
from rnnkit.compiler.loops import nest_of
from rnnkit.compiler.schedule import inference
from rnnkit.compiler.stages import Loop

_MAX_GROUPS = 32  # each has its own call of the product kernel
_MIN_BLOCK = 8  # rows and columns of a group's matrix, below which a fused loop is faster than that call

Layouts = Mapping[int, Geometry]  # for some states, the view that gives their elements in the kernel's order


class Lowered(NamedTuple):
    """A graph that kernels can run, with its operands and contexts as nodes of the `traced` graph."""

    graph: Graph
    traced: Graph
    operands: tuple[Node, ...]
    contexts: tuple[Node, ...]
    layouts: Layouts
    numbers: tuple[int, ...] | None  # of the traced operands, if those are all that it reads

    def tensors(
        self, contexts: Sequence[Tensor], operands: Sequence[Tensor], like: Tensor, batch: int = 1, length: int = 0
    ) -> list[Tensor]:
        """Compute the lowered graph's contexts and then its operands, from those of the traced graph."""
        if self.numbers is not None:
            return [operands[number] for number in self.numbers]
        given, wanted = {"context": contexts, "parameter": operands}, (*self.contexts, *self.operands)
        values = leaf_values("context", self.traced.contexts, contexts)
        values |= leaf_values("parameter", self.traced.operands, operands)
        compute = Interpreter(values, like, length)
        rows = [batch] * len(self.contexts) + [None] * len(self.operands)
        return [
            given[each.op][each.attr] if each.op in given else compute([each], n)[0]
            for each, n in zip(wanted, rows, strict=True)
        ]

    def stored(self, states: Sequence[Tensor]) -> list[Tensor]:
        """Reorder the flat rows of the states, if they are given, as the kernels keep them."""
        states = list(states)
        for number, layout in self.layouts.items() if states else ():
            order = (1 + layout.by_stride.index(axis) for axis in range(len(layout.shape)))
            states[number] = (
                states[number].unflatten(1, layout.picked(layout.by_stride).shape).permute(0, *order).flatten(1)
            )
        return states

    def restored(self, states: Sequence[Tensor]) -> list[Tensor]:
        """Undo `stored`."""
        states = list(states)
        for number, layout in self.layouts.items():
            order = (1 + axis for axis in layout.by_stride)
            states[number] = states[number].unflatten(1, layout.shape).permute(0, *order).flatten(1)
        return states


def _in_loops(each: Node) -> Node:
    """Write a product whose groups are many or small as a sum in a fused loop. Give other groups a matrix each."""
    if each.op != "product" or each.attr.groups == 1 or each.sources <= {"parameter", "context"}:
        return each
    (vectors, weights), (groups, depth, columns, _) = each.args, each.attr
    shape = (groups, columns, depth) if columns > 1 else (groups, depth)
    axes = range(weights.size == depth * columns, len(shape))
    matrices = spread(reshape(weights, tuple(shape[axis] for axis in axes)), shape, axes)
    if groups <= _MAX_GROUPS and min(depth, columns) >= _MIN_BLOCK:
        return product(vectors, matrices, each.attr)
    terms = spread(reshape(vectors, (groups, depth)), shape, (0, len(shape) - 1)) * matrices
    return reshape(reduce("sum", terms, [len(shape) - 1]), each.shape)


class _Extraction:
    """Rebuilds a graph so that it reads new leaves in place of what is the same at every time step."""

    def __init__(self) -> None:
        self.found: dict[str, dict[tuple[Node, bool], Node]] = {"parameter": {}, "context": {}}

    def _leaf(self, value: Node, is_matrix: bool = False) -> Node:
        if value.base.op in self.found and value.size == value.base.size and value.geometry.is_contiguous:
            return (
                reshape(self._leaf(value.base, is_matrix), value.shape) if value.args else self._new(value, is_matrix)
            )
        return reshape(self._new(value, is_matrix), value.shape)

    def _new(self, value: Node, is_matrix: bool) -> Node:
        op = "parameter" if is_shared(value) and not is_free(value.size) else "context"
        return self.found[op].setdefault((value, is_matrix), leaf(op, len(self.found[op]), value.size))

    def _fixed(self, value: Node) -> Node:
        if value.base.op == "constant":
            return value
        read = value.geometry.picked(sorted(value.geometry.by_stride))
        if len(read.shape) > 1 and read.strides[-1] != 1 and is_shared(value) and not is_free(read.size):
            copy = self._leaf(view(value.base, read))  # a loop would have to gather it at every step
            return spread(copy, value.shape, sorted(value.geometry.by_stride))
        return view(self._leaf(value.base), value.geometry)

    def _weights(self, each: Node) -> Node:
        """Return a product's weights: the parameter itself if its rows can be read as they lie, or else a copy."""
        (groups, depth, columns, _), weights = each.attr, each.args[1]
        rows = reshape(weights, (groups * columns, depth))
        shape, strides, _ = rows.geometry
        if rows.base.op == "parameter" and strides[-1] == 1 and (len(shape) == 1 or strides[0] >= depth):
            return view(self._leaf(rows.base, is_matrix=True), rows.geometry)
        return self._leaf(weights, is_matrix=True)

    def __call__(self, roots: Sequence[Node]) -> list[Node]:
        def below(each: Node) -> Sequence[Node]:
            return () if each.sources <= self.found.keys() else each.args[:1] if each.op == "product" else each.args

        new: dict[Node, Node] = {}
        for each in walk(roots, below):
            if each.sources <= self.found.keys():
                new[each] = self._fixed(each)
            elif each.op == "product":
                new[each] = product(new[each.args[0]], self._weights(each), each.attr)
            else:
                new[each] = with_arguments(each, tuple(new[arg] for arg in each.args))
        return [new[root] for root in roots]


def _lowered(traced: Graph, layouts: Layouts) -> Lowered:
    replacements, results = {}, list(traced.results)
    for number, layout in layouts.items():
        old = leaf("state", number, layout.size)
        natural = permute(reshape(old, layout.shape), layout.by_stride)
        replacements[old] = reshape(natural, old.shape)
        results[number] = view(results[number], layout)
    extraction = _Extraction()
    graph = traced.with_results(extraction(rewritten(results, replacements, _in_loops)))
    operands, contexts = (tuple(value for value, _ in extraction.found[op]) for op in ("parameter", "context"))
    graph = graph._replace(
        operands=tuple(each.size for each in operands), contexts=tuple(each.size for each in contexts)
    )
    is_plain = not contexts and all(each.op == "parameter" for each in operands)
    return Lowered(
        graph, traced, operands, contexts, layouts, tuple(each.attr for each in operands) if is_plain else None
    )


def _other_layouts(graph: Graph, number: int) -> Iterator[Geometry]:
    """List the layouts of a state that put another of its axes last, in the shape in which the step computes it."""
    new = graph.states[number]
    whole = contiguous(new.base.shape if new.geometry.is_contiguous and new.size == new.base.size else new.shape)
    for axis in range(0 if is_free(new.size) else len(whole.shape) - 1):
        yield whole.picked([*range(axis), *range(axis + 1, len(whole.shape)), axis])


def _cost(lowered: Lowered) -> float:
    return sum(nest_of(each).cost for each in inference(lowered.graph).stages() if isinstance(each, Loop))


@cache
def lower(graph: Graph, choose_layouts: bool = True) -> Lowered:
    """Lower a traced graph. With `choose_layouts`, each state gets the order of axes that is cheapest to run."""
    best = _lowered(graph, {})
    for number in range(len(graph.states)):
        for layout in _other_layouts(graph, number) if choose_layouts else ():
            best = min(best, _lowered(graph, {**best.layouts, number: layout}), key=_cost)
    return best
