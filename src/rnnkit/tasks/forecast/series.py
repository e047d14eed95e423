"""A time series on its grid, a window of it, and the layout of the table that it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rnnkit.batch import Array
from rnnkit.io.examples import Dataset, show
from rnnkit.io.frequency import Frequency
from rnnkit.io.times import Times
from rnnkit.tasks.forecast import Combination


@dataclass(frozen=True)
class Covariate:
    """A column beside the values, which is either known in advance or known only for the past."""

    name: str
    known: bool
    categories: tuple[str, ...] | None = None
    """The commonest values, unless the column holds numbers."""

    @property
    def width(self) -> int:
        """How many numbers stand for one cell."""
        return 1 if self.categories is None else len(self.categories)


@dataclass(frozen=True)
class Layout:
    """What training found out about its table, by which later tables are read."""

    frequency: Frequency
    covariates: tuple[Covariate, ...] = ()
    """Those that are known in advance come first."""
    ids: tuple[str, ...] = ()
    target: str | None = None
    """The name of the column of values, if there was just one."""
    date_order: str | None = None
    combine: Combination | None = None

    @property
    def known_width(self) -> int:
        return sum(each.width for each in self.covariates if each.known)

    @property
    def width(self) -> int:
        return sum(each.width for each in self.covariates)


@dataclass(eq=False, repr=False)
class Series:
    """The values of one series at consecutive steps of a grid, and the table's rows that they came from."""

    key: dict[str, Any]
    """The cells that tell it from the table's other series, by the names of their columns."""
    values: Array
    """NaN marks a missing value."""
    covariates: Array
    """(steps, `Layout.width`). It may go on past the last value, with the known columns of the future."""
    first: int
    """The index on the grid of its first step."""
    times: Times
    """The time of each row, in order."""
    steps: Array
    """The step that each row falls in."""
    readings: Array
    """The value of each row."""

    @property
    def id(self) -> Any:
        return next(iter(self.key.values())) if len(self.key) == 1 else "/".join(map(str, self.key.values()))

    @cached_property
    def present(self) -> Array:
        """The steps that have a value. There is at least one."""
        return np.flatnonzero(~np.isnan(self.values))

    @cached_property
    def first_negative(self) -> int:
        """The step of the first negative value, or else the number of steps."""
        step = int((negative := self.values < 0).argmax())
        return step if negative[step] else len(negative)

    def times_of(self, steps: Array, frequency: Frequency) -> Times:
        """Return the times of some ascending steps, counted from the last row before them."""
        row = max(int(self.steps.searchsorted(steps[0])) - 1, 0)
        return frequency.moved(self.times.take(slice(row, row + 1)), self.first + self.steps[row], self.first + steps)


@dataclass(eq=False, repr=False)
class Window:
    """A forecast to make: of the steps of a series from `origin` on, from those before it."""

    series: Series
    origin: int
    scale: float = 1.0
    """In a backtest, the denominator of MASE, or 0 if the history gives none."""

    def __len__(self) -> int:
        return self.origin

    def __repr__(self) -> str:
        return self.describe()

    def describe(self) -> str:
        series, (first, last) = self.series, self.series.times.take(np.array([0, -1])).listed()
        span = f"from {time_text(first)} to {time_text(last)}"
        return f"{show(series.id)}, {len(series.values):,} steps {span}"


@dataclass
class Collection(Dataset[Window]):
    """The series of a table, each as the window that starts at its end."""

    layout: Layout = field(kw_only=True)
    warnings: list[str] = field(default_factory=list)
    """The notes about guesses and changed values, which prediction prints too."""
    seasons: tuple[int, ...] = (1,)
    horizon: int = 1


@dataclass(slots=True)
class Forecast:
    """The result of `forecast` for one series."""

    id: Any
    """The series' id or, in a table with a column for each series, the column's name."""
    times: list[Any]
    """The time of each step: a `datetime`, or a number."""
    values: list[float]
    """The median for each time."""
    quantiles: dict[float, list[float]]
    """Maps each level, such as 0.9, to a value for each time."""


class Backtest(NamedTuple):
    """A forecast as arrays, in which form it is scored."""

    rows: Array
    """The quantiles, as (levels, horizon)."""
    members: Array
    """What each member of the ensemble forecast, as (members, horizon)."""


def time_text(time: Any) -> str:
    return str(time).removesuffix(" 00:00:00")


def with_none(values: Array) -> list[Any]:
    """List numbers, with None for a missing one."""
    return np.where(np.isnan(values), np.array(None), values).tolist()


def gathered(arrays: Sequence[Array], starts: Sequence[int], ends: Sequence[int], length: int) -> Array:
    """Stack `length` steps of each array from its start on. NaN stands for steps before 0, or from its end on."""
    result = np.full((len(arrays), length, *arrays[0].shape[1:]), np.nan)
    for row, array, start, end in zip(result, arrays, starts, ends, strict=True) if result.size else ():
        part = array[max(start, 0) : min(start + length, end)]
        row[max(-start, 0) :][: len(part)] = part
    return result
