"""What a traced tensor stands for, and the few operations on it that all rules are written in."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rnnkit.compiler import graph
from rnnkit.compiler.geometry import Geometry, Shape, contiguous, is_free, replaced
from rnnkit.compiler.graph import Node
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.sizes import Extent

Dims = int | Sequence[int] | None

PER_SEQUENCE = "Pass a tensor that has a row for each sequence as `context`, and take the batch size from `x.shape`"
_MIXES_ROWS = "A compiled step works on each sequence alone, so move this out of the step"


def _operator(op: str, swapped: bool = False) -> Callable[[Traced, Traced | float], Traced]:
    return lambda self, other: pointwise(partial(graph.apply, op), *(self, other)[:: -1 if swapped else 1])


@dataclass(frozen=True, slots=True)
class Traced:
    """A tensor in a step, as the `node` that gives its part for one sequence.

    `shape` is that part's. The tensor has the batch size times as many elements along the axis `batch`, sequence by
    sequence. If `batch` is None, it is the same for all sequences.
    """

    node: Node
    shape: Shape
    batch: int | None = None

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __rsub__, __rtruediv__ = _operator("sub", swapped=True), _operator("div", swapped=True)

    def __neg__(self) -> Traced:
        return self.apply("neg")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def extents(self) -> tuple[Extent, ...]:
        return tuple(Extent(size, axis == self.batch) for axis, size in enumerate(self.shape))

    def apply(self, op: str, *others: Traced | float) -> Traced:
        return pointwise(partial(graph.apply, op), self, *others)

    def axis(self, dim: int) -> int:
        """Return the axis that `dim` names, which must not be the batch axis."""
        if not -self.ndim <= dim < self.ndim:
            raise ValueError(dim)
        if dim % self.ndim == self.batch:
            raise UnsupportedError("over the batch dimension", _MIXES_ROWS)
        return dim % self.ndim

    def axes(self, dim: Dims) -> list[int]:
        """Return the axes that a reduction's `dim` names. None or an empty list means all."""
        return sorted(map(self.axis, [dim] if isinstance(dim, int) else dim or range(self.ndim)))

    def viewed(self, geometry: Geometry, batch: int | None) -> Traced:
        return Traced(graph.view(self.node, geometry), geometry.shape, batch)

    def reshaped(self, shape: Sequence[int], batch: int | None) -> Traced:
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(shape)
        return self.viewed(contiguous(shape), batch)

    def narrowed(self, axis: int, start: int, length: int, step: int = 1) -> Traced:
        return self.viewed(contiguous(self.shape).narrowed(axis, start, length, step), self.batch)

    def permuted(self, order: Sequence[int]) -> Traced:
        return self.viewed(
            contiguous(self.shape).picked(order), None if self.batch is None else order.index(self.batch)
        )

    def without(self, axes: Iterable[int]) -> Traced:
        """Drop some axes of size 1."""
        dropped = set(axes)
        return self.permuted([axis for axis in range(self.ndim) if axis not in dropped])

    def unsqueezed(self, axis: int) -> Traced:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return Traced(self.node, shape, self.batch if self.batch is None else self.batch + (axis <= self.batch))

    def require_broadcast(self, shape: Shape, batch: int | None) -> None:
        """Raise an error unless this tensor broadcasts to `shape`, whose batch axis is `batch`."""
        missing = len(shape) - self.ndim
        own = (1,) * missing + self.shape
        if self.batch is not None and (self.batch + missing != batch or own[batch] != shape[batch]):
            raise UnsupportedError("across the sequences of the batch", _MIXES_ROWS)
        if self.batch is None and batch is not None and own[batch] != 1:
            raise UnsupportedError(f"with a tensor of shape {self.shape}", PER_SEQUENCE)
        if any(size not in (1, wanted) for size, wanted in zip(own, shape, strict=True)):
            raise ValueError(shape)

    def expanded(self, shape: Shape, batch: int | None) -> Traced:
        self.require_broadcast(shape, batch)
        own = contiguous((1,) * (len(shape) - self.ndim) + self.shape)
        strides = (stride * (size != 1) for size, stride in zip(own.shape, own.strides, strict=True))
        return self.viewed(Geometry(shape, tuple(strides)), batch)

    def node_axes(self, axes: Iterable[int]) -> list[int]:
        """Translate axes to those of the node, which has none of size 1."""
        return [sum(size != 1 for size in self.shape[:axis]) for axis in axes if self.shape[axis] != 1]

    def reduced(self, op: str, dim: Dims, keepdim: bool = True) -> Traced:
        """Take the "sum" or the "max" over some axes."""
        axes = self.axes(dim)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        result = Traced(graph.reduce(op, self.node, self.node_axes(axes)), shape, self.batch)
        return result if keepdim else result.without(axes)


@dataclass(frozen=True, slots=True)
class Mask(Traced):
    """A boolean tensor, for the rules to which it means something else than its zeros and ones do."""


@dataclass(frozen=True, slots=True)
class Complex:
    """A complex tensor in a step. Its two parts have one shape."""

    real: Traced
    imag: Traced


def number(value: Traced | Extent | float) -> Traced:
    """Turn a Python number, or the length of a context, into a tensor without axes."""
    if isinstance(value, Extent):
        if value.batched:
            raise UnsupportedError("with the batch size as a number", _MIXES_ROWS)
        return count(value.per_row)
    return value if isinstance(value, Traced) else Traced(graph.constant(value), ())


def count(size: int) -> Traced:
    """Return a size as a number in the step. A free one is counted at run time."""
    return Traced(graph.reduce("sum", graph.filled(1, (size,)), [0]) if is_free(size) else graph.constant(size), ())


def positions(size: int) -> Traced:
    """Return the numbers from 0 to `size` - 1."""
    ones = graph.filled(1, (size,))
    return Traced(graph.node("cumsum", (ones,), ones.shape, (0, False)) if size > 1 else ones, (size,)) - 1


def positions_along(input: Traced, dim: int) -> Traced:
    """Return the positions along an axis, shaped to broadcast with `input`."""
    axis = input.axis(dim)
    return positions(input.shape[axis]).reshaped((input.shape[axis], *[1] * (input.ndim - 1 - axis)), None)


def common_shape(values: Sequence[Traced]) -> tuple[Shape, int | None]:
    """Return the shape that tensors broadcast to, and its batch axis."""
    ndim = max(each.ndim for each in values)
    shape = tuple(map(max, zip(*((1,) * (ndim - each.ndim) + each.shape for each in values), strict=True)))
    for each in values:
        if each.batch is not None:
            batch = each.batch + ndim - each.ndim
            return replaced(shape, batch, each.shape[each.batch]), batch
    return shape, None


def broadcast(*values: Traced) -> list[Traced]:
    shape, batch = common_shape(values)
    return [each if (each.shape, each.batch) == (shape, batch) else each.expanded(shape, batch) for each in values]


def pointwise(formula: Callable[..., Node], *args: Any, **kwargs: Any) -> Traced:
    """Apply a formula on nodes of one shape to tensors that broadcast. Other arguments are passed as they are."""
    given = [number(each) if isinstance(each, Extent) else each for each in (*args, *kwargs.values())]
    tensors = broadcast(*(each for each in given if isinstance(each, Traced)))
    nodes = (each.node for each in tensors)
    terms = [next(nodes) if isinstance(each, Traced) else each for each in given]
    result, like = formula(*terms[: len(args)], **dict(zip(kwargs, terms[len(args) :], strict=True))), tensors[0]
    return Traced(result if result.shape else graph.filled(result, like.node.shape), like.shape, like.batch)


def where(condition: Traced, yes: Traced | float, no: Traced | float) -> Traced:
    return condition.apply("where", yes, no)


def shape_of(extents: Sequence[Extent | int]) -> tuple[Shape, int | None]:
    """Split the sizes that a step asks for into a shape for one sequence, and its batch axis."""
    sizes = [each if isinstance(each, Extent) else Extent(each) for each in extents]
    batched = [axis for axis, each in enumerate(sizes) if each.batched]
    if len(batched) > 1:
        raise UnsupportedError("across the sequences of the batch", _MIXES_ROWS)
    return tuple(each.per_row for each in sizes), batched[0] if batched else None


def listed(sizes: Sequence[Any]) -> Sequence[Any]:
    """Return sizes that were given either as separate arguments or as one sequence."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple) else sizes
