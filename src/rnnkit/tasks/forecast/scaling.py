"""Scales windows so that one model suits every series. Only the values before a window's origin set its scale.

A window's values go through a power transform if its series was never negative. A baseline is then taken away: the
level of the last season, plus the average seasonal profile. What is left is measured in units of the usual change from
one season to the next. Every member of the ensemble forecasts these residuals, so 0 is already a fair forecast.
"""

from typing import NamedTuple

import numpy as np

from rnnkit.batch import Array

STATISTICS = 8
POWER = 0.25
_OFFSET = 0.05  # as a share of the mean; it is added before the power, so that zeros are no special case
_PROFILE_DECAY = 0.8
_UNKNOWN_SCALE = 0.1  # of a window with fewer than two values, as a share of its size
_MAX_RESIDUAL = 30.0


class Scaling(NamedTuple):
    """How each window of a batch was scaled. An array has a row per window, and one column or one per future step."""

    mean: Array
    size: Array
    """The mean distance of the values from 0, or from their mean if the series has been negative."""
    is_positive: Array
    """Whether the series was never negative."""
    baseline: Array
    scale: Array
    """0 for a window whose values are all the same, or that has none."""

    def residuals(self, future: Array) -> Array:
        """Scale the values (windows, horizon) that follow the windows."""
        return (_transformed(future, self) - self.baseline) / np.where(self.scale > 0, self.scale, np.nan)

    def values(self, residuals: Array) -> Array:
        """Undo `residuals`, for an array of (windows, any, horizon)."""
        mean, size, is_positive, baseline, scale = (each[:, None] for each in self)
        changes = baseline + scale * residuals
        if is_positive.any():
            roots = np.maximum(POWER * changes, np.float32(-1 + 1e-6)).astype(np.float32)
            changes = np.where(is_positive, np.expm1(np.log1p(roots) / POWER) * (1 + _OFFSET), changes)
        return np.maximum(mean + size * changes, np.where(is_positive, 0, -np.inf))


class Scaled(NamedTuple):
    """Scaled windows, as float32."""

    residuals: Array
    """(windows, context), with 0 for a missing value."""
    observed: Array
    """1 where a value is present, and otherwise 0."""
    summary: Array
    """(windows, season + STATISTICS): the shape of the seasonal profile, and then numbers about the scale."""
    scaling: Scaling


def scaled(past: Array, is_positive: Array, season: int, horizon: int, is_long: bool) -> Scaled:
    """Scale windows of (windows, context) values, whose length is a whole number of seasons.

    The profile favours recent seasons unless `is_long`, which says that a longer season spans several of them.
    """
    present = ~np.isnan(past)
    observed, counts = present.astype(np.float32), present.sum(axis=1, keepdims=True)
    last = np.take_along_axis(past, past.shape[1] - 1 - present[:, ::-1].argmax(axis=1)[:, None], axis=1)
    last = np.nan_to_num(last)
    mean = last + np.where(present, past - last, 0).sum(axis=1, keepdims=True) / np.maximum(counts, 1)
    past, is_positive = np.where(present, past, mean), is_positive[:, None]
    size = mean
    if not is_positive.all():
        spread = np.abs(past - mean).sum(axis=1, keepdims=True) / np.maximum(counts, 1)
        size = np.where(is_positive, mean, np.where(counts > 1, spread, np.abs(mean)))
    values = _transformed(past, Scaling(mean, size, is_positive, mean, mean))

    changes, pairs = _changes(values, observed, 1)
    steps, is_constant = changes.sum(axis=1, keepdims=True), ~values.any(axis=1, keepdims=True) & (counts != 1)
    unknown = np.where(is_constant, 0, np.float32(_UNKNOWN_SCALE))
    scale = step_scale = np.where(steps > 0, steps / np.maximum(pairs.sum(axis=1, keepdims=True), 1), unknown)
    if season > 1:  # the change from step to step counts as one pair, which matters only in a short series
        changes, pairs = _changes(values, observed, season)
        scale = (changes.sum(axis=1, keepdims=True) + scale) / (pairs.sum(axis=1, keepdims=True) + 1)

    seasons, mask = (each.reshape(len(past), -1, season) for each in (values, observed))
    profile = _profile(seasons, mask, 1.0 if is_long else _PROFILE_DECAY)
    adjusted = (seasons - profile[:, None]) * mask
    level = _level(adjusted, mask)
    divisor = np.where(scale > 0, scale, 1)
    residuals = (adjusted.reshape(values.shape) - level) * observed / divisor
    amplitude = profile.std(axis=1, keepdims=True)
    sizes = np.log(divisor + 1e-4) / 2, np.log1p(amplitude / divisor) / 2, level / 2, step_scale / divisor - 1
    about = *sizes, _volatility(changes / divisor, pairs, season)
    summary = np.concatenate([profile / (amplitude + divisor), *about], axis=1).clip(-8, 8)
    scaling = Scaling(mean, size, is_positive, level + profile[:, np.arange(horizon) % season], scale)
    return Scaled(residuals.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL), observed, summary, scaling)


def _transformed(values: Array, scaling: Scaling) -> Array:
    """Apply the Box-Cox transform, or none. Either way the mean goes to 0, so that float32 loses no precision."""
    changes = (values - scaling.mean) / np.where(scaling.size > 0, scaling.size, 1)
    changes = changes.clip(-1e30, 1e30).astype(np.float32)
    if not scaling.is_positive.any():
        return changes
    powers = np.expm1(POWER * np.log1p(np.maximum(changes / (1 + _OFFSET), -0.999))) / POWER
    return powers if scaling.is_positive.all() else np.where(scaling.is_positive, powers, changes)


def _changes(values: Array, observed: Array, lag: int) -> tuple[Array, Array]:
    """Return the absolute changes over `lag` steps, and 1 where both values are present. Both are 0 elsewhere."""
    both = observed[:, lag:] * observed[:, :-lag]
    return np.abs(values[:, lag:] - values[:, :-lag]) * both, both


def _volatility(changes: Array, pairs: Array, season: int) -> Array:
    """How large the scaled changes typically were, over the latest few seasons and over all. Outliers count little."""
    spans = np.array([0.5, 1.5, 4, np.inf], np.float32) * max(season, 3)
    weights = np.exp(np.maximum(np.arange(1 - changes.shape[1], 1, dtype=np.float32)[:, None] / spans, -20))
    return 4 * np.log((np.sqrt(changes) @ weights + 0.5) / (pairs @ weights + 0.5)) + 0.5


def _profile(seasons: Array, mask: Array, decay: float) -> Array:
    """Average the seasons (windows, seasons, steps) around their own levels, without the trend that runs through them.

    A profile that is little more than the noise of its average is shrunk towards 0.
    """
    count, length = seasons.shape[1:]
    if length == 1:
        return np.zeros((len(seasons), 1), np.float32)
    ones = np.ones(length, np.float32)
    filled = mask @ ones
    levels = _ratio(seasons @ ones, filled)
    weights = (filled / length) ** 4 * np.float32(decay) ** np.arange(count, dtype=np.float32)[::-1].clip(0, 100)
    pairs = np.minimum(weights[:, 1:], weights[:, :-1] / decay)
    slope = _ratio(np.vecdot(np.diff(levels), pairs), pairs.sum(axis=1) + 1e-3)[:, None] / length
    deviations, weights = (seasons - levels[..., None]) * mask, weights[:, None]
    totals = (weights @ mask)[:, 0]
    profile = _ratio((weights @ deviations)[:, 0], totals)
    variance = _ratio((weights @ deviations**2)[:, 0], totals) - profile**2
    effective = _ratio(weights.sum(axis=2) ** 2, (weights**2).sum(axis=2))
    profile -= slope * (np.arange(length, dtype=np.float32) - (length - 1) / 2)
    noise = variance.mean(axis=1, keepdims=True) / np.maximum(effective - 1, 0.25)
    return profile * (1 - _ratio(noise, (profile**2).mean(axis=1, keepdims=True))).clip(0, 1)


def _level(seasons: Array, mask: Array) -> Array:
    """The mean of the latest season that has values, as (windows, 1). The one before it counts a hundredth as much."""
    ones = np.ones(seasons.shape[2], np.float32)
    sums, counts = (seasons @ ones)[:, ::-1], (mask @ ones)[:, ::-1]
    ages = np.arange(counts.shape[1]) - (counts > 0).argmax(axis=1)[:, None]
    weights = np.float32(0.01) ** ages.clip(0, 9).astype(np.float32)
    return _ratio(np.vecdot(sums, weights), np.vecdot(counts, weights))[:, None]


def _ratio(dividend: Array, divisor: Array) -> Array:
    return dividend / np.maximum(divisor, np.float32(1e-20))
