"""Percentile bootstrap intervals over items (Efron and Tibshirani 1993, chapter 13).

Every headline metric is a function of a few sums over the items, so a resample only has to add up numbers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

LEVEL = 0.95
_RESAMPLES = 1000
_MAX_RESAMPLED_ITEMS = 5000


def confidence_interval(metric: str, values: ArrayLike, of_means: Callable[..., Floats]) -> dict[str, Any] | None:
    """Return a 95% bootstrap interval for the metric `of_means(*row means)` of `values` (statistics, items).

    Return None for fewer than two items. The seed is fixed, so the same predictions always get the same interval.
    """
    statistics = np.asarray(values, dtype=np.float64)
    items = statistics.shape[1]
    if items < 2:
        return None
    rng = np.random.default_rng(0)
    centre = statistics.mean(axis=1)
    if items > _MAX_RESAMPLED_ITEMS:
        # With this many items the resampled means are nearly normal, and sampling that distribution is far faster.
        covariance = np.atleast_2d(np.cov(statistics)) / items
        means = rng.multivariate_normal(centre, covariance, _RESAMPLES, check_valid="ignore").T
        means = means.clip(statistics.min(axis=1, keepdims=True), statistics.max(axis=1, keepdims=True))
    else:
        draws = rng.integers(items, size=(_RESAMPLES, items))
        means = np.stack([statistic[draws].mean(axis=1) for statistic in statistics])
    low, high = np.quantile(of_means(*means), [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return {"metric": metric, "level": LEVEL, "low": float(low), "high": float(high)}
