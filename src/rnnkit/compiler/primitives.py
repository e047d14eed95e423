"""The compiler's elementwise operations, each with its PyTorch reference, its LLVM code and its derivative."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler.graph import Node, apply
from rnnkit.kernels import maths
from rnnkit.kernels.values import Value


class Primitive(NamedTuple):
    reference: Callable[..., Tensor]
    emit: Callable[..., Value]
    # (the result's gradient, the result, *arguments) -> the gradient of each argument, or None
    derivative: Callable[..., tuple[Node | None, ...]] | None
    cheap: bool = True  # better computed again in the backward pass than stored for it


def _extreme(larger: bool, reference: Callable[..., Tensor]) -> Primitive:
    def emit(a: Value, c: Value) -> Value:
        b = a.builder
        return b.select(c.equals(c), b.max(a, c) if larger else b.min(a, c), c)

    def derivative(g: Node, _: Node, a: Node, c: Node) -> tuple[Node, ...]:
        shared = apply("where", apply("eq", a, c), g * 0.5, g)
        losing = (apply("lt", a, c), apply("lt", c, a))[:: 1 if larger else -1]
        return tuple(apply("where", each, 0, shared) for each in losing)

    return Primitive(reference, emit, derivative)


def _comparison(reference: Callable[..., Tensor], emit: Callable[..., Value]) -> Primitive:
    """Define an elementwise comparison whose result is 1.0 for true and 0.0 for false, and which has no gradient."""
    return Primitive(
        lambda a, c: reference(a, c).to(a.dtype), lambda a, c: a.builder.select(emit(a, c), 1.0, 0.0), None
    )


def _power_derivative(g: Node, y: Node, a: Node, c: Node) -> tuple[Node, Node]:
    of_base = apply("where", apply("eq", c, 0), 0, g * (c * apply("pow", a, c - 1)))
    return of_base, apply("where", apply("eq", a, 0) * apply("le", 0, c), 0, g * (y * apply("log", a)))


def emitter_of(each: Node) -> Callable[..., Value]:
    """Return what writes the code of an elementwise node."""
    return maths.exp_of_rounded if (each.op, each.args[0].op) == ("exp", "mul") else PRIMITIVES[each.op].emit


def sign(x: Node) -> Node:
    return apply("lt", 0, x) - apply("lt", x, 0)


PRIMITIVES = {
    "add": Primitive(torch.add, Value.__add__, lambda g, y, a, c: (g, g)),
    "sub": Primitive(torch.sub, Value.__sub__, lambda g, y, a, c: (g, -g)),
    "mul": Primitive(torch.mul, Value.__mul__, lambda g, y, a, c: (g * c, g * a)),
    "div": Primitive(torch.div, Value.__truediv__, lambda g, y, a, c: (g / c, -(g / c) * y)),
    "neg": Primitive(torch.neg, Value.__neg__, lambda g, y, a: (-g,)),
    "abs": Primitive(torch.abs, lambda a: a.builder.apply("fabs", a), lambda g, y, a: (g * sign(a),)),
    "detach": Primitive(torch.detach, lambda a: a, None),
    # The identity, on a path along which the gradient is known to cancel. Higher derivatives still follow it.
    "cancelling": Primitive(torch.positive, lambda a: a, None),
    "floor": Primitive(torch.floor, lambda a: a.builder.apply("floor", a), None),
    "round": Primitive(torch.round, lambda a: a.builder.apply("roundeven", a), None),
    "maximum": _extreme(True, torch.maximum),
    "minimum": _extreme(False, torch.minimum),
    "lt": _comparison(torch.lt, Value.__lt__),
    "le": _comparison(torch.le, Value.__le__),
    "eq": _comparison(torch.eq, Value.equals),
    "where": Primitive(
        lambda test, a, c: torch.where(test != 0, a, c),
        lambda test, a, c: test.builder.select(test.differs(0.0), a, c),
        lambda g, y, test, a, c: (None, apply("where", test, g, 0), apply("where", test, 0, g)),
    ),
    "sigmoid": Primitive(torch.sigmoid, maths.sigmoid, lambda g, y, a: (g * (y * (1 - y)),), cheap=False),
    "tanh": Primitive(torch.tanh, maths.tanh, lambda g, y, a: (g * (1 - y * y),), cheap=False),
    "exp": Primitive(torch.exp, maths.exp, lambda g, y, a: (g * y,), cheap=False),
    "log": Primitive(torch.log, maths.log, lambda g, y, a: (g / a,), cheap=False),
    "log1p": Primitive(torch.log1p, maths.log1p, lambda g, y, a: (g / (a + 1),), cheap=False),
    "expm1": Primitive(torch.expm1, maths.expm1, lambda g, y, a: (g * (y + 1),), cheap=False),
    "pow": Primitive(torch.pow, maths.power, _power_derivative, cheap=False),
    "sin": Primitive(torch.sin, maths.sin, lambda g, y, a: (g * apply("cos", a),), cheap=False),
    "cos": Primitive(torch.cos, lambda a: maths.sin(a, 0.5), lambda g, y, a: (-g * apply("sin", a),), cheap=False),
    "atan": Primitive(torch.atan, maths.atan, lambda g, y, a: (g / (a * a + 1),), cheap=False),
    "sqrt": Primitive(torch.sqrt, lambda a: a.builder.apply("sqrt", a), lambda g, y, a: (g / (y * 2),), cheap=False),
    "erf": Primitive(
        torch.erf, maths.erf, lambda g, y, a: (g * (apply("exp", -a * a) * (2 / math.sqrt(math.pi))),), cheap=False
    ),
}
