"""The metrics of backtests."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rnnkit.batch import Array
from rnnkit.tasks.base import Scores
from rnnkit.tasks.forecast.ensemble import LEVELS, MEDIAN, MEMBERS
from rnnkit.tasks.forecast.features import actual_values
from rnnkit.tasks.forecast.series import Window


class Scoring:
    """Scores forecasts (windows, horizon) of some windows. A metric is averaged within each series, then over them."""

    def __init__(self, windows: Sequence[Window], horizon: int) -> None:
        self._windows = windows
        self.actual = actual_values(windows, horizon)
        numbers: dict[Any, int] = {}
        self._owners = np.array([numbers.setdefault(each.series, len(numbers)) for each in windows])

    @cached_property
    def scales(self) -> Array:
        """The denominator of each window's MASE. NaN leaves out a constant history, unless all are constant."""
        scales = np.array([each.scale for each in self._windows])[:, None]
        return np.where(scales > 0, scales, np.nan if scales.any() else 1.0)

    def mean(self, values: Array) -> float:
        present = ~np.isnan(values)
        counts = np.bincount(self._owners, present.sum(axis=1))
        sums = np.bincount(self._owners, np.where(present, values, 0).sum(axis=1))
        return float((sums[counts > 0] / counts[counts > 0]).mean()) if counts.any() else 0.0

    def scaled_errors(self, forecasts: Array) -> Array:
        return np.abs(forecasts - self.actual) / self.scales

    def errors(self, forecasts: Array) -> dict[str, float]:
        """MASE, and sMAPE in percent. Both are defined as in the M4 competition."""
        sizes = np.abs(forecasts) + np.abs(self.actual)
        relative = np.abs(forecasts - self.actual) / np.where(sizes > 0, sizes, 1)
        return {"mase": self.mean(self.scaled_errors(forecasts)), "smape": 200 * self.mean(relative)}

    def covered(self, quantiles: Array, lower: float) -> Array:
        """1 where the true value lies between the quantile `lower` and its opposite, and 0 where it does not."""
        low, high = quantiles[:, LEVELS.index(lower)], quantiles[:, -1 - LEVELS.index(lower)]
        return np.where(np.isnan(self.actual), np.nan, (low <= self.actual) & (self.actual <= high))

    def scores(self, quantiles: Array, members: Array, weights: Sequence[float]) -> Scores:
        """All metrics of the quantiles (windows, levels, horizon), and the main ones of each member's forecasts."""
        forecasts, rows = quantiles[:, MEDIAN], {}
        for at, name in enumerate(MEMBERS):
            rows[name] = {"weight": weights[at], **self.errors(members[:, at])}
        return {
            **self.errors(forecasts),
            **{f"seasonal_naive_{name}": rows["seasonal naive"][name] for name in ("mase", "smape")},
            "mae": self.mean(np.abs(forecasts - self.actual)),
            "rmse": self.mean((forecasts - self.actual) ** 2) ** 0.5,
            "coverage_80": self.mean(self.covered(quantiles, 0.1)),
            "coverage_95": self.mean(self.covered(quantiles, 0.025)),
            "series": int(self._owners.max()) + 1,
            "forecasts": len(forecasts),
            "members": rows,
        }
