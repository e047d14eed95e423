"""Defines each PyTorch function that a compiled cell may call, in terms of the compiler's primitive graph operations.

The keys are the names that `torch`, `torch.nn.functional` and `Tensor` share, and the parameters are named as theirs
are. Traced values and parameter vectors arrive as nodes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch

from rnnkit.compiler.graph import Node, Term, apply, concat, constant, cut, total, widen
from rnnkit.compiler.primitives import sign


class UnsupportedError(Exception):
    """Raised when a recurrent cell does something that cannot be compiled. The message names what it does."""


def _across_features(dim: int | Sequence[int] | None, keepdim: bool = True) -> None:
    if (dim if isinstance(dim, int | None) else tuple(dim)) not in (1, -1, (1,), (-1,)):
        raise UnsupportedError("over the batch dimension")
    if not keepdim:
        raise UnsupportedError("without keepdim=True")


def _where(condition: Term, input: Term, other: Term) -> Node:
    return apply("where", condition, input, other)


def _below(x: Term, limit: Term, replacement: Term) -> Node:
    """Build the graph for `where(x <= limit, replacement, x)`, which lets NaN pass through."""
    return _where(apply("le", x, limit), replacement, x)


def _clamp(input: Node, min: Term | None = None, max: Term | None = None) -> Node:
    for limit, lower in ((min, True), (max, False)):
        if limit is not None:
            outside = apply("lt", input, limit) if lower else apply("lt", limit, input)
            if isinstance(limit, Node):  # a limit that is NaN spreads
                outside = outside + (1 - apply("eq", limit, limit))
            input = _where(outside, limit, input)
    return input


def _hardtanh(input: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return _where(apply("le", max_val, input), max_val, _below(input, min_val, min_val))


def _softplus(input: Node, beta: float = 1, threshold: float = 20) -> Node:
    linear = apply("lt", threshold, input * beta)
    return _where(linear, input, apply("log1p", apply("exp", _where(linear, 0, input * beta))) * (1 / beta))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return input * 0.5 * (apply("tanh", (input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return input * 0.5 * (apply("erf", input * math.sqrt(0.5)) + 1)


def _elu(input: Node, alpha: float = 1) -> Node:
    return _below(input, 0, (apply("exp", _clamp(input, max=0)) - 1) * alpha)


def _pow(input: Term, exponent: Term) -> Node:
    if not isinstance(input, Node) and input > 0:
        return apply("exp", constant(exponent) * math.log(input))
    if isinstance(exponent, Node) or abs(exponent) not in (0.5, *range(1, 9)):
        raise UnsupportedError("with an exponent other than ±0.5 or a small whole number")
    size = abs(exponent)
    power = apply("sqrt", input) if size == 0.5 else reduce(Node.__mul__, [constant(input)] * int(size))
    return power if exponent > 0 else 1 / power


def _sum(input: Node, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Node:
    _across_features(dim, keepdim)
    return total(input)


def _mean(input: Node, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Node:
    return _sum(input, dim, keepdim) * (1 / input.width)


def _rms_norm(
    input: Node, normalized_shape: Sequence[int], weight: Node | None = None, eps: float | None = None
) -> Node:
    if tuple(normalized_shape) != (input.width,):
        raise UnsupportedError("over anything but the features")
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return input * (1 / apply("sqrt", _mean(input * input, -1, True) + eps)) * (weight or 1)


def _layer_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> Node:
    scaled = _rms_norm(input - _mean(input, -1, True), normalized_shape, weight, eps)
    return scaled + bias if bias else scaled


def _pieces(input: Node, edges: Sequence[int], dim: int) -> tuple[Node, ...]:
    _across_features(dim)
    spans = list(pairwise(map(int, edges)))
    if spans[-1][1] != input.width or any(start >= stop for start, stop in spans):
        raise UnsupportedError("into pieces that are empty or do not cover the features")
    return tuple(cut(input, *span) for span in spans)


def _split(input: Node, sizes: int | Sequence[int], dim: int = 0) -> tuple[Node, ...]:
    edges = [0, *accumulate(sizes)] if isinstance(sizes, Sequence) else [*range(0, input.width, sizes), input.width]
    return _pieces(input, edges, dim)


def _tensor_split(input: Node, sizes: int | Sequence[int], dim: int = 0) -> tuple[Node, ...]:
    if isinstance(sizes, Sequence):
        return _pieces(input, [0, *sizes, input.width], dim)
    return _split(input, [(input.width + sizes - 1 - at) // sizes for at in range(sizes)], dim)


def _new_width(input: Node, sizes: Sequence[Any]) -> int:
    """Return the feature count that a `view` or `expand` asks for. Its first size must be -1 or the batch size."""
    rows, width = sizes[0] if len(sizes) == 1 else sizes
    if type(rows) is int and rows != -1:
        raise UnsupportedError("to another number of rows")
    return input.width if width == -1 else int(width)


def _view(input: Node, *sizes: Any) -> Node:
    if _new_width(input, sizes) != input.width:
        raise UnsupportedError("to another width")
    return input


def _expand(input: Node, width: int) -> Node:
    if input.width not in (1, width):
        raise UnsupportedError("to another width")
    return widen(input, width)


def _flatten(input: Node, start_dim: int = 0) -> Node:
    _across_features(start_dim)
    return input


def _var(
    input: Node, dim: int | None = None, unbiased: bool = True, keepdim: bool = False, correction: float | None = None
) -> Node:
    centred = input - _mean(input, dim, keepdim)
    return total(centred * centred) / (input.width - (unbiased if correction is None else correction))


def _std(*args: Any, **kwargs: Any) -> Node:
    variance = _var(*args, **kwargs)
    flat = apply("eq", variance, 0)  # as in PyTorch, the gradient is 0 there
    return _where(flat, 0, apply("sqrt", _where(flat, 1, variance)))


def _glu(input: Node, dim: int = -1) -> Node:
    values, gates = _tensor_split(input, 2, dim)
    return values * apply("sigmoid", gates)


def _getitem(input: Node, index: Any) -> Node:
    match index:
        case (rows, slice() as columns) if rows is ... or (isinstance(rows, slice) and rows == slice(None)):
            start, stop, step = columns.indices(input.width)
            if step == 1 and start < stop:
                return cut(input, start, stop)
    raise UnsupportedError("with anything but [..., start:stop]")


def _narrow(input: Node, dim: int, start: int, length: int) -> Node:
    _across_features(dim)
    return _getitem(input, (..., slice(start % input.width, start % input.width + length)))


def _cat(tensors: Sequence[Node], dim: int = 0) -> Node:
    _across_features(dim)
    return concat(tensors)


def _dropout(input: Node, p: float = 0.5, training: bool = True) -> Node:
    if training and p > 0:
        raise UnsupportedError("while training; Recurrent's recurrent_dropout and zoneout are compiled")
    return input


def _same(input: Node, *_: object, **__: object) -> Node:
    """Translate a tensor copy or cast as the identity. The tracer checks the dtype and device of every result."""
    return input


def _filled(input: Node, fill_value: float, **_: object) -> Node:
    return widen(constant(fill_value), input.width)


def _div(input: Term, other: Term, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise UnsupportedError("with rounding")
    return apply("div", input, other)


def _unary(op: str, input: Node) -> Node:
    return apply(op, input)


def _binary(op: str, input: Term, other: Term) -> Node:
    return apply(op, input, other)


def _extreme(op: str, input: Node, other: Node) -> Node:
    if not isinstance(other, Node):
        raise UnsupportedError("along a dimension")
    return apply(op, input, other)


_UNARY = ("neg", "abs", "sigmoid", "tanh", "exp", "log", "log1p", "sqrt", "erf", "detach")

FUNCTIONS: dict[str, Callable[..., Node | tuple[Node, ...]]] = {
    **{op: partial(_unary, op) for op in _UNARY},
    **{op: partial(_binary, op) for op in ("mul", "lt", "le", "eq")},
    **{op: partial(_extreme, op) for op in ("maximum", "minimum")},
    "add": lambda input, other, alpha=1: apply("add", input, apply("mul", other, alpha)),
    "sub": lambda input, other, alpha=1: apply("sub", input, apply("mul", other, alpha)),
    "addcmul": lambda input, tensor1, tensor2, value=1: input + tensor1 * tensor2 * value,
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "div": _div,
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + tensor1 / tensor2 * value,
    "pow": _pow,
    "square": lambda input: input * input,
    "rsqrt": lambda input: _pow(input, -0.5),
    "reciprocal": lambda input: 1 / input,
    "sign": sign,
    "gt": lambda input, other: apply("lt", other, input),
    "ge": lambda input, other: apply("le", other, input),
    "ne": lambda input, other: 1 - apply("eq", input, other),
    "logical_not": lambda input: apply("eq", input, 0),
    "logical_and": lambda input, other: _where(input, _where(other, 1, 0), 0),
    "logical_or": lambda input, other: _where(input, 1, _where(other, 1, 0)),
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(mask, value, input),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": lambda input: _below(input, 0, 0),
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: _below(input, 0, input * negative_slope),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda input: (_hardtanh(input, -3, 3) + 3) * (1 / 6),
    "elu": _elu,
    "selu": lambda input: _elu(input, 1.6732632423543772) * 1.0507009873554805,
    "prelu": lambda input, weight: _below(input, 0, input * weight),
    "glu": _glu,
    "silu": lambda input: input * apply("sigmoid", input),
    "gelu": _gelu,
    "softplus": _softplus,
    "softsign": lambda input: input / (apply("abs", input) + 1),
    "mish": lambda input: input * apply("tanh", _softplus(input)),
    "log_sigmoid": lambda input: -_softplus(-input),
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "std": _std,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "chunk": lambda input, chunks, dim=0: _split(input, -(-input.width // chunks), dim),
    "split": _split,
    "tensor_split": _tensor_split,
    "hsplit": partial(_tensor_split, dim=1),
    "view": _view,
    "view_as": lambda input, other: _view(input, -1, other.width),
    "flatten": _flatten,
    "expand": lambda input, *sizes: _expand(input, _new_width(input, sizes)),
    "expand_as": lambda input, other: _expand(input, other.width),
    "getitem": _getitem,
    "narrow": _narrow,
    "cat": _cat,
    "hstack": concat,
    "dropout": _dropout,
    "to": _same,
    "zeros_like": partial(_filled, fill_value=0),
    "ones_like": partial(_filled, fill_value=1),
    "full_like": _filled,
}

# Other names for the same things.
SYNONYMS = {
    "absolute": "abs", "clip": "clamp", "concat": "cat", "concatenate": "cat", "contiguous": "to", "divide": "div",
    "float": "to", "max": "maximum", "min": "minimum", "mm": "matmul", "multiply": "mul", "negative": "neg",
    "special_expit": "sigmoid", "subtract": "sub", "true_divide": "div", "truediv": "div", "type_as": "to",
    "invert": "logical_not", "and": "logical_and", "or": "logical_or", "reshape": "view", "reshape_as": "view_as",
    "type": "to", "positive": "to", "unsafe_chunk": "chunk", "unsafe_split": "split", "split_with_sizes": "split",
    "clone": "to", "bool": "to", "data": "detach",
}  # fmt: skip
KEYWORDS = {
    "axis": "dim", "keepdims": "keepdim", "mat2": "other", "split_size": "sizes", "split_size_or_sections": "sizes",
    "sections": "sizes", "indices": "sizes", "split_sizes": "sizes",
}  # fmt: skip
