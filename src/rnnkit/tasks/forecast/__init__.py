"""The task `forecast`: predicts the next values of time series with intervals, and finds anomalies in them."""

from dataclasses import dataclass
from typing import Any, Literal

from rnnkit import limits
from rnnkit.options import Decoding, Options, option

Combination = Literal["sum", "mean", "last"]


@dataclass(frozen=True)
class ForecastOptions(Options):
    """The training options of `forecast`."""

    horizon: int | None = option(
        None, "Network", "How many steps to forecast. Default: one season.", ge=1, le=limits.HORIZON
    )
    season: int | None = option(
        None, "Network", "The steps in a season, or 1 for none. Default: inferred.", ge=1, le=limits.SEASON
    )
    context: int | None = option(
        None, "Network", "How many past steps a forecast reads. Default: several seasons.", ge=1, le=limits.CONTEXT
    )
    known_column: str | list[str] | None = option(
        None, "Forecasting", "A column that is known in advance, such as a holiday or a price. May repeat."
    )
    frequency: str | None = option(
        None, "Forecasting", "The time between two steps, such as 15min, day or month. Default: inferred."
    )
    combine: Combination | None = option(None, "Forecasting", "How to combine a series' rows that fall in one step.")


@dataclass(frozen=True)
class ForecastDecoding(Decoding):
    """The prediction options of `forecast`."""

    future: Any = option(None, "Decoding", "A table with the known columns for the times to forecast.")
