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


@dataclass(frozen=True)
class Series(Framer):
    channels: int
    names: list[str] | None
    """Of the channels, if training had them. A series that names its own is then read by name."""
    stride: int
    """The frames that the encoder makes one step of."""

    kind = "series"
    unit = "step"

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
        return cls(channels, channel_names(usual[0]), stride)

    def frames(self, input: Media) -> Array:
        series = load_series(input)
        if not len(series):
            return np.zeros((0, self.channels), np.float32)
        if self.names and (names := channel_names(series)) and names != self.names:
            if lacking := [name for name in self.names if name not in names]:
                raise DataError(f"{show(input)}: expected the channel {show(lacking[0])}, found {show_all(names)}")
            series = series[:, [names.index(name) for name in self.names]]
        if series.shape[1] != self.channels:
            raise DataError(
                f"{show(input)}: expected a series of (steps, {self.channels} channel(s)), found {series.shape}"
            )
        return np.asarray(series, np.float32)

    def state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)
