"""The members that forecast beside the network, and how backtests set their weights and calibrate the intervals.

Members forecast scaled residuals, as (windows, horizon).
"""

from typing import NamedTuple

import numpy as np

from rnnkit.batch import Array
from rnnkit.tasks.forecast.features import WindowInputs
from rnnkit.tasks.forecast.scaling import STATISTICS

LEVELS = (0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975)
"""The quantiles that are forecast. Each pair around the median bounds an interval."""
MEDIAN = LEVELS.index(0.5)
MEMBERS = ("network", "ridge", "theta", "seasonal average", "seasonal naive")

_PRIORS = np.array([[0.1, 0.1, 0.74, 0.01, 0.05], [0.62, 0.12, 0.21, 0.04, 0.01]])
"""The members' weights before any backtest: with next to no training data, and with much."""
_HALFWAY_HORIZONS = 50.0  # the amount of training data, in horizons, at which the prior lies halfway between those
_PULL, _PULL_OF_ONE_BACKTEST = 0.12, 2.0  # towards the prior. It never vanishes, since all series share one period
_OVERFITTING, _OVERFITTED_HORIZONS = 0.6, 100.0  # with little data, the network's own intervals are so much too narrow
_MAX_TRUST = 0.5  # in the validation period, whose errors may be a quarter larger or smaller than the next one's
_CHANCE = 0.06  # shrinking moves a factor by no more than this share, unless backtests are few
_ADAPTATION, _USUAL_RATIO = 0.75, 0.62  # the ratio is that of a normal mean absolute error to half an 80% interval
_SMOOTHING_RATES = np.array([0.05, 0.1, 0.2, 0.3, 0.45, 0.65, 0.85, 1.0], np.float32)[:, None]
_TREND_SHARE = 0.55
_SEASONAL_DECAY = 0.7
_SMOOTHED_STEPS = 96
_MAX_RIDGE_LAGS = 720
_PENALTIES = 10.0 ** np.arange(0, 6.1, 0.5)


def theta(inputs: WindowInputs, horizon: int) -> Array:
    """The Theta method: exponential smoothing at the best of a few rates, plus about half of the linear trend."""
    residuals, observed = inputs.residuals, inputs.observed
    steps = np.arange(-residuals.shape[1], 0, dtype=np.float32)
    drift = _drift(residuals, observed, steps)
    values, masks = (each[:, -_SMOOTHED_STEPS:].T.copy() for each in ((residuals - drift * steps) * observed, observed))
    levels = np.zeros((len(values) + 1, len(_SMOOTHING_RATES), len(residuals)), np.float32)
    seen = masks.cumsum(axis=0)
    rates = np.maximum(_SMOOTHING_RATES, 1 / np.maximum(seen, 1)[:, None]) * masks[:, None]  # the first are averaged
    for step, value in enumerate(values):
        np.add(levels[step], (value - levels[step]) * rates[step], out=levels[step + 1])
    # A rate is judged by the mean of the next few values, or it would chase what fades well within a long horizon.
    span = max(min(horizon, residuals.shape[1] // 12, _SMOOTHED_STEPS // 4), 1)
    ahead = np.tri(len(values), k=span, dtype=np.float32) - np.tri(len(values), dtype=np.float32)
    counts = ahead @ masks
    errors = (levels[1:] - (ahead @ values / np.maximum(counts, 1))[:, None]) ** 2
    best = np.einsum("srw,sw->rw", errors, counts * (seen > 0)).argmin(axis=0)
    level = np.take_along_axis(levels[-1], best[None], axis=0).T
    return level + drift * np.arange(horizon, dtype=np.float32)


def _drift(residuals: Array, observed: Array, steps: Array) -> Array:
    """The slope to extrapolate, as (windows, 1): about half that of a fitted line, or all if the rest is just noise."""
    counts = np.maximum(observed.sum(axis=1, keepdims=True), 1)
    offsets = (steps - (observed @ steps)[:, None] / counts) * observed
    spread = np.vecdot(offsets, offsets)[:, None] + 2
    slope = np.vecdot(offsets, residuals)[:, None] / spread
    rest = residuals - residuals.sum(axis=1, keepdims=True) / counts * observed - slope * offsets
    squares = np.vecdot(rest, rest)[:, None] + 1e-9
    persistence = (np.vecdot(rest[:, 1:], rest[:, :-1])[:, None] / squares + 4 / counts).clip(0, 1)
    evidence = slope**2 * spread * counts / squares  # the square of its t statistic
    return slope * (_TREND_SHARE + (1 - _TREND_SHARE) * evidence / (evidence + 25) * (1 - persistence) ** 2)


def seasonal_average(inputs: WindowInputs, season: int, horizon: int) -> Array:
    """The exponentially weighted mean of the values that each place in the season has had."""
    residuals, observed = (each.reshape(len(each), -1, season) for each in (inputs.residuals, inputs.observed))
    weights = _SEASONAL_DECAY ** np.arange(residuals.shape[1], dtype=np.float32)[::-1].clip(0, 50)
    return (weights @ residuals / (weights @ observed + 1e-9))[:, np.arange(horizon) % season]


def ridge_size(context: int, season: int) -> int:
    """The number of `ridge_inputs`."""
    return min(context, _MAX_RIDGE_LAGS) + min(season, _MAX_RIDGE_LAGS) + 1


def ridge_inputs(inputs: WindowInputs) -> Array:
    """What the ridge regression reads: the latest residuals, the seasonal profile and a constant."""
    profile = inputs.summary[:, :-STATISTICS][:, :_MAX_RIDGE_LAGS]
    return np.concatenate([inputs.residuals[:, -_MAX_RIDGE_LAGS:], profile, np.ones_like(profile[:, :1])], axis=1)


def fit_ridge(features: Array, targets: Array, is_late: Array) -> Array:
    """Fit the weights (features, horizon). A fit on the early windows picks the penalty that suits the late ones.

    NaN marks a missing target. Windows with large targets count less, as they do in the absolute error.
    """
    present = ~np.isnan(targets)
    targets = np.where(present, targets, 0)
    shares = present.mean(axis=1, keepdims=True)
    sizes = np.abs(targets).sum(axis=1, keepdims=True) / np.maximum(present.sum(axis=1, keepdims=True), 1)
    roots = np.sqrt(shares**2 / (1 + sizes + np.abs(features).mean(axis=1, keepdims=True))).astype(np.float32)
    x, y = features * roots, targets * roots
    grams = [(part.T @ part).astype(float) for part in (x[~is_late], x[is_late])]
    products = [(x[rows].T @ y[rows]).astype(float) for rows in (~is_late, is_late)]
    values, vectors = np.linalg.eigh(grams[0])
    rotated, late = vectors.T @ products[0], x[is_late] @ vectors.astype(np.float32)

    def error(penalty: float) -> float:
        forecasts = late @ (rotated / (values.clip(0)[:, None] + penalty)).astype(np.float32)
        return float((np.abs(forecasts - y[is_late]) * present[is_late]).sum())

    penalty = min(_PENALTIES[::-1], key=error)
    return np.linalg.solve(grams[0] + grams[1] + penalty * np.eye(len(values)), products[0] + products[1]).astype(
        np.float32
    )


class Backtests(NamedTuple):
    """The steps of the validation forecasts that have a value, in scaled residuals."""

    actual: Array
    members: Array
    """(steps, members)."""
    spreads: Array
    """(steps, levels): how far each of the network's quantiles lies from its median."""
    weights: Array
    independent: float
    """How many forecasts that do not overlap the steps amount to."""


def best_weights(backtests: Backtests, horizons: float) -> list[float]:
    """Find the members' weights, given the amount of training data in horizons.

    They minimise the logarithm of the absolute error plus a multiple of their divergence from a prior. So a member that
    is far worse drops out, but a small difference, which the next period may well reverse, moves the weights little.
    """
    share = horizons / (horizons + _HALFWAY_HORIZONS)
    prior, pull = (
        np.array([1 - share, share]) @ _PRIORS,
        _PULL + _PULL_OF_ONE_BACKTEST / max(backtests.independent, 0.1) ** 1.5,
    )
    weights, errors = prior.copy(), backtests.members - backtests.actual[:, None]
    for step in range(1, 41):  # exponentiated gradient descent
        combined = errors @ weights
        gradient = (np.sign(combined) * backtests.weights) @ errors / (np.abs(combined) @ backtests.weights + 1e-12)
        gradient += pull * np.log(weights / prior)
        gradient -= gradient @ weights
        weights *= np.exp(-1.5 * gradient / (np.abs(gradient).max() + pull) / np.sqrt(step))
        weights /= weights.sum()
    return weights.tolist()


def calibrated_widths(backtests: Backtests, weights: list[float], horizons: float) -> list[float]:
    """Return the factor by which each of the network's intervals must widen to cover its share of the backtests.

    The factors are shrunk towards a prior that follows from the amount of training data, in horizons.
    """
    errors, widths = backtests.actual - backtests.members @ np.array(weights), []
    trust = _MAX_TRUST * backtests.independent / (backtests.independent + 0.5)
    prior = 1 + _OVERFITTING / (1 + horizons / _OVERFITTED_HORIZONS)
    chance = 1 + _CHANCE + 1 / max(backtests.independent, 0.1)
    for lower, level in enumerate(LEVELS[:MEDIAN]):
        bounds = np.where(errors < 0, backtests.spreads[:, lower], backtests.spreads[:, -1 - lower])
        needed = np.quantile(np.abs(errors) / np.maximum(np.abs(bounds), 1e-6), 1 - 2 * level) if len(errors) else 1
        needed = np.clip(needed, 0.05, 20)
        widths.append(float(needed * np.clip((prior / needed) ** (1 - trust), 1 / chance, chance)))
    return widths


def stretches(actual: Array, quantiles: Array) -> Array:
    """Return a factor for the intervals of each window, from how well those of the horizon before it did.

    `actual` is (windows, horizon) and `quantiles` is (windows, levels, horizon), both for that earlier horizon.
    """
    errors = actual - quantiles[:, MEDIAN]
    bounds = (
        np.where(errors < 0, quantiles[:, LEVELS.index(0.1)], quantiles[:, LEVELS.index(0.9)]) - quantiles[:, MEDIAN]
    )
    ratios = np.minimum(np.abs(errors) / np.where(bounds != 0, np.abs(bounds), np.nan), 3) / _USUAL_RATIO
    return 1 + _ADAPTATION * np.nansum(ratios - 1, axis=1) / ((~np.isnan(ratios)).sum(axis=1) + 8)
