"""Opens a table of series in any of its forms, and sorts its rows by series and time."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np

from rnnkit.batch import Array, starts_of
from rnnkit.errors import DataError
from rnnkit.io.arrays import as_series
from rnnkit.io.examples import MEMORY, ReadOptions, show
from rnnkit.io.formats import read_records, table_records
from rnnkit.io.frequency import Frequency
from rnnkit.io.objects import is_frame
from rnnkit.io.records import Records, numbers_in
from rnnkit.io.roles import TIME_NAMES
from rnnkit.io.table import Column, Table, TableSchema, TargetType
from rnnkit.io.timelines import PERIOD_NAMES, combined_codes
from rnnkit.io.times import Times, times_in
from rnnkit.io.values import canonical, cell_text, is_list, is_missing
from rnnkit.tasks.forecast.series import Covariate, Layout, time_text

HISTORY = TableSchema(
    TargetType.NONE,
    (*TIME_NAMES, *PERIOD_NAMES, "unique_id"),
    ("y", "value", "target", "label", "sales", "demand", "quantity", "qty", "units", "count"),
    "Expected a table with a column of times, and either a column for each series or a column of ids and one of "
    "values. For example:\n  date,store,sales\n  2024-01-01,north,120\n  2024-01-02,north,131",
    ("series",),
    timeline=True,
)
_LARGEST = 1e30


class SortedRows:
    """The rows of a table, sorted by series and then by time. `order` gives the table's row for each."""

    def __init__(self, records: Records, date_order: str | None) -> None:
        if records.table is None or records.roles is None or not records.table.lines:
            raise DataError(f"{records.name}: there are no rows of values\n{HISTORY.expected}")
        self.table, self.roles, self.warnings = records.table, records.roles, list[str]()
        for column in self.roles["id"]:
            if blank := [code for code, cell in enumerate(column.codes[1]) if is_missing(cell)]:
                place = self.table.place(int((column.codes[0] == blank[0]).argmax()), column)
                raise DataError(f"{place}: expected the id of a series, found an empty cell")
            spellings: dict[str, str] = {}
            for id in (cell for cell in column.codes[1] if isinstance(cell, str)):
                if (other := spellings.setdefault(normalize("NFKC", id).casefold().rstrip("."), id)) != id:
                    self.warnings.append(f"the ids {show(other)} and {show(id)} are alike, but are read as two series")
        codes = combined_codes(self.roles["id"], len(self.table.lines))
        times = Times(np.arange(len(codes), dtype=float))
        if self.roles["time"]:
            times = times_in(self.table, self.roles["time"], date_order, self.warnings)
        changes, instants = codes[1:] != codes[:-1], times.instants
        is_sorted = (codes[1:] >= codes[:-1]).all() and (changes | (instants[1:] >= instants[:-1])).all()
        self.order = np.arange(len(codes)) if is_sorted else np.lexsort((instants, codes))
        self.counts = (
            np.diff(np.flatnonzero(changes), prepend=-1, append=len(codes) - 1) if is_sorted else np.bincount(codes)
        )
        self.starts = starts_of(self.counts)
        self.times = times if is_sorted else times.take(self.order)
        if not self.roles["time"]:
            self.times = Times(np.arange(1.0, len(codes) + 1) - self.starts.repeat(self.counts))
        self.follows = np.ones(len(codes), bool)
        self.follows[self.starts] = False

    def keys(self) -> list[dict[str, Any]]:
        """The id cells of each series."""
        names, firsts = [each.name.strip() or "id" for each in self.roles["id"]], self.order[self.starts]
        cells = [[each.codes[1][code] for code in each.codes[0][firsts].tolist()] for each in self.roles["id"]]
        return [dict(zip(names, own, strict=True)) for own in zip(*cells, strict=True)] if names else [{}]

    def keep(self, kept: Array) -> None:
        """Drop the other rows, and any series that is left without one."""
        counts = np.add.reduceat(kept, self.starts, dtype=np.int64)
        self.order, self.times, self.counts = self.order[kept], self.times.take(kept), counts[counts > 0]
        self.starts, self.follows = starts_of(self.counts), np.ones(len(self.order), bool)
        self.follows[self.starts] = False

    def covariates(self, covariates: Sequence[Covariate], columns: Sequence[Column]) -> Array:
        """Encode these columns as (rows, numbers). A category is a 1 among zeros, and an empty cell is NaN."""
        parts = [np.zeros((len(self.order), 0))]
        for covariate, column in zip(covariates, columns, strict=True):
            if covariate.categories is None:
                parts.append(self.numbers(column)[:, None])
            else:
                names = np.array(categories_in(column))[:, None]
                flagged = np.where(names == "", np.nan, names == np.array(covariate.categories))
                parts.append(flagged[column.codes[0][self.order]])
        return np.concatenate(parts, axis=1)

    def numbers(self, column: Column) -> Array:
        numbers = numbers_in(self.table, column)[self.order]
        if (beyond := (numbers > _LARGEST) | (numbers < -_LARGEST)).any():
            self.refuse(int(beyond.argmax()), f"expected a number of at most {_LARGEST:g} in size", column)
        return numbers

    def check_kind(self, frequency: Frequency) -> None:
        if self.times.are_dates == (frequency.unit == "number"):
            expected = "step numbers" if self.times.are_dates else "a column of dates"
            raise DataError(f"{self.table.name}: expected {expected}, as the model was trained on")

    def refuse(self, row: int, problem: str, column: Column | None = None) -> NoReturn:
        raise DataError(f"{self.place(row, column)}: {problem}")

    def place(self, row: int, column: Column | None = None) -> str:
        return self.table.place(int(self.order[row]), column)

    def time(self, row: int) -> str:
        return time_text(self.times.take(slice(row, row + 1)).listed()[0])


def with_columns(options: ReadOptions, layout: Layout) -> ReadOptions:
    """Look for the columns that training used. One that is absent is noticed later, where it is needed."""
    known, past = ([each.name for each in layout.covariates if each.known == kind] for kind in (True, False))
    inferred = {"id_column": layout.ids, "label_column": layout.target}
    chosen: dict[str, Any] = {name: value for name, value in inferred.items() if not getattr(options, name)}
    chosen |= {"known_column": known, "feature_column": past}
    return replace(options, **chosen, remembered=options.remembered.union(chosen))


def table_in(source: Any, schema: TableSchema, options: ReadOptions) -> Records:
    """Read a file or a table in memory, which may also be a dict of columns, a list of numbers, or a list of such."""
    if hasattr(source, "to_frame") and not is_frame(source):
        source = source.to_frame(source.name or "value")
    columns: Mapping[Any, Any] | None = source if isinstance(source, Mapping) else None
    if not (columns is not None or is_frame(source) or isinstance(source, str | os.PathLike)):
        if not isinstance(source, Iterable):
            raise DataError(f"expected a path, a table or a list of numbers, found {show(source)}")
        source = source if is_list(source) else list(source)
        if len(source) and not isinstance(source[0], Mapping):
            columns = _array_columns(source)
    if columns is None:
        records = read_records(source, schema, options)
        if records.table is not None or not records.examples:
            return records
        columns = _array_columns([record.input for record in records.examples])
    if len({len(cells) if is_list(cells) else -1 for cells in columns.values()} | {-1}) != 2:
        raise DataError(f"expected a dict of columns that are lists of one length, found {show(source)}")
    lines = range(1, len(next(iter(columns.values()))) + 1)
    table = Table(MEMORY, "columns", unit="row").filled(columns.items(), lines)
    return next(table_records([table], schema, options))


def _array_columns(items: Any) -> dict[str, Any]:
    """Make columns from the numbers of one series, from a list of several, or from (date, value) pairs."""
    if isinstance(items[0], tuple) and len(items[0]) == 2 and not isinstance(items[0][0], int | float):
        return {"time": [pair[0] for pair in items], "value": [pair[-1] for pair in items]}
    if not (is_list(items[0]) or hasattr(items[0], "to_numpy")):
        return {"value": as_series(items, "the series")[:, 0]}
    arrays = [np.asarray(as_series(item, f"series {number}")) for number, item in enumerate(items, 1)]
    if len(arrays) == 1 and arrays[0].shape[1] > 1:
        return {f"column {number}": values for number, values in enumerate(arrays[0].T, 1)}
    if unfit := [number for number, each in enumerate(arrays, 1) if each.shape[1] != 1 or not len(each)]:
        raise DataError(f"series {unfit[0]}: expected a list of one or more numbers")
    return {"unique_id": np.arange(len(arrays)).repeat(list(map(len, arrays))), "value": np.concatenate(arrays)[:, 0]}


def categories_in(column: Column) -> list[str]:
    """The distinct cells of a column, in one spelling for each value."""
    return ["" if is_missing(cell) else canonical(cell_text(cell).strip()).casefold() for cell in column.codes[1]]


def column_of(rows: SortedRows, covariate: Covariate) -> Column:
    for column in rows.roles["known" if covariate.known else "feature"]:
        if covariate.name.casefold() in (column.key, str(column.index + 1)):
            return column
    raise DataError(f"{rows.table.name}: expected the column {show(covariate.name)}, which the model was trained with")
