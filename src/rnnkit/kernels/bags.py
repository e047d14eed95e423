"""Kernels for embedding bags: sums of an embedding table's rows, and the sparse gradient of the table.

`rows` has all bags' indices, concatenated. `lengths` has the bags' sizes, or is null for 1 each. `weights` may be null.
"""

from collections.abc import Iterator

from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Floats, Int, Ints, Value

_AHEAD = 8  # prefetch distance, in rows


def prefetch_row(row: Value, width: Value) -> None:
    for at in row.builder.range(0, width, 16):
        row.builder.prefetch(row + at)


def outside(value: Value, limit: Value) -> Value:
    return (value < 0) | (value >= limit)


def _count_out_of_range(rows: Value, size: Value, height: Value) -> Value:
    b = rows.builder
    invalid = b.variable(b.splat(b.value(0)))
    for at, count in b.vectors(size):
        invalid.add((outside(b.load(rows + at, count), height) & b.mask(b.lanes if count is None else count)).to("i64"))
    return b.reduce(invalid.get())


def _entry(values: Value, index: Value, absent: float) -> Value:
    b = values.builder
    entry = b.variable(absent)
    with b.when(values.given):
        entry.set(values[index])
    return entry.get()


def _members(lengths: Value, first: Value, stop: Value, start: Value) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over the embedding bags `first` to `stop`, yielding (bag, entry number), counted from `start`."""
    b = lengths.builder
    position = b.variable(start)
    for bag in b.range(first, stop):
        end = position.get() + _entry(lengths, bag, 1)
        for each in b.range(position.get(), end):
            yield bag, each
        position.set(end)


def add_row(total: Value, source: Value, weight: Value, width: Value) -> None:
    b = total.builder
    for single in b.either(width.equals(1)):  # a masked store would stall the next load of its neighbours
        if single:
            total[0] = total[0] + source[0] * weight
        else:
            for at, count in b.vectors(width):
                b.store(total + at, b.load(total + at, count) + b.load(source + at, count) * weight, count)


def _is_malformed(height: Value, rows: Value, size: Value, lengths: Value, bags: Value) -> Value:
    """Test whether an embedding index is outside the table, or the bags' lengths are not a valid split of `size`."""
    b = rows.builder
    total, wrong = b.variable(0), b.variable(_count_out_of_range(rows, size, height))
    for bag in b.range(bags):
        length = _entry(lengths, bag, 1)
        wrong.add(outside(length, size + 1).to("i64"))
        total.add(length)
    return (wrong.get() > 0) | total.get().differs(size)


@kernel
def sum_bags(
    b: Builder, part: Int, parts: Int, sums: Floats, table: Floats, height: Int, width: Int,
    rows: Ints, size: Int, lengths: Ints, bags: Int, weights: Floats, failed: Ints,
) -> None:  # fmt: skip
    """Sum the weighted embeddings of each bag of indices. Invalid indices or lengths only set `failed`."""
    first, stop = b.share(bags, part, parts)
    start = b.variable(0)
    for bag in b.range(first):
        start.add(_entry(lengths, bag, 1))
    for fails in b.either(_is_malformed(height, rows, size, lengths, bags)):
        if fails:
            failed[0] = 1
            continue
        b.copy(sums + first * width, None, (stop - first) * width)
        for bag, position in _members(lengths, first, stop, start.get()):
            prefetch_row(table + rows[b.min(position + _AHEAD, size - 1)] * width, width)
            add_row(sums + bag * width, table + rows[position] * width, _entry(weights, position, 1.0), width)


def merge_workspace_size(height: int) -> int:
    """Return the scratch floats needed to coalesce a table's gradient: a bitmap and a count per 64 table rows."""
    return 4 * (height // 64 + 1)


@kernel
def merge_rows(
    b: Builder, part: Int, parts: Int, distinct: Ints, sums: Floats, found: Ints, height: Int, width: Int,
    gradients: Floats, rows: Ints, size: Int, lengths: Ints, bags: Int, weights: Floats, workspace: Ints,
) -> None:  # fmt: skip
    """Compute an embedding table's sparse gradient from the `gradients` of its bags, on one thread.

    `distinct` gets the rows used, ascending, `sums` their gradients, and `found` their number, unless input is invalid.
    """
    with b.when(~_is_malformed(height, rows, size, lengths, bags)):
        words, used = height // 64 + 1, b.variable(0)
        present, before = workspace, workspace + words
        b.copy(present, None, words)
        for position in b.range(size):
            row = rows[position]
            present[row >> 6] = present[row >> 6] | b.value(1) << (row & 63)
        for word in b.range(words):
            before[word] = used.get()
            used.add(b.apply("ctpop", present[word]))
        found[0] = used.get()
        b.copy(sums, None, used.get() * width)
        for bag, position in _members(lengths, b.value(0), bags, b.value(0)):
            row = rows[position]
            place = before[row >> 6] + b.apply("ctpop", present[row >> 6] & (b.value(1) << (row & 63)) - 1)
            distinct[place] = row
            add_row(sums + place * width, gradients + bag * width, _entry(weights, position, 1.0), width)


@kernel
def check_merged(b: Builder, part: Int, parts: Int, failed: Ints, rows: Ints, size: Int, height: Int) -> None:
    """Set `failed` unless the indices `rows` strictly ascend and lie in 0..height - 1. It runs on one thread."""
    wrong, last = b.variable(0), b.variable(-1)
    for position in b.range(size):
        wrong.add((rows[position] <= last.get()).to("i64"))
        last.set(rows[position])
    failed[0] = wrong.get() + (last.get() >= height).to("i64")
