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
_MOST_DRAWS = 5000


def confidence_interval(metric: str, values: ArrayLike, of_means: Callable[..., Floats]) -> dict[str, Any] | None:
    """The interval of `of_means(*means)` as the items of `values` (columns, items) are resampled; None for one item.

    The seed is fixed: the same predictions always get the same interval.
    """
    columns = np.asarray(values, dtype=np.float64)
    items = columns.shape[1]
    if items < 2:
        return None
    rng = np.random.default_rng(0)
    centre = columns.mean(axis=1)
    if items > _MOST_DRAWS:
        # With this many items the resampled means are as good as normal, and drawing them so takes no time.
        spread = np.atleast_2d(np.cov(columns)) / items
        means = rng.multivariate_normal(centre, spread, _RESAMPLES, check_valid="ignore").T
        means = means.clip(columns.min(axis=1, keepdims=True), columns.max(axis=1, keepdims=True))
    else:
        draws = rng.integers(items, size=(_RESAMPLES, items))
        means = np.stack([column[draws].mean(axis=1) for column in columns])
    low, high = np.quantile(of_means(*means), [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return {"metric": metric, "level": LEVEL, "low": float(low), "high": float(high)}
