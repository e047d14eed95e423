"""Multithreaded kernels for a linear layer's forward pass and gradients. Every matrix is contiguous."""

from rnnkit.kernels import products, summation
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.values import Floats, Int

_BLOCK = 96  # rows that are given their bias just before they are multiplied, while they stay in cache
_SUMMED_COLUMNS = 1024  # bias gradients that are summed at a time, with float64 totals on the stack


@kernel
def affine(
    b: Builder, part: Int, parts: Int, results: Floats, inputs: Floats, rows: Int, depth: Int,
    packed: Floats, columns: Int, bias: Floats, workspace: Floats, workspace_size: Int, *, precision: Precision,
) -> None:  # fmt: skip
    """Compute results = inputs @ prepacked weights + `bias`, which may be null. Threads divide the rows."""
    first, stop = b.share(rows, part, parts)
    for start in b.range(first, stop, _BLOCK):
        height = b.min(stop - start, _BLOCK)
        with b.when(bias.given):
            for row in b.range(start, start + height):
                b.copy(results + row * columns, bias, columns)
        products.multiply(b.target, precision=precision).invoke(
            b, 0, 1, inputs + start * depth, depth, 0, height, depth, packed, 0, columns,
            results + start * columns, columns, 0, bias.given, 0, workspace + part * workspace_size, 0,
        )  # fmt: skip


@kernel
def affine_unpacked(
    b: Builder, part: Int, parts: Int, results: Floats, inputs: Floats, rows: Int, depth: Int,
    weights: Floats, columns: Int, bias: Floats, *, transposed: bool,
) -> None:  # fmt: skip
    """Compute results = inputs @ weights + `bias` for a few rows, without prepacking. Threads divide the columns."""
    first, stop = products.share_columns(b, columns, part, parts)
    with b.when(bias.given):
        for row in b.range(rows):
            b.copy(results + row * columns + first, bias + first, stop - first)
    products.multiply_unpacked(b.target, transposed=transposed).invoke(
        b, part, parts, inputs, depth, 0, rows, depth, weights, depth if transposed else columns, columns,
        results, columns, 0, bias.given, 0, 0, 0,
    )  # fmt: skip


@kernel
def parameter_gradients(
    b: Builder, part: Int, parts: Int, weights: Floats, bias: Floats, gradients: Floats, columns: Int,
    inputs: Floats, rows: Int, depth: Int, workspace: Floats, workspace_size: Int, *, precision: Precision,
) -> None:  # fmt: skip
    """Write a linear layer's gradients to `weights` (columns, depth) and `bias`; either may be null. Needs rows > 0."""
    with b.when(weights.given):
        products.weight_gradient(b.target, precision=precision).invoke(
            b, part, parts, gradients, columns, columns, inputs, depth, 0, rows, depth, weights, depth, 0,
            workspace + part * workspace_size,
        )  # fmt: skip
    with b.when(bias.given):
        first, stop = products.share_columns(b, columns, part, parts)
        b.copy(bias + first, None, stop - first)
        totals = b.array("float", 2 * _SUMMED_COLUMNS)
        for column in b.range(first, stop, _SUMMED_COLUMNS):
            sums, width = bias + column, b.min(stop - column, _SUMMED_COLUMNS)
            b.copy(totals, None, 2 * width)
            for start in b.range(0, rows, _BLOCK):
                for row in b.range(start, b.min(start + _BLOCK, rows)):
                    terms = gradients + row * columns + column
                    for at, count in b.vectors(width):
                        b.store(sums + at, b.load(sums + at, count) + b.load(terms + at, count), count)
                summation.flush(sums, totals, width)
            summation.finish(sums, totals, width)
