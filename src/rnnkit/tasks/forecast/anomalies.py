"""Scores each value by how far it lies from what was forecast from its past, and finds the spans that stand out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from typing import Any

import numpy as np

from rnnkit.batch import Array
from rnnkit.tasks.forecast.ensemble import LEVELS, MEDIAN
from rnnkit.tasks.forecast.features import Windowing
from rnnkit.tasks.forecast.series import Series, Window, with_none

THRESHOLD = 4.0
"""A score above this stands out. For one value with normal errors, that is five standard deviations."""

_SUSTAINED_GAIN, _SUSTAINED_CAP = 2.0, 5.0  # the cap keeps one spike from lifting the rows after it over the threshold
_MEMORY = np.exp(-np.arange(256) / 32)  # the weight of each earlier row in a sustained error
_UNUSUAL = 1.5  # a span starts and ends with a row whose own distance is above this
_WIDTH_PER_ERROR = 1.6  # half of an 80% interval, in mean absolute errors of a normal distribution
_MAX_SCORE = 1000.0
_WINDOWS_AT_ONCE = 2048
_KEPT = [LEVELS.index(0.1), MEDIAN, LEVELS.index(0.9)]


@dataclass(slots=True)
class Span:
    """Consecutive times that stand out, from `start` to `end` inclusive, and the highest score among them."""

    start: Any
    end: Any
    score: float


@dataclass(slots=True)
class Anomalies:
    """The result of `Model.anomalies` for one series. The lists have an entry for each row, in order of time."""

    id: Any
    times: list[Any]
    scores: list[float]
    spans: list[Span]
    values: list[float | None]
    expected: list[float | None]
    """The median of the forecast that each value was compared with."""


def find_anomalies(
    collection: Sequence[Series], sizes: Windowing, forecast: Callable[[Sequence[Window]], Array]
) -> list[Anomalies]:
    """Score every series. `forecast` gives the quantiles of some windows, as (windows, levels, horizon)."""
    origins = [_origins(len(series.values), sizes) for series in collection]
    windows = (Window(series, at) for series, own in zip(collection, origins, strict=True) for at in own.tolist())
    parts = chain.from_iterable(forecast(part)[:, _KEPT] for part in batched(windows, _WINDOWS_AT_ONCE, strict=False))
    results = []
    for series, own in zip(collection, origins, strict=True):
        bands = np.full((len(_KEPT), len(series.values) + sizes.horizon), np.nan)
        for origin in own.tolist():
            bands[:, origin : origin + sizes.horizon] = next(parts)
        low, expected, high = bands[:, series.steps]
        distances = _distances(series.readings, expected, (high - low) / 2)
        scores, times = _scores(distances), series.times.listed()
        lists = with_none(series.readings), with_none(expected)
        results.append(Anomalies(series.id, times, scores.tolist(), _spans(scores, distances, times), *lists))
    return results


def _origins(length: int, sizes: Windowing) -> Array:
    """The steps to forecast from. They are counted from the start, so that later rows move none of them."""
    first = max(2 * sizes.season, 8)
    early = first * 2 ** np.arange((sizes.horizon // first).bit_length() + 1)  # none looks farther ahead than back
    origins = np.union1d(early, np.arange(early[-1], length, sizes.horizon))
    return origins[origins < length]


def _distances(values: Array, expected: Array, half_widths: Array) -> Array:
    """Measure each error in half widths of the 80% interval. NaN marks a row without a value or a forecast.

    An anomaly widens the intervals that follow it, and would so hide its own continuation. The unit is therefore the
    geometric mean of the interval and of what all the earlier errors suggest.
    """

    def before(amounts: Array) -> Array:
        return np.concatenate([[0], np.nan_to_num(amounts[:-1]).cumsum()])

    errors = np.abs(values - expected)
    capped = np.where(half_widths > 0, np.minimum(errors, 10 * half_widths), errors)
    usual = (_WIDTH_PER_ERROR * before(capped) + 8 * half_widths) / (before(~np.isnan(errors)) + 8)
    units = np.maximum(np.sqrt(half_widths * usual), usual / 3)
    # Where most values are 0, so is the interval. A value of the usual size is no anomaly there.
    zeros, others = before(values == 0), before(np.abs(values) > 0)
    sizes = before(np.abs(values)) / np.maximum(others, 1) * (zeros / np.maximum(zeros + others, 1)) ** 2
    return np.minimum(errors / np.maximum(np.maximum(units, sizes), 1e-9 * np.abs(expected) + 1e-30), _MAX_SCORE)


def _scores(distances: Array) -> Array:
    """Give each row its own distance or, if that is more, a multiple of the root mean square of the latest ones."""
    squares = np.minimum(np.nan_to_num(distances), _SUSTAINED_CAP) ** 2
    sustained = np.sqrt(np.convolve(squares, _MEMORY / _MEMORY.sum())[: len(squares)])
    return np.nan_to_num(np.maximum(distances, _SUSTAINED_GAIN * sustained))


def _spans(scores: Array, distances: Array, times: list[Any]) -> list[Span]:
    """List each run of rows that score above the threshold or are unusual themselves, if it has a row that is both."""
    rows = np.flatnonzero(~np.isnan(distances))
    is_high, is_unusual = scores[rows] > THRESHOLD, distances[rows] > _UNUSUAL
    spans = []
    for start, end in (
        np.flatnonzero(np.diff(is_high | is_unusual, prepend=False, append=False)).reshape(-1, 2).tolist()
    ):
        if (is_high[start:end] & is_unusual[start:end]).any():
            own = rows[start:end][is_unusual[start:end]]
            spans.append(Span(times[own[0]], times[own[-1]], float(scores[own].max())))
    return spans
