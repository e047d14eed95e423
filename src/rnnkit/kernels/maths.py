"""Emits exp, log, tanh and similar functions on float32 vectors or scalars, to a few units in the last place.

NaN and infinity come out as they do in PyTorch. Denormal results are zero, as everywhere inside a kernel.
"""

import math
from collections.abc import Sequence

from rnnkit.kernels.values import Type, Value

# Minimax fits of the relative error, lowest power first.
_EXP = (1.0, 0.9999997071778886, 0.49999149508944013, 0.16667636218423704, 0.04189793211096703, 0.008290314297286987)
_TANH_ABOVE = (1.0, 0.133839803754655, 0.003498996201848816, 2.0661264683001154e-05, 1.3419824950302824e-08)
_TANH_BELOW = (1.0, 0.46717301857412336, 0.025890206847343777, 0.0003291038579922754, 7.804730595129724e-07)

# ln 2 in two parts, the first so short that multiplying it by an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# Adding this to a small float rounds it to an integer, which then stands in the low bits.
ROUNDER = 1.5 * 2**23


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


def _split_exp(x: Value, halved: bool = False) -> tuple[Value, Value]:
    """Compute exp(x) as a factor and a power of two, which `halved` halves to reach 2^128. 2^-127 becomes 0."""
    bias = ROUNDER + 127 - halved
    shifted = x * math.log2(math.e) + bias
    exponent = shifted - bias
    factor = _polynomial(x - exponent * _LN2_HIGH - exponent * _LN2_LOW, [each * (1 + halved) for each in _EXP])
    return factor, (shifted.view("i32") << 23).view("float")


def exp(x: Value) -> Value:
    b = x.builder
    factor, half_power = _split_exp(b.min(b.max(x, -87.5), 89.0), halved=True)
    return factor * half_power


def exp_of_rounded(x: Value) -> Value:
    """Compute exp(x) for an x that has been rounded, such as a product, and round it once more to save time.

    AVX-512 splits off a power of two, and applies it, in one instruction each. Neither needs x to be clamped.
    """
    b = x.builder
    if x.type.lanes != 16 or "avx512dq" not in b.target.features:
        return exp(x)
    power = x * math.log2(math.e)
    nearest, current = (b.value(mode, Type("i32")) for mode in (8, 4))
    masking = power, b.value(-1, Type("i16")), current
    fraction = b.intrinsic("llvm.x86.avx512.mask.reduce.ps.512", x.type, power, nearest, *masking)
    factor = _polynomial(fraction, [each * math.log(2) ** at for at, each in enumerate(_EXP)])
    return b.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", x.type, factor, power - fraction, *masking)


def sigmoid(x: Value) -> Value:
    b = x.builder
    factor, power = _split_exp(b.min(b.max(-x, -87.0), 88.0))
    return 1.0 / (factor * power + 1.0)


def tanh(x: Value) -> Value:
    b = x.builder
    x = b.min(b.max(x, -10.0), 10.0)  # the ratio has passed 1 by here
    square = x * x
    ratio = x * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW)
    return b.min(b.max(ratio, -1.0), 1.0)


def log(x: Value) -> Value:
    """Compute ln x as e ln 2 + 2 artanh((m - 1) / (m + 1)), where x = m 2^e and m is in [sqrt(1/2), sqrt(2))."""
    b = x.builder
    bits = x.view("i32")
    exponent = (bits - 0x3F3504F3).signed_shift(23)
    mantissa = (bits - (exponent << 23)).view("float")
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    result = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = result + exponent.to("float") * math.log(2)
    result = b.select(x > 0.0, result, b.select(x.equals(0.0), -math.inf, math.nan))
    return b.select(x.equals(math.inf), x, result)


def log1p(x: Value) -> Value:
    """Compute log(1 + x), with a correction for the rounding of 1 + x that keeps it accurate for small x."""
    b = x.builder
    total = x + 1.0
    kept = total - 1.0
    return b.select(kept.equals(0.0) | x.equals(math.inf), x, log(total) * (x / kept))


def erf(x: Value) -> Value:
    """Compute the error function: by its Taylor series near zero, elsewhere by Abramowitz and Stegun's 7.1.26."""
    b = x.builder
    square = x * x
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    t = 1.0 / (b.apply("fabs", x) * 0.3275911 + 1.0)
    tail = t * _polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)) * exp(-square)
    return b.select(square < 0.5, x * _polynomial(square, terms), b.apply("copysign", 1.0 - tail, x))


def expm1(x: Value) -> Value:
    """Compute exp(x) - 1, by its Taylor series near zero, where the subtraction would lose digits."""
    b = x.builder
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return b.select(b.apply("fabs", x) < 0.5, series, exp(x) - 1.0)


def sin(x: Value, half_turns: float = 0) -> Value:
    """Compute sin(x + π `half_turns`). The angle is reduced in float64, which is accurate to 1e-7 up to |x| = 1e9."""
    b = x.builder
    turns = x.to("double") * (1 / math.pi) + half_turns
    nearest = b.apply("roundeven", turns)
    angle = ((turns - nearest) * math.pi).to("float")
    result = angle * _polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return b.select(_is_whole(nearest * 0.5), result, -result)


def _is_whole(x: Value) -> Value:
    return x.builder.apply("floor", x).equals(x)


def atan(x: Value) -> Value:
    """Compute the arctangent: by its Taylor series, after a rotation that brings the angle within π/8 of zero."""
    b = x.builder
    size = b.apply("fabs", x)
    steep, middle = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    above = b.select(steep, -1.0, b.select(middle, size - 1.0, size))
    slope = above / b.select(steep, size, b.select(middle, size + 1.0, 1.0))
    series = slope * _polynomial(slope * slope, [(-1) ** n / (2 * n + 1) for n in range(8)])
    return b.apply("copysign", series + b.select(steep, math.pi / 2, b.select(middle, math.pi / 4, 0.0)), x)


def power(x: Value, y: Value) -> Value:
    """Compute x to the power y as exp(y ln |x|), with the signs and special cases of C's `pow`."""
    b = x.builder
    size = b.apply("fabs", x)
    result = b.select(size.equals(1.0) & y.equals(y), 1.0, exp(y * log(size)))
    whole = b.select(_is_whole(y * 0.5), result, b.apply("copysign", result, x))
    result = b.select(_is_whole(y), whole, b.select((x < 0.0) & (x > -math.inf), math.nan, result))
    return b.select(y.equals(0.0) | x.equals(1.0), 1.0, result)
