"""Packs weight matrices: rearranges them into the order in which the matrix multiplication kernel reads them.

A packed matrix is a series of panels, each `target.panel` columns wide. A panel has rows of 32-bit words along the
summed axis, then one more row, which for int8 holds the scale of each column. Missing columns are zero.
"""

from rnnkit.kernels.builder import Builder, Count
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.precision import (
    VALUES_IN_WORD,
    Precision,
    count_words,
    int8_scale,
    load_words,
    to_bfloat16,
    weight_offset,
)
from rnnkit.kernels.target import host
from rnnkit.kernels.values import Floats, Int, Ints, Operand, Value


def packed_size(depth: int, columns: int, precision: Precision) -> int:
    """Return the number of 32-bit words that a (depth, columns) matrix takes once packed for multiplication."""
    panel = host().panel
    return -(-columns // panel) * panel * (count_words(depth, precision) + 1)


def count_panels(columns: Value) -> Value:
    panel = columns.builder.target.panel
    return (columns + (panel - 1)) // panel


def row_at(matrix: Value, stride: Value, index: Value, row: Operand) -> Value:
    """Return a pointer to `matrix[index[row]]`, or to `matrix[row]` if `index` is null."""
    b = matrix.builder
    place = b.variable(row)
    with b.when(index.given):
        place.set(index[row])
    return matrix + place.get() * stride


def _transposed(rows: list[Value]) -> list[Value]:
    b, size = rows[0].builder, len(rows)
    zipped = [lane // 2 + lane % 2 * size for lane in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [b.shuffle(low, high, half) for low, high in pairs for half in (zipped[:size], zipped[size:])]
    return rows


@kernel
def pack_transposed(
    b: Builder, part: Int, parts: Int, packed: Floats, matrix: Floats, stride: Int, depth: Int, columns: Int,
    *, precision: Precision,
) -> None:  # fmt: skip
    """Rearrange a linear layer's (columns, depth) weights into the column panels that the matmul kernel reads."""
    panel, in_word = b.target.panel, VALUES_IN_WORD[precision]
    words = count_words(depth, precision)
    first, stop = b.share(count_panels(columns), part, parts)
    spare = b.array("float", b.lanes)
    for column in b.range(first * panel, b.min(stop * panel, columns), b.lanes):
        destination = packed + column // panel * (words + 1) * panel + column % panel
        scales = destination + words * panel
        present = columns - column
        # Past the last column, the last is read again and then masked out.
        sources = [matrix + b.min(column + lane, columns - 1) * stride for lane in range(b.lanes)]
        if precision == "int8":
            for lane in b.range(b.lanes):
                scales[lane] = int8_scale(matrix + b.min(column + lane, columns - 1) * stride, depth)
        for at, count in b.vectors(depth, b.lanes * in_word):
            rows = [
                load_words(source + at, count, precision, scales[lane] if precision == "int8" else None)
                for lane, source in enumerate(sources)
            ]
            mask = b.mask(present)
            for step, row in enumerate(_transposed(rows)):
                row = b.select(mask, row, 0.0)
                if precision == "int8" and weight_offset(b):
                    row = (row.view("i32") ^ 0x80808080).view("float")
                # Steps past the last word would be zero; they go to a spare place instead.
                place = destination + (at // in_word + step) * panel
                b.store(place if count is None else b.select(b.value(count) > step * in_word, place, spare), row)


@kernel
def pack(
    b: Builder, part: Int, parts: Int, packed: Floats, matrix: Floats, stride: Int, index: Ints, depth: Int,
    columns: Int, *, precision: Precision,
) -> None:  # fmt: skip
    """Rearrange a (depth, columns) matrix into the matmul kernel's column panels. `index` may pick rows. No int8."""
    panel, in_word = b.target.panel, VALUES_IN_WORD[precision]
    words = count_words(depth, precision)
    first, stop = b.share(count_panels(columns), part, parts)
    start, end = first * panel, b.min(stop * panel, columns)

    def load(rows: list[Value], at: Value, count: Count, paired: Value) -> Value:
        if precision == "float32":
            return b.load(rows[0] + at, count)
        low, high = (to_bfloat16(b.load(row + at, count)).to("i32", unsigned=True) for row in rows)
        return low | b.select(paired, high, 0) << 16

    for word in b.range(words):
        rows = [row_at(matrix, stride, index, b.min(word * in_word + each, depth - 1)) for each in range(in_word)]
        paired = word * in_word + 1 < depth
        for at, count in b.vectors(b.max(end - start, 0)):
            column = start + at
            place = (column >> panel.bit_length() - 1) * (words + 1) * panel + (column & panel - 1)
            b.store(packed + word * panel + place, load(rows, column, count, paired))
