"""Gives roles to the columns of a table of values over time: one series, series with ids, or a column per series."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import DataError
from rnnkit.io.roles import GROUP, SEQUENCE_ID, TIME_NAMES, Resolver, Roles, flags, listed
from rnnkit.io.table import Column
from rnnkit.io.values import cell_text

PERIOD_NAMES = ("period", "hour", "day", "week", "month", "quarter", "year")
_PARTS = (("year", "quarter"), ("year", "month", "day", "hour", "minute"), ("date", "time"), ("date", "hour"))
_ENTITIES = re.compile(
    r"(store|shop|product|sku|article|dept|department|unit|sensor|device|meter|station|site|machine|region|location)"
    r"([ _-]?(no|nbr|number|code))?"
)
_PLAIN_TARGETS = 4  # so many of a schema's target names mean nothing but the target


def combined_codes(columns: Sequence[Column], rows: int) -> Array:
    """Number the distinct rows of these columns in order of appearance, and return each row's number."""
    import pyarrow as pa

    codes = columns[0].codes[0] if columns else np.zeros(rows, np.int64)
    for column in columns[1:]:
        own, values = column.codes
        codes = pa.array(codes * len(values) + own).dictionary_encode().indices.to_numpy().astype(np.int64)
    return codes


class TimelineResolver(Resolver):
    """Finds the columns of times, ids and values. A schema without target names asks for no values."""

    def resolve(self) -> Roles:
        roles = self.roles
        roles.row = "moment"
        self.by_options()
        self.take("time", [] if roles["time"] else self.times())
        self.take("id", [] if roles["id"] else self.ids())
        if self.schema.target_names and not roles["label"]:
            self.values()
        if self.options.kind is None:
            self.describe()
            if numbers := self.where(_is_measured):
                roles.notes.append(
                    f"to use {listed(numbers)}, give {flags('known', numbers[0])} for a column that is known in "
                    f"advance, or {flags('feature', numbers[0])} for one that is known only for the past"
                )
        return roles

    def times(self) -> list[Column]:
        """Find the column of times, or those that hold the parts of a time."""
        named = {each.key: each for each in reversed(self.free)}
        has_dates = not named.keys().isdisjoint(("date", "datetime", "timestamp", "ds"))
        for parts in _PARTS:
            columns = [named[name] for name in takewhile(named.__contains__, parts)]
            if len(columns) > 1 and (_has_only_dates(columns[0]) if parts[0] == "date" else not has_dates):
                return columns
        dated = self.where(lambda each: each.key in ("ds", "date")) or self.where(lambda each: each.shape == "time")
        if len(dated) == 1:
            return dated
        self.first_named("time", (*TIME_NAMES, *PERIOD_NAMES))
        if self.roles["time"]:
            return []
        if dated:
            advice = f"pick one as with {flags('time', dated[0])}"
            raise DataError(f"{self.table.name}: cannot tell which of {listed(dated)} holds the time; {advice}")
        first = self.table.columns[0]
        return [first] if first in self.free and len(self.free) > 1 and _counts_steps(first) else []

    def ids(self) -> list[Column]:
        """Find the fewest columns that tell apart the rows of one time."""
        times, rows = self.roles["time"], len(self.table.lines)
        named = self.where(lambda each: SEQUENCE_ID.fullmatch(each.key) and 2 * len(each.codes[1]) <= rows + 1)[:1]
        if not times:
            return named or self.where(lambda each: _names_series(each) and each.is_repeated)[:1]

        def distinct(columns: list[Column]) -> int:
            return int(combined_codes([*times, *columns], rows).max()) + 1

        if (named and named[0].key == "unique_id") or distinct([]) == rows:
            return named
        ids = self.where(lambda each: _names_series(each) and len(each.codes[1]) < rows)
        if (most := distinct(ids)) <= 1.1 * distinct([]):  # a few times repeat, as at a change of the clocks
            return named
        for column in sorted(ids, key=lambda each: (each in named, -each.index)):
            if distinct(others := [each for each in ids if each is not column]) == most:
                ids = others
        return ids

    def values(self) -> None:
        names, roles = self.schema.target_names, self.roles
        self.by_name("label", names[:1])
        self.by_name("label", names[: len(names) if roles["id"] else _PLAIN_TARGETS])
        if roles["label"]:
            return
        has_header = any(each.key for each in self.table.columns)
        numbers = self.where(lambda each: _is_measured(each) and (each.key or not has_header))
        numbers = [each for each in numbers if not (roles["time"] and each.key in PERIOD_NAMES)] or numbers
        if not numbers:
            found = f"found {listed(self.table.columns)}; name it with --label-column"
            raise DataError(f"{self.table.name}: expected a column of numbers, {found}\n{self.schema.expected}")
        if roles["id"] and len(numbers) > 1:
            raise DataError(
                f"{self.table.name}: cannot tell which of the columns {listed(numbers)} holds the values; pick it as "
                f"with {flags('label', numbers[0])}, which may repeat"
            )
        self.take("label", numbers)


def _has_only_dates(column: Column) -> bool:
    return ":" not in "".join(cell_text(cell).removesuffix(" 00:00") for cell in column.sample[-50:])


def _is_measured(column: Column) -> bool:
    """Whether a column holds numbers other than ids and the numbers of the rows."""
    if column.shape != "number":
        return False
    is_index = column.key in ("", "no", "nr", "#", "row", "instant") and _counts_steps(column)
    return not (is_index or column.has_id_name)


def _names_series(column: Column) -> bool:
    if column.shape == "number":
        return bool(column.has_id_name or any(each.fullmatch(column.key) for each in (SEQUENCE_ID, GROUP, _ENTITIES)))
    return column.shape in ("text", "code", "file")


def _counts_steps(column: Column) -> bool:
    """Whether a column starts with consecutive whole numbers, or with periods such as 2024-01 and Q1 2024."""
    top = [str(cell).strip() for cell in column.cells[:100]]
    if all(map(str.isdecimal, top)):
        return len(top) > 5 and set(np.diff([float(cell[:15]) for cell in top]).tolist()) == {1}
    return all(re.fullmatch(r"\d{4}[-/ ]?[QMW]?\d\d?|(Q\d|[A-Za-z]{3,9})[-/ ]\d\d(\d\d)?", cell) for cell in top)
