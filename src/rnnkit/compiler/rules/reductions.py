"""Rules for the PyTorch functions that reduce along axes, and for the normalisations that are built on those."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rnnkit.compiler import graph
from rnnkit.compiler.geometry import is_free
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.elementwise import ELEMENTWISE, root
from rnnkit.compiler.rules.structure import per_channel
from rnnkit.compiler.rules.values import Dims, Traced, broadcast, count, pointwise, positions_along, where


def _count(input: Traced, dim: Dims) -> int:
    return math.prod(input.shape[axis] for axis in input.axes(dim))


def _kept(result: Traced, input: Traced, dim: Dims, keepdim: bool) -> Traced:
    return result if keepdim else result.without(input.axes(dim))


def _share(size: int, less: float = 0) -> Traced | float:
    """Return 1 / (size - less), as a Python number unless the size is free."""
    if not is_free(size):
        return 1 / (size - less) if size > less else math.nan
    return 1 / (count(size) - less)


def _sum(input: Traced, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Traced:
    return input.reduced("sum", dim, keepdim)


def _mean(input: Traced, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Traced:
    return _sum(input, dim, keepdim) * _share(_count(input, dim))


def _amax(input: Traced, dim: Dims = None, keepdim: bool = False) -> Traced:
    return input.reduced("max", dim, keepdim)


def _amin(input: Traced, dim: Dims = None, keepdim: bool = False) -> Traced:
    return -_amax(-input, dim, keepdim)


def _argmax(input: Traced, dim: int, keepdim: bool = False) -> Traced:
    """Return the first index of the largest element. NaN counts as the largest."""
    best = input.apply("eq", _amax(input, dim, True)) + (1 - input.apply("eq", input))
    return _amin(where(best, positions_along(input, dim), math.inf), dim, keepdim).apply("detach")


def _extreme(largest: bool) -> Callable[..., Any]:
    def rule(input: Traced, dim: Any = None, keepdim: bool = False, other: Traced | None = None) -> Any:
        if second := dim if isinstance(dim, Traced) else other:
            return input.apply("maximum" if largest else "minimum", second)
        input.axes(dim)
        index = _argmax(input if largest else -input, dim, True)
        values = _sum(where(index.apply("eq", positions_along(input, dim)), input, 0), dim, keepdim)
        return values, _kept(index, input, dim, keepdim)

    return rule


def _cumsum(input: Traced, dim: int, dtype: object = None) -> Traced:
    for axis in input.node_axes([input.axis(dim)]):
        return Traced(graph.node("cumsum", (input.node,), input.node.shape, (axis, False)), input.shape, input.batch)
    return input


def _product(total: Callable[..., Traced], input: Traced, *args: Any, **kwargs: Any) -> Traced:
    """Turn a `total`, the sum or the running sum, into the product. Signs and zeros are counted apart."""
    zero = input.apply("eq", 0)
    logarithms, negatives, zeros, at_zeros = (
        total(each, *args, **kwargs)
        for each in (where(zero, 1, input).apply("abs").apply("log"), input.apply("lt", 0), zero, where(zero, input, 0))
    )
    sign = 1 - (negatives - (negatives * 0.5).apply("floor") * 2) * 2
    return (
        logarithms.apply("exp") * sign * where(zeros, at_zeros * zeros.apply("eq", 1), 1)
    )  # a lone zero has a gradient


def _squared_deviations(input: Traced, dim: Dims) -> Traced:
    centred = input - _mean(input, dim, True).apply("cancelling")  # the deviations sum to zero
    return centred * centred


def _var(
    input: Traced, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: float | None = None
) -> Traced:
    return _sum(_squared_deviations(input, dim), dim, keepdim) * _share(
        _count(input, dim), unbiased if correction is None else correction
    )


def _shifted(input: Traced, dim: Dims) -> Traced:
    return input - _amax(input, dim, True).apply("detach")


def _softmax(input: Traced, dim: int, _stacklevel: int = 3, dtype: object = None) -> Traced:
    powers = _shifted(input, [dim]).apply("exp")
    return powers * (1 / _sum(powers, dim, True))


def _log_softmax(input: Traced, dim: int, _stacklevel: int = 3, dtype: object = None) -> Traced:
    shifted = _shifted(input, [dim])
    return shifted - _sum(shifted.apply("exp"), dim, True).apply("log")


def _logsumexp(input: Traced, dim: Dims, keepdim: bool = False) -> Traced:
    largest = _amax(input, dim, True).apply("detach")
    shift = where(largest.apply("abs").apply("eq", math.inf), 0, largest)
    return _kept(_sum((input - shift).apply("exp"), dim, True).apply("log") + shift, input, dim, keepdim)


def _norm(input: Traced, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False, **unused: None) -> Traced:
    if any(each is not None for each in unused.values()):
        raise TypeError
    if p in (2, "fro", None):
        return pointwise(root, _sum(input * input, dim, keepdim))
    if isinstance(p, str) or not p or p < 0:
        raise UnsupportedError(f"of order {p}")
    sizes = input.apply("abs")
    if p in (1, math.inf):
        return (_sum if p == 1 else _amax)(sizes, dim, keepdim)
    total = _sum(sizes.apply("pow", p), dim, keepdim)
    return where(total, where(total, total, 1).apply("pow", 1 / p), 0)


def _linalg_norm(input: Traced, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False) -> Traced:
    if len(input.axes(dim)) > 1 and ord not in (None, "fro"):
        raise UnsupportedError(f"of a matrix, with order {ord}")
    return _norm(input, ord, dim, keepdim)


def _normalize(input: Traced, p: float = 2, dim: Dims = 1, eps: float = 1e-12, out: None = None) -> Traced:
    return input * (1 / pointwise(ELEMENTWISE["clamp_min"], _norm(input, p, dim, True, out=out), eps))


def _affine(input: Traced, weight: Traced | None, bias: Traced | None) -> Traced:
    scaled = input * weight if weight else input
    return scaled + bias if bias else scaled


def _rms_norm(
    input: Traced, normalized_shape: Sequence[int], weight: Traced | None = None, eps: float | None = None
) -> Traced:
    square = _mean(input * input, range(-len(normalized_shape), 0), True)
    scale = 1 / (square + (torch.finfo(torch.float32).eps if eps is None else eps)).apply("sqrt")
    return _affine(input * scale, weight, None)


def _layer_norm(
    input: Traced, normalized_shape: Sequence[int], weight: Traced | None = None, bias: Traced | None = None,
    eps: float = 1e-5,
) -> Traced:  # fmt: skip
    dims = range(-len(normalized_shape), 0)
    scale = 1 / (_mean(_squared_deviations(input, dims), dims, True) + eps).apply("sqrt")
    return _affine((input - _mean(input, dims, True)) * scale, weight, bias)


def _group_norm(
    input: Traced, num_groups: int, weight: Traced | None = None, bias: Traced | None = None, eps: float = 1e-5
) -> Traced:
    size = _count(input, range(1, input.ndim)) // num_groups
    groups = _layer_norm(input.reshaped((input.shape[0], num_groups, size), input.batch), [size], eps=eps)
    return _affine(
        groups.reshaped(input.shape, input.batch), *(each and per_channel(each, input) for each in (weight, bias))
    )


def _batch_norm(
    input: Traced, running_mean: Traced | None, running_var: Traced | None, weight: Traced | None = None,
    bias: Traced | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Traced:  # fmt: skip
    if training or not running_mean or not running_var:
        raise UnsupportedError("with the statistics of the batch", "Use a layer norm, or put it in evaluation mode")
    scale = _affine(1 / (running_var + eps).apply("sqrt"), weight, None)
    return _affine(
        input - per_channel(running_mean, input), per_channel(scale, input), bias and per_channel(bias, input)
    )


def _cosine_similarity(x1: Traced, x2: Traced, dim: int = 1, eps: float = 1e-8) -> Traced:
    first, second = broadcast(x1, x2)
    return _sum(_normalize(first, 2, dim, eps) * _normalize(second, 2, dim, eps), dim)


def _any(input: Traced, dim: Dims = None, keepdim: bool = False) -> Traced:
    return _amax(where(input, 1, 0), dim, keepdim)


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    "amax": _amax,
    "amin": _amin,
    "max": _extreme(largest=True),
    "min": _extreme(largest=False),
    "argmax": _argmax,
    "argmin": lambda input, dim, keepdim=False: _argmax(-input, dim, keepdim),
    "any": _any,
    "all": lambda input, dim=None, keepdim=False: 1 - _any(input.apply("eq", 0), dim, keepdim),
    "cumsum": _cumsum,
    "prod": partial(_product, _sum),
    "cumprod": partial(_product, _cumsum),
    "var": _var,
    "var_mean": lambda input, dim=None, unbiased=True, keepdim=False, correction=None: (
        _var(input, dim, unbiased, keepdim, correction),
        _mean(input, dim, keepdim),
    ),
    "std": lambda *args, **kwargs: pointwise(root, _var(*args, **kwargs)),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": lambda input, ord=2, dim=None, keepdim=False: _norm(input, ord, dim, keepdim),
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
}
