"""Rules for the PyTorch functions that create tensors or copy elements around, other than views."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

from torch import Tensor

from rnnkit.compiler import graph
from rnnkit.compiler.geometry import contiguous, is_free, replaced
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.factoring import identity
from rnnkit.compiler.rules.indexing import looked_up
from rnnkit.compiler.rules.values import Dims, Mask, Traced, broadcast, listed, number, positions, shape_of, where
from rnnkit.compiler.rules.views import viewed
from rnnkit.compiler.sizes import Extent

_MAX_RUNS = 32  # of consecutive indices in a constant index, or elements of a window. Each becomes a piece of code


def _fixed_axis(input: Traced, dim: int) -> int:
    if is_free(input.shape[axis := input.axis(dim)]):
        raise UnsupportedError("along a context's free axis")
    return axis


def cat(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    like = next((each for each in tensors if each.batch is not None), tensors[0])
    axis = _fixed_axis(like, dim)
    sizes = [each.shape[_fixed_axis(each, dim)] for each in tensors]
    whole = contiguous(replaced(like.shape, axis, sum(sizes)))
    places = [
        whole.narrowed(axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    ]
    pieces = [(each.expanded(place.shape, like.batch).node, place) for each, place in zip(tensors, places, strict=True)]
    return Traced(graph.join(whole.shape, pieces), whole.shape, like.batch)


def stack(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    axis = dim % (tensors[0].ndim + 1)
    return cat([each.unsqueezed(axis) for each in tensors], axis)


def windows(input: Traced, dimension: int, size: int, step: int, gap: int = 1) -> Traced:
    """Slide a window of `size` elements, which are `gap` apart, along an axis. They become a new last axis."""
    axis = _fixed_axis(input, dimension)
    if size > _MAX_RUNS:
        raise UnsupportedError(f"with windows of more than {_MAX_RUNS} elements")
    count = (input.shape[axis] - gap * (size - 1) - 1) // step + 1
    if count < 1:
        raise ValueError(size)
    return stack([input.narrowed(axis, at * gap, count, step) for at in range(size)], -1)


def _unfold(input: Traced, dimension: int, size: int, step: int) -> Any:
    return windows(input, dimension, size, step) if step < size else viewed(Tensor.unfold, input, dimension, size, step)


def _roll(input: Traced, shifts: int | Sequence[int], dims: Dims = None) -> Traced:
    if dims is None:
        raise UnsupportedError("without dims")
    for shift, dim in zip(*(each if isinstance(each, Sequence) else [each] for each in (shifts, dims)), strict=True):
        size = input.shape[axis := _fixed_axis(input, dim)]
        if moved := shift % size:
            input = cat([input.narrowed(axis, size - moved, moved), input.narrowed(axis, 0, size - moved)], axis)
    return input


def _flip(input: Traced, *axes: Any, dims: Sequence[int] = ()) -> Traced:
    for axis in (_fixed_axis(input, dim) for dim in (*listed(axes), *dims)):
        input = input.narrowed(axis, input.shape[axis] - 1, input.shape[axis], -1)
    return input


def _pad(input: Traced, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Traced:
    for dim, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        if not before and not after:
            continue
        size = input.shape[axis := _fixed_axis(input, -dim)]
        if mode == "constant":
            margin = replaced(input.shape, axis, max(before, after, 1))
            ends = [
                number(value or 0).expanded(margin, input.batch).narrowed(axis, 0, n) for n in (before, after) if n > 0
            ]
            kept = input.narrowed(axis, max(-before, 0), size + min(before, 0) + min(after, 0))
            input = cat([*ends[: before > 0], kept, *ends[before > 0 :]], axis)
        else:
            source = _SOURCES[mode]
            input = _index_select(input, axis, [source(at, size) for at in range(-before, size + after)])
    return input


# For each mode of padding, the index that an index past the ends stands for.
_SOURCES: dict[str, Callable[[int, int], int]] = {
    "circular": lambda at, size: at % size,
    "replicate": lambda at, size: min(max(at, 0), size - 1),
    "reflect": lambda at, size: size - 1 - abs(size - 1 - abs(at)),
}


def _repeated(input: Traced, axis: int, times: Extent | int, each: bool) -> Traced:
    """Repeat a whole axis, or `each` of its elements."""
    factor = times if isinstance(times, Extent) else Extent(times)
    if factor.batched and (input.batch is not None or (each and input.shape[axis] > 1)):
        raise UnsupportedError("with the batch size")
    if factor.per_row == 1 and not factor.batched:
        return input
    if not each:
        input.axis(axis)
    split = input.unsqueezed(axis + each)
    wide = split.expanded(replaced(split.shape, axis + each, factor.per_row), split.batch)
    shape = replaced(input.shape, axis, input.shape[axis] * factor.per_row)
    return wide.reshaped(shape, axis if factor.batched else input.batch)


def _repeat(input: Traced, *sizes: Any) -> Traced:
    repeats = listed(sizes)
    while input.ndim < len(repeats):
        input = input.unsqueezed(0)
    for axis, times in enumerate(repeats, input.ndim - len(repeats)):
        input = _repeated(input, axis, times, each=False)
    return input


def _repeat_interleave(input: Traced, repeats: int, dim: int) -> Traced:
    if not isinstance(repeats, int):
        raise UnsupportedError("with a tensor of repeats")
    return _repeated(input, dim % input.ndim, repeats, each=True)


def _index_select(input: Traced, dim: int, index: Sequence[int] | Traced) -> Traced:
    if isinstance(index, Traced):
        return looked_up(input, dim, index, wraps=True)
    size = input.shape[axis := _fixed_axis(input, dim)]
    runs = [
        [at for _, at in run]
        for _, run in groupby(enumerate(at % size for at in index), lambda pair: pair[1] - pair[0])
    ]
    if len(runs) > _MAX_RUNS:
        raise UnsupportedError(f"with more than {_MAX_RUNS} scattered indices", "Multiply by a matrix instead")
    return cat([input.narrowed(axis, run[0], len(run)) for run in runs], axis)


def _getitem(input: Traced, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    lists = [at for at, part in enumerate(parts) if isinstance(part, tuple | Traced)]
    if not lists:
        return viewed(Tensor.__getitem__, input, index)
    if any(isinstance(part, Mask) for part in parts):
        raise UnsupportedError("with a boolean mask", "Choose between values with torch.where")
    if len(lists) > 1 or any(isinstance(part, int) for part in parts):
        raise UnsupportedError("with several indices, of which one is a tensor or a list", "Use gather")
    before, after = parts[: lists[0]], parts[lists[0] + 1 :]
    sliced = viewed(Tensor.__getitem__, input, (*before, slice(None), *after))
    return _index_select(sliced, -1 - len(after) if ... in before else len(before), parts[lists[0]])


def _setitem(input: Traced, index: Any, value: Traced | float) -> Traced:
    new = number(value)
    if isinstance(index, Mask):
        mask = index.reshaped((*index.shape, *[1] * (input.ndim - index.ndim)), index.batch)
        if new.ndim:
            raise UnsupportedError("of several values through a mask")
        return where(mask, new, input)
    if any(isinstance(part, Traced) for part in (index if type(index) is tuple else (index,))):
        raise UnsupportedError("with a tensor among its indices", "Use scatter or torch.where")
    target = viewed(
        Tensor.__getitem__, Traced(graph.node("state", (), input.node.shape, -1), input.shape, input.batch), index
    )
    while new.ndim > target.ndim and new.shape[0] == 1 and new.batch != 0:
        new = new.without([0])
    piece = new.expanded(target.shape, target.batch).node, target.node.geometry
    return Traced(graph.join(input.shape, [piece], input.node), input.shape, input.batch)


def _diagonal_of(input: Traced) -> Traced:
    """Return, for the last two axes, the column minus the row."""
    rows, columns = (input.shape[input.axis(dim)] for dim in (-2, -1))
    return positions(columns) - positions(rows).unsqueezed(1)


def _diag_embed(input: Traced) -> Traced:
    return where(identity(input.shape[_fixed_axis(input, -1)]), input.unsqueezed(input.ndim), 0)


def _glu(input: Traced, dim: int = -1) -> Traced:
    half = input.shape[axis := _fixed_axis(input, dim)] // 2
    return input.narrowed(axis, 0, half) * input.narrowed(axis, half, half).apply("sigmoid")


def per_channel(values: Traced, like: Traced) -> Traced:
    """Shape a vector so that it broadcasts along axis 1 of `like`."""
    return values.reshaped((math.prod(values.shape), *[1] * (like.ndim - 2)), None)


def _filled(value: Traced | float, *sizes: Any, size: Sequence[Any] = (), **_: object) -> Traced:
    return number(value).expanded(*shape_of([*listed(sizes), *size]))


def _same(input: Traced, *_: object, **__: object) -> Traced:
    """Translate a copy or a cast as the identity. The tracer checks the dtype and device of every result."""
    return input


STRUCTURE: dict[str, Callable[..., Any]] = {
    "cat": cat,
    "hstack": lambda tensors: cat(tensors, min(tensors[0].ndim - 1, 1)),
    "stack": stack,
    "unfold": _unfold,
    "roll": _roll,
    "flip": _flip,
    "pad": _pad,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "index_select": _index_select,
    "getitem": _getitem,
    "setitem": _setitem,
    "tril": lambda input, diagonal=0: where(_diagonal_of(input).apply("le", diagonal), input, 0),
    "triu": lambda input, diagonal=0: where(_diagonal_of(input).apply("lt", diagonal), 0, input),
    "diag_embed": _diag_embed,
    "to": _same,
}

# These are not linear in their arguments, or take none.
OTHERS: dict[str, Callable[..., Any]] = {
    "broadcast_tensors": lambda *tensors: tuple(broadcast(*tensors)),
    "glu": _glu,
    "prelu": lambda input, weight: where(input.apply("le", 0), input * per_channel(weight, input), input),
    **{name: partial(_filled, value) for name, value in (("zeros", 0), ("empty", 0), ("ones", 1))},
    "full": lambda size, fill_value, **_: _filled(fill_value, size),
}
