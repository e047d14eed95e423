"""Preprocessing of numeric series into (frames, channels), with NaN for a missing value."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from msgspec import Meta

from rnnkit import limits
from rnnkit.batch import Array
from rnnkit.errors import DataError
from rnnkit.inputs.frames import MediaPreprocessor, sample_inputs
from rnnkit.io.arrays import channel_names
from rnnkit.io.examples import Media, show, show_all
from rnnkit.io.formats import load_series
from rnnkit.storage.schema import expect

if TYPE_CHECKING:
    from rnnkit.inputs.media import MediaFeatures
    from rnnkit.network.base import MediaEncoder

_TARGET_STEPS = 64
_MAX_CLIPPED = 3  # this many of a channel's most extreme training values may be clipped
_FAR_FROM_ZERO = 2**15  # radii; beyond this, float32 resolves a channel's radius to under 9 bits
_ROUNDING = 1e-14  # float64 values whose relative difference is below this count as equal


class SeriesPreprocessor(MediaPreprocessor, tag="series"):
    """Converts a numeric series to float32 frames, compressing outliers and removing very large offsets.

    A value within its channel's radius of the centre passes unchanged. One farther out is clipped to the channel's
    bound and compressed logarithmically, so that spikes which recur in training keep their order without dominating the
    channel's standard deviation. A channel that lies too far from zero for float32 has its centre subtracted.
    """

    channels: Annotated[int, Meta(ge=1, le=limits.SERIES_CHANNELS)]
    names: list[str] | None
    """Channel names, if the training data had them. An input with named channels is then matched by name."""
    stride: Annotated[int, Meta(ge=1, le=limits.ARRAY_BYTES)]
    """Number of frames that the encoder merges into one time step."""
    centres: list[float]
    radii: list[float]
    """The distance from the centre at which each channel's compression starts, or 0 for no compression."""
    bounds: list[float]
    """The distance from the centre at which each channel is clipped."""
    history: bool = False
    """Whether each step is told how many came before it, and not its changes. That suits a number for each step."""

    kind = "series"
    unit = "step"
    default_options: ClassVar = {"embedding": 128, "hidden": 96, "dropout": 0.4}
    default_schedule: ClassVar = {"batch_tokens": 256, "updates": 1200, "epochs": (8, 150), "batch_items": 16}

    def __post_init__(self) -> None:
        lists = self.centres, self.radii, self.bounds, self.centres if self.names is None else self.names
        expect(set(map(len, lists)) == {self.channels}, "a centre, a radius, a bound and a name for each channel")

    @classmethod
    def fit(cls, inputs: Sequence[Media]) -> Self:
        sample = sample_inputs(inputs, load_series, 100)
        ((channels, _),) = Counter(series.shape[1] for series in sample).most_common(1)
        usual = [series for series in sample if series.shape[1] == channels]
        if channels > limits.SERIES_CHANNELS:
            raise DataError(
                f"expected series of (steps, up to {limits.SERIES_CHANNELS:,} channels), found {show(usual[0])}"
            )
        stride = max(int(np.median(list(map(len, usual)))) // _TARGET_STEPS, 1)
        names, zeros = channel_names(usual[0]), [0.0] * channels
        unchanged = cls(channels, names, stride, zeros, zeros, zeros)
        values = np.concatenate(sample_inputs(usual, unchanged._channels_in_order, len(usual)))
        ranges = [_channel_range(channel, outliers=3 + len(usual) // 10) for channel in values.T]
        centres, radii, bounds = map(list, zip(*ranges, strict=True))
        return cls(channels, names, stride, centres, radii, bounds)

    def reading(self) -> dict[str, Any]:
        return super().reading() | {"channels": self.names or [""] * self.channels}

    def frames(self, input: Media) -> Array:
        series, centres, radii = self._channels_in_order(input), np.array(self.centres), np.array(self.radii)
        origins = np.where((radii > 0) & (np.abs(centres) / _FAR_FROM_ZERO > radii), centres, 0)
        frames = (series - origins).astype(np.float32)
        rows, channels = np.nonzero((radii > 0) & (np.abs(series - centres) > radii))
        offsets, radii = series[rows, channels] - centres[channels], radii[channels]
        distances = np.minimum(np.abs(offsets), np.array(self.bounds)[channels])
        compressed = radii * (1 + np.log(np.maximum(distances / radii, 1)))
        frames[rows, channels] = (centres - origins)[channels] + np.copysign(compressed, offsets)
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

    def encoder(self, features: MediaFeatures, size: int) -> MediaEncoder:
        from rnnkit.inputs.series.encoder import SeriesEncoder

        return SeriesEncoder(self, features, size)

    def step_labels(self, sequence: Array, count: int) -> Iterable[str]:
        return map(str, range(0, count * self.stride, self.stride))


def _channel_range(values: Array, outliers: int) -> tuple[float, float, float]:
    """Return a channel's centre, and the distances from it at which compression (radius) and clipping start.

    Each is twice a distance that few values exceed. For the radius, each distinct value counts once, so an error code
    such as -9999 is one of the `outliers` however often it occurs, and a mostly constant channel still gets a radius.
    """
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    centre = float(distinct[len(distinct) // 2]) if len(distinct) else 0.0
    distances = np.sort(np.abs(distinct - centre))
    distances = distances[distances > _ROUNDING * abs(centre) + np.finfo(np.float32).tiny]
    if not len(distances):
        return centre, 0.0, 0.0
    usual = float(distances[-1 - min(outliers, len(distances) // 2)])
    recurring = float(np.sort(np.abs(values - centre))[:-_MAX_CLIPPED].max(initial=usual))
    return centre, 2 * usual, 2 * recurring
