"""The machine's limit: how fast all threads multiply and add values that are already in registers."""

import timeit
from functools import cache

import torch

from benchmarks.layers.timing import settle
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.calls import launch_parallel
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.precision import VALUES_IN_WORD, Precision, dot
from rnnkit.kernels.target import host
from rnnkit.kernels.values import Floats, Int

_REPEATS = 1_000_000


@kernel
def _multiply_add(b: Builder, part: Int, parts: Int, values: Floats, *, precision: Precision, sums: int) -> None:
    """Independent sums, enough to fill the pipelines. Each starts from memory, so that no two can be merged."""
    own = values + part * (sums * b.lanes)
    first, second = b.load(own), b.load(own + b.lanes)
    starts = [b.load(own + at * b.lanes) for at in range(sums)]
    totals = [b.variable(each.view("i32") if precision == "int8" else each) for each in starts]
    for _ in b.range(_REPEATS):
        for total in totals:
            total.set(dot(total.get(), first, second, precision))
    for at, total in enumerate(totals):
        b.store(own + at * b.lanes, total.get().view("float"))


def has_instructions(precision: Precision) -> bool:
    return precision == "float32" or getattr(host(), precision)


@cache
def peak(precision: Precision = "float32") -> float:
    """Operations a second, a multiply-add being two: the best of many short runs. Emulated precisions get float32's."""
    if not has_instructions(precision):
        return peak("float32")
    target, threads = host(), torch.get_num_threads()
    sums = target.tile_rows * target.tile_vectors
    code, values = _multiply_add(precision=precision, sums=sums), torch.zeros(threads, sums, target.lanes)
    settle()
    seconds = min(timeit.repeat(lambda: launch_parallel(code, threads, values), number=1, repeat=40))
    return 2 * VALUES_IN_WORD[precision] * target.lanes * sums * _REPEATS * threads / seconds
