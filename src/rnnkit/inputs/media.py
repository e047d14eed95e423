"""The table of preprocessors for audio, series, video and images, and the normalisation statistics they share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np
from msgspec.structs import replace

from rnnkit.batch import Array, Rows
from rnnkit.inputs.audio.features import AudioPreprocessor
from rnnkit.inputs.base import Features
from rnnkit.inputs.frames import FrameStore
from rnnkit.inputs.series.features import SeriesPreprocessor
from rnnkit.inputs.vision.features import ImagePreprocessor, VideoPreprocessor
from rnnkit.storage.schema import expect_array

if TYPE_CHECKING:
    from rnnkit.network.base import MediaEncoder

AnyMediaPreprocessor = AudioPreprocessor | SeriesPreprocessor | VideoPreprocessor | ImagePreprocessor
MEDIA_PREPROCESSORS: dict[str, type[AnyMediaPreprocessor]] = {
    each.kind: each for each in get_args(AnyMediaPreprocessor)
}

_VALUES_AT_ONCE = 4 << 20


def fit_media(kind: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> AnyMediaPreprocessor:
    """Create the preprocessor for these inputs, with those of its settings that the user's `options` have."""
    fitted = MEDIA_PREPROCESSORS[kind].fit(inputs)
    return replace(fitted, **{name: options[name] for name in fitted.settings if name in options})


class MediaFeatures(Features, tag="media"):
    """Per-channel mean and standard deviation of the training frames, with which the encoder normalises its input."""

    preprocessor: AnyMediaPreprocessor
    mean: Array
    deviation: Array
    """Standard deviation of each channel, or 1 for a constant channel."""
    gaps: bool
    """Whether the training data had missing values (NaN)."""

    @classmethod
    def fit(cls, preprocessor: Any, sequences: Sequence[Array]) -> Self:
        values = _stored(sequences).values
        rows = values.reshape(-1, values.shape[-1])
        parts = np.array_split(rows, rows.size // _VALUES_AT_ONCE + 1)
        counts = sum((~np.isnan(part)).sum(0) for part in parts)
        mean = sum(np.nansum(part, 0, np.float64) for part in parts) / np.maximum(counts, 1)
        deviation = np.sqrt(sum(np.nansum((part - mean) ** 2, 0) for part in parts) / np.maximum(counts, 1))
        deviation = np.where(deviation > 1e-7 * np.abs(mean) + 1e-30, deviation, 1)
        gaps = bool(np.any(counts < len(rows)))
        return cls(preprocessor, mean.astype(np.float32), deviation.astype(np.float32), gaps)

    def __post_init__(self) -> None:
        expect_array(self.mean, np.float32, self.preprocessor.channels, low=-np.inf, high=np.inf)
        expect_array(self.deviation, np.float32, self.preprocessor.channels, low=1e-38, high=np.inf)

    def encoder(self, size: int, linear_outputs: int = 1) -> MediaEncoder:
        return self.preprocessor.encoder(self, size)

    def encode(self, sequences: Sequence[Array]) -> Rows:
        return _stored(sequences)

    def graph_inputs(self, inputs: Rows) -> dict[str, Array]:
        return {"frames": inputs.padded(), "lengths": inputs.lengths}


def _stored(sequences: Sequence[Array]) -> FrameStore:
    return sequences if isinstance(sequences, FrameStore) else FrameStore.collect(sequences)
