"""The micro-kernels of matrix multiplication, which accumulate a small tile of the result in registers."""

from collections.abc import Sequence
from functools import partial

from rnnkit.kernels.builder import Builder, Count
from rnnkit.kernels.kernel import kernel, write_arguments
from rnnkit.kernels.packing import row_at
from rnnkit.kernels.precision import Precision, dot
from rnnkit.kernels.values import Floats, Int, Ints, Operand, Value

LINE = 16  # words in a cache line
_MAX_PREFETCH_RUNS = 4


def make_prefetch_list(b: Builder, runs: Sequence[tuple[Value, Operand, Value]]) -> Value:
    """Build a list of up to four memory ranges to prefetch, each a start, a stride and a count of cache lines.

    Matrix multiplication leaves the memory system idle, so it prefetches what it can of the list and removes that.
    """
    prefetch_list = b.array("i64", 3 * _MAX_PREFETCH_RUNS)
    write_arguments(prefetch_list, [word for run in runs for word in run] + [0] * 3 * (_MAX_PREFETCH_RUNS - len(runs)))
    return prefetch_list


def _next_prefetch(prefetch_list: Value, lines: Value, otherwise: Value) -> tuple[Value, Value]:
    b = prefetch_list.builder
    start, stride = b.variable(otherwise), b.variable(0)
    at = b.variable(b.select(prefetch_list.given, 0, _MAX_PREFETCH_RUNS))
    with b.repeat(lambda: at.get() < _MAX_PREFETCH_RUNS):
        run = prefetch_list + 3 * at.get()
        at.add(1)
        with b.when(run[2] > 0):
            start.set(run[0].pointing_to("float"))
            stride.set(run[1])
            write_arguments(run, [start.get() + lines * stride.get(), stride.get(), run[2] - lines])
            at.set(_MAX_PREFETCH_RUNS)
    return start.get(), stride.get()


def _tile(
    b: Builder, places: Value, step: Value, depth: Value, panel: Value, columns: Value, accumulate: Value, ahead: Value,
    prefetched: Value, prefetch_stride: Value, *, rows: int, vectors: int, precision: Precision,
) -> None:  # fmt: skip
    """Emit the matmul micro-kernel for one register tile. `places` has pointers to its input and result rows."""
    inputs = [places[row].pointing_to("float") for row in range(rows)]
    zero = b.splat(0 if precision == "int8" else 0.0)
    totals = [[b.variable(zero) for _ in range(vectors)] for _ in range(rows)]
    for word in b.range(depth):
        weights = [b.load(panel + word * b.target.panel + vector * b.lanes) for vector in range(vectors)]
        if rows > 2:  # with fewer, the loads leave no time to spare
            b.prefetch(prefetched + word * prefetch_stride, level=2)
            for line in range(_lines_ahead(b)):
                b.prefetch(ahead + (word * _lines_ahead(b) + line) * LINE, level=2)
        for source, row_totals in zip(inputs, totals, strict=True):
            value = b.splat(source[word * step])
            for weight, total in zip(weights, row_totals, strict=True):
                total.set(dot(total.get(), weight, value, precision))

    sums = [[total.get() for total in row_totals] for row_totals in totals]
    if precision == "int8":  # after its words, an input row has its scale and the sum that undoes `weight_offset`
        scales = [b.load(panel + depth * b.target.panel + vector * b.lanes) for vector in range(vectors)]
        for row, source in enumerate(inputs):
            scale, offset = source[depth], source[depth + 1].view("i32")
            sums[row] = [(t - offset).to("float") * s * scale for t, s in zip(sums[row], scales, strict=True)]

    results = [places[b.target.tile_rows + row].pointing_to("float") for row in range(rows)]

    def write(vector: int, count: Count, adding: bool) -> None:
        for result, row_sums in zip(results, sums, strict=True):
            place = result + vector * b.lanes
            b.store(place, row_sums[vector] + b.load(place, count) if adding else row_sums[vector], count)

    last = columns - (vectors - 1) * b.lanes
    for adding in b.either(accumulate.differs(0)):
        for vector in range(vectors - 1):
            write(vector, None, adding)
        if b.lanes == 16:  # masks cost nothing here
            write(vectors - 1, last, adding)
        else:
            for whole in b.either(last.equals(b.lanes)):
                write(vectors - 1, None if whole else last, adding)


def _lines_ahead(b: Builder) -> int:
    """Return the cache lines of upcoming weights to prefetch per inner matmul iteration: half a packed row."""
    return max(1, b.target.panel // LINE // 2)


@kernel
def block(
    b: Builder, inputs: Floats, stride: Int, step: Int, index: Ints, rows: Int, depth: Int, panel: Floats, columns: Int,
    results: Floats, result_stride: Int, result_index: Ints, accumulate: Int, following: Floats,
    prefetch_list: Ints, *, precision: Precision,
) -> None:  # fmt: skip
    """Multiply `rows` input rows by one `panel` (a strip of columns) of a prepacked weight matrix.

    A row is `depth` 32-bit words, `step` apart. Rows lie `stride` apart, and are picked by `index` if it is given.
    Meanwhile it prefetches the `following` weights and `prefetch_list`.
    """
    max_rows, max_vectors = b.target.tile_rows, b.target.tile_vectors
    places = b.array("i64", 2 * max_rows)
    vectors = (columns + (b.lanes - 1)) // b.lanes
    first, ahead = b.variable(0), b.variable(following)
    with b.repeat(lambda: first.get() < rows):
        # The last two tiles share what is left evenly, since a tile of one or two rows leaves the units idle.
        left = rows - first.get()
        height = b.select(left <= max_rows, left, b.min((left + 1) >> 1, max_rows))
        for row in b.range(height):
            result = row_at(results, result_stride, result_index, first.get() + row)
            places[row] = row_at(inputs, stride, index, first.get() + row).to("i64")
            places[row + max_rows] = result.to("i64")
            for line in range(0, b.target.panel, LINE):
                b.prefetch(result + line)
        wanted = (ahead.get().to("i64") < (following + depth * b.target.panel).to("i64")) & following.given
        fetched = b.select(wanted, ahead.get(), panel), *_next_prefetch(prefetch_list, depth, panel)
        arguments = places, step, depth, panel, columns, accumulate, *fetched
        for shape in b.switch((height - 1) * max_vectors + vectors - 1, range(max_rows * max_vectors)):
            body = partial(_tile, rows=shape // max_vectors + 1, vectors=shape % max_vectors + 1, precision=precision)
            b.subroutine(f"tile{shape}", body, *arguments)
        first.add(height)
        ahead.add(depth * (_lines_ahead(b) * LINE))
