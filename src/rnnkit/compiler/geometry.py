"""Strided index maps, which describe every view, slice and concatenation in the compiler.

A size that is known only at run time, such as the length of an attention memory, is the huge integer `FREE`. Python's
integer arithmetic then computes `a + b * FREE` exactly, and `concrete` puts in the real length.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnkit.kernels.values import Value

FREE = 2**64

Shape = tuple[int, ...]


def coefficients(size: int) -> tuple[int, int]:
    """Split a size, stride or offset into (a, b) such that it equals `a + b * FREE`."""
    multiple = (size + FREE // 2) // FREE
    return size - multiple * FREE, multiple


def concrete[Length: (int, Value)](size: int, length: Length) -> Length | int:
    """Return a size, stride or offset with the `length` of the free axis put in, which may be symbolic."""
    fixed, multiple = coefficients(size)
    return length * multiple + fixed if multiple else fixed


def is_free(size: int) -> bool:
    return abs(size) >= FREE // 2


class Geometry(NamedTuple):
    """Maps each index of an array of `shape` to the position `offset + index · strides` in a flat array."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == contiguous(self.shape).strides

    @property
    def by_stride(self) -> Shape:
        """The axes that are not broadcast, from the largest stride to the smallest."""
        axes = (axis for axis, stride in enumerate(self.strides) if stride)
        return tuple(sorted(axes, key=lambda axis: -abs(self.strides[axis])))

    def picked(self, axes: Iterable[int]) -> Geometry:
        """Keep only these axes, in this order."""
        axes = tuple(axes)
        return Geometry(tuple(self.shape[at] for at in axes), tuple(self.strides[at] for at in axes), self.offset)

    def squeezed(self) -> Geometry:
        return self.picked(axis for axis, size in enumerate(self.shape) if size != 1) if 1 in self.shape else self

    def narrowed(self, axis: int, start: int, length: int, step: int = 1) -> Geometry:
        stride = self.strides[axis]
        shape, strides = replaced(self.shape, axis, length), replaced(self.strides, axis, stride * step)
        return Geometry(shape, strides, self.offset + start * stride)

    def concrete(self, length: int) -> Geometry:
        shape, strides = (tuple(concrete(each, length) for each in sizes) for sizes in self[:2])
        return Geometry(shape, strides, concrete(self.offset, length))

    def positions(self) -> NDArray[np.int64]:
        """List the position of every element, in row-major order."""
        found = np.array([self.offset], np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            found = np.add.outer(found, np.arange(size) * stride).ravel()
        return found

    def overlaps_itself(self) -> bool:
        """Tell whether two indices may share a position other than by broadcasting, as sliding windows do."""
        reach = 0
        for axis in reversed(self.by_stride):
            if self.shape[axis] > 1 and abs(self.strides[axis]) <= reach:
                return True
            reach += abs(self.strides[axis]) * (self.shape[axis] - 1)
        return False


def replaced(sizes: Shape, axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def contiguous(shape: Sequence[int], offset: int = 0) -> Geometry:
    return Geometry(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)


def coalesced(*geometries: Geometry) -> list[Geometry]:
    """Drop the axes of size 1 from geometries of one shape, and merge neighbouring axes wherever all of them allow."""
    merged = [each.squeezed() for each in geometries]
    for axis in reversed(range(1, len(merged[0].shape))):
        outer, inner = merged[0].shape[axis - 1 : axis + 1]
        if all(each.strides[axis - 1] == each.strides[axis] * inner for each in merged):
            kept = [at for at in range(len(merged[0].shape)) if at != axis - 1]
            merged = [each.narrowed(axis, 0, outer * inner).picked(kept) for each in merged]
    return merged


def _index(position: int, outer: Geometry) -> list[int] | None:
    index, rest = [0] * len(outer.shape), abs(position)
    for axis in outer.by_stride:
        index[axis], rest = divmod(rest, outer.strides[axis])
    return None if rest else [each if position >= 0 else -each for each in index]


def indices_in(inner: Geometry, outer: Geometry) -> list[list[int]] | None:
    """Express `inner` in the indices of `outer`: as its first element's index, and then the step along each axis.

    The result is None if `inner` leaves `outer`, or runs from the end of one of its axes on into the next.
    """
    found = [_index(each, outer) for each in (inner.offset - outer.offset, *inner.strides)]
    indices = [each for each in found if each is not None]
    if len(indices) < len(found):
        return None
    origin, *steps = indices
    for axis, size in enumerate(outer.shape):
        low, high = _span(Geometry(inner.shape, tuple(step[axis] for step in steps), origin[axis]))
        if low < 0 or high >= size:
            return None
    return indices


def moved(inner: Geometry, source: Geometry, target: Geometry) -> Geometry | None:
    """Locate the elements `inner` once the array at `source` has moved to `target`. None if no strides express that."""
    source, target = coalesced(source, target)
    if (indices := indices_in(inner, source)) is None:
        return None
    offset, *strides = (int(math.sumprod(index, target.strides)) for index in indices)
    return Geometry(inner.shape, tuple(strides), target.offset + offset)


def _span(geometry: Geometry) -> tuple[int, int]:
    """Return the lowest and the highest position that a geometry reaches."""
    reaches = [stride * (size - 1) for size, stride in zip(geometry.shape, geometry.strides, strict=True)]
    low, high = (geometry.offset + sum(bound(each, 0) for each in reaches) for bound in (min, max))
    return low, high


def overlap(first: Geometry, second: Geometry) -> bool:
    """Tell whether two geometries share a position. A free axis is always whole, so its length is of no account."""
    (low, high), (other_low, other_high) = _span(first), _span(second)
    if high < other_low or other_high < low:
        return False
    return bool(np.isin(first.concrete(3).positions(), second.concrete(3).positions(), kind="table").any())


def cover(pieces: Sequence[Geometry], size: int) -> bool:
    """Tell whether each of `size` positions lies in exactly one of the pieces."""
    return sum(each.size for each in pieces) == size and not any(overlap(*pair) for pair in combinations(pieces, 2))
