"""Rules for indices that a step computes. Each index is compared with every position along its axis.

Compiled code cannot raise an error, so an index that is out of range gives NaN. Among integers, `running` notices that.
"""

import math
from collections.abc import Callable
from typing import Any

from rnnkit.compiler.geometry import concrete, is_free
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.values import Traced, common_shape, number, positions, positions_along, where

_MAX_COMPARISONS = 2**14  # for one sequence. Beyond that, PyTorch's own indexing is faster


def _require_small(*values: Traced) -> None:
    if concrete(math.prod(common_shape(values)[0]), 1) > _MAX_COMPARISONS:
        raise UnsupportedError(f"with computed indices that need more than {_MAX_COMPARISONS} comparisons")


def _chosen(hits: Traced, values: Traced, axis: int) -> Traced:
    """Sum the values along an axis where `hits` is true. The others may be infinite."""
    _require_small(hits, values)
    return where(hits, values, 0).reduced("sum", axis, keepdim=False)


def _inside(index: Traced, size: Traced) -> Traced:
    return (-index).apply("le", 0) * index.apply("lt", size)


def _picked(input: Traced, axis: int, index: Traced, wraps: bool = False) -> Traced:
    """Pick one element along an axis. `index` has the axes of `input`, and size 1 along that one."""
    size = number(input.extents[input.axis(axis)])
    index = where(index.apply("lt", 0), index + size, index) if wraps else index
    found = _chosen(index.apply("eq", positions_along(input, axis)), input, axis)
    return where(_inside(index, size).without([axis]), found, math.nan)


def looked_up(input: Traced, dim: int, index: Traced, wraps: bool = False) -> Traced:
    """Replace an axis by those of `index`. If `wraps`, negative indices count from the end."""
    axis, added = input.axis(dim), index.ndim
    for _ in range(added):
        input = input.unsqueezed(axis)
    for _ in range(axis):
        index = index.unsqueezed(0)
    while index.ndim < input.ndim:
        index = index.unsqueezed(index.ndim)
    return _picked(input, axis + added, index, wraps)


def _gather(input: Traced, dim: int, index: Traced) -> Traced:
    axis = input.axis(dim)
    return _picked(input.unsqueezed(axis), axis + 1, index.unsqueezed(axis + 1))


def _scattered(input: Traced, dim: int, index: Traced, src: Traced | float, adds: bool) -> Traced:
    axis = input.axis(dim)
    if any(
        own != other for at, (own, other) in enumerate(zip(index.extents, input.extents, strict=True)) if at != axis
    ):
        raise UnsupportedError("with an index that covers a part of the other axes")
    hits = index.unsqueezed(axis).apply("eq", positions_along(input.unsqueezed(axis + 1), axis))
    values = number(src).expanded(index.shape, index.batch).unsqueezed(axis)
    if adds:
        result = input + _chosen(hits, values, axis + 1)
    else:  # of equal indices, the last wins
        order = positions_along(hits, axis + 1)
        last = where(hits, order, -1).reduced("max", axis + 1)
        result = where(
            last.apply("lt", 0).without([axis + 1]), input, _chosen(last.apply("eq", order), values, axis + 1)
        )
    return where((1 - _inside(index, number(input.extents[axis]))).reduced("max", axis), math.nan, result)


def _sort(
    input: Traced, dim: int = -1, descending: bool = False, stable: bool = True, first: int | None = None
) -> tuple[Traced, Traced]:
    """Sort stably, by counting the elements that come before each, and keep the `first` few. NaN is the largest."""
    axis = input.axis(dim)
    keys = input.apply("detach")
    own, other = keys.unsqueezed(axis + 1), keys.unsqueezed(axis)
    low, high = (own, other) if descending else (other, own)
    missing = [1 - each.apply("eq", each) for each in (low, high)]
    less = low.apply("lt", high) + (1 - missing[0]) * missing[1]
    tied = low.apply("eq", high) + missing[0] * missing[1]
    rows, columns = positions_along(own, axis), positions_along(other, axis + 1)
    ranks = (less + tied * columns.apply("lt", rows)).reduced("sum", axis + 1, keepdim=False)
    _require_small(own, other)
    hits = ranks.unsqueezed(axis).apply("eq", rows if first is None else rows.narrowed(0, 0, first))
    return _chosen(hits, input.unsqueezed(axis), axis + 1), _chosen(hits, columns, axis + 1).apply("detach")


def _topk(input: Traced, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Traced, Traced]:
    if is_free(input.shape[axis := input.axis(dim)]):
        raise UnsupportedError("along a context's free axis")
    return _sort(input, axis, largest, first=k)


def _one_hot(input: Traced, num_classes: int) -> Traced:
    if num_classes < 0:
        raise UnsupportedError("without num_classes")
    index = input.unsqueezed(input.ndim)
    return where(_inside(index, number(num_classes)), index.apply("eq", positions(num_classes)), math.nan)


def _embedding(
    input: Traced, weight: Traced, padding_idx: int | None = None, max_norm: None = None, norm_type: float = 2,
    scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Traced:  # fmt: skip
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise UnsupportedError("with max_norm, scale_grad_by_freq or sparse")
    rows = looked_up(weight, 0, input)
    if padding_idx is None:
        return rows
    return where(input.unsqueezed(input.ndim).apply("eq", padding_idx % weight.shape[0]), rows.apply("detach"), rows)


INDEXING: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": lambda input, dim, index, src=None, value=None: _scattered(
        input, dim, index, value if src is None else src, adds=False
    ),
    "scatter_add": lambda input, dim, index, src: _scattered(input, dim, index, src, adds=True),
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    "topk": _topk,
    "one_hot": _one_hot,
    "embedding": _embedding,
}
