"""Emits the conversions and dot-product instructions for matrix multiplication in float32, bfloat16 and int8.

Both matrices are held in 32-bit words: one float32, two bfloat16 or four int8 values that are neighbours along the
summed axis. One `dot` multiplies two vectors of words, so the loops round it are the same for all three.
"""

from typing import Literal

from rnnkit.kernels.builder import Builder, Count
from rnnkit.kernels.maths import ROUNDER
from rnnkit.kernels.values import Type, Value

Precision = Literal["float32", "bfloat16", "int8"]

VALUES_IN_WORD: dict[Precision, int] = {"float32": 1, "bfloat16": 2, "int8": 4}


def count_words[Size: (int, Value)](size: Size, precision: Precision) -> Size:
    """Return the number of 32-bit words that hold `size` values of the given precision."""
    return (size + (VALUES_IN_WORD[precision] - 1)) // VALUES_IN_WORD[precision]


def weight_offset(b: Builder) -> int:
    """Return the zero point of int8 weights: 128 with x86's VNNI, which needs one side unsigned, and otherwise 0."""
    return 128 if b.target.int8 and not b.target.arm else 0


def to_bfloat16(values: Value) -> Value:
    """Convert a float32 vector to bfloat16, rounding to nearest even, and return its bits as an i16 vector."""
    b = values.builder
    if b.target.bfloat16:
        return values.to("bfloat").view("i16")
    bits = values.view("i32")
    rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
    return b.select(values.equals(values), rounded, 0x7FC0).to("i16")


def load_words(source: Value, count: Count, precision: Precision, scale: Value | None = None) -> Value:
    """Load `count` floats, convert them to `precision` and pack them in one zero-padded vector. int8 uses `scale`."""
    b = source.builder
    values = b.load(source, count, lanes=b.lanes * VALUES_IN_WORD[precision])
    if precision == "bfloat16":
        return to_bfloat16(values).view("float", b.lanes)
    if precision == "int8":
        assert scale is not None
        return (values * (1.0 / scale) + ROUNDER).view("i32").to("i8").view("float", b.lanes)
    return values


def int8_scale(source: Value, size: Value) -> Value:
    """Compute the symmetric int8 quantisation scale of `size` floats, max |x| / 127. NaN if any is not finite."""
    b = source.builder
    largest = b.variable(b.splat(0))
    for at, count in b.vectors(size):  # magnitudes compare as their bits do, with NaN above infinity
        largest.set(b.max(largest.get(), b.load(source + at, count).view("i32") & 0x7FFFFFFF))
    magnitude = b.reduce(largest.get(), b.max).view("float")
    return b.max(magnitude / 127.0, 1e-37) + (magnitude - magnitude)


def dot(total: Value, weights: Value, inputs: Value, precision: Precision) -> Value:
    """Multiply-accumulate two SIMD vectors of packed values into `total`, which is i32 for int8, else float32."""
    b, lanes = total.builder, total.type.lanes
    if precision == "float32":
        return b.apply("fmuladd", weights, inputs, total)
    if precision == "bfloat16":
        if b.target.bfloat16:
            name = "aarch64.neon.bfdot.v4f32.v8bf16" if b.target.arm else "x86.avx512bf16.dpbf16ps.512"
            pairs = (each.view("bfloat", 2 * lanes) for each in (weights, inputs))
            return b.intrinsic(f"llvm.{name}", total.type, total, *pairs)
        weights, inputs = weights.view("i32"), inputs.view("i32")
        total = b.apply("fmuladd", (weights << 16).view("float"), (inputs << 16).view("float"), total)
        return b.apply("fmuladd", (weights & -65536).view("float"), (inputs & -65536).view("float"), total)
    if b.target.int8:
        name = "aarch64.neon.sdot.v4i32.v16i8" if b.target.arm else f"x86.avx512.vpdpbusd.{32 * lanes}"
        quads = (each.view("i8", 4 * lanes) for each in (weights, inputs))
        return b.intrinsic(f"llvm.{name}", total.type, total, *quads)
    weights, inputs = weights.view("i16", 2 * lanes), inputs.view("i16", 2 * lanes)
    for shift in (8, 0):  # the low byte of each half word, then the high one
        total = total + _multiply_pairs((weights << shift).signed_shift(8), (inputs << shift).signed_shift(8))
    return total


def _multiply_pairs(first: Value, second: Value) -> Value:
    """Multiply i16 lanes and add neighbouring products into i32 lanes."""
    b, lanes = first.builder, first.type.lanes // 2
    if b.target.arm:  # the products of bytes fit in 16 bits
        return b.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", Type("i32", lanes), first * second)
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    return b.intrinsic(f"llvm.x86.{name}", Type("i32", lanes), first, second)
