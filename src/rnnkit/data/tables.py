"""CSV and TSV: from lines to rows of cells, and from rows to records."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from rnnkit.data.columns import HEADER_SEARCH_ROWS, Row, find_columns, is_name
from rnnkit.data.examples import Dataset, ReadOptions, show
from rnnkit.data.records import Layout, Record, Target, with_kind
from rnnkit.errors import DataError

_FORMATS = {"\t": "TSV", ",": "CSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
_SAMPLE_ROWS = 200
_LONGEST_FIELD = 2**31 - 1


def table_records(lines: list[str], name: str, suffix: str, layout: Layout, options: ReadOptions) -> Dataset[Record]:
    """Read a table. Blank rows are passed over; any other row has the table's number of columns."""
    field_limit = csv.field_size_limit(_LONGEST_FIELD)  # the setting is the whole process's
    try:
        delimiter = _delimiter(lines, suffix, layout, options)
        every_row = list(_rows(lines, name, delimiter))
    finally:
        csv.field_size_limit(field_limit)
    rows = [row for row in every_row if row.filled]
    if not rows:
        raise DataError(f"{name}: every cell is empty\n{layout.expected}")
    columns = find_columns(rows, name, layout, options)
    dataset: Dataset[Record] = Dataset([], name, _FORMATS[delimiter])
    if columns.titles:
        dataset.notes.append(f"passed over {columns.titles} line(s) above the table, from {show(rows[0].filled[0])}")
    if columns.width == 1:  # a blank row is then an empty text, which `predict` must answer
        rows = [Row(row.line, row.cells or [""]) for row in every_row]
    header = columns.header or []
    extras = {extra: header.index(cell) for extra, cell in layout.extras_among(header).items()}
    for row in rows:
        if row.line < columns.first_line:
            continue
        if row.cells == columns.header and columns.width > 1:
            dataset.skipped["repeated header"] += 1
            continue
        if len(row.cells) < columns.width or any(cell.strip() for cell in row.cells[columns.width :]):
            raise _wrong_width(row, name, columns.width, delimiter)
        target = None if columns.target is None else row.cells[columns.target]
        record = Record(f"{name}, line {row.line}", row.cells[columns.text], target)
        if extras:
            record = record._replace(extras={extra: row.cells[index] for extra, index in extras.items()})
        dataset.examples.append(record)
    dataset = with_kind(dataset, header[columns.text] if header else "", layout, options)
    dataset.format += f" ({columns.describe(dataset.kind)})"
    return dataset


def _rows(lines: list[str], name: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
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


def _is_quoted_tsv(lines: list[str], first: str) -> bool:
    """In TSV a quote is an ordinary character, unless the file shows that its writer quoted fields as in CSV.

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


def _delimiter(lines: list[str], suffix: str, layout: Layout, options: ReadOptions) -> str:
    """The delimiter that reveals column names or, failing that, gives the most rows of one width."""
    usual = "," if suffix == ".csv" else "\t"

    def merit(delimiter: str) -> tuple[int, float, bool]:
        rows = [row for row in islice(_rows(lines, "", delimiter, strict=False), _SAMPLE_ROWS) if row.filled]
        if not rows:
            return 0, 0.0, False
        width, count = Counter(len(row.cells) for row in rows).most_common(1)[0]
        top = [row for row in rows[:HEADER_SEARCH_ROWS] if len(row.filled) > 1] or rows[:1]
        names = [sum(is_name(cell, layout, options) for cell in row.cells) for row in top]
        if layout.target is Target.NONE and len(rows[0].cells) == 1 and is_name(rows[0].cells[0], layout, options):
            return 2, 1.0, delimiter == usual  # a single named column
        evidence = 2 if max(names) > 1 else names[0]
        # Commas and semicolons also occur in text, so they count only when most rows agree.
        share = count / len(rows)
        return evidence, share if width > 1 and share > 0.5 else 0.0, delimiter == usual

    if suffix == ".tsv" and any("\t" in line for line in lines[:_SAMPLE_ROWS]):
        return "\t"
    return max(_FORMATS, key=merit)


def _wrong_width(row: Row, name: str, width: int, delimiter: str) -> DataError:
    advice = "; put quotes round a field that holds one" if len(row.cells) > width else ""
    if delimiter == "\t":
        advice = "; a TSV field cannot hold a tab or a line break, so save such text as CSV or JSONL"
    return DataError(
        f"{name}, line {row.line}: expected {width} column(s) separated by {delimiter!r}, "
        f"found {len(row.cells)} in {show(delimiter.join(row.cells))}{advice}"
    )
