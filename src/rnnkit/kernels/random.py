"""Dropout masks and noise from a counter-based generator, so that they do not depend on the number of threads."""

import math
from typing import Literal

import torch
from torch import Tensor

from rnnkit.kernels import maths
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.calls import launch_parallel
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.launch import parts_for
from rnnkit.kernels.values import Float, Floats, Int, Value

Distribution = Literal["uniform", "normal"]


def _mix(bits: Value) -> Value:
    """Hash 32-bit integers with MurmurHash3's finaliser: each input bit flips about half of the output bits."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


def random_bits(seed: Value, at: Value) -> Value:
    """Generate 24 random bits per lane of an i32 vector, by hashing `seed` with the counters `at`, `at` + 1, ..."""
    key = (seed >> 32) + (at >> 32)
    return _mix(_mix((at.builder.iota() + at.to("i32")) ^ seed.to("i32")) + key.to("i32")) >> 8


@kernel
def _drop(
    b: Builder, part: Int, parts: Int, result: Floats, source: Floats, size: Int, seed: Int, threshold: Int, kept: Float
) -> None:
    first, stop = b.share(size, part, parts)
    for offset, count in b.vectors(stop - first):
        at = first + offset
        values = b.variable(b.select(random_bits(seed, at) < threshold.to("i32"), 0.0, kept))
        with b.when(source.given):
            values.set(values.get() * b.load(source + at, count))
        b.store(result + at, values.get(), count)


@kernel
def _fill(
    b: Builder, part: Int, parts: Int, result: Floats, size: Int, seed: Int, *, distribution: Distribution
) -> None:
    first, stop = b.share(size, part, parts)
    for offset, count in b.vectors(stop - first):
        at = first + offset
        values = random_bits(seed, at).to("float") * 2.0**-24
        if distribution == "normal":  # the Box-Muller transform
            angle = random_bits(seed, at + size).to("float") * (2 * math.pi / 2**24)
            values = b.apply("sqrt", maths.log(1.0 - values) * -2.0) * maths.sin(angle)
        b.store(result + at, values, count)


def fill(result: Tensor, distribution: Distribution) -> Tensor:
    """Fill a contiguous float32 CPU tensor with uniform numbers in [0, 1) or normal ones, seeded by PyTorch."""
    size = result.numel()
    launch_parallel(_fill(distribution=distribution), parts_for(size, 20_000), result, size, new_seed())
    return result


def new_seed() -> int:
    """Draw a random seed from PyTorch's generator, small enough to be passed as a kernel's argument."""
    return int(torch.randint(2**49, (), device="cpu"))


def drop(result: Tensor, source: Tensor | None, probability: float, kept: float, seed: int) -> Tensor:
    """Write `source` with dropout applied to `result`: elements are zeroed with `probability`, or scaled by `kept`.

    Without `source` it writes the mask itself. Both tensors are contiguous float32 on the CPU, and of one shape.
    """
    size, threshold = result.numel(), round(probability * 2**24)
    launch_parallel(_drop(), parts_for(size, 20_000), result, source, size, seed, threshold, kept)
    return result
