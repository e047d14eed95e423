"""Detection of a table's header row and of the columns that hold the input and the target.

A column is chosen by the first of these that matches exactly one: the user's option, the documented name, another
common name, the values. If none does, the error asks the user to choose.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from rnnkit.errors import DataError
from rnnkit.io.examples import Kind, ReadOptions, show, show_all
from rnnkit.io.media import MEDIA_KINDS, kind_of, media_column, wanted_kinds
from rnnkit.io.records import TableSchema, TargetType

HEADER_SEARCH_ROWS = 20
_ID_NAMES = ("id", "idx", "index", "unnamed: 0")
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d[.,]?(e[-+]?\d+)?", re.IGNORECASE)
_LANGUAGE_CODE = re.compile(r"[a-z]{2}([-_][A-Za-z]{2,4})?")
_ONE_WORD = re.compile(r"[A-Z][a-z]{3,}|[a-z][a-z_]{2,}")
_SAMPLE_ROWS = 5000


class Row(NamedTuple):
    """The cells of a row, and the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    @property
    def width(self) -> int:
        """The number of cells, excluding the empty ones that spreadsheets add on the right."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    def cell(self, index: int) -> str:
        return self.cells[index].strip() if index < len(self.cells) else ""


@dataclass(frozen=True)
class Columns:
    """The detected structure of a table: its header, where its data starts, and its input and target columns."""

    titles: int  # rows above the table
    header: list[str] | None
    first_line: int  # of the data
    width: int
    text: int
    target: int | None

    def describe(self, kind: Kind) -> str:
        roles = [(kind, self.text)] + ([] if self.target is None else [("target", self.target)])
        if self.header is None:
            return "no header; " + ", ".join(f"{role} in column {index + 1}" for role, index in roles)
        return ", ".join(f"{role} in column {show(self.header[index].strip())}" for role, index in roles)


def is_name(cell: str, layout: TableSchema, options: ReadOptions) -> bool:
    """Whether a table cell is a known column name: one that the user gave, or a usual one such as "text"."""
    key = _key(cell)
    chosen = [_key(choice) for choice in (options.text_column, options.label_column) if choice is not None]
    usual = (*layout.input_names, *layout.target_names, *layout.extras, *_ID_NAMES, *MEDIA_KINDS)
    return not key.isdecimal() and key in (*usual, *chosen)


def column_number(choice: str, names: list[str], flag: str, name: str) -> int:
    """Return the 0-based index of the column that an option picks by name or by 1-based number."""
    keys = [_key(cell) for cell in names]
    if _key(choice).isdecimal() and 1 <= int(choice) <= len(names):
        return int(choice) - 1
    if keys.count(_key(choice)) == 1:
        return keys.index(_key(choice))
    known = f"one of {show_all(names)} or " if any(names) else ""
    raise DataError(f"{name}: {flag} must be {known}a number from 1 to {len(names)}, not {show(choice)}")


def find_columns(rows: list[Row], name: str, layout: TableSchema, options: ReadOptions) -> Columns:
    """Detect a table's header and its input and target columns from its non-blank rows."""
    named = _named_header(rows, layout, options)
    titles = named if named is not None else _count_titles(rows)
    first, rest = rows[titles], rows[titles + 1 :]
    sample = rest[:: len(rest) // _SAMPLE_ROWS + 1]  # from the whole file, which may be sorted
    has_names = named is not None or (
        any(is_name(cell, layout, options) for cell in first.cells) and not _recurs(first, rest)
    )
    width = first.width if has_names else Counter(row.width for row in [first, *sample]).most_common(1)[0][0]
    if width < 2 and layout.target is not TargetType.NONE:
        found = f"found one: {show(first.filled[0])}"
        raise DataError(f"{name}, line {first.line}: expected two or more columns, {found}\n{layout.expected}")

    names = [first.cell(index) if has_names else "" for index in range(width)]
    body = sample if has_names else [first, *sample]
    values = [[row.cell(index) for row in body if row.cell(index)] for index in range(width)]
    values = [[] if _key(cell) in layout.extras else column for cell, column in zip(names, values, strict=True)]
    text, target = _pick(names, values, name, layout, options)
    if text is None or (target is None and layout.target is not TargetType.NONE):
        flags = "--text-column" if layout.target is TargetType.NONE else "--text-column and --label-column"
        raise DataError(
            f"{name}, line {first.line}: cannot tell which to read of the columns {show_all(first.cells[:width])}; "
            f"pick with {flags}, by name or number\n{layout.expected}"
        )
    if text == target:
        raise DataError(f"{name}: --text-column and --label-column both pick column {text + 1}")
    if target is not None:
        _check_titles(rows[:titles], rest, text, target, name, first.line)
    if not has_names and kind_of("", values[text], layout.kinds, Path(name).parent) != "text":
        has_header = kind_of("", [first.cell(text)], layout.kinds, Path(name).parent) == "text"
    elif layout.in_order and not has_names and width > 1:
        has_header = _names_languages(first, sample, name)
    else:
        has_header = has_names or _is_header(first, rest, text, target, name)
    if has_header and len(first.cells) >= width:  # a shorter row is refused, as any other is
        return Columns(titles, first.cells, first.line + 1, width, text, target)
    return Columns(titles, None, first.line, width, text, target)


def _key(cell: object) -> str:
    return str(cell).strip().casefold()


def _named_header(rows: list[Row], layout: TableSchema, options: ReadOptions) -> int | None:
    """Find the header: the index of the first row near the top with two different known column names, or None."""
    for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        if len({_key(cell) for cell in row.cells if is_name(cell, layout, options)}) > 1:
            return index
    return None


def _recurs(first: Row, rest: list[Row]) -> bool:
    """Whether a cell of the first row occurs again in its column, which suggests that the row is not a header."""
    cells = [(index, cell.strip()) for index, cell in enumerate(first.cells) if cell.strip()]
    return any(row.cell(index) == cell and row.cells != first.cells for index, cell in cells for row in rest)


def _count_titles(rows: list[Row]) -> int:
    """Count the single-cell title rows above a table whose other rows have several cells."""
    top = rows[:HEADER_SEARCH_ROWS]
    wide = [index for index, row in enumerate(top) if len(row.filled) > 1]
    return wide[0] if 2 * len(wide) >= len(top) else 0


def _check_titles(titles: list[Row], body: list[Row], text: int, target: int, name: str, header_line: int) -> None:
    targets = {row.cell(target) for row in body} - {""} if titles else set()
    for row in titles:
        if row.cell(text) and row.cell(target) in targets:
            raise DataError(f"{name}, line {row.line}: expected the header first, found it on line {header_line}")


def _pick(
    names: list[str], values: list[list[str]], name: str, layout: TableSchema, options: ReadOptions
) -> tuple[int | None, int | None]:
    """Return the indices of the input and target columns, with None for one that is ambiguous."""

    def by_name(choice: str | None, usual: tuple[str, ...], flag: str, taken: int | None) -> int | None:
        if choice is not None:
            return column_number(choice, names, flag, name)
        for group in (usual[:1], usual[1:]):
            matches = [index for index, cell in enumerate(names) if _key(cell) in group and index != taken]
            if len(matches) > 1 and group == usual[:1]:
                raise DataError(f"{name}: two columns are named {show(usual[0])}; pick one with {flag}, by number")
            if len(matches) == 1:
                return matches[0]
        return None

    def by_values(fits: Callable[[list[str]], bool], taken: int | None) -> int | None:
        free = [index for index, column in enumerate(values) if index != taken and not _is_id(names[index], column)]
        matches = free if len(free) == 1 else [index for index in free if fits(values[index])]
        return matches[0] if len(matches) == 1 else None

    text = _media(names, values, name, layout, options)
    if text is None:
        text = by_name(options.text_column, layout.input_names, "--text-column", None)
    target = None
    if layout.target is not TargetType.NONE:
        target = by_name(options.label_column, layout.target_names, "--label-column", text)
    if text is None and layout.in_order:  # either of two texts could be the source, whatever their values
        free = [index for index, column in enumerate(values) if index != target and not _is_id(names[index], column)]
        if len(free) > (2 if target is None else 1) or not free:
            return None, None
        text = free[0]
    if text is None:
        text = by_values(_is_prose, target)
    if text is None:
        text = by_values(_is_varied, target)
    if text is not None and target is None and layout.target is not TargetType.NONE:
        target = by_values(
            {TargetType.NUMBER: _is_numeric, TargetType.TEXT: _is_varied}.get(layout.target, _is_repeated), text
        )
    return text, target


def _media(
    names: list[str], values: list[list[str]], name: str, layout: TableSchema, options: ReadOptions
) -> int | None:
    """Return the index of the column of audio, video, series or images. None if absent, or if the user chose one."""
    if options.text_column is not None:
        return None
    kinds, folder = wanted_kinds(layout.kinds, options), Path(name).parent
    has_text = any(_key(cell) in layout.input_names for cell in names)
    index = media_column(names, values, kinds, has_text and "text" in kinds, folder)
    return media_column(names, values, MEDIA_KINDS, True, folder) if index is None and not has_text else index


def _is_id(name: str, column: list[str]) -> bool:
    """Whether a table column is a row id, by its name or its ascending numbers, or is empty."""
    counts_rows = len(column) > 5 and all(cell.isdecimal() for cell in column) and len(set(column)) == len(column)
    return not column or _key(name) in _ID_NAMES or (counts_rows and column == sorted(column, key=Decimal))


def _is_numeric(column: list[str]) -> bool:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in column) > 0.8 * len(column)


def _is_repeated(column: list[str]) -> bool:
    return len(set(column)) <= 0.7 * len(column)


def _is_varied(column: list[str]) -> bool:
    return not _is_numeric(column) and not _is_repeated(column)


def _is_prose(column: list[str]) -> bool:
    """Whether a column looks like free text: over a third of its cells have more than 2 words or 40 characters."""
    return 3 * sum(not _is_short(cell) for cell in column) > len(column)


def _is_short(cell: str) -> bool:
    return len(cell.split()) <= 2 and len(cell) <= 40


def _is_header(first: Row, rest: list[Row], text: int, target: int | None, name: str) -> bool:
    """Whether a first row with no known column name is nevertheless a header. Raises if that is ambiguous."""
    if not rest or not _is_short(first.cell(text)):
        return False
    others = range(len(first.cells)) if target is None else [target]
    columns = {index: [row.cell(index) for row in rest] for index in others if index != text}
    if not columns:
        return False
    for index, column in columns.items():
        if first.cell(index) in column:
            return False
        if _is_numeric(column):
            return not _NUMBER.fullmatch(first.cell(index))
    # Its target is the only one that occurs once, and its text is shorter than nearly all others.
    lone_target = any(min(Counter(column).values()) > 1 for column in columns.values())
    if lone_target and sum(_is_short(row.cell(text)) for row in rest) < 0.1 * len(rest):
        return True
    raise _header_or_example(first, name, "'text' and 'label'")


def _names_languages(first: Row, rest: list[Row], name: str) -> bool:
    """Whether the first row of parallel text is a header of language codes, such as `de,en`. Raises if unsure."""

    def stands_out(pattern: re.Pattern[str]) -> bool:
        alike = [all(pattern.fullmatch(cell.strip()) for cell in row.filled) for row in [first, *rest]]
        return alike[0] and sum(alike[1:]) < 0.1 * len(rest)

    if stands_out(_LANGUAGE_CODE):
        return True
    if stands_out(_ONE_WORD):
        raise _header_or_example(first, name, "'source' and 'target'")
    return False


def _header_or_example(first: Row, name: str, usual: str) -> DataError:
    return DataError(
        f"{name}, line {first.line}: cannot tell whether {show_all(first.filled)} is a header or an example; if a "
        f"header, give its names with --text-column and --label-column; if not, add a header with {usual}"
    )
