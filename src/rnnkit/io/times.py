"""Parses a column of times: step numbers, or dates and times of day in their usual spellings, with time zones.

ISO 8601 is parsed by Arrow. Any other spelling is split into a date and a time of day, and one `strptime` format must
fit all the distinct dates. So a column never switches between day first and month first.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import Any, NamedTuple

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import DataError
from rnnkit.io.examples import show
from rnnkit.io.records import numbers_in
from rnnkit.io.table import Column, Table

SECOND = 1_000_000
DAY = 86_400 * SECOND
EPOCH = datetime(1970, 1, 1)

_ORDERS = {"ymd": "year first", "dmy": "day first", "mdy": "month first"}
_FORMATS = {
    "": (
        *("%Y %m %d", "%Y %m", "%m %Y", "%Y%m%d", "%Y%m", "%Y %b %d", "%Y %b", "%b %Y", "%b %y", "%d %b %Y"),
        *("%d %b %y", "%b %d %Y", "%b %d %y", "%G w %V %u", "%Y", ""),
    ),
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}
"""The formats of a date whose parts are separated by spaces, by the order of day and month that each assumes."""
_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"(?<=\d)(st|nd|rd|th)\b|\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)m(?=\d)|[-/.,_年月日]", " "),
    (r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", r" \1 "),
    (r"^\s*(q[1-4])\s*(\d{4})", r"\2 \1"),
    (r"q([1-4])", lambda match: f" {3 * int(match[1]) - 2}"),
    (r"w(\d\d?)( \d)?\s*$", lambda match: f" w {match[1]} {match[2] or 1}"),
)
_TIME_OF_DAY = r"(?i)^(?P<date>.*?)(?:(?:^|[ T,]+)(?P<time>\d\d?(?::\d\d.*| ?[ap]m)))?$"
_CLOCKS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S%p", "%I:%M%p", "%I%p")
_ZONES = {"utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "est": -5, "edt": -4, "pst": -8, "pdt": -7}
_ZONES |= {"mst": -7, "mdt": -6}  # abbreviations such as CST and IST name several zones
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?")
_LAST_SHORT_YEAR = 2045  # a year of two digits that would be later is of the century before
_SERIALS = 25_569, 60_000  # the numbers by which a spreadsheet knows the first of January 1970, and a day in 2064
_EVEN_SHARE = 0.9


class Times(NamedTuple):
    """The time of each row."""

    values: Array
    """Step numbers as floats or, for dates, what a local clock showed, in microseconds since 1970 as integers."""
    offsets: Array | None = None
    """How many microseconds each is ahead of UTC, if the table says."""
    zone: tzinfo | None = None
    """The time zone, if the column's type names one."""
    order: str | None = None
    """The order of day and month, as `--date-order` spells it, if the dates depend on one."""

    @property
    def are_dates(self) -> bool:
        return self.values.dtype.kind == "i"

    @property
    def instants(self) -> Array:
        """Values that put the rows in order, even across a change of the clocks."""
        return self.values if self.offsets is None else self.values - self.offsets

    def take(self, rows: Array | slice) -> Times:
        offsets = None if self.offsets is None else self.offsets[rows]
        return Times(self.values[rows], offsets, self.zone, self.order)

    def listed(self) -> list[Any]:
        """The times as Python numbers, or as datetimes that have a time zone if the table had one."""
        if not self.are_dates:
            return (self.values if (self.values % 1).any() else self.values.astype(np.int64)).tolist()
        moments = self.instants.astype("datetime64[us]").tolist()
        if self.offsets is None:
            return moments
        zones = {each: self.zone or timezone(timedelta(microseconds=each)) for each in set(self.offsets.tolist())}
        pairs = zip(moments, self.offsets.tolist(), strict=True)
        return [moment.replace(tzinfo=UTC).astimezone(zones[offset]) for moment, offset in pairs]


class _CellError(Exception):
    """Raised with the index of the distinct text that cannot be read, and what is wrong."""


def times_in(table: Table, columns: Sequence[Column], order: str | None, notes: list[str]) -> Times:
    """Parse the time of each row. Several columns hold its parts: such as a date and a time of day."""
    import pyarrow as pa
    from pyarrow import compute

    column, cells = columns[0], columns[0].arrow() if len(columns) == 1 else _joined(columns)
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        _require(table, column, cells.is_valid().to_numpy(zero_copy_only=False))
        return _typed(cells)
    if len(columns) == 1 and _are_numbers(column):
        numbers = numbers_in(table, column)
        _require(table, column, ~np.isnan(numbers))
        if "date" in column.key and _SERIALS[0] < numbers.min() <= numbers.max() < _SERIALS[1]:
            notes.append(f"the numbers in {column} are read as a spreadsheet's dates, which count days from 1900")
            return Times(((numbers - _SERIALS[0]) * 86_400).round().astype(np.int64) * SECOND)
        return Times(numbers)
    texts = compute.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
    _require(table, column, compute.not_equal(texts, "").to_numpy(zero_copy_only=False))
    with suppress(pa.ArrowInvalid):
        return _typed(texts.cast(pa.timestamp("us")))
    parts = compute.extract_regex(compute.replace_substring_regex(texts, r"\s+", " "), _TIME_OF_DAY)
    dates, clocks = (parts.field(name).dictionary_encode() for name in ("date", "time"))
    try:
        rows = dates.indices.to_numpy()
        days, order = _days(dates.dictionary.to_pylist(), order, notes)
        values, rows = days[rows] * DAY, clocks.indices.to_numpy()
        within, offsets = _times_of_day(clocks.dictionary.to_pylist())
    except _CellError as error:
        row = int(np.argmax(rows == error.args[0]))
        raise DataError(f"{table.place(row, column)}: {error.args[1].format(show(texts[row].as_py()))}") from None
    return Times(values + within[rows], None if offsets is None else offsets[rows], None, order)


def _require(table: Table, column: Column, filled: Array) -> None:
    if not filled.all():
        raise DataError(f"{table.place(int(filled.argmin()), column)}: expected a time, found an empty cell")


def _are_numbers(column: Column) -> bool:
    """Whether a column counts steps, and does not hold dates such as 20240131 or 31.01.2024."""
    cells = [str(cell).strip() for cell in column.cells[:: len(column.cells) // 97 + 1]]
    if all(map(_COMPACT_DATE.fullmatch, cells)):
        return False
    return 2 * sum(bool(re.fullmatch(r"[-+]?\d*[.,]?\d*(e[-+]?\d+)?", cell, re.I)) for cell in cells) > len(cells)


def _joined(columns: Sequence[Column]) -> Any:
    """Join the parts of each row's time into one text."""
    import pyarrow as pa
    from pyarrow import compute

    parts = [
        compute.replace_substring_regex(each.arrow().cast(pa.string()), r" 00:00:00[.0]*$", "") for each in columns
    ]
    if columns[-1].key in ("hour", "hr"):
        parts[-1] = compute.replace_substring_regex(parts[-1], r"^\s*(\d+)\s*$", r"\1:00")
    elif columns[-1].key == "minute":
        parts[-2:] = [compute.binary_join_element_wise(parts[-2], compute.utf8_lpad(parts[-1], 2, "0"), ":")]
    elif columns[-1].key == "quarter":
        parts[-1] = compute.replace_substring_regex(parts[-1], r"^\s*(\d)", r"Q\1")
    return compute.binary_join_element_wise(*parts, " ")


def _typed(cells: Any) -> Times:
    import pyarrow as pa
    from pyarrow import compute

    zone = getattr(cells.type, "tz", None)
    cells = cells.cast(pa.timestamp("us", zone), safe=False)
    instants = cells.cast(pa.int64()).to_numpy()
    if zone is None:
        return Times(instants)
    local = compute.local_timestamp(cells).cast(pa.int64()).to_numpy()
    return Times(local, local - instants, cells[0].as_py().tzinfo)


def _days(texts: list[str], order: str | None, notes: list[str]) -> tuple[Array, str | None]:
    """Parse distinct dates into days since 1970. Also returns the order of day and month, if they needed one."""
    for pattern, replacement in _REWRITES:
        texts = [re.sub(pattern, replacement, text.lower()) for text in texts]
    texts = [" ".join(text.split()) for text in texts]
    readings: dict[str, Array] = {}
    farthest = 0
    for name, patterns in _FORMATS.items():
        for pattern in patterns if "" not in readings else ():
            days: list[int] = []
            with suppress(ValueError):
                days.extend(_day(text, pattern) for text in texts)
                readings.setdefault(name, np.array(days, np.int64))
            farthest = max(farthest, len(days))
    if not readings:
        like = (
            "a date spelled like those above it" if farthest else "a time such as 17, 2024-01-31 or 31 Jan 2024 14:30"
        )
        raise _CellError(farthest, f"expected {like}, found {{}}")
    name, first = next(iter(readings.items()))
    if order in readings:
        return readings[order], order
    if len(readings) == 1:
        return first, name or None
    if not (differing := np.flatnonzero((np.array(list(readings.values())) != first).any(axis=0))).size:
        return first, None
    if len(even := [name for name, days in readings.items() if _evenly_spaced(days)]) != 1:
        options = " or ".join(f"--date-order {name} for the {_ORDERS[name]}" for name in readings)
        raise _CellError(differing[0], f"cannot tell which is the day and which the month in {{}}; give {options}")
    notes.append(f"dates are read {_ORDERS[even[0]]}, as only so are they evenly spaced; --date-order sets the order")
    return readings[even[0]], even[0]


def _day(text: str, pattern: str) -> int:
    if pattern == "%Y%m%d" and len(text) != 8:  # `strptime` would read 202411 as the first of January
        raise ValueError
    day = date.strptime(text, pattern)
    if "%y" in pattern and day.year > _LAST_SHORT_YEAR:
        day = day.replace(year=day.year - 100)
    return (day - EPOCH.date()).days


def _evenly_spaced(days: Array) -> bool:
    """Whether dates follow one another with few gaps, in months or in days. A weekend is no gap."""
    gaps = np.diff(np.unique(days))
    if not len(gaps):
        return False
    usual = np.median(gaps)
    return bool((np.abs(gaps - usual) <= 3).mean() >= _EVEN_SHARE and gaps.max() <= 4 * usual + 3)


def _times_of_day(texts: list[str]) -> tuple[Array, Array | None]:
    """Parse distinct times of day into microseconds since midnight, and their offsets from UTC if they have any."""
    patterns = [clock + zone for zone in ("", "%z") for clock in _CLOCKS]
    within, offsets = [], []
    for index, text in enumerate(texts):
        text = re.sub(r"(\.\d{6})\d+", r"\1", text.lower().replace(" ", "").replace(",", ".") or "0:00")
        text = re.sub(r"(utc|gmt)(?=[-+])", "", re.sub(r"([-+]\d\d)$", r"\1:00", text))
        text = re.sub(f"({'|'.join(_ZONES)})$", lambda match: f"{_ZONES[match[0]]:+03}:00", text).upper()
        is_end = text.startswith("24:00")
        for pattern in patterns:
            with suppress(ValueError):
                moment = datetime.strptime("00" + text[2:] if is_end else text, pattern)
                break
        else:
            raise _CellError(index, "expected a time of day such as 14:30, 2:30 PM or 14:30:00+01:00, found {}")
        patterns.insert(0, patterns.pop(patterns.index(pattern)))  # the next text is likely spelled alike
        within.append((moment.replace(tzinfo=None) - datetime(1900, 1, 1)) // timedelta.resolution + is_end * DAY)
        offsets.append(None if (offset := moment.utcoffset()) is None else offset // timedelta.resolution)
    if None in offsets and set(offsets) != {None}:
        raise _CellError(offsets.index(None), "other rows have a time zone, but {} has none")
    return np.array(within, np.int64), None if None in offsets else np.array(offsets, np.int64)
