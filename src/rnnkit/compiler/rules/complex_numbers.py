"""Rules for complex tensors, which the graph holds as a real and an imaginary part."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from rnnkit.compiler.graph import is_constant
from rnnkit.compiler.rules.elementwise import atan2, root
from rnnkit.compiler.rules.products import AFFINE, PRODUCTS
from rnnkit.compiler.rules.structure import stack
from rnnkit.compiler.rules.values import Complex, Traced, broadcast, number, pointwise, where

Number = Complex | Traced | complex


def as_complex(value: Number) -> Complex:
    if isinstance(value, Complex):
        return value
    return _paired(value, number(0)) if isinstance(value, Traced) else Complex(number(value.real), number(value.imag))


def _paired(real: Traced, imag: Traced) -> Complex:
    return Complex(*broadcast(real, imag))


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    return tuple(_mapped(function, each) for each in value) if type(value) is tuple else function(value)


def _tensors(value: Any) -> Iterator[Complex | Traced]:
    for each in value.values() if isinstance(value, dict) else value if type(value) is tuple else ():
        yield from [each] if isinstance(each, Complex | Traced) else _tensors(each)


def part_by_part(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Apply a rule that is linear in its tensors, such as a view or a sum, to their real and their imaginary parts."""

    def result(part: str) -> Any:
        def pick(each: Any) -> Any:
            return getattr(as_complex(each), part) if isinstance(each, Complex | Traced) else each

        return rule(*_mapped(pick, args), **_mapped(pick, kwargs))

    real, imag = result("real"), result("imag")
    return tuple(map(Complex, real, imag, strict=True)) if isinstance(real, tuple) else Complex(real, imag)


def _next_tensor(tensors: Iterator[Traced], argument: Any) -> Any:
    return next(tensors) if isinstance(argument, Complex | Traced) else argument


def multilinear(rule: Callable[..., Traced], *args: Any, **kwargs: Any) -> Complex:
    """Apply a product to complex tensors, as a sum over the ways to pick one part of each."""
    factors = [as_complex(each) for each in _tensors((args, kwargs))]
    choices = [[(each.real, 0), *[(each.imag, 1)] * (not is_constant(each.imag.node, 0))] for each in factors]
    totals = [number(0), number(0)]
    for choice in product(*choices):
        power = sum(power for _, power in choice)  # of the imaginary unit
        given = _mapped(partial(_next_tensor, (part for part, _ in choice)), (args, kwargs))
        term, total = rule(*given[0], **given[1]), totals[power % 2]
        term = -term if power % 4 > 1 else term
        totals[power % 2] = term if is_constant(total.node, 0) else total + term
    return _paired(*totals)


def _mul(input: Number, other: Number) -> Complex:
    return multilinear(Traced.__mul__, as_complex(input), as_complex(other))


def _add(input: Number, other: Number, alpha: complex = 1) -> Complex:
    first, second = as_complex(input), _mul(other, alpha)
    return _paired(first.real + second.real, first.imag + second.imag)


def _square_size(input: Complex) -> Traced:
    return input.real * input.real + input.imag * input.imag


def _conj(input: Complex) -> Complex:
    return Complex(input.real, -input.imag)


def _div(input: Number, other: Number) -> Complex:
    below = as_complex(other)
    if is_constant(below.imag.node, 0):
        return multilinear(lambda above: above / below.real, as_complex(input))
    return _div(_mul(input, _conj(below)), _square_size(below))


def _polar(abs: Traced, angle: Traced) -> Complex:
    return _paired(abs * angle.apply("cos"), abs * angle.apply("sin"))


def _abs(input: Complex) -> Traced:
    return pointwise(root, _square_size(input))


def _pow(input: Complex, exponent: int) -> Complex:
    if exponent not in range(1, 9):
        raise ValueError(exponent)
    return input if exponent == 1 else _mul(input, _pow(input, exponent - 1))


def _where(condition: Traced, input: Number, other: Number) -> Complex:
    yes, no = as_complex(input), as_complex(other)
    return _paired(where(condition, yes.real, no.real), where(condition, yes.imag, no.imag))


def _linear(input: Number, weight: Number, bias: Number | None = None) -> Complex:
    result = multilinear(AFFINE["linear"], input, weight)
    return result if bias is None else _add(result, bias)


def _last(input: Traced, at: int) -> Traced:
    return input.narrowed(input.axis(-1), at, 1).without([input.ndim - 1])


# Linear functions that are neither views nor in `structure.STRUCTURE`.
LINEAR = frozenset({"neg", "detach", "sum", "mean", "cumsum", "zeros_like"})

COMPLEX: dict[str, Callable[..., Any]] = {
    **{name: lambda *args, rule=PRODUCTS[name]: multilinear(rule, *args) for name in ("einsum", "matmul")},
    "linear": _linear,
    "add": _add,
    "sub": lambda input, other, alpha=1: _add(input, other, -alpha),
    "mul": _mul,
    "div": _div,
    "reciprocal": lambda input: _div(1, input),
    "pow": _pow,
    "square": lambda input: _mul(input, input),
    "exp": lambda input: _polar(input.real.apply("exp"), input.imag),
    "abs": _abs,
    "angle": lambda input: pointwise(atan2, input.imag, input.real),
    "sgn": lambda input: _div(input, where(_abs(input), _abs(input), 1)),
    "conj": _conj,
    "real": lambda input: input.real,
    "imag": lambda input: input.imag,
    "view_as_real": lambda input: stack([input.real, input.imag], -1),
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(mask, value, input),
    "lerp": lambda input, end, weight: _add(input, _mul(_add(end, input, -1), weight)),
}

# These take real tensors.
OF_REAL: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag: _paired(real, imag),
    "polar": _polar,
    "view_as_complex": lambda input: Complex(_last(input, 0), _last(input, 1)),
    "real": lambda input: input,
    "conj": lambda input: input,
}
