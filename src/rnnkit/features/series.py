"""Numeric series as frames: (steps, channels), with NaN where a value is missing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rnnkit import limits
from rnnkit.data.arrays import channel_names
from rnnkit.data.examples import Media, show, show_all
from rnnkit.data.series import load_series
from rnnkit.errors import DataError
from rnnkit.features.batch import Array, State
from rnnkit.features.frames import Framer
from rnnkit.features.survey import survey

_USUAL_STEPS = 64
_RARE = 3  # so many of a channel's most extreme training values may be clipped
_FAR_FROM_ZERO = 2**15  # radii; beyond this, float32 resolves a channel's radius to under 9 bits
_ROUNDING = 1e-14  # float64 values whose relative difference is below this count as equal


@dataclass(frozen=True)
class Series(Framer):
    """Converts series to float32 so that neither an outlier nor a large offset hides the signal.

    A value within its channel's radius of the centre passes unchanged. One farther out is clipped to the channel's
    bound and compressed logarithmically, so that spikes which recur in training keep their order without dominating the
    channel's standard deviation. A channel that lies too far from zero for float32 has its centre subtracted.
    """

    channels: int
    names: list[str] | None
    """Of the channels, if training had them. A series that names its own is then read by name."""
    stride: int
    """The frames that the encoder makes one step of."""
    centres: list[float]
    radii: list[float]
    """A channel with a radius of 0 is never changed."""
    bounds: list[float]
    """The distance from the centre at which each channel is clipped."""

    kind = "series"
    unit = "step"

    def __post_init__(self) -> None:
        if not len(self.centres) == len(self.radii) == len(self.bounds) == self.channels:
            raise ValueError("a series needs a centre, a radius and a bound for each channel")

    @classmethod
    def fit(cls, inputs: Sequence[Media]) -> Self:
        sample = survey(inputs, load_series, 100)
        ((channels, _),) = Counter(series.shape[1] for series in sample).most_common(1)
        usual = [series for series in sample if series.shape[1] == channels]
        if channels > limits.SERIES_CHANNELS:
            raise DataError(
                f"expected series of (steps, up to {limits.SERIES_CHANNELS:,} channels), found {show(usual[0])}"
            )
        stride = max(int(np.median(list(map(len, usual)))) // _USUAL_STEPS, 1)
        names, zeros = channel_names(usual[0]), [0.0] * channels
        unchanged = cls(channels, names, stride, zeros, zeros, zeros)
        values = np.concatenate(survey(usual, unchanged._channels_in_order, len(usual)))
        ranges = [_range(channel, outliers=3 + len(usual) // 10) for channel in values.T]
        return cls(channels, names, stride, *map(list, zip(*ranges, strict=True)))

    def frames(self, input: Media) -> Array:
        series, centres, radii = self._channels_in_order(input), np.array(self.centres), np.array(self.radii)
        origins = np.where((radii > 0) & (np.abs(centres) / _FAR_FROM_ZERO > radii), centres, 0)
        frames = (series - origins).astype(np.float32)
        steps, channels = np.nonzero((radii > 0) & (np.abs(series - centres) > radii))
        offsets, radii = series[steps, channels] - centres[channels], radii[channels]
        distances = np.minimum(np.abs(offsets), np.array(self.bounds)[channels])
        compressed = radii * (1 + np.log(np.maximum(distances / radii, 1)))
        frames[steps, channels] = (centres - origins)[channels] + np.copysign(compressed, offsets)
        return frames

    def _channels_in_order(self, input: Media) -> Array:
        series = load_series(input)
        if not len(series):
            return np.zeros((0, self.channels))
        if self.names and (names := channel_names(series)) and names != self.names:
            if lacking := [name for name in self.names if name not in names]:
                raise DataError(f"{show(input)}: expected the channel {show(lacking[0])}, found {show_all(names)}")
            series = series[:, [names.index(name) for name in self.names]]
        if series.shape[1] != self.channels:
            raise DataError(
                f"{show(input)}: expected a series of (steps, {self.channels} channel(s)), found {series.shape}"
            )
        return np.asarray(series)

    def state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


def _range(values: Array, outliers: int) -> tuple[float, float, float]:
    """Returns a channel's centre, radius and bound. The last two are twice a distance that few values exceed.

    For the radius, each distinct value counts once. An error code such as -9999 is thus one of the `outliers` however
    often it occurs, and a channel that is mostly constant gets its radius from the other values.
    """
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    centre = float(distinct[len(distinct) // 2]) if len(distinct) else 0.0
    distances = np.sort(np.abs(distinct - centre))
    distances = distances[distances > _ROUNDING * abs(centre) + np.finfo(np.float32).tiny]
    if not len(distances):
        return centre, 0.0, 0.0
    usual = float(distances[-1 - min(outliers, len(distances) // 2)])
    recurring = float(np.sort(np.abs(values - centre))[:-_RARE].max(initial=usual))
    return centre, 2 * usual, 2 * recurring
