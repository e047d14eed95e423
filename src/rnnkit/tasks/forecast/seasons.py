"""Finds the seasons of a collection of series: from the calendar, or from their autocorrelation."""

from collections.abc import Sequence

import numpy as np

from rnnkit import limits
from rnnkit.batch import Array
from rnnkit.io.frequency import Frequency

_SAMPLED_SERIES, _SAMPLED_STEPS = 200, 20_000
_MIN_CORRELATION = 0.1
_OVERRULING = 0.3  # by so much must the correlation at another lag exceed that at the calendar's season
_MAX_SEASONS_IN_LONG = 60


def find_seasons(series: Sequence[Array], frequency: Frequency, given: int | None) -> tuple[int, ...]:
    """Return the steps in the main season, which are 1 if there is none, and those in a longer one if there is one."""
    sample = [values[-_SAMPLED_STEPS:] for values in series[:: len(series) // _SAMPLED_SERIES + 1]]
    longest = float(np.quantile(list(map(len, series)), 0.9))
    lags = min(int(longest / 2.5), limits.SEASON) + 2
    calendar = [round(length) for name, length in frequency.cycles().items() if name != "hour" or length > 60]
    calendar = [length for length in calendar if length < min(longest, limits.SEASON + 1)]
    levels = _autocorrelation([_detrended(values) for values in sample], lags)
    if (season := given) is None:
        changes = _autocorrelation([np.diff(values) for values in sample], lags)
        pairs = sum(max(len(values) - lags / 2, 1) for values in sample)
        noise = max(1.2 * np.sqrt(2 * np.log(50 * lags) / pairs), _MIN_CORRELATION)  # what chance gives at some lag
        repeated = levels[: lags * 5 // 16]  # a random walk seems to have long cycles, but not eight in a row
        found = _first_peak(changes, noise) or _first_peak(repeated, max(2 * noise, 0.3), above_trough=0.4)
        season = calendar[0] if calendar else found or 1
        if found and found % season and season % found and season < lags:
            season = found if levels[found] > max(levels[season], levels[:found].min(), 0) + _OVERRULING else season
    if season == 1:
        return (1,)
    longer = [round(length / season) for length in calendar if length > 1.5 * season and season in calendar][:1]
    if not longer and (peak := _first_peak(levels[::season][:_MAX_SEASONS_IN_LONG], 0.3, above_trough=0.02)):
        longer = [peak]
    is_seen = longer and longer[0] <= _MAX_SEASONS_IN_LONG and 1.5 * longer[0] * season <= longest
    return (season, season * longer[0]) if is_seen else (season,)


def _detrended(values: Array) -> Array:
    steps = np.flatnonzero(~np.isnan(values))
    if len(steps) < 3:
        return values
    offsets = steps - steps.mean()
    return values - np.arange(len(values)) * (offsets @ (values[steps] - values[steps[0]]) / (offsets @ offsets))


def _autocorrelation(series: Sequence[Array], lags: int) -> Array:
    """The mean autocorrelation of the series at each lag, over the pairs of values that are present."""
    products, pairs = np.zeros(lags), np.zeros(lags)
    for values in series:
        if (present := ~np.isnan(values)).sum() < 4:
            continue
        centred = np.where(present, values - values[present].mean(), 0)
        if (deviation := centred[present].std()) > 1e-12 * np.abs(values[present]).max():
            clipped = (centred / deviation).clip(-4, 4)
            spectra = np.fft.rfft([clipped / clipped[present].std(), present], 1 << (len(values) + lags).bit_length())
            sums, counts = np.fft.irfft(np.abs(spectra) ** 2)[:, :lags]
            products, pairs = products + sums, pairs + counts
    return products / np.maximum(pairs, 1)


def _first_peak(correlations: Array, least: float, above_trough: float = 0.0) -> int | None:
    """Return the shortest lag with a peak that is nearly as high as any, if one is high enough to count."""
    inner, troughs = correlations[1:-1], np.minimum.accumulate(correlations)[1:-1]
    is_peak = (inner > correlations[:-2]) & (inner >= correlations[2:]) & (inner >= troughs + above_trough)
    if not len(peaks := np.flatnonzero(is_peak & (inner > least)) + 1):
        return None
    first = peaks[correlations[peaks] >= 0.7 * correlations[peaks].max()][0]
    nearby = peaks[(peaks >= first) & (peaks < 1.3 * first)]  # noise puts small peaks on the slope of a wide one
    return int(nearby[correlations[nearby].argmax()])
