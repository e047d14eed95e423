"""Rules for PyTorch's elementwise functions, as formulas in the compiler's primitives.

The parameters are named as PyTorch's are. Tensors arrive as nodes, already broadcast to one shape.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch

from rnnkit.compiler.graph import Node, Term, apply, constant
from rnnkit.compiler.primitives import sign
from rnnkit.compiler.refusal import UnsupportedError

_LARGEST = torch.finfo(torch.float32).max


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
    return _below(input, 0, apply("expm1", _clamp(input, max=0)) * alpha)


def _pow(input: Term, exponent: Term) -> Node:
    if not isinstance(input, Node) and input > 0:
        return apply("exp", constant(exponent) * math.log(input))
    if isinstance(exponent, Node) or abs(exponent) not in (0.5, *range(1, 9)):
        return apply("pow", input, exponent)
    size = abs(exponent)
    power = apply("sqrt", input) if size == 0.5 else reduce(Node.__mul__, [constant(input)] * int(size))
    return power if exponent > 0 else 1 / power


def root(square: Node) -> Node:
    """Build a square root whose gradient at 0 is 0, as that of PyTorch's norms and standard deviations is."""
    flat = apply("eq", square, 0)
    return _where(flat, 0, apply("sqrt", _where(flat, 1, square)))


def _trunc(input: Node) -> Node:
    return apply("floor", apply("abs", input)) * apply("detach", sign(input))


def _div(input: Term, other: Term, rounding_mode: str | None = None) -> Node:
    quotient = apply("div", input, other)
    return quotient if not rounding_mode else apply("floor", quotient) if rounding_mode == "floor" else _trunc(quotient)


def _is_nan(input: Node) -> Node:
    return 1 - apply("eq", input, input)


def _is_infinite(input: Node) -> Node:
    return apply("eq", apply("abs", input), math.inf)


def _nan_to_num(input: Node, nan: float | None = 0, posinf: float | None = None, neginf: float | None = None) -> Node:
    finite = _where(apply("eq", input, math.inf), _LARGEST if posinf is None else posinf, input)
    finite = _where(apply("eq", input, -math.inf), -_LARGEST if neginf is None else neginf, finite)
    return _where(_is_nan(input), nan or 0, finite)


def _logaddexp(input: Node, other: Node) -> Node:
    larger = apply("detach", apply("maximum", input, other))
    shift = _where(_is_infinite(larger), 0, larger)
    return apply("log", apply("exp", input - shift) + apply("exp", other - shift)) + shift


def atan2(input: Node, other: Node) -> Node:
    turn = _where(apply("lt", input, 0), -math.pi, math.pi)
    steep = apply("lt", apply("abs", other), apply("abs", input))  # the smaller is divided by the larger
    above, below = _where(steep, -other, input), _where(steep, input, other)
    angle = apply("atan", above / _where(apply("eq", below, 0), 1, below))
    return angle + _where(steep, turn * 0.5, _where(apply("lt", other, 0), turn, 0))


def _logit(input: Node, eps: float | None = None) -> Node:
    inside = input if eps is None else _clamp(input, eps, 1 - eps)
    return apply("log", inside / (1 - inside))


def _hardsigmoid(input: Node) -> Node:
    return (_hardtanh(input, -3, 3) + 3) * (1 / 6)


def _dropout(input: Node, p: float = 0.5, training: bool = True) -> Node:
    if training and p > 0:
        raise UnsupportedError("with these arguments")
    return input


def _unary(op: str, input: Node) -> Node:
    return apply(op, input)


def _binary(op: str, input: Term, other: Term) -> Node:
    return apply(op, input, other)


_UNARY = "neg abs sigmoid tanh exp expm1 log log1p sqrt erf sin cos atan floor round detach"

ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{op: partial(_unary, op) for op in _UNARY.split()},
    **{op: partial(_binary, op) for op in ("mul", "lt", "le", "eq", "maximum", "minimum")},
    "add": lambda input, other, alpha=1: apply("add", input, apply("mul", other, alpha)),
    "sub": lambda input, other, alpha=1: apply("sub", input, apply("mul", other, alpha)),
    "rsub": lambda input, other, alpha=1: apply("sub", other, input * alpha),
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
    "hardsigmoid": _hardsigmoid,
    "elu": _elu,
    "selu": lambda input: _elu(input, 1.6732632423543772) * 1.0507009873554805,
    "silu": lambda input: input * apply("sigmoid", input),
    "gelu": _gelu,
    "softplus": _softplus,
    "softsign": lambda input: input / (apply("abs", input) + 1),
    "mish": lambda input: input * apply("tanh", _softplus(input)),
    "log_sigmoid": lambda input: -_softplus(-input),
    "hardswish": lambda input: input * _hardsigmoid(input),
    "celu": lambda input, alpha=1: _below(input, 0, apply("expm1", _clamp(input, max=0) / alpha) * alpha),
    "threshold": lambda input, threshold, value: _below(input, threshold, value),
    "tanhshrink": lambda input: input - apply("tanh", input),
    "softshrink": lambda input, lambd=0.5: input - _clamp(input, -lambd, lambd),
    "logit": _logit,
    "tan": lambda input: apply("sin", input) / apply("cos", input),
    "sinh": lambda input: (apply("expm1", input) - apply("expm1", -input)) * 0.5,
    "cosh": lambda input: (apply("exp", input) + apply("exp", -input)) * 0.5,
    "atanh": lambda input: (apply("log1p", input) - apply("log1p", -input)) * 0.5,
    "asin": lambda input: atan2(input, apply("sqrt", (1 - input) * (input + 1))),
    "acos": lambda input: atan2(apply("sqrt", (1 - input) * (input + 1)), input),
    "atan2": atan2,
    "hypot": lambda input, other: apply("sqrt", input * input + other * other),
    "exp2": lambda input: _pow(2, input),
    "log2": lambda input: apply("log", input) * math.log2(math.e),
    "log10": lambda input: apply("log", input) * math.log10(math.e),
    "logaddexp": _logaddexp,
    "ceil": lambda input: -apply("floor", -input),
    "trunc": _trunc,
    "frac": lambda input: input - _trunc(input),
    "floor_divide": partial(_div, rounding_mode="floor"),
    "remainder": lambda input, other: apply("sub", input, _div(input, other, "floor") * other),
    "fmod": lambda input, other: apply("sub", input, _div(input, other, "trunc") * other),
    "heaviside": lambda input, values: apply("detach", _where(apply("eq", input, 0), values, apply("lt", 0, input))),
    "isnan": _is_nan,
    "isinf": _is_infinite,
    "isfinite": lambda input: apply("lt", apply("abs", input), math.inf),
    "nan_to_num": _nan_to_num,
    "logical_xor": lambda input, other: 1 - apply("eq", apply("eq", input, 0), apply("eq", other, 0)),
    "dropout": _dropout,
    "copy": lambda input, src, non_blocking=False: constant(src),
    "fill": lambda input, value: constant(value),
    "zero": lambda input: constant(0),
    "zeros_like": lambda input, **_: constant(0),
    "ones_like": lambda input, **_: constant(1),
    "empty_like": lambda input, **_: constant(0),
    "full_like": lambda input, fill_value, **_: constant(fill_value),
}
