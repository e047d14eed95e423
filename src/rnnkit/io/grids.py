"""Reads CSV, TSV and workbooks, which are grids of text whose delimiter and header must be found."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, compress, islice, repeat
from operator import add, itemgetter
from pathlib import Path

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions, show, show_all
from rnnkit.io.files import Lines, file_text
from rnnkit.io.header import TOP_ROWS, Rows, count_names, filled, find_header
from rnnkit.io.table import Table, TableSchema, TargetType, column_number
from rnnkit.io.values import cell_text

ESCAPED_FORMULA = re.compile(r"'(?='*[-=+@\t\r])")
"""The apostrophe with which `predict` keeps a spreadsheet from running a text as a formula."""

_FORMATS = {"\t": "TSV", ",": "CSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
_SPACED_NUMBERS = re.compile(r" *[-+.\deE]+( +([-+.\deE]+|NaN|nan))+ *")
_DELIMITER_ROWS = 200


def delimited_tables(
    lines: Iterable[str], name: str, suffix: str, schema: TableSchema, options: ReadOptions, size: int | None
) -> Iterator[Table]:
    """Yield a CSV or TSV file in parts of `size` rows, or whole if that is None. `lines` must be re-iterable."""
    top = list(islice(filter(str.strip, lines), _DELIMITER_ROWS))
    if "series" in schema.kinds and all(map(_SPACED_NUMBERS.fullmatch, top)):
        lines = top = ["\t".join(line.split()) for line in lines]
    delimiter = _delimiter(top[:_DELIMITER_ROWS], suffix, schema, options)
    parts = _split(lines, name, delimiter, size, quoted=_is_quoted(lines, delimiter))
    return _tables(parts, Table(name, _FORMATS[delimiter], typed=False), schema, options, delimiter)


def workbook_tables(path: Path, schema: TableSchema, options: ReadOptions) -> Iterator[Table]:
    """Yield the sheet that the options name, or else the first of those that have the most known column names."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            read = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
            sheets = {sheet.name: sheet.to_python(skip_empty_area=False) for sheet in read}
    except (CalamineError, OSError) as error:
        raise DataError(f"{path}: cannot be read as a workbook: {error}") from error
    if not (names := [name for name, rows in sheets.items() if rows]):
        raise DataError(f"{path}: every sheet is empty\n{schema.expected}")
    known = schema.names(options)
    name = max(names, key=lambda name: max((count_names(row, known) for row in sheets[name][:TOP_ROWS]), default=0))
    if options.sheet and ("sheet" not in options.remembered or options.sheet in sheets):
        name = list(sheets)[column_number(options.sheet, list(sheets), "--sheet", str(path))]
    rows = [list(map(cell_text, row)) for row in sheets[name]]
    table = Table(str(path), f"sheet {show(name)}", unit="row", typed=False)
    if others := [other for other in names if other != name]:
        table.notes.append(f"sheet(s) not read: {show_all(others)}; pick one with --sheet")
    return _tables([(range(1, len(rows) + 1), rows)], table, schema, options, "")


def _tables(
    parts: Iterable[tuple[Sequence[int], Rows]], table: Table, schema: TableSchema, options: ReadOptions, delimiter: str
) -> Iterator[Table]:
    """Turn parts of a grid into tables, without blank rows and repeats of the header. The first part has the header."""
    names: list[str] = []
    for lines, rows in parts:
        if not names:
            start, names = find_header(table.filled([], lines), rows, schema, options)
            lines, rows = lines[start:], rows[start:]
        width, first, kept = len(names), names[0].strip(), [True] * len(rows)
        for index in [at for at, row in enumerate(rows) if len(row) != width or row[0].strip() in ("", first)]:
            if not filled(row := rows[index]):
                rows[index], kept[index] = [""], width == 1  # a lone empty text, which `predict` must answer
            elif len(row) < width or filled(row[width:]):
                advice = "; put quotes around a field that holds one" if delimiter and len(row) > width else ""
                advice = "; a TSV field cannot hold a tab or a line break" if delimiter == "\t" else advice
                raise DataError(
                    f"{table.row_prefix}{lines[index]}: expected {width} column(s)"
                    f"{delimiter and f' separated by {delimiter!r}'}, found {len(row)} in {show(row)}{advice}"
                )
            elif row[:width] == names and width > 1:
                table.skipped["repeated header"] += 1
                kept[index] = False
        if not all(kept):
            lines, rows = list(compress(lines, kept)), list(compress(rows, kept))
        columns = [list(map(itemgetter(index), rows)) for index in range(width)]
        if "prediction" in names:
            columns = [[cell[bool(ESCAPED_FORMULA.match(cell)) :] for cell in column] for column in columns]
        yield table.filled(zip(names, columns, strict=True), lines)
        table = replace(table, notes=[], skipped=Counter())


def _split(
    lines: Iterable[str], name: str, delimiter: str, size: int | None, quoted: bool, strict: bool = True
) -> Iterator[tuple[Sequence[int], Rows]]:
    """Split lines into rows of cells, and yield them in parts, with the line on which each row starts."""
    reader = csv.reader(
        map(add, lines, repeat("\n")),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=quoted and f"{delimiter} " in next(filter(str.strip, lines), ""),
        strict=strict,
    )
    while True:
        start, rows, limit = reader.line_num + 1, Rows(), csv.field_size_limit(2**31 - 1)
        try:
            rows.extend(islice(reader, size))
        except csv.Error as error:
            raise DataError(
                f"{name}, line {_starts(rows, start)[-1]}: expected a quoted field to end with a quote and then "
                f'{delimiter!r} or the end of the line; a quote inside a field is written twice ("")'
            ) from error
        finally:
            csv.field_size_limit(limit)  # it is a setting of the whole process
        if not rows:
            return
        yield (
            range(start, end) if (end := reader.line_num + 1) == start + len(rows) else _starts(rows, start)[:-1],
            rows,
        )


def _starts(rows: Rows, start: int) -> list[int]:
    return list(accumulate(("".join(row).count("\n") + 1 for row in rows), initial=start))


def _is_quoted(lines: Iterable[str], delimiter: str) -> bool:
    """Whether quotes enclose fields. Between tabs or bars, they may be ordinary characters."""
    if delimiter == "|":
        with suppress(DataError):
            return all(_split(lines, "", delimiter, _DELIMITER_ROWS, True))
        return False
    first = next(filter(str.strip, lines), "")
    if delimiter != "\t" or ("\t" in first and all(map(_QUOTED.fullmatch, first.split("\t")))):  # as R writes it
        return True
    if isinstance(lines, Lines) and not any('"' in text for text in file_text(lines.path, lines.encoding)):
        return False  # found without splitting the file into lines
    escapes, before = False, first
    for line in (rest := iter(lines)):  # spreadsheets quote each field that holds a quote, a tab or a line break
        for cell in line.split("\t") if '"' in line else ():
            if '"' in cell and not _QUOTED.fullmatch(cell):
                widths = {each.count("\t") for each in (before, line, next(rest, "")) if each}
                return bool(_QUOTED.fullmatch(cell + '"')) and len(widths) > 1
            escapes = escapes or '"' in cell[1:-1]
        before = line
    return escapes


def _delimiter(top: list[str], suffix: str, schema: TableSchema, options: ReadOptions) -> str:
    """Choose the delimiter that reveals known column names or, failing that, gives the most rows of one width."""
    usual, known = "," if suffix == ".csv" else "\t", schema.names(options)

    def score(delimiter: str) -> tuple[int, float, bool]:
        rows = [row for _, part in _split(top, "", delimiter, None, delimiter != "\t", False) for row in part]
        width, agreeing = Counter(map(len, rows)).most_common(1)[0]
        names = [count_names(row, known) for row in rows[:TOP_ROWS] if len(filled(row)) > 1] or [0]
        if schema.target is TargetType.NONE and len(rows[0]) == 1 == count_names(rows[0], known):
            return 2, 1.0, delimiter == usual
        share = agreeing / len(rows)  # commas and semicolons also occur in text, so most rows must agree
        return 2 if max(names) > 1 else names[0], share if width > 1 and share > 0.5 else 0.0, delimiter == usual

    return "\t" if suffix == ".tsv" and any("\t" in line for line in top) else max(_FORMATS, key=score)
