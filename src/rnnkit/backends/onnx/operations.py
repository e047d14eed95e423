"""Translates PyTorch's arithmetic, reductions and feed-forward layers into ONNX nodes, with PyTorch's signatures."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from rnnkit.backends.onnx.builder import Value, as_value, cast, node, op, translates, unsupported
from rnnkit.backends.onnx.shapes import promoted


def _elementwise(kind: str, *names: str, floating: bool = False) -> None:
    translates(*names)(lambda x, other: getattr(op, kind)(*promoted(x, other, floating=floating)))


_elementwise("Add", "add")
_elementwise("Sub", "sub", "subtract")
_elementwise("Div", "div", "truediv", "divide", floating=True)
_elementwise("Max", "maximum")
_elementwise("Min", "minimum")
_elementwise("Less", "lt", "less")
_elementwise("LessOrEqual", "le", "less_equal")
_elementwise("Greater", "gt", "greater")
_elementwise("GreaterOrEqual", "ge", "greater_equal")
_elementwise("Equal", "eq")


@translates("matmul", "mm", "bmm")
def matmul(x: Any, other: Any) -> Value:
    """Translate a matrix product. A vector becomes a column, since ONNX Runtime 1.24 fails on it with no rows."""
    x, other = promoted(x, other)
    return op.MatMul(x, other[:, None])[..., 0] if other.ndim == 1 else op.MatMul(x, other)


def _unary(*names: str, floating: bool = False) -> None:
    for name in names:
        translates(name)(lambda x, *, kind=name: node(kind.title(), *promoted(x, floating=floating))[0])


_unary("exp", "log", "sqrt", "sin", "cos", "atan", "tanh", "sigmoid", "erf", "reciprocal", floating=True)
_unary("neg", "abs", "sign", "floor", "ceil", "round", "relu", "selu", "mish", "softsign")
translates("ne")(lambda x, other: ~(as_value(x) == other))
translates("isnan")(lambda x: op.IsNaN(x))
translates("logical_not")(lambda x: ~x.bool())
translates("invert")(lambda x: op.Not(x) if x.dtype == torch.bool else op.BitwiseNot(x))
translates("lshift")(lambda x, bits: x * 2**bits)
translates("rshift")(lambda x, bits: x // 2**bits)
translates("square")(lambda x: x * x)
translates("rsqrt")(lambda x: 1 / x.sqrt())
translates("log1p")(lambda x: (x + 1).log())
translates("expm1")(lambda x: x.exp() - 1)
translates("lerp")(lambda x, end, weight: x + weight * (end - x))
translates("addr")(lambda x, vec1, vec2: x + as_value(vec1)[:, None] * vec2)
translates("einsum")(lambda equation, *operands: op.Einsum(*promoted(*operands), equation=equation))
translates("silu")(lambda x: x * x.sigmoid())
translates("elu")(lambda x, alpha=1.0: op.Elu(x, alpha=float(alpha)))
translates("leaky_relu")(lambda x, negative_slope=0.01: op.LeakyRelu(x, alpha=float(negative_slope)))
translates("hardtanh")(lambda x, min_val=-1.0, max_val=1.0: x.clamp(min_val, max_val))
translates("softplus")(lambda x, beta=1.0, threshold=20.0: op.Softplus(x * beta) / beta)
translates("log_sigmoid")(lambda x: -op.Softplus(-x))
translates("masked_fill")(lambda x, mask, value: op.Where(mask, cast(value, x.dtype), x))
translates("dropout")(lambda x, p=0.5, training=True: unsupported("dropout in training mode") if training else x)


@translates("mul", "multiply")
def mul(x: Any, other: Any) -> Value:
    x, other = promoted(x, other)
    return op.And(x, other) if x.dtype == torch.bool else op.Mul(x, other)


def _bitwise(kind: str, x: Any, other: Any) -> Value:
    x, other = promoted(x, other)
    return node(kind if x.dtype == torch.bool else f"Bitwise{kind}", x, other)[0]


translates("and", "bitwise_and")(lambda x, other: _bitwise("And", x, other))
translates("or", "bitwise_or")(lambda x, other: _bitwise("Or", x, other))


@translates("floordiv", "floor_divide")
def floordiv(x: Any, other: Any) -> Value:
    x, other = promoted(x, other)
    return (x / other).floor() if x.dtype.is_floating_point else op.Div(x - op.Mod(x, other), other)


@translates("mod", "remainder")
def mod(x: Any, other: Any) -> Value:
    x, other = promoted(x, other)
    return x - x // other * other if x.dtype.is_floating_point else op.Mod(x, other)


@translates("pow", "power")
def power(x: Any, exponent: Any) -> Value:
    return x * x if isinstance(exponent, int) and exponent == 2 else op.Pow(*promoted(x, exponent))


@translates("where", "numpy.where")
def where(condition: Any, x: Any, other: Any) -> Value:
    if as_value(condition).dtype != torch.bool:
        unsupported("Tensor.where; torch.where is translated")
    x, other = promoted(x, other)
    return (condition & x) | (~condition & other) if x.dtype == torch.bool else op.Where(condition, x, other)


@translates("clamp", "clip")
def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    """Translate `torch.clamp` into ONNX Where nodes, since ONNX's Clip is not guaranteed to propagate NaN."""
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


@translates()
def nan_to_num(x: Value, nan: float = 0.0) -> Value:
    return where(x.isnan(), nan, clamp(x, torch.finfo(x.dtype).min, torch.finfo(x.dtype).max))


@translates()
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + ((x + 0.044715 * x * x * x) * math.sqrt(2 / math.pi)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _reduced(kind: str, x: Value, dim: Any, keepdim: bool) -> Value:
    axes = None if dim is None else [each % x.ndim for each in (dim if isinstance(dim, Sequence) else [dim])]
    return node(f"Reduce{kind}", x, axes, keepdims=keepdim)[0]


def _widened(x: Value) -> Value:
    return x if x.dtype.is_floating_point else x.long()


for _name, _kind in {"sum": "Sum", "mean": "Mean", "amax": "Max", "amin": "Min", "logsumexp": "LogSumExp"}.items():
    translates(_name)(lambda x, dim=None, keepdim=False, *, kind=_kind: _reduced(kind, _widened(x), dim, keepdim))
translates("any")(lambda x, dim=None, keepdim=False: x.bool().sum(dim, keepdim) > 0)
translates("all")(lambda x, dim=None, keepdim=False: ~(~x.bool()).any(dim, keepdim))
translates("argmax")(lambda x, dim, keepdim=False: op.ArgMax(x, axis=dim % x.ndim, keepdims=keepdim))
translates("argmin")(lambda x, dim, keepdim=False: op.ArgMin(x, axis=dim % x.ndim, keepdims=keepdim))
translates("cumsum", "numpy.add.accumulate")(lambda x, dim=0: op.CumSum(_widened(x), dim))


def _softmax(kind: str, x: Value, dim: int | None, _stacklevel: int = 3, dtype: Any = None) -> Value:
    default = 0 if x.ndim in (0, 1, 3) else 1  # PyTorch's choice
    return node(kind, x.to(dtype=dtype), axis=default if dim is None else dim)[0]


translates("softmax")(partial(_softmax, "Softmax"))
translates("log_softmax")(partial(_softmax, "LogSoftmax"))


class ValuesAndIndices(NamedTuple):
    values: Value
    indices: Value


def _extreme(name: str) -> None:
    def extreme(x: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is not None and not isinstance(dim, int):
            return getattr(x, f"{name}imum")(dim)
        values = getattr(x, f"a{name}")(dim, keepdim)
        return values if dim is None else ValuesAndIndices(values, getattr(x, f"arg{name}")(dim, keepdim))

    translates(name)(extreme)


_extreme("max")
_extreme("min")


@translates()
def topk(x: Value, k: int, dim: int = -1, largest: bool = True) -> ValuesAndIndices:
    return ValuesAndIndices(*node("TopK", x, [k], outputs=2, axis=dim, largest=largest))


@translates()
def normalize(x: Value, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Value:
    return x / ((x.abs() ** p).sum(dim, True) ** (1 / p)).clamp(min=eps)


def _affine(x: Value, weight: Any, bias: Any, trailing_axes: int = 0) -> Value:
    index = (..., *[None] * trailing_axes)
    x = x if weight is None else x * as_value(weight)[index]
    return x if bias is None else x + as_value(bias)[index]


@translates()
def linear(x: Any, weight: Any, bias: Any = None) -> Value:
    return _affine(x @ as_value(weight).T, None, bias)


@translates()
def layer_norm(x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Value:
    weight = torch.ones(normalized_shape) if weight is None else weight
    return op.LayerNormalization(x, weight, bias, axis=-weight.ndim, epsilon=eps)


@translates()
def group_norm(x: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Value:
    groups = x.flatten(1).unflatten(1, (num_groups, -1))
    normal = op.InstanceNormalization(groups, [1.0] * num_groups, [0.0] * num_groups, epsilon=eps)
    return _affine(normal.view(x.shape), weight, bias, x.ndim - 2)


@translates()
def batch_norm(
    x: Value, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5,
) -> Value:  # fmt: skip
    if training:
        unsupported("batch_norm with the statistics of the batch")
    scale = (running_var + eps).rsqrt()
    return _affine(_affine(x, scale, -running_mean * scale, x.ndim - 2), weight, bias, x.ndim - 2)


def _per_axis(x: Value, setting: Any) -> list[int]:
    return [setting] * (x.ndim - 2) if isinstance(setting, int) else list(setting)


@translates("conv1d", "conv2d")
def conv(
    x: Value, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Value:
    dilations = _per_axis(x, dilation)
    if isinstance(padding, str):
        totals = [gap * (size - 1) * (padding == "same") for gap, size in zip(dilations, weight.shape[2:], strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = _per_axis(x, padding) * 2
    return op.Conv(x, weight, bias, strides=_per_axis(x, stride), pads=pads, dilations=dilations, group=groups)


def _pooled(kind: str, x: Value, size: Any, stride: Any, padding: Any, ceil_mode: bool, **more: Any) -> Value:
    if isinstance(size, Value):  # global pooling; `export_module` refuses the graph if the window is anything else
        reduce = x.amax if kind == "MaxPool" else x.mean
        return reduce(2, True) if x.ndim == 3 else unsupported("pooling with a window whose size is free")
    window: dict[str, Any] = {
        "kernel_shape": _per_axis(x, size),
        "strides": _per_axis(x, size if stride in (None, (), []) else stride),
    }
    return node(kind, x, pads=_per_axis(x, padding) * 2, ceil_mode=ceil_mode, **window, **more)[0]


@translates("max_pool1d", "max_pool2d")
def max_pool(
    x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:  # fmt: skip
    return _pooled("MaxPool", x, kernel_size, stride, padding, ceil_mode, dilations=_per_axis(x, dilation))


@translates("avg_pool1d")
def avg_pool(
    x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:  # fmt: skip
    return _pooled("AveragePool", x, kernel_size, stride, padding, ceil_mode, count_include_pad=count_include_pad)
