"""Kernels for one AdamW update of all of a model's parameters: first the gradient's norm, then the new weights.

Each parameter is described by a `RECORD`. Its moments are stored row by row, the mean and then the square, so that a
row of an embedding table touches few cache lines. A dense parameter is one long row.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from rnnkit.kernels.bags import prefetch_row
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Float, Int, Ints, Value

RECORD = struct.Struct("6q4f")  # the fields of `_Parameter`

_RUN = 4096  # squares are summed in float32 over this many values, and those sums in float64
_AHEAD = 4


class _Parameter(NamedTuple):
    weights: Value
    moments: Value
    gradient: Value  # (height, width)
    rows: Value  # the row of the weights that each row of the gradient belongs to; null for a dense parameter
    height: Value
    width: Value
    kept: Value  # what weight decay leaves of a weight
    rate: Value  # the learning rate over 1 - beta1^step
    correction: Value  # 1 / sqrt(1 - beta2^step)
    limit: Value  # where each value of the gradient is clipped


def _parameters(records: Value, count: Value) -> Iterator[_Parameter]:
    for index in records.builder.range(count):
        words = records + index * (RECORD.size // 8)
        pointers = [words[at].pointing_to(kind) for at, kind in enumerate(["float", "float", "float", "i64"])]
        numbers = (words + 6).pointing_to("float")
        yield _Parameter._make([*pointers, words[4], words[5], *(numbers[at] for at in range(4))])


@kernel
def sum_squares(b: Builder, part: Int, parts: Int, records: Ints, count: Int, totals: Ints) -> None:
    """Sum the squares of all gradients, for their norm. Each thread writes its float64 subtotal to `totals[part]`."""
    total = b.variable(b.value(0.0).to("double"))
    for parameter in _parameters(records, count):
        first, stop = b.share(parameter.height * parameter.width, part, parts)
        for start in b.range(first, stop, _RUN):
            squares = b.variable(b.splat(0.0, 4 * b.lanes))
            for at, some in b.vectors(b.min(stop - start, _RUN), 4 * b.lanes):
                values = b.load(parameter.gradient + start + at, some, lanes=4 * b.lanes)
                squares.add(values * values)
            total.add(b.reduce(squares.get()).to("double"))
    totals.pointing_to("double")[part] = total.get()


@kernel
def update(
    b: Builder, part: Int, parts: Int, records: Ints, count: Int,
    scale: Float, mean_rate: Float, square_rate: Float, epsilon: Float,
) -> None:  # fmt: skip
    """Apply AdamW to each parameter, with its gradient times `scale`. The two rates are 1 - beta1 and 1 - beta2."""

    def step(parameter: _Parameter, weights: Value, means: Value, gradient: Value, size: Value) -> None:
        squares = means + parameter.width
        for at, some in b.vectors(size):
            value = b.min(b.max(b.load(gradient + at, some) * scale, -parameter.limit), parameter.limit)
            mean, square = b.load(means + at, some), b.load(squares + at, some)
            mean = mean + (value - mean) * mean_rate
            square = square + (value * value - square) * square_rate
            change = mean * parameter.rate / (b.apply("sqrt", square) * parameter.correction + epsilon)
            b.store(weights + at, b.load(weights + at, some) * parameter.kept - change, some)
            b.store(means + at, mean, some)
            b.store(squares + at, square, some)

    for parameter in _parameters(records, count):
        weights, moments, gradient, rows, height, width = parameter[:6]
        for sparse in b.either(rows.given):
            first, stop = b.share(height if sparse else width, part, parts)
            if not sparse:
                step(parameter, weights + first, moments + first, gradient + first, stop - first)
                continue
            for index in b.range(first, stop):
                coming, start = rows[b.min(index + _AHEAD, stop - 1)] * width, rows[index] * width
                prefetch_row(weights + coming, width)
                prefetch_row(moments + 2 * coming, 2 * width)
                step(parameter, weights + start, moments + 2 * start, gradient + index * width, width)
