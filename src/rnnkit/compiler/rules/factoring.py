"""Multiplies by a matrix that is made of diagonals and outer products, such as I - k kᵀ, without forming it.

The matrix is expanded into a sum of terms. The sum over an axis then skips each term's factors that do not vary along
it, and vanishes where a term has a diagonal. So `S @ (I - k kᵀ)` becomes `S - (S k) kᵀ`: n² operations in place of n³.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rnnkit.compiler import graph
from rnnkit.compiler.geometry import contiguous, replaced
from rnnkit.compiler.graph import Node
from rnnkit.compiler.rules.values import Traced, broadcast, positions

_MAX_TERMS = 8


class _Term(NamedTuple):
    factors: tuple[Node, ...]
    diagonal: int | None = None  # an axis whose index must equal the summed one


def identity(size: int) -> Traced:
    return positions(size).unsqueezed(1).apply("eq", positions(size))


def _axis_of_positions(value: Node) -> int | None:
    """Return the axis whose indices a value holds, if that is what it holds."""
    varying = value.geometry.by_stride
    if len(varying) == 1 and graph.permute(value, varying) is positions(value.shape[varying[0]]).node:
        return varying[0]
    return None


def _terms(value: Node, summed: int, own: Sequence[int]) -> list[_Term]:
    """Expand a value into terms whose factors each vary along the `summed` axis or the `own` ones, but not both.

    The list is empty if that cannot be done.
    """
    strides, base = value.geometry.strides, value.base
    if not strides[summed] or not any(strides[axis] for axis in own):
        return [_Term((value,))]
    if base.op not in ("add", "sub", "neg", "mul", "div", "where", "eq"):
        return []
    op, args = base.op, [graph.view(each, value.geometry) for each in base.args]
    if op == "eq":
        axes = set(map(_axis_of_positions, args))
        return [_Term((), axis) for axis in own if axes == {summed, axis}]
    if op == "where" and args[0].base.op == "eq" and graph.is_constant(args[2], 0):
        op, args = "mul", args[:2]
    elif op == "div":
        op, args = "mul", [args[0], 1 / args[1]] if not graph.is_constant(args[0], 1) else []
    elif op == "neg":
        op, args = "mul", [args[0], graph.filled(-1, value.shape)]
    if len(args) != 2:
        return []
    first, second = (_terms(each, summed, own) for each in args)
    if op == "mul":
        pairs = [(left, right) for left in first for right in second]
        if any(None not in (left.diagonal, right.diagonal) for left, right in pairs):
            return []
        terms = [_Term(a.factors + b.factors, b.diagonal if a.diagonal is None else a.diagonal) for a, b in pairs]
    else:
        sign = (graph.filled(-1, value.shape),) * (op == "sub")
        terms = first + [each._replace(factors=each.factors + sign) for each in second] if first and second else []
    return terms if len(terms) <= _MAX_TERMS else []


def _multiplied(factors: Sequence[Node]) -> Node:
    """Multiply factors, beginning with those that vary along the fewest axes."""
    first, *others = sorted(factors, key=lambda each: len(each.geometry.by_stride))
    return math.prod(others, start=first)


def _on_diagonal(value: Node, summed: int, axis: int) -> Node:
    """Read a value with the index along `axis` in place of that along the `summed` axis."""
    strides = value.geometry.strides
    strides = replaced(replaced(strides, axis, strides[axis] + strides[summed]), summed, 0)
    return graph.view(value.base, value.geometry._replace(strides=strides))


def _sum(term: _Term, other: Node, summed: int) -> Node:
    """Sum a term times `other` along an axis. The result is broadcast along that axis."""
    if term.diagonal is not None:
        return _multiplied([_on_diagonal(each, summed, term.diagonal) for each in (other, *term.factors)])
    inside = _multiplied([other, *(each for each in term.factors if each.geometry.strides[summed])])
    axes = sorted({summed, *inside.geometry.by_stride})
    total = graph.reduce("sum", graph.permute(inside, axes), [axes.index(summed)])
    result = graph.spread(total, other.shape, [axis for axis in axes if axis != summed])
    return _multiplied([result, *(each for each in term.factors if not each.geometry.strides[summed])])


def factored_product(first: Traced, second: Traced, axis: int) -> Traced | None:
    """Return `(first * second).sum(axis, keepdim=True)`, or None if neither has a structure that saves work."""
    wide = broadcast(first, second)
    (summed,), nodes = wide[0].node_axes([axis]), [each.node for each in wide]
    for matrix, other in nodes, nodes[::-1]:
        own = [at for at in matrix.geometry.by_stride if not other.geometry.strides[at]]
        if own and summed not in own and matrix.geometry.strides[summed] and (terms := _terms(matrix, summed, own)):
            total = graph.add_all([_sum(each, other, summed) for each in terms])
            result = graph.view(total, contiguous(total.shape).narrowed(summed, 0, 1))
            return Traced(result, replaced(wide[0].shape, axis, 1), wide[0].batch)
    return None
