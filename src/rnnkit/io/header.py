"""Finds the header of a grid of text: which row it is, whether there is one, and where the data starts."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions, show, show_all
from rnnkit.io.table import SAMPLE_ROWS, Column, Table, TableSchema, TargetType, key_of
from rnnkit.io.values import is_prose, shape_of

Rows = list[list[str]]

TOP_ROWS = 20
_MAX_SUBHEADERS = 3
_LANGUAGE_CODE = re.compile(r"[a-z]{2}([-_][A-Za-z]{2,4})?")
_ONE_WORD = re.compile(r"[A-Z][a-z]{3,}|[a-z][a-z_]{2,}")


def filled(row: list[str]) -> list[str]:
    return list(filter(str.strip, row))


def count_names(row: Iterable[object], known: set[str]) -> int:
    return len(known.intersection(map(key_of, row)))


def find_header(table: Table, rows: Rows, schema: TableSchema, options: ReadOptions) -> tuple[int, list[str]]:
    """Return the index of the first row of data, and the column names, which are empty if there is no header."""
    known = schema.names(options)
    if not (top := list(islice((at for at, row in enumerate(rows) if filled(row)), TOP_ROWS))):
        raise DataError(f"{table.name}: every cell is empty\n{schema.expected}")
    named = [at for at in top if count_names(rows[at], known) > 1]
    wide = [at for at in top if len(filled(rows[at])) > 1]
    start = (named or (wide if 2 * len(wide) >= len(top) else top))[0]
    first = rows[start]
    rest = [row for row in rows[start + 1 :: len(rows) // SAMPLE_ROWS + 1] if filled(row) and row != first]
    length = len(first) if named else Counter(map(len, [first, *rest])).most_common(1)[0][0]
    width = max(1, *(_width(row) for row in ([first] if named else [first, *rest]) if len(row) == length))
    if width < 2 and schema.target is not TargetType.NONE:
        found = f"found one: {show(filled(first)[0])}"
        raise DataError(f"{table.place(start)}: expected two or more columns, {found}\n{schema.expected}")
    columns = [Column(at, "", [row[at].strip() for row in rest if at < len(row)]) for at in range(width)]
    if titles := top[: top.index(start)]:
        if data := [at for at in titles if len(filled(rows[at])) == width and _recurs(rows[at], columns)]:
            raise DataError(f"{table.place(data[0])}: expected the header first, found it on line {table.lines[start]}")
        table.notes.append(f"skipped {len(titles)} line(s) above the table, from {show(filled(rows[top[0]])[0])}")
    if len(first) < width or not (named or _is_header(first, columns, table.place(start), schema, options)):
        return start, [""] * width
    below = [at for at in top if at > start][:_MAX_SUBHEADERS]
    count = next((n for n, at in enumerate(below) if not _is_subheader(rows[at], columns)), len(below))
    table.skipped.update(["further header row"] * count)
    return [start, *below][count] + 1, first[:width]


def _width(row: list[str]) -> int:
    """Count a row's cells, without the empty ones that spreadsheets add on the right."""
    return next((count for count in range(len(row), 0, -1) if row[count - 1].strip()), 0)


def _recurs(row: list[str], columns: list[Column]) -> bool:
    """Whether a word of this row occurs again in its column, as a label would."""
    pairs = zip(map(str.strip, row), columns, strict=False)
    return any(shape_of(cell) not in ("", "number") and cell in column.cells for cell, column in pairs)


def _misfits(row: list[str], columns: list[Column]) -> list[bool]:
    """For each column of numbers, dates, codes or the like, tell whether this row has something else in it."""
    pairs = zip(map(shape_of, row), columns, strict=False)
    return [shape != column.shape for shape, column in pairs if shape and column.shape not in ("", "text")]


def _is_header(first: list[str], columns: list[Column], place: str, schema: TableSchema, options: ReadOptions) -> bool:
    """Whether a first row that has under two known names is a header. Raises if that is ambiguous."""
    if _recurs(first, columns):
        return False
    numbered = len(first) > 3 and filled(first) == list(map(str, range(len(filled(first)))))  # as pandas names columns
    if numbered or count_names(first, schema.names(options)):
        return True
    if len(columns) < 2 or not any(column.sample for column in columns):
        return False
    if not schema.in_order and (misfits := _misfits(first, columns)):
        return any(misfits)
    if schema.in_order:  # any text may be a source, so only a row that stands out may be a header
        rows = list(zip(*(column.cells for column in columns), strict=False))
        for pattern in _LANGUAGE_CODE, _ONE_WORD:
            alike = [all(pattern.fullmatch(cell.strip()) for cell in row if cell) for row in [first, *rows]]
            if alike[0] and sum(alike[1:]) < 0.1 * len(rows):
                break
        else:
            return any(column.shape == "file" for column in columns) and any(_misfits(first, columns))
        if pattern is _LANGUAGE_CODE:
            return True
    elif any(map(is_prose, first)):
        return False
    elif any(column.is_repeated for column in columns) and any(
        sum(map(is_prose, column.sample)) > 0.9 * len(column.sample) for column in columns
    ):
        return True  # its label is unlike any other, and its text shorter than nearly all
    if options.chosen:
        return False
    raise DataError(
        f"{place}: cannot tell whether {show_all(filled(first))} is a header or an example; give --text-column and "
        "--label-column with its names if it is a header, or with numbers from 1 if it is not"
    )


def _is_subheader(row: list[str], columns: list[Column]) -> bool:
    """Whether a row below the header describes the columns, as units or a survey's questions do.

    It fits no column of numbers, dates or codes, has no label that recurs, and two columns or more show that.
    """
    misfits, pairs = _misfits(row, columns), zip(map(str.strip, row), columns, strict=False)
    rare = [each.cells.count(cell) < 2 for cell, each in pairs if cell and each.shape == "text" and each.is_repeated]
    return bool(misfits) and len(misfits + rare) > 1 and all(misfits + rare)
