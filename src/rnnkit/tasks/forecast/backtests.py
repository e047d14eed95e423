"""Chooses the windows of training and of backtests, so that no forecast is scored on values that it could see."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnkit.batch import Array, Batch, Rows, starts_of
from rnnkit.errors import DataError
from rnnkit.tasks.forecast.features import WindowFeatures, WindowInputs, actual_values
from rnnkit.tasks.forecast.scaling import POWER
from rnnkit.tasks.forecast.series import Collection, Series, Window

_VALID_FRACTION = 0.1
_MAX_VALID_WINDOWS, _MAX_VALID_STEPS = 2000, 60_000
_RECENCY = 0.7  # a uniform draw is raised to this power, which favours the later windows of a series
_SHORT_SHARE = 0.03  # of the windows, which have under two seasons of history, as a new series will
_LEVEL_POWER = 0.25
_MAX_TARGET = 50.0


def mase_scale(history: Array, season: int) -> float:
    """The mean absolute change over a season, or over one step in a series too short for that. 0 if there is none."""
    for lag in season, 1:
        changes = np.abs(history[lag:] - history[:-lag])
        if len(changes := changes[~np.isnan(changes)]):
            return float(changes.mean())
    return 0.0


def _backtests(series: Series, origins: range, season: int, horizon: int) -> list[Window]:
    """The windows at these origins that have a value to score and one to forecast from."""
    scale, present = mase_scale(series.values[: origins[0]], season), ~np.isnan(series.values)
    first = int(present.argmax())
    return [Window(series, at, scale) for at in origins if at > first and present[at : at + horizon].any()]


def split_by_time(data: Collection) -> tuple[list[Window], list[Window]]:
    """Hold out the end of each series. Returns a window at each cut, and backtests over what is held out."""
    horizon, lengths = data.horizon, np.array([each.origin for each in data.examples])
    held = np.minimum(np.maximum(horizon, (_VALID_FRACTION * lengths).round().astype(int)), lengths * 2 // 5)
    cuts = [Window(each.series, each.origin - count) for each, count in zip(data.examples, held.tolist(), strict=True)]
    most = min(max(_MAX_VALID_STEPS // horizon, 100), _MAX_VALID_WINDOWS)
    chosen = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(held))[:most]).tolist()
    spare = np.maximum(held - horizon, 0)
    stride = max(int(spare[chosen].sum()) // max(most - len(chosen), 1) + 1, horizon // 4) | 1  # odd, to vary the phase
    validation = []
    for at in chosen:
        origins = range(cuts[at].origin + int(spare[at]) % stride, cuts[at].origin + int(spare[at]) + 1, stride)
        validation += _backtests(cuts[at].series, origins, data.seasons[0], horizon)
    return cuts, validation


def later_backtests(data: Collection, ends: Mapping[str, int], season: int, horizon: int) -> list[Window]:
    """Forecast from every `horizon`-th step of what follows each series' end in training, which `ends` gives.

    A series that training lacked is forecast over its second half. One with no later values is forecast over its last
    `horizon` steps, which `data.changed` reports. `data.skipped` counts those that are too short.
    """
    windows, counts = [], Counter[str]()
    for series in (each.series for each in data.examples):
        length, is_alone = len(series.values), len(ends) == 1 == len(data.examples)
        end = next(iter(ends.values())) if is_alone else ends.get(str(series.id))
        start = 0 if end is None else end - series.first
        if start >= length:
            start = max(length - horizon, (length + 1) // 2)
            data.changed["series have no steps after the training data, so they are scored on steps trained on"] += 1
        elif start <= 0:
            start = length - max(length // 2 // horizon, 1) * horizon
        own = _backtests(series, range(start, length, horizon), season, horizon) if 0 < start < length else []
        counts.update(["too short to have both a history and a horizon"] * (not own))
        windows += own
    data.skipped += counts
    if not windows:
        raise DataError(
            f"{data.name}: no series has both a history to forecast from and later values to score; give a table that "
            "has the rows of training followed by the new ones"
        )
    return windows


def independent_count(windows: Sequence[Window], scored: Array, horizon: int) -> float:
    """How many whole horizons the backtests cover, where steps that several of them share count once."""
    steps = {
        (each.series, each.origin + step)
        for each, row in zip(windows, scored, strict=True)
        for step in row.nonzero()[0].tolist()
    }
    return len(steps) / horizon


def with_targets(inputs: WindowInputs, actual: Array) -> Batch:
    """Add the scaled values that follow each window, and their weights in the loss, which are 0 if they are missing."""
    scaling = inputs.scaling
    residuals = scaling.residuals(actual)
    # The power transform magnifies errors at low values. These weights undo a part of that.
    levels = np.where(scaling.is_positive, np.maximum(1 + POWER * scaling.baseline, 0.1) ** (_LEVEL_POWER / POWER), 1)
    weights = np.where(np.isnan(residuals), 0, levels / levels.mean(axis=1, keepdims=True))
    targets = {"residuals": np.nan_to_num(residuals).clip(-_MAX_TARGET, _MAX_TARGET), "weights": weights}
    return Batch(inputs, {name: Rows.singles(values.astype(np.float32)) for name, values in targets.items()})


class TrainingWindows(Batch):
    """All the windows that end before the `cuts`. Each epoch draws `count` of them, and encodes them as it goes."""

    def __init__(self, features: WindowFeatures, cuts: Sequence[Window], count: int) -> None:
        self._features, self.cuts, self.count = features, cuts, count
        ends = np.array([each.origin for each in cuts])
        self._starts = starts_of(ends + 1)
        self._firsts = np.array([np.isnan(each.series.values).argmin() for each in cuts]).clip(max=ends - 1)
        self._earliest = self._firsts + ((ends - self._firsts) // 2).clip(1, 2 * features.preprocessor.season + 1)
        self._spans = np.maximum(ends - self._earliest, 0)
        self._shares = np.sqrt(self._spans) + 1e-9  # a compromise between counting series and counting steps

    def drawn(self, count: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Draw windows, as numbers for `take`. Also returns how far along its series each lies, from 0 to 1."""
        series = random.choice(len(self._shares), count, p=self._shares / self._shares.sum())
        along = random.random(count) ** _RECENCY
        along = np.where(random.random(count) < _SHORT_SHARE, -random.random(count), along)
        offsets = np.where(
            along < 0, along * (self._earliest - self._firsts - 1)[series], along * self._spans[series]
        ).astype(int)
        return self._starts[series] + self._earliest[series] + offsets, along

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> Sequence[Array]:
        size = max(tokens // self._features.preprocessor.horizon, 1)
        count = max(self.count // size, 1)
        return list(self.drawn(count * size, random or np.random.default_rng(0))[0].reshape(count, size))

    def take(self, items: Array) -> Batch:
        owners = self._starts.searchsorted(items, "right") - 1
        cuts: list[Any] = [self.cuts[at] for at in owners.tolist()]
        windows = list(map(Window, (cut.series for cut in cuts), (items - self._starts[owners]).tolist(), strict=True))
        actual = actual_values(windows, self._features.preprocessor.horizon, [cut.origin for cut in cuts])
        return with_targets(self._features.encode(windows), actual)
