"""Sums of a table's rows, and the sparse gradient of the table.

Bags lie end to end in `rows`. `lengths` gives their sizes, or is null for one row a bag. `weights` may be null.
"""

from collections.abc import Iterator

from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Floats, Int, Ints, Value

_AHEAD = 8  # rows between asking for one and using it
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def prefetch_row(row: Value, width: Value) -> None:
    for at in row.builder.range(0, width, 16):
        row.builder.prefetch(row + at)


def outside(value: Value, limit: Value) -> Value:
    return (value < 0) | (value >= limit)


def _entry(values: Value, index: Value, absent: float) -> Value:
    b = values.builder
    entry = b.variable(absent)
    with b.when(values.given):
        entry.set(values[index])
    return entry.get()


def _members(lengths: Value, first: Value, stop: Value, start: Value) -> Iterator[tuple[Value, Value]]:
    """Each bag from `first` to `stop` with each of its positions in `rows`, which begin at `start`."""
    b = lengths.builder
    position = b.variable(start)
    for bag in b.range(first, stop):
        end = position.get() + _entry(lengths, bag, 1)
        for each in b.range(position.get(), end):
            yield bag, each
        position.set(end)


def _add_row(total: Value, source: Value, weight: Value, width: Value) -> None:
    b = total.builder
    for single in b.either(width.equals(1)):  # a masked store would stall the next load of its neighbours
        if single:
            total[0] = total[0] + source[0] * weight
        else:
            for at, count in b.vectors(width):
                b.store(total + at, b.load(total + at, count) + b.load(source + at, count) * weight, count)


@kernel
def sum_bags(
    b: Builder, part: Int, parts: Int, sums: Floats, table: Floats, height: Int, width: Int,
    rows: Ints, size: Int, lengths: Ints, bags: Int, weights: Floats, failed: Ints,
) -> None:  # fmt: skip
    """Sets `failed`, and reads nothing, if a row is outside the table or the lengths do not add up to `size`."""
    first, stop = b.share(bags, part, parts)
    start, total, wrong = b.variable(0), b.variable(0), b.variable(0)
    for bag in b.range(bags):
        length = _entry(lengths, bag, 1)
        wrong.add(outside(length, size + 1).to("i64"))
        start.add(b.select(bag < first, length, 0))
        total.add(length)
    for position in b.range(size):
        wrong.add(outside(rows[position], height).to("i64"))
    for fails in b.either((wrong.get() > 0) | total.get().differs(size)):
        if fails:
            failed[0] = 1
            continue
        b.copy(sums + first * width, None, (stop - first) * width)
        for bag, position in _members(lengths, first, stop, start.get()):
            prefetch_row(table + rows[b.min(position + _AHEAD, size - 1)] * width, width)
            _add_row(sums + bag * width, table + rows[position] * width, _entry(weights, position, 1.0), width)


def room_to_merge(size: int) -> int:
    """The entries, of 32 bits each, in a hash table for `size` rows: a power of two, and at most a quarter full."""
    return 4 << size.bit_length()


@kernel
def merge_rows(
    b: Builder, distinct: Ints, sums: Floats, found: Ints, height: Int, width: Int, gradients: Floats,
    rows: Ints, lengths: Ints, bags: Int, weights: Floats, room: Floats, entries: Int,
) -> None:  # fmt: skip
    """Add each bag's gradient to each of its rows. The rows are listed once each, in order of appearance.

    `found` receives their number, or -1 if one is outside the table.
    """
    places = room.pointing_to("i32")  # one more than a row's place in `distinct`; 0 in a free entry
    b.copy(places, None, entries)
    used, wrong = b.variable(0), b.variable(0)
    for bag, position in _members(lengths, b.value(0), bags, b.value(0)):
        row = rows[position]
        entry, place = b.variable(row * _GOLDEN >> 32), b.variable(-1)
        with b.repeat(lambda place=place: place.get() < 0):  # type: ignore[misc]
            held = places + (entry.get() & entries - 1)
            with b.when(held[0].equals(0)):
                distinct[used.get()] = row
                b.copy(sums + used.get() * width, None, width)
                used.add(1)
                held[0] = used.get().to("i32")
            candidate = held[0].to("i64") - 1
            place.set(b.select(distinct[candidate].equals(row), candidate, -1))
            entry.add(1)
        wrong.add(outside(row, height).to("i64"))
        _add_row(sums + place.get() * width, gradients + bag * width, _entry(weights, position, 1.0), width)
    found[0] = b.select(wrong.get() > 0, -1, used.get())
