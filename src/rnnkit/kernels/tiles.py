"""The innermost loops of every matrix product: a tile of the result is summed in registers."""

from collections.abc import Sequence
from functools import partial

from rnnkit.kernels.builder import Builder, Count
from rnnkit.kernels.kernel import kernel, write_arguments
from rnnkit.kernels.packing import row_at
from rnnkit.kernels.precision import Precision, dot
from rnnkit.kernels.values import Floats, Int, Ints, Operand, Value

LINE = 16  # words in a cache line
_WISHES = 4


def wish_for(b: Builder, runs: Sequence[tuple[Value, Operand, Value]]) -> Value:
    """Up to four runs of cache lines that will be needed soon, each a start, a stride and a count.

    Products leave the memory system idle, so one that is given the list fetches what it can and strikes that off.
    """
    wishes = b.array("i64", 3 * _WISHES)
    write_arguments(wishes, [word for run in runs for word in run] + [0] * 3 * (_WISHES - len(runs)))
    return wishes


def _next_wish(wishes: Value, lines: Value, otherwise: Value) -> tuple[Value, Value]:
    b = wishes.builder
    start, stride, at = b.variable(otherwise), b.variable(0), b.variable(b.select(wishes.given, 0, _WISHES))
    with b.repeat(lambda: at.get() < _WISHES):
        wish = wishes + 3 * at.get()
        at.add(1)
        with b.when(wish[2] > 0):
            start.set(wish[0].pointing_to("float"))
            stride.set(wish[1])
            write_arguments(wish, [start.get() + lines * stride.get(), stride.get(), wish[2] - lines])
            at.set(_WISHES)
    return start.get(), stride.get()


def _tile(
    b: Builder, places: Value, step: Value, depth: Value, panel: Value, columns: Value, accumulate: Value, ahead: Value,
    wished: Value, wished_stride: Value, *, rows: int, vectors: int, precision: Precision,
) -> None:  # fmt: skip
    """`places` holds the address of each input row, then from `tile_rows` on, of each result row."""
    inputs = [places[row].pointing_to("float") for row in range(rows)]
    zero = b.splat(0 if precision == "int8" else 0.0)
    totals = [[b.variable(zero) for _ in range(vectors)] for _ in range(rows)]
    for word in b.range(depth):
        weights = [b.load(panel + word * b.target.panel + vector * b.lanes) for vector in range(vectors)]
        if rows > 2:  # with fewer, the loads leave no time to spare
            b.prefetch(wished + word * wished_stride, level=2)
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
    """Lines prefetched in a step: enough that two tiles fetch the whole of the next panel."""
    return max(1, b.target.panel // LINE // 2)


@kernel
def block(
    b: Builder, inputs: Floats, stride: Int, step: Int, index: Ints, rows: Int, depth: Int, panel: Floats, columns: Int,
    results: Floats, result_stride: Int, result_index: Ints, accumulate: Int, following: Floats,
    wishes: Ints, *, precision: Precision,
) -> None:  # fmt: skip
    """Multiply `rows` rows of `depth` words by one packed panel, fetching the `following` panel and `wishes` meanwhile.

    A row's words lie `step` apart. Rows lie `stride` apart, and are picked by `index` if it is given.
    """
    most_rows, most_vectors = b.target.tile_rows, b.target.tile_vectors
    places = b.array("i64", 2 * most_rows)
    vectors = (columns + (b.lanes - 1)) // b.lanes
    first, ahead = b.variable(0), b.variable(following)
    with b.repeat(lambda: first.get() < rows):
        # The last two tiles share what is left evenly, since a tile of one or two rows leaves the units idle.
        left = rows - first.get()
        height = b.select(left <= most_rows, left, b.min((left + 1) >> 1, most_rows))
        for row in b.range(height):
            result = row_at(results, result_stride, result_index, first.get() + row)
            places[row] = row_at(inputs, stride, index, first.get() + row).to("i64")
            places[row + most_rows] = result.to("i64")
            for line in range(0, b.target.panel, LINE):
                b.prefetch(result + line)
        wanted = (ahead.get().to("i64") < (following + depth * b.target.panel).to("i64")) & following.given
        fetched = b.select(wanted, ahead.get(), panel), *_next_wish(wishes, depth, panel)
        arguments = places, step, depth, panel, columns, accumulate, *fetched
        for shape in b.switch((height - 1) * most_vectors + vectors - 1, range(most_rows * most_vectors)):
            body = partial(_tile, rows=shape // most_vectors + 1, vectors=shape % most_vectors + 1, precision=precision)
            b.subroutine(f"tile{shape}", body, *arguments)
        first.add(height)
        ahead.add(depth * (_lines_ahead(b) * LINE))
