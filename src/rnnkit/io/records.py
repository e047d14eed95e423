"""Turns the rows of a table into records, which are inputs and targets that a task has yet to validate."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count, pairwise, repeat
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import DataError
from rnnkit.io.examples import Dataset, Fields, Kind, ReadOptions, collector_paused, show, show_all
from rnnkit.io.paths import inputs_in, texts_in
from rnnkit.io.roles import Roles, flags
from rnnkit.io.table import Column, Table, TableSchema, TargetType, key_of
from rnnkit.io.values import as_label, as_number, as_text, canonical, cell_text, has_decimal_commas, is_missing, parsed

_NO_EXTRAS: Mapping[str, Any] = MappingProxyType({})
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(("0", "false", "no", "n", ""), False)


class Record(NamedTuple):
    """One unvalidated example. `place` is its location for error messages, such as "a.csv, line 3"."""

    place: str
    input: Any
    target: Any = None
    label: Any = None  # of a whole tagged sentence
    extras: Mapping[str, Any] = _NO_EXTRAS  # the cells of the columns in `TableSchema.extras`
    columns: tuple[str, str] = ("", "")  # what locates the input and the target within the row

    @property
    def input_place(self) -> str:
        return self.place + self.columns[0]

    @property
    def target_place(self) -> str:
        return self.place + self.columns[1]


@dataclass
class Records(Dataset[Record]):
    """Records, with the table that they come from, if any."""

    table: Table | None = None
    steps: NDArray[Any] | None = None
    """Where several rows make one record, (rows, 2) indices: of each row's record, and of its token or time step."""
    roles: Roles | None = None

    @classmethod
    def of(cls, table: Table, roles: Roles, kind: Kind = "text") -> Self:
        name = table.format + ("" if roles.row in ("example", "moment") else f" with one {roles.row} per row")
        notes = [*table.notes, *roles.notes]
        skipped, groups = table.skipped.copy(), group_names(roles)
        return cls([], table.name, name, notes, skipped, kind, groups=groups, table=table, roles=roles)

    def values(self, part: Literal["input", "target"]) -> Sequence[Any]:
        """The input or the target of every record."""
        return list(map(attrgetter(part), self.examples))

    def take(self, indices: Sequence[int]) -> list[Record]:
        return [self.examples[index] for index in indices]


class _RowRecords(Records):
    """A record for each row of a table, made when `examples` is first read. A clean table needs only its columns."""

    def defer(self, table: Table, cells: Mapping[str, Sequence[Any]], where: tuple[str, ...]) -> None:
        """Replace the examples by the cells that hold each part of a record, from `input` to `extras`."""
        self._source, self._cells, self._where = table, cells, where
        del self.examples

    @cached_property
    def examples(self) -> list[Record]:  # type: ignore[override]  # a cached property can be assigned
        return self._made(self._source.lines, self._cells.values())

    def values(self, part: Literal["input", "target"]) -> Sequence[Any]:
        return super().values(part) if "examples" in vars(self) else self._cells[part]

    def take(self, indices: Sequence[int]) -> list[Record]:
        if "examples" in vars(self):
            return super().take(indices)
        lines, *cells = (map(each.__getitem__, indices) for each in (self._source.lines, *self._cells.values()))
        return self._made(lines, cells)

    def _made(self, lines: Iterable[int], cells: Iterable[Iterable[Any]]) -> list[Record]:
        prefix = self._source.row_prefix
        with collector_paused():
            rows = zip([f"{prefix}{line}" for line in lines], *cells, repeat(self._where), strict=False)
            return list(map(tuple.__new__, repeat(Record), rows))


def row_records(table: Table, roles: Roles, schema: TableSchema, options: ReadOptions) -> Records:
    """Make a record from each row."""
    _require_fields(
        table, roles["input"] + roles["label"][:1] * (schema.target not in (TargetType.NONE, TargetType.TAGS))
    )
    records = _RowRecords.of(table, roles)
    records.kind, inputs = inputs_in(table, roles, schema, options, records.notes)
    if roles["input"][1:] or roles["feature"]:
        if records.kind != "text":
            raise DataError(f"{table.name}: further columns can be read only beside text, not beside {records.kind}")
        if options.kind and options.numbers is None:
            raise DataError(f"{table.name}: this model was trained on one text, so it cannot read further columns")
        inputs = _fields(table, roles, options, records.notes)
    elif schema.per_token and records.kind == "text" and not table.typed and roles["input"][0].shape == "list":
        inputs = [parsed(cell, table.place(row, roles["input"][0])) for row, cell in enumerate(inputs)]
    targets = targets_in(table, roles, schema)
    if schema.target is TargetType.TEXT:
        targets = texts_in(table, roles["label"][0], options)
    extras = {name: roles[name][0].cells for name in schema.extras if roles[name]}
    where = [f", column {own[0]}" if own and own[0].key else "" for own in (roles["input"], roles["label"])]
    rows = len(table.lines)
    cells: dict[str, Sequence[Any]] = {
        "input": inputs,
        "target": targets,
        "label": next((column.cells for column in roles["label of the whole"]), [None] * rows),
        "extras": [dict(zip(extras, row, strict=True)) for row in zip(*extras.values(), strict=True)]
        or [_NO_EXTRAS] * rows,
    }
    records.defer(table, cells, tuple(where))
    for column in roles["verdict"]:
        kept = [is_missing(cell) or key_of(cell).startswith("accept") for cell in column.cells]
        records.skipped.update([f"not accepted in {column}; {flags('ignore', column)} keeps them"] * kept.count(False))
        records.examples = list(compress(records.examples, kept))
        records.groups = records.groups and list(compress(records.groups, kept))
    return records


def token_records(table: Table, roles: Roles, schema: TableSchema) -> Records:
    """Make a sentence from each run of rows with one id, which an empty id continues, or else between blank rows."""
    ids = list(zip(*(map(cell_text, column.cells) for column in roles["id"]), strict=True))
    marked = [row for row, own in enumerate(ids) if not row or "".join(own).strip()]
    starts = [0, *(row for before, row in pairwise(marked) if ids[row] != ids[before])]
    if not ids and len(starts := np.flatnonzero(np.diff(table.lines, prepend=-1) > 1).tolist()) < 2:
        others = [each for each in table.columns if each not in (*roles["input"], *roles["label"])]
        advice = f"name their column as with {flags('id', others[0])}" if others else "give them an --id-column"
        raise DataError(f"{table.name}: cannot tell where sentences start; {advice}\n{schema.expected}")
    bounds = [*starts, len(table.lines)]
    tokens, tags = list(map(cell_text, roles["input"][0].cells)), targets_in(table, roles, schema)
    records, groups = Records.of(table, roles), group_names(roles)
    for start, end in pairwise(bounds):
        label = next((column.cells[start] for column in roles["label of the whole"]), None)
        records.examples.append(Record(table.place(start), tokens[start:end], tags[start:end], label))
    records.groups = groups and [groups[start] for start in starts]
    items = np.arange(len(starts)).repeat(np.diff(bounds))
    records.steps = np.stack([items, np.arange(len(items)) - np.take(starts, items)], axis=1)
    return records


def targets_in(table: Table, roles: Roles, schema: TableSchema) -> Sequence[Any]:
    """Return each row's target: its cell or, of several columns of 0 and 1, the names of those that are set."""
    if schema.target is TargetType.NONE:
        return [None] * len(table.lines)
    if len(columns := roles["label"]) == 1:
        return columns[0].cells
    targets: list[list[str]] = [[] for _ in table.lines]
    for column in columns:
        for row, cell in enumerate(column.cells):
            if (is_set := _FLAGS.get(canonical(cell_text(cell).strip()).lower())) is None:
                raise DataError(f"{table.place(row, column)}: expected 0 or 1 in each label column, found {show(cell)}")
            targets[row] += [column.name or str(column)] * is_set
    return targets


def numbers_in(table: Table, column: Column) -> NDArray[np.float64]:
    """Parse a column of finite numbers, with NaN for a missing one."""
    with suppress(ValueError, TypeError, OverflowError):
        if (numbers := np.array(column.cells, np.float64)).ndim == 1 and not np.isinf(numbers).any():
            return numbers
    with suppress(ValueError, TypeError, OverflowError):  # empty cells are the usual reason
        numbers = np.array([np.nan if cell == "" else cell for cell in column.cells], np.float64)
        if numbers.ndim == 1 and not np.isinf(numbers).any():
            return numbers
    comma = has_decimal_commas(column.cells) or ("semicolons" in table.format and "." not in "".join(column.cells))
    return np.array([as_number(cell, table.place(row, column), comma) for row, cell in enumerate(column.cells)], float)


def numbered(columns: Sequence[Any], rows: int) -> NDArray[np.int64]:
    """Number the distinct rows of these columns in order of appearance, and return each row's number."""
    numbers: defaultdict[Any, int] = defaultdict(count().__next__)
    keys = zip(*(map(str.strip, map(str, cells)) for cells in columns), strict=True) if columns else repeat((), rows)
    return np.fromiter(map(numbers.__getitem__, keys), np.int64)


def group_names(roles: Roles) -> list[str | None] | None:
    return next(([cell_text(cell).strip() or None for cell in column.cells] for column in roles["group"]), None)


def _require_fields(table: Table, columns: list[Column]) -> None:
    """Refuse a JSON object that has other fields, but not these: it may spell them in another way."""
    for column in columns if table.objects else ():
        for row in (row for row, cell in enumerate(column.cells) if cell is None and "." not in column.name):
            if (fields := (table.objects or ())[row]) and column.name not in fields:
                raise DataError(f"{table.place(row)}: expected the field {column}, found {show_all(fields)}")


def _fields(table: Table, roles: Roles, options: ReadOptions, notes: list[str]) -> list[Fields]:
    """Combine the text and feature columns. A feature is a number if most of its cells are, and else a category."""

    def cells(column: Column, convert: Any, empty: Any) -> list[Any]:
        rows = enumerate(column.cells)
        return [empty if is_missing(cell) else convert(cell, table.place(row, column)) for row, cell in rows]

    texts = zip(*(cells(column, as_text, "") for column in roles["input"]), strict=True)
    features = {}
    for name, column in zip(options.listed("feature_column"), roles["feature"], strict=True):
        if column.shape == "number" if options.numbers is None else name in options.numbers:
            features[name] = [None if np.isnan(each) else each for each in numbers_in(table, column).tolist()]
        else:
            features[name] = cells(column, lambda cell, place: canonical(as_label(cell, place)), None)
            notes.append(f"{column} is read as {len(set(features[name]) - {None}):,} categories, not as numbers")
    return [Fields(own, {name: values[row] for name, values in features.items()}) for row, own in enumerate(texts)]
