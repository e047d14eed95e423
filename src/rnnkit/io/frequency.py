"""`Frequency`: the regular grid on which a table's times lie, how it is inferred, and the times that follow."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, timedelta
from typing import Literal

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import OptionError
from rnnkit.io.times import DAY, EPOCH, SECOND, Times

_MONDAY = 4 * DAY  # the first after the epoch
_WEEK = 7 * DAY
_YEAR_DAYS = 365.2425
_UNITS = {"week": _WEEK, "day": DAY, "hour": 3600 * SECOND, "minute": 60 * SECOND, "second": SECOND}
_MONTHS = {"year": 12, "quarter": 3, "month": 1}
_ALIASES = {"w": "week", "d": "day", "h": "hour", "min": "minute", "s": "second", "y": "year", "q": "quarter"}
_ALIASES |= {"daily": "day", "mo": "month", "": "step"}
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_ROUND_STEPS = np.outer([SECOND, 60 * SECOND, 3600 * SECOND], [1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 24, 30]).ravel()
_CLOSED_SHARE = 0.05  # a weekday or time of day with fewer rows than this share of the fullest is not on the grid
_MIN_FILL = 0.7  # of the open slots, for the others to count as closed and not as chance gaps
_MIN_ON_GRID = 0.6


@dataclass(frozen=True)
class Frequency:
    """A grid of times. Each has an index, and consecutive indices are consecutive time steps."""

    unit: Literal["number", "microsecond", "month"]
    step: float
    days: tuple[int, ...] = ()
    """The weekdays that have steps, from 0 for Monday, unless all do."""
    slots: tuple[int, ...] = ()
    """The steps of a day that exist, such as opening hours, unless all do."""
    offset: int | None = None
    """If steps ignore changes of the clocks, the offset from UTC at which they are counted, in microseconds."""
    binned: bool = False
    """Whether a time belongs to the step that it falls in. Otherwise it belongs to the nearest."""

    def __post_init__(self) -> None:
        is_valid = 1e-12 <= self.step <= 1e18 and abs(self.offset or 0) <= DAY
        if self.days or self.slots:
            is_valid = is_valid and self._per_day > 0 and all(0 <= each < self._per_day for each in self.slots)
        if not (is_valid and set(self.days) <= set(range(7))):
            raise ValueError("Expected a positive step, and weekdays and slots that it divides a week into")

    def __str__(self) -> str:
        if self.unit == "number":
            return f"steps of {self.step:g}"
        sizes = _MONTHS if self.unit == "month" else _UNITS
        name, size = next((each for each in sizes.items() if self.step % each[1] == 0), ("second", SECOND))
        text = f"every {name}" if self.step == size else f"every {self.step / size:g} {name}s"
        text += f", {len(self.slots)} times a day" * bool(self.slots)
        return text + f", on {' '.join(_WEEKDAYS[day] for day in self.days)}" * bool(self.days)

    @property
    def is_within_day(self) -> bool:
        return self.unit == "microsecond" and self.step < DAY

    @property
    def _per_day(self) -> int:
        """The number of steps in a whole day, or 0 unless that is a whole number of seconds or longer steps."""
        return (
            int(DAY // self.step) if self.unit == "microsecond" and self.step >= SECOND and not DAY % self.step else 0
        )

    @property
    def _open(self) -> Array:
        """The steps of a whole week that exist."""
        days, slots = np.array(self.days or range(7)), np.array(self.slots or range(self._per_day))
        return (days[:, None] * self._per_day + slots).ravel()

    def cycles(self) -> dict[str, float]:
        """The length in steps of each cycle of the calendar that is longer than a step, shortest first."""
        if self.unit != "microsecond":
            return {"year": 12 / self.step} if self.unit == "month" and self.step < 12 else {}
        day = len(self.slots) or DAY / self.step
        week = day * len(self.days or _WEEKDAYS)
        lengths = {"hour": _UNITS["hour"] / self.step} if self.step <= 60 * SECOND and not self.slots else {}
        lengths |= {"day": day, "week": week, "year": week * _YEAR_DAYS / 7}
        return {name: length for name, length in lengths.items() if length >= 2}

    def positions(self, times: Times) -> Array:
        """Measure times in steps, as if no weekday or time of day were closed."""
        if self.unit == "number":
            return times.values / self.step
        if self.unit == "month":
            return _months(times.values) / self.step
        if not self.is_within_day:
            return (times.values - _MONDAY) // DAY * DAY / self.step
        uses_offset = self.offset is not None and times.offsets is not None
        return ((times.instants + self.offset if uses_offset else times.values) - _MONDAY) / self.step

    def indices(self, positions: Array, anchors: Array, counts: Array | int) -> tuple[Array, Array]:
        """Give each position its index, and tell which are not closed.

        The positions come in runs of `counts`, and the grid of each run passes through its anchor.
        """
        shifted = positions + (1e-9 if self.binned else (np.floor(anchors + 0.5) + 0.5 - anchors).repeat(counts))
        indices = np.floor(shifted, out=shifted).astype(np.int64)
        if not (self.days or self.slots):
            return indices, np.ones(len(indices), bool)
        (weeks, within), slots = np.divmod(indices, 7 * self._per_day), self._open
        ranks = slots.searchsorted(within)
        return weeks * len(slots) + ranks, slots[ranks % len(slots)] == within

    def moved(self, time: Times, index: int, indices: Array) -> Times:
        """Return the times of some indices, given one time with its index."""
        steps = self._unfolded(indices) - self._unfolded(np.array(index))
        if self.binned:
            steps = steps - (self.positions(time) + 1e-9) % 1 + 1e-9
        if self.unit == "number":
            return Times((time.values + steps * self.step).round(9))
        if self.unit == "month":
            values = _months_later(time.values, np.rint(steps * self.step).astype(np.int64), self.binned)
        else:
            start = time.values // DAY * DAY if self.binned and not self.is_within_day else time.values
            values = start + np.rint(steps * self.step).astype(np.int64)
            values = (values + 500) // 1000 * 1000 if self.binned else values
        if time.offsets is None or time.zone is None:
            return Times(values, None if time.offsets is None else time.offsets.repeat(len(values)))
        moments = [EPOCH + timedelta(microseconds=each) for each in values.tolist()]
        if self.offset is None:
            shifts = [each.replace(tzinfo=time.zone).utcoffset() for each in moments]
        else:
            before = timedelta(microseconds=int(time.offsets[0]))
            shifts = [(each - before).replace(tzinfo=UTC).astimezone(time.zone).utcoffset() for each in moments]
        offsets = np.array(shifts, "timedelta64[us]").astype(np.int64)
        return Times(values if self.offset is None else values - time.offsets + offsets, offsets, time.zone)

    def _unfolded(self, indices: Array) -> Array:
        if not (self.days or self.slots):
            return indices
        weeks, ranks = np.divmod(indices, len(slots := self._open))
        return weeks * 7 * self._per_day + slots[ranks]


def infer_frequency(times: Times, follows: Array, given: str | None) -> Frequency | None:
    """Find the grid of sorted times, or None if they have none. `follows` marks each row that continues a series.

    `given` is the value of `--frequency`. Times that do not lie on that grid are binned.
    """

    def gaps(values: Array) -> Array:
        return (differences := np.diff(values)[follows[1:]])[differences > 0]

    frequency = _parsed(given, times.are_dates) if given else _commonest(times, gaps(times.values), gaps)
    if frequency is None:
        return None
    if frequency.is_within_day and times.offsets is not None:
        absolute = replace(frequency, offset=int(times.offsets.min()))
        if _on_grid(gaps(absolute.positions(times)), 1e-6) >= _on_grid(gaps(frequency.positions(times)), 1e-6):
            frequency = absolute
    distances = gaps(frequency.positions(times))
    if given and _on_grid(distances, 0.1) * len(distances) < 0.99 * len(gaps(times.instants)):
        frequency = replace(frequency, binned=True)
    elif not given and _on_grid(distances, 0.25) < _MIN_ON_GRID:
        return None
    return _with_closed_times(frequency, times) if frequency._per_day and not given else frequency


def _on_grid(distances: Array, tolerance: float) -> float:
    """The share of the distances that are near a whole number of steps, and not near 0."""
    return float((np.abs(distances - np.maximum(distances.round(), 1)) <= tolerance).sum() / max(len(distances), 1))


def _parsed(text: str, are_dates: bool) -> Frequency:
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d{1,9})?)?\s*([a-z]*)\s*", text.lower())
    count, name = (float(match[1] or 1), match[2]) if match else (0.0, "")
    name = _ALIASES.get(name) or name.removesuffix("ly").removesuffix("s")
    if count and not are_dates and name == "step":
        return Frequency("number", count)
    if count and are_dates and name in _MONTHS and count.is_integer():
        return Frequency("month", count * _MONTHS[name])
    if count and are_dates and name in _UNITS and 1 <= count * _UNITS[name] <= 1e18:
        return Frequency("microsecond", count * _UNITS[name])
    expected = "such as 15min, hour, day, 2weeks, month, quarter or year" if are_dates else "a number, as the times are"
    raise OptionError(f"--frequency must be {expected}, not {text!r}")


def _commonest(times: Times, distances: Array, gaps: Callable[[Array], Array]) -> Frequency | None:
    """Take the usual distance between rows as the step."""
    if not len(distances):
        return None
    if not times.are_dates:
        step, share = _mode(distances)
        single = distances[np.abs(distances / (step if share > 0.5 else np.median(distances)) - 1) < 0.25]
        is_round = share > 0.9 or not len(single) or not (distances % 1).any()
        return Frequency("number", max(float(f"{step if is_round else single.mean():.9g}"), 1e-12))
    step, share = _mode(distances)
    if (
        share < 0.5
        and step not in _ROUND_STEPS
        and (nearest := np.abs(np.log(_ROUND_STEPS / np.median(distances)))).min() < 0.1
    ):  # clocks jitter
        step = float(_ROUND_STEPS[nearest.argmin()])
    if step < 0.9 * DAY or not len(days := gaps(times.values // DAY)):
        return Frequency("microsecond", step)
    step, share = _mode(days)
    if step >= 28:
        months, monthly_share = _mode(gaps(_months(times.values)))
        if share < 0.9 or (monthly_share == 1 and step % 7):
            return Frequency("month", months)
    return Frequency("microsecond", step * DAY)


def _mode(distances: Array) -> tuple[float, float]:
    """Return the commonest distance, or a frequent one that divides it, and the share of the distances that it has."""
    if (distances == distances[0]).all():
        return float(distances[0]), 1.0
    values, counts = np.unique(distances, return_counts=True)
    best = int(((3 * counts >= counts.max()) & (values[counts.argmax()] % values == 0)).argmax())
    return float(values[best]), float(counts[best] / len(distances))


def _with_closed_times(frequency: Frequency, times: Times) -> Frequency:
    """Leave out the weekdays and the times of day that have next to no rows, as business days and hours do."""
    local, per_day = replace(frequency, offset=None), frequency._per_day
    indices = np.unique(np.floor(local.positions(times) + 0.5).astype(np.int64))
    days = np.unique(indices // per_day)

    def kept(within: Array, size: int, cycles: float) -> tuple[int, ...]:
        counts = np.bincount(within, minlength=size)
        found = np.flatnonzero(counts > _CLOSED_SHARE * counts.max())
        is_closed = 7 * len(found) <= 6 * size and cycles >= 2 and counts[found].mean() >= _MIN_FILL * cycles
        return tuple(found.tolist()) if is_closed else ()

    weekdays, slots = kept(days % 7, 7, np.ptp(days) // 7 + 0.5), kept(indices % per_day, per_day, len(days) - 0.5)
    return replace(local, days=weekdays, slots=slots) if weekdays or slots else frequency


def _months(values: Array) -> Array:
    return values.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)


def _months_later(time: Array, counts: Array, to_start: bool) -> Array:
    """Move one time by some months. It keeps its day of the month, or stays the last day."""

    def start(months: Array) -> Array:
        return months.astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)

    month = _months(time)
    if to_start:
        return start(month + counts)
    last_days = start(month + counts + 1) - DAY + time % DAY
    is_last = start(month + 1) - time <= DAY
    return np.where(is_last, last_days, np.minimum(start(month + counts) + time - start(month), last_days))
