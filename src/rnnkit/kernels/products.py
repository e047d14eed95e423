"""Kernels for matrix multiplication: input rows times a weight matrix, and the gradient of that matrix.

`multiply` and `multiply_unpacked` take the same arguments, so a kernel can be handed either:

    part, parts          this call computes slice `part` of the columns, which `parts` threads divide
    inputs, stride, index, rows, depth
                         the left factor; its rows are picked by `index` unless that is null
    weights, weight_stride, columns
                         the right factor; the stride matters only if it is not packed
    results, result_stride, result_index, accumulate
                         where the product is written, or added
    backwards            visit the weights from the end. Alternating this keeps part of a large matrix in cache
    workspace            `parts` times `multiply_workspace_size` floats
    prefetch_list        null, or from `tiles.make_prefetch_list`
"""

from collections.abc import Callable
from functools import partial

from rnnkit.kernels import summation
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.packing import count_panels, pack, packed_size, row_at
from rnnkit.kernels.precision import VALUES_IN_WORD, Precision, count_words, dot, int8_scale, load_words, weight_offset
from rnnkit.kernels.target import host
from rnnkit.kernels.tiles import LINE, block, make_prefetch_list
from rnnkit.kernels.values import Floats, Int, Ints, Value

# Sizes of the blocks that stay in the second-level cache while a product works on them.
_ROWS = 96
_DEPTH = 512
_GRADIENT_WORDS = 256
_GRADIENT_COLUMNS = 512

_FLOAT32_BLOCKS = 64  # blocks of rows whose products are added up in float32; longer sums have float64 totals
_TOTALLED_COLUMNS = 256  # columns of the gradients that have such totals at one time

_ROW_MARGIN = 32  # words after a converted row: the rest of its last vector, and an int8 row's scale and sum


def multiply_workspace_size(depth: int, precision: Precision) -> int:
    return 0 if precision == "float32" else _ROWS * ((count_words(depth, precision) | 15) + 1 + _ROW_MARGIN)


def _convert_row(destination: Value, source: Value, depth: Value, precision: Precision) -> None:
    b, in_word = source.builder, VALUES_IN_WORD[precision]
    scale = int8_scale(source, depth) if precision == "int8" else None
    offset = b.variable(b.splat(0))
    for at, count in b.vectors(depth, b.lanes * in_word):
        words = load_words(source + at, count, precision, scale)
        b.store(destination + (at >> in_word // 2), words)
        if precision == "int8" and weight_offset(b):
            offset.set(dot(offset.get(), b.splat(0x80808080), words, precision))
    if scale is not None:
        destination[count_words(depth, precision)] = scale
        destination[count_words(depth, precision) + 1] = b.reduce(offset.get()).view("float")


def _rows_from(first: Value, matrix: Value, stride: Value, index: Value) -> tuple[Value, Value]:
    """Skip the `first` rows of a matrix: advance its row `index` if there is one, and otherwise its pointer."""
    b = first.builder
    return b.select(index.given, matrix, matrix + first * stride), b.select(index.given, index + first, index)


@kernel
def multiply(
    b: Builder, part: Int, parts: Int, inputs: Floats, stride: Int, index: Ints, rows: Int, depth: Int,
    weights: Floats, weight_stride: Int, columns: Int, results: Floats, result_stride: Int, result_index: Ints,
    accumulate: Int, backwards: Int, workspace: Floats, prefetch_list: Ints, *, precision: Precision,
) -> None:  # fmt: skip
    """Multiply `inputs` (rows, depth) by prepacked `weights` (depth, columns). Threads divide the columns."""
    panel = b.target.panel
    words = count_words(depth, precision)
    panel_size = (words + 1) * panel
    max_words = words if precision == "int8" else b.value(_DEPTH)  # integer sums are scaled once, when whole
    first, stop = b.share(count_panels(columns), part, parts)
    onward = b.select(backwards.differs(0), -1, 1)
    own_prefetch_list = b.select(part.equals(0), prefetch_list.to("i64"), 0)
    for row in b.range(0, rows, _ROWS):
        height = b.min(rows - row, _ROWS)
        left, left_index = _rows_from(row, inputs, stride, index)
        left_stride = stride
        if precision != "float32":
            left_stride = (words | 15) + (1 + _ROW_MARGIN)
            converted = workspace + part * _ROWS * left_stride
            for each in b.range(height):
                _convert_row(converted + each * left_stride, row_at(left, stride, left_index, each), depth, precision)
            left, left_index = converted, b.value(0)
        result, picked = _rows_from(row, results, result_stride, result_index)
        for visited in b.range(stop - first):
            current = b.select(onward > 0, first + visited, stop - 1 - visited)
            source = weights + current * panel_size
            next_panel = b.select(visited + 1 < stop - first, (source + onward * panel_size).to("i64"), 0)
            for word in b.range(0, words, max_words):
                end = word + max_words
                following = b.select(end < words, (source + end * panel).to("i64"), next_panel)
                block(b.target, precision=precision).invoke(
                    b, left + word, left_stride, 1, left_index, height, b.min(words - word, max_words),
                    source + word * panel, b.min(columns - current * panel, panel),
                    result + current * panel, result_stride, picked, accumulate | word, following, own_prefetch_list,
                )  # fmt: skip


def share_columns(b: Builder, columns: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    """Return the start and stop of the matrix columns that thread `part` of `parts` computes, in whole cache lines."""
    first, stop = b.share((columns + 15) >> 4, part, parts)
    return b.min(first << 4, columns), b.min(stop << 4, columns)


def _in_groups(b: Builder, count: Value, size: int, body: Callable[[list[Value]], None]) -> None:
    whole = count - count % size
    for at in b.range(0, whole, size):
        body([at + each for each in range(size)])
    for at in b.range(whole, count):
        body([at])


@kernel
def multiply_unpacked(
    b: Builder, part: Int, parts: Int, inputs: Floats, stride: Int, index: Ints, rows: Int, depth: Int,
    weights: Floats, weight_stride: Int, columns: Int, results: Floats, result_stride: Int, result_index: Ints,
    accumulate: Int, backwards: Int, workspace: Floats, prefetch_list: Ints, *, transposed: bool,
) -> None:  # fmt: skip
    """Multiply a few input rows by float32 `weights` without prepacking. They are (columns, depth) if `transposed`."""
    first, stop = share_columns(b, columns, part, parts)

    def dot_products(column: Value, some: list[Value]) -> None:
        """Add the dot products of the input rows `some` with up to four weight rows to the result, from `column` on."""
        sources = [row_at(inputs, stride, index, row) for row in some]
        factors = [weights + b.min(column + each, stop - 1) * weight_stride for each in range(4)]
        totals = [[b.variable(b.splat(0.0)) for _ in factors] for _ in some]
        for at, count in b.vectors(depth):
            loaded = [b.load(factor + at, count) for factor in factors]
            for source, row_totals in zip(sources, totals, strict=True):
                values = b.load(source + at, count)
                for total, weight in zip(row_totals, loaded, strict=True):
                    total.add(values * weight)
        for row, row_totals in zip(some, totals, strict=True):
            result = row_at(results, result_stride, result_index, row) + column
            sums = b.reduce_each([total.get() for total in row_totals])
            b.store(result, sums + b.load(result, stop - column, lanes=4), stop - column)

    def add_scaled_rows(some: list[Value]) -> None:
        for row in b.range(rows):
            source, result = row_at(inputs, stride, index, row), row_at(results, result_stride, result_index, row)
            factors = [b.splat(source[word]) for word in some]
            for at, count in b.vectors(stop - first):
                total = b.load(result + first + at, count)
                for factor, word in zip(factors, some, strict=True):
                    total = total + factor * b.load(weights + word * weight_stride + first + at, count)
                b.store(result + first + at, total, count)

    with b.when(accumulate.equals(0)):
        for row in b.range(rows):
            b.copy(row_at(results, result_stride, result_index, row) + first, None, stop - first)
    if transposed:
        for column in b.range(first, stop, 4):
            _in_groups(b, rows, b.target.tile_vectors, partial(dot_products, column))
    else:
        _in_groups(b, depth, 4, add_scaled_rows)


def gradient_workspace_size(depth: int, precision: Precision) -> int:
    rows = _GRADIENT_WORDS * VALUES_IN_WORD[precision]
    width = min(depth, _GRADIENT_COLUMNS)
    packed = packed_size(rows, width, precision) + packed_size(rows, host().panel, precision)
    return packed + 2 * _TOTALLED_COLUMNS * width


@kernel
def weight_gradient(
    b: Builder, part: Int, parts: Int, gradients: Floats, gradient_stride: Int, columns: Int,
    inputs: Floats, stride: Int, index: Ints, rows: Int, depth: Int, results: Floats, result_stride: Int,
    accumulate: Int, workspace: Floats, *, precision: Precision,
) -> None:  # fmt: skip
    """Compute a weight matrix's gradient: results (columns, depth) = gradients.T @ inputs, over rows > 0 examples.

    Threads divide the result's rows. `workspace` is this call's own `gradient_workspace_size` floats.
    """
    panel, max_rows = b.target.panel, _GRADIENT_WORDS * VALUES_IN_WORD[precision]
    packer = pack(b.target, precision=precision)
    packed_gradients, packed_inputs = workspace, workspace + (_GRADIENT_WORDS + 1) * panel
    first, stop = share_columns(b, columns, part, parts)
    if precision == "float32":  # one row is all writing, which tiles only slow down
        with b.when(rows.equals(1)):
            source = row_at(inputs, stride, index, 0)
            for column in b.range(first, stop):
                result, factor = results + column * result_stride, b.splat(gradients[column])
                for adding in b.either(accumulate.differs(0)):
                    for at, count in b.vectors(depth):
                        term = b.load(source + at, count) * factor
                        b.store(result + at, term + b.load(result + at, count) if adding else term, count)
        depth = b.select(rows.equals(1), 0, depth)

    def add_products(first_row: Value, first: Value, stop: Value, start: Value, width: Value) -> None:
        """Add gradients.T @ inputs over `span` rows from `first_row` to results[first:stop, start : start + width]."""
        for row in b.range(first_row, b.min(first_row + span, rows), max_rows):
            height = b.min(rows - row, max_rows)
            words = count_words(height, precision)
            source, picked = _rows_from(row, inputs, stride, index)
            packer.invoke(b, 0, 1, packed_inputs, source + start, stride, picked, height, width)
            for column in b.range(first, stop, panel):
                some = b.min(stop - column, panel)
                left, step = gradients + row * gradient_stride + column, gradient_stride
                following = b.select(column + panel < stop, left + panel, left + (height * step + first - column))
                runs = [(following + line, step, height) for line in range(0, panel, LINE)]
                prefetch_list = make_prefetch_list(b, runs)
                if precision != "float32":
                    packer.invoke(b, 0, 1, packed_gradients, left, step, 0, height, some)
                    left, step = packed_gradients, b.value(panel)
                for at in b.range(0, width, panel):
                    block(b.target, precision=precision).invoke(
                        b, left, 1, step, 0, some, words, packed_inputs + at * (words + 1), b.min(width - at, panel),
                        results + column * result_stride + start + at, result_stride, 0, accumulate | row, 0,
                        prefetch_list,
                    )  # fmt: skip

    span = _FLOAT32_BLOCKS * max_rows
    long = rows > span
    group = b.select(long, _TOTALLED_COLUMNS, columns)
    for start in b.range(0, depth, _GRADIENT_COLUMNS):
        width = b.min(depth - start, _GRADIENT_COLUMNS)
        totals = packed_inputs + count_panels(width) * (panel * (_GRADIENT_WORDS + 1))
        for column in b.range(first, stop, group):
            end = b.min(column + group, stop)
            b.copy(totals, None, b.select(long, 2 * (end - column) * width, 0))
            for row in b.range(0, rows, span):
                add_products(row, column, end, start, width)
                for each in b.range(column, b.select(long, end, column)):
                    sums = results + each * result_stride + start, totals + 2 * (each - column) * width, width
                    for more in b.either(row + span < rows):
                        summation.flush(*sums) if more else summation.finish(*sums)
