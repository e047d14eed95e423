"""Translates the PyTorch operations that create, reshape and index tensors into ONNX nodes, with their signatures."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import numpy as np
import torch

from rnnkit.backends.onnx.builder import Value, as_value, cast, lookup, node, op, translates, unsupported, vector

_END = 2**62


def _listed(sizes: Sequence[Any]) -> list[Any]:
    """Normalises sizes to a list. PyTorch takes them either as separate arguments or as one sequence."""
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)


def _fixed(sizes: Sequence[Any]) -> list[int | None]:
    return [None if isinstance(size, Value) else size for size in sizes]


def promoted(*operands: Any, floating: bool = False) -> list[Value]:
    """Cast ONNX values to their common dtype by PyTorch's promotion rules. With `floating`, integers become float."""

    def rank(each: Any) -> tuple[int, bool]:
        dtype = as_value(each).dtype
        return 2 if dtype.is_floating_point else int(dtype != torch.bool), as_value(each).ndim > 0

    ranks = list(map(rank, operands))
    dtype, *others = (as_value(each).dtype for each, own in zip(operands, ranks, strict=True) if own == max(ranks))
    for other in others:
        dtype = torch.promote_types(dtype, other)
    return [cast(each, torch.float32 if floating and not dtype.is_floating_point else dtype) for each in operands]


@translates("as_tensor", "to", "astype", "type", "type_as", "contiguous", "detach", "cpu")
def to(x: Any, *targets: Any, dtype: Any = None, device: Any = None) -> Value:
    for target in targets:
        if not isinstance(target, str | torch.device):
            dtype = target.dtype if isinstance(target, Value | torch.Tensor) else target
    return as_value(x) if dtype is None else cast(x, dtype)


for _name in ("float", "double", "long", "int", "bool"):
    translates(_name)(lambda x, *, name=_name: cast(x, getattr(torch, name)))
translates("clone")(lambda x: op.Identity(x))
translates("dim")(lambda x: x.ndim)
translates("is_floating_point")(lambda x: x.dtype.is_floating_point)
translates("is_complex")(lambda x: x.dtype.is_complex)
translates("numel")(lambda x: math.prod(x.shape))


@translates()
def full(size: Sequence[Any], fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    result = expand(to(fill_value, dtype=dtype) if dtype is None else cast(fill_value, dtype), size)
    result.fill = fill_value
    return result


@translates("full_like", "numpy.full_like")
def full_like(x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
    return full(x.shape, fill_value, dtype=dtype or x.dtype)


def _filled_with(name: str, number: int) -> None:
    def create(*size: Any, dtype: Any = None, device: Any = None) -> Value:
        return full(_listed(size), number, dtype=dtype or torch.float32)

    translates(name)(create)
    translates(f"new_{name}")(lambda x, *size, dtype=None: create(*size, dtype=dtype or x.dtype))
    translates(f"{name}_like")(lambda x, dtype=None: full_like(x, number, dtype=dtype))


_filled_with("zeros", 0)
_filled_with("ones", 1)
translates("new_full")(lambda x, size, fill_value: full(size, fill_value, dtype=x.dtype))


@translates("arange", "numpy.arange")
def arange(start: Any, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Value:
    return to(op.Range(*promoted(*((0, start) if end is None else (start, end)), step)), dtype=dtype)


@translates()
def expand(x: Any, *size: Any) -> Value:
    """Translate `Tensor.expand` into ONNX's Expand, which keeps any axis for which the size 1 or -1 is given."""
    x, sizes = as_value(x), [1 if isinstance(each, int) and each < 0 else each for each in _listed(size)]
    pairs = zip_longest(reversed(x.dims), reversed(_fixed(sizes)), fillvalue=1)
    dims = [own if new == 1 or (new is None and own != 1) else new for own, new in pairs]
    return op.Expand(x, vector(*sizes)).shaped(dims[::-1])


translates("expand_as")(lambda x, other: expand(x, other.shape))


@translates("reshape", "view")
def reshape(x: Any, *shape: Any) -> Value:
    """Translate `torch.reshape` into ONNX. A size of -1 is computed explicitly, as ONNX cannot for an empty tensor."""
    x, sizes = as_value(x), _listed(shape)
    dims = _fixed(sizes)
    if x.ndim and dims[:1] == [-1] and all(x.dims[1:]) and all(dims) and math.prod(x.shape[1:]) == math.prod(sizes[1:]):
        return op.Reshape(x, [0, *sizes[1:]]).shaped([x.dims[0], *dims[1:]])  # 0 keeps the first axis as it is
    if -1 in dims:
        missing = dims.index(-1)
        others = math.prod(sizes[:missing] + sizes[missing + 1 :])
        sizes[missing] = math.prod(x.shape) // (others.clamp(min=1) if isinstance(others, Value) else others)
    return op.Reshape(x, vector(*sizes), allowzero=1).shaped(_fixed(sizes))


@translates("flatten", "ravel")
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    shape, end = x.shape, end_dim % max(x.ndim, 1) + 1
    return reshape(x, *shape[:start_dim], math.prod(shape[start_dim:end]), *shape[end:])


@translates()
def unflatten(x: Value, dim: int, sizes: Sequence[Any]) -> Value:
    rest = math.prod(size for size in sizes if _fixed([size]) != [-1])
    sizes = [x.size(dim) // rest if _fixed([size]) == [-1] else size for size in sizes]
    return reshape(x, *x.shape[:dim], *sizes, *x.shape[dim % x.ndim + 1 :])


translates("unsqueeze")(lambda x, dim: op.Unsqueeze(x, [dim]))


@translates()
def squeeze(x: Value, dim: int) -> Value:
    return op.Squeeze(x, [dim]) if x.dims[dim] in (1, None) else x


@translates()
def permute(x: Value, *dims: Any) -> Value:
    return op.Transpose(x, perm=[dim % x.ndim for dim in _listed(dims)])


@translates()
def transpose(x: Value, dim0: int, dim1: int) -> Value:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(x, order)


translates("t")(lambda x: x.T)


@translates("cat", "concat", "numpy.concatenate")
def cat(tensors: Sequence[Any], dim: int = 0) -> Value:
    return op.Concat(*promoted(*tensors), axis=dim)


@translates("stack", "numpy.stack")
def stack(tensors: Sequence[Any], dim: int = 0) -> Value:
    return cat([op.Unsqueeze(each, [dim]) for each in tensors], dim)


def _sliced(x: Value, dim: int, part: slice) -> Value:
    start, stop, step = part.start, part.stop, part.step or 1
    if start is None and stop is None and step == 1:
        return x
    bounds = vector(0 if start is None else start), vector(_END if stop is None else stop)
    dims, size = list(x.dims), x.dims[dim]
    free = size is None or isinstance(start, Value) or isinstance(stop, Value)
    dims[dim] = None if free else len(range(size or 0)[part])
    return op.Slice(x, *bounds, [dim], [step]).shaped(dims)


translates("narrow")(lambda x, dim, start, length: _sliced(x, dim, slice(start, start + length or None)))


@translates()
def split(x: Value, split_size_or_sections: Any, dim: int = 0) -> tuple[Value, ...]:
    sizes = split_size_or_sections
    if isinstance(sizes, int):
        sizes = [sizes] * -(-_fixed_size(x, dim, "split") // sizes)
    return tuple(_sliced(x, dim, slice(*bounds)) for bounds in pairwise(accumulate(sizes, initial=0)))


def _fixed_size(x: Value, dim: int, operation: str) -> int:
    size = x.dims[dim]
    return unsupported(f"{operation} along an axis whose size is free") if size is None else size


translates("chunk")(lambda x, chunks, dim=0: split(x, -(-_fixed_size(x, dim, "chunk") // chunks), dim))
translates("unbind")(lambda x, dim=0: tuple(x.select(dim, at) for at in range(_fixed_size(x, dim, "unbind"))))


@translates("select", "index_select")
def select(x: Any, dim: int, index: Any) -> Value:
    return lookup(x, cast(index, torch.int64)) if dim == 0 else op.Gather(x, cast(index, torch.int64), axis=dim)


translates("gather")(lambda x, dim, index: op.GatherElements(x, index, axis=dim))


@translates()
def nonzero(x: Value) -> Value:
    return op.NonZero(x).shaped((x.ndim, None)).T


def _is_advanced(part: Any) -> bool:
    return not (part is None or part is ... or isinstance(part, slice)) and as_value(part).ndim > 0


def _coordinates(indices: Sequence[Any]) -> Value:
    """Broadcast index tensors together and stack them on a new last axis, as ONNX's GatherND takes them."""
    zeros = sum(cast(each, torch.int64) for each in indices) * 0
    return stack([zeros + each for each in indices], -1)


def _without_masks(index: Any) -> list[Any]:
    """List the items of a tensor subscript, with each boolean mask replaced by the indices of its true elements."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        is_mask = _is_advanced(part) and as_value(part).dtype == torch.bool
        parts += nonzero(as_value(part)).unbind(1) if is_mask else [part]
    return parts


@translates()
def getitem(x: Any, index: Any) -> Value:
    parts = _without_masks(index)
    if len(parts) == 1 and _is_advanced(parts[0]):
        return select(x, 0, parts[0])
    x, dim, advanced = as_value(x), 0, {}
    skipped = x.ndim - sum(part is not None and part is not ... for part in parts)
    for part in parts:
        if part is ...:
            dim += skipped
        elif part is None or isinstance(part, slice):
            x, dim = op.Unsqueeze(x, [dim]) if part is None else _sliced(x, dim, part), dim + 1
        elif _is_advanced(part):
            advanced[dim], dim = part, dim + 1
        else:
            x = select(x, dim, part)
    if len(advanced) > 1:
        if list(advanced) != list(range(len(advanced))):
            unsupported("several index tensors that are not on the leading axes")
        return op.GatherND(x, _coordinates(list(advanced.values())))
    return select(x, *advanced.popitem()) if advanced else x


@translates()
def setitem(x: Value, index: Any, new: Any) -> Value:
    if not isinstance(index, tuple) and _is_advanced(index) and as_value(index).dtype == torch.int64:
        rows, target = as_value(index), x
    else:
        rows, target = getitem(arange(x.numel()).view(x.shape), index), flatten(x)
    updates = expand(cast(new, x.dtype), *rows.shape, *target.shape[1:])
    return op.ScatterND(target, rows[..., None], updates).view(x.shape)


@translates()
def scatter_add(x: Any, dim: int, index: Value, src: Any) -> Value:
    return op.ScatterElements(x, index, src, axis=dim, reduction="add")


@translates()
def index_add(x: Any, dim: int, index: Value, source: Value) -> Value:
    index = index[(..., *[None] * (source.ndim - 1 - dim % source.ndim))]
    return scatter_add(x, dim, expand(index, source.shape), source)


@translates("numpy.bincount", "bincount")
def bincount(x: Value, *, minlength: Any = 0) -> Value:
    size = cat([x + 1, vector(minlength)]).max()
    return scatter_add(full([size], 0), 0, x, full_like(x, 1))


@translates("repeat_interleave", "numpy.repeat")
def repeat_interleave(x: Any, repeats: Any = None, dim: int | None = None) -> Value:
    if repeats is not None:
        x = flatten(as_value(x)) if dim is None else as_value(x)
        return select(x, dim or 0, repeat_interleave(expand(repeats, [x.size(dim or 0)])))
    if isinstance(x.fill, int) and x.fill == 1:
        return arange(x.size(0))
    return bincount(x.cumsum(0)).cumsum(0)[:-1]


@translates()
def repeat(x: Any, *sizes: Any) -> Value:
    repeats = _listed(sizes)
    x = expand(x, [1] * len(repeats))
    dims = [None if None in pair else math.prod(pair) for pair in zip(x.dims, _fixed(repeats), strict=True)]  # type: ignore[arg-type]
    return op.Tile(x, vector(*repeats)).shaped(dims)


@translates()
def flip(x: Value, *axes: Any, dims: Sequence[int] = ()) -> Value:
    dims = [*_listed(axes), *dims]
    return op.Slice(x, [-1] * len(dims), [-_END] * len(dims), dims, [-1] * len(dims)).shaped(x.dims)


@translates("roll", "numpy.roll")
def roll(x: Value, shifts: int, dims: int | None = None) -> Value:
    if dims is None:
        return roll(flatten(x), shifts, 0).view(x.shape)
    size = as_value(x.size(dims))
    return select(x, dims, (arange(size) - shifts) % size.clamp(min=1)).shaped(x.dims)


@translates()
def pad(x: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    if mode not in (modes := {"constant": "constant", "reflect": "reflect", "replicate": "edge"}):
        unsupported(f"pad in the mode {mode!r}")
    amounts = [*pad, *[0] * (2 * x.ndim - len(pad))]
    return op.Pad(x, [*amounts[-2::-2], *amounts[::-2]], cast(value or 0, x.dtype), mode=modes[mode])


@translates("numpy.unique")
def _numpy_unique(
    x: Value, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    values, first, inverse, counts = (each.shaped([None]) for each in node("Unique", flatten(x), outputs=4))
    extras = (first, return_index), (inverse.view(x.shape), return_inverse), (counts, return_counts)
    return (values, *others) if (others := [each for each, requested in extras if requested]) else values


@translates()
def unique(x: Value, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _numpy_unique(x, False, return_inverse, return_counts)


@translates()
def embedding(x: Value, weight: Any, padding_idx: Any = None, max_norm: Any = None, **_training: Any) -> Value:
    return select(weight, 0, x) if max_norm is None else unsupported("embedding with max_norm")


translates("one_hot")(lambda x, num_classes: (x[..., None] == np.arange(num_classes)).long())
