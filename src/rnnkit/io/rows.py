"""Splits the lines of a CSV or TSV file into rows of cells, detecting the delimiter and the quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from rnnkit.errors import DataError
from rnnkit.io.columns import HEADER_SEARCH_ROWS, Row, is_name
from rnnkit.io.examples import ReadOptions, show
from rnnkit.io.records import TableSchema, TargetType

_FORMATS = {"\t": "TSV", ",": "CSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
_SAMPLE_ROWS = 200
_MAX_FIELD = 2**31 - 1


class Table(NamedTuple):
    """The rows of a CSV or TSV file, or of one chunk of it."""

    name: str
    delimiter: str
    rows: list[Row]
    """All rows, including blank ones."""

    @property
    def format(self) -> str:
        return _FORMATS[self.delimiter]

    def with_points(self, cell: str) -> str:
        """Convert a decimal comma to a point if the delimiter is a semicolon, so that Python can parse the cell."""
        return cell.replace(",", ".") if self.delimiter == ";" else cell

    def check_width(self, row: Row, width: int) -> None:
        if len(row.cells) == width or (len(row.cells) > width and not "".join(row.cells[width:]).strip()):
            return
        advice = "; put quotes around a field that holds one" if len(row.cells) > width else ""
        if self.delimiter == "\t":
            advice = "; a TSV field cannot hold a tab or a line break, so save such text as CSV or JSONL"
        raise DataError(
            f"{self.name}, line {row.line}: expected {width} column(s) separated by {self.delimiter!r}, "
            f"found {len(row.cells)} in {show(self.delimiter.join(row.cells))}{advice}"
        )


def read_table(lines: Iterable[str], name: str, suffix: str, layout: TableSchema, options: ReadOptions) -> Table:
    return next(table_parts(lines, name, suffix, layout, options, None), Table(name, ",", []))


def table_parts(
    lines: Iterable[str], name: str, suffix: str, layout: TableSchema, options: ReadOptions, size: int | None
) -> Iterator[Table]:
    """Yield a table in chunks of `size` rows, or whole if that is None. `lines` must be re-iterable."""
    if not any(map(str.strip, lines)):
        return
    with _long_fields():
        delimiter = _delimiter(lines, suffix, layout, options)
    rows = _rows(lines, name, delimiter)
    while True:
        with _long_fields():
            part = list(islice(rows, size))
        if not part:
            return
        yield Table(name, delimiter, part)


@contextmanager
def _long_fields() -> Iterator[None]:
    limit = csv.field_size_limit(_MAX_FIELD)  # a process-wide setting, so restore it afterwards
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _rows(lines: Iterable[str], name: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    first = next(line for line in lines if line.strip())
    if delimiter == "\t" and not _is_quoted_tsv(lines, first):
        yield from (Row(number, line.split("\t")) for number, line in enumerate(lines, 1))
        return
    spaced = f"{delimiter} " in first
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    start = 1
    try:
        for cells in reader:
            yield Row(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{name}, line {start}: expected a quoted field to end with a quote and then {delimiter!r} or the end of "
            'the line; a quote inside a field is written twice ("")'
        ) from error


def _is_quoted_tsv(lines: Iterable[str], first: str) -> bool:
    """Whether a TSV file quotes its fields as CSV does, rather than using quotes as ordinary characters.

    R quotes every field of the header. Spreadsheets and pandas quote each field that holds a quote, and double that.
    """
    if "\t" in first and all(map(_QUOTED.fullmatch, first.split("\t"))):
        return True
    doubled = False
    for cell in (cell for line in lines if '"' in line for cell in line.split("\t") if '"' in cell):
        if not _QUOTED.fullmatch(cell):
            return False
        doubled = doubled or '"' in cell[1:-1]
    return doubled


def _delimiter(lines: Iterable[str], suffix: str, layout: TableSchema, options: ReadOptions) -> str:
    """Choose the delimiter that reveals known column names or, failing that, gives the most rows of one width."""
    usual = "," if suffix == ".csv" else "\t"

    def score(delimiter: str) -> tuple[int, float, bool]:
        rows = [row for row in islice(_rows(lines, "", delimiter, strict=False), _SAMPLE_ROWS) if row.filled]
        if not rows:
            return 0, 0.0, False
        width, count = Counter(len(row.cells) for row in rows).most_common(1)[0]
        top = [row for row in rows[:HEADER_SEARCH_ROWS] if len(row.filled) > 1] or rows[:1]
        names = [sum(is_name(cell, layout, options) for cell in row.cells) for row in top]
        if layout.target is TargetType.NONE and len(rows[0].cells) == 1 and is_name(rows[0].cells[0], layout, options):
            return 2, 1.0, delimiter == usual  # a single named column
        evidence = 2 if max(names) > 1 else names[0]
        # Commas and semicolons also occur in text, so they count only when most rows agree.
        share = count / len(rows)
        return evidence, share if width > 1 and share > 0.5 else 0.0, delimiter == usual

    if suffix == ".tsv" and any("\t" in line for line in islice(lines, _SAMPLE_ROWS)):
        return "\t"
    return max(_FORMATS, key=score)
