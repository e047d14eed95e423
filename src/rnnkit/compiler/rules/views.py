"""The one rule for all of PyTorch's views, from `reshape` and `transpose` to `chunk` and indexing.

It runs the function on a tensor without data, whose batch size and free length are large primes, and reads the strides
of the result. So each spelling means exactly what it means to PyTorch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler.geometry import FREE, Geometry, concrete, is_free
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.values import Traced
from rnnkit.compiler.sizes import Extent

_NAMES = """
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze transpose swapaxes swapdims t T mT permute
    movedim moveaxis expand expand_as broadcast_to getitem narrow select chunk split split_with_sizes tensor_split
    hsplit dsplit unsafe_chunk unsafe_split unbind diagonal unfold atleast_2d atleast_3d
"""
VIEWS = frozenset(_NAMES.split())

_BATCH, _LENGTH = 65_537, 4_194_301


def _mixed() -> UnsupportedError:
    remedy = "Keep the batch axis whole, and in front of any axis that it is merged with"
    return UnsupportedError("in a way that mixes or drops sequences", remedy)


def _size(extent: Extent) -> int:
    return concrete(extent.per_row, _LENGTH) * (_BATCH if extent.batched else 1)


def _stand_in(value: Any) -> Any:
    if isinstance(value, Traced):
        return torch.empty([*map(_size, value.extents)], device="meta")
    if isinstance(value, slice):
        return slice(*_stand_in((value.start, value.stop, value.step)))
    return (
        tuple(map(_stand_in, value)) if type(value) is tuple else _size(value) if isinstance(value, Extent) else value
    )


def _for_one_row(source: Traced, found: Geometry, batch: int | None) -> Geometry:
    """Remove the batch from the geometry of a view of `source`, if the view takes each sequence whole and in order."""
    if batch is None:
        if source.batch is not None:
            raise _mixed()
        return found
    shape = tuple(size // _BATCH if axis == batch else size for axis, size in enumerate(found.shape))
    if source.batch is None:
        if found.strides[batch]:
            raise _mixed()
        return found._replace(shape=shape)
    row = concrete(math.prod(source.shape[source.batch :]), _LENGTH)
    split = [divmod(each, _BATCH * row) for each in (found.offset, *found.strides)]
    reach = split[0][1] + sum(inner * (size - 1) for (_, inner), size in zip(split[1:], shape, strict=True))
    if shape[batch] * found.strides[batch] != row or reach >= row:
        raise _mixed()
    offset, *strides = (outer * row + inner for outer, inner in split)
    return Geometry(shape, tuple(strides), offset)


def _read(source: Traced, result: Tensor) -> Traced:
    if not result.numel():
        raise UnsupportedError("with an empty result")
    batched = [axis for axis, size in enumerate(result.shape) if size % _BATCH == 0]
    if len(batched) > 1:
        raise _mixed()
    batch = batched[0] if batched else None
    geometry = _for_one_row(source, Geometry(tuple(result.shape), result.stride(), int(result.storage_offset())), batch)

    def symbolic(size: int) -> int:
        return size // _LENGTH * FREE + size % _LENGTH

    if is_free(source.node.size) and geometry.size % _LENGTH:
        raise UnsupportedError("along a context's free axis")
    if is_free(source.node.size):
        geometry = geometry._replace(strides=tuple(map(symbolic, geometry.strides)), offset=symbolic(geometry.offset))
    geometry = geometry._replace(shape=tuple(size if size % _LENGTH else symbolic(size) for size in geometry.shape))
    if geometry.overlaps_itself():
        raise UnsupportedError("with windows that overlap")
    return source.viewed(geometry, batch)


def viewed(function: Callable[..., Any], input: Traced, *args: Any, **kwargs: Any) -> Any:
    """Translate a call of a function that returns a view of its first argument, or a tuple of them."""
    try:
        whole = _stand_in(input)
        results = function(whole, *_stand_in(args), **{key: _stand_in(each) for key, each in kwargs.items()})
    except (RuntimeError, IndexError) as error:
        raise UnsupportedError(
            "with sizes that do not fit every batch", "Take the batch size from `x.shape`"
        ) from error
    pieces = results if isinstance(results, tuple) else (results,)
    storage = whole.untyped_storage()._cdata
    if any(each.untyped_storage()._cdata != storage or each.dtype != whole.dtype for each in pieces):
        raise UnsupportedError("that is not a view")
    found = tuple(_read(input, each) for each in pieces)
    return found if isinstance(results, tuple) else found[0]
