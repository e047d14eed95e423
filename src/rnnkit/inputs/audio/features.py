"""Sound as log-mel frames: the energy in 40 bands, every 10 ms."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import DataError, require
from rnnkit.inputs.frames import MediaPreprocessor
from rnnkit.io.audio import Samples, rate_of, read_audio
from rnnkit.io.examples import Media

if TYPE_CHECKING:
    from rnnkit.inputs.media import MediaFeatures
    from rnnkit.network.base import MediaEncoder

BANDS = 40
FRAMES_A_SECOND = 100
FRAMES_A_STEP = 4
"""The encoder joins so many frames into one step of the recurrent stack."""

_FLOOR = 1e-8  # the power of a band, above the rounding noise of 16-bit samples
SILENCE = float(np.log(_FLOOR))
"""Each band of a frame without sound."""

_LOWEST, _HIGHEST = 60.0, 0.46  # hertz; and a share of the rate, above which resamplers differ
_FILES_TO_ASK = 200
_FRAMES_AT_ONCE = 2048


class AudioPreprocessor(MediaPreprocessor, tag="audio"):
    """Frame t is a Hann window over the 25 ms from t x 10 ms on. Every recording is first brought to `rate`."""

    rate: Literal[8000, 16_000]

    kind = "audio"
    channels = BANDS
    default_options: ClassVar = {"embedding": 128, "hidden": 96, "dropout": 0.15}
    default_schedule: ClassVar = {"batch_tokens": 1400, "updates": 1500, "epochs": (8, 100), "batch_items": 16}

    @classmethod
    def fit(cls, inputs: Sequence[Media]) -> Self:
        """16 kHz, which holds what matters of speech, unless most recordings are nearer to 8."""
        rates = []
        for recording in inputs[:: len(inputs) // _FILES_TO_ASK + 1]:
            with suppress(DataError):
                rates.append(rate_of(recording) or 16_000)
        return cls(8000 if rates and np.median(rates) < 12_000 else 16_000)

    def frames(self, input: Media) -> Array:
        stream = FrameStream(self.rate)
        return np.concatenate([*(stream.feed(*piece) for piece in read_audio(input, self.rate)), stream.finish()])

    def bands_below(self, hertz: float) -> int:
        """How many bands have their centre below this frequency."""
        low, high, limit = np.log1p(np.array([_LOWEST, _HIGHEST * self.rate, hertz]) / 700)  # on the mel scale
        return int((np.linspace(low, high, BANDS + 2)[1:-1] < limit).sum())

    def encoder(self, features: MediaFeatures, size: int) -> MediaEncoder:
        from rnnkit.inputs.audio.encoder import AudioEncoder

        return AudioEncoder(self, features, size)

    def step_labels(self, sequence: Array, count: int) -> Iterable[str]:
        return (f"{step * FRAMES_A_STEP / FRAMES_A_SECOND:.2f} s" for step in range(count))


class FrameStream:
    """The frames of a recording that arrives in pieces. Where it is cut makes no difference."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._hop = rate // FRAMES_A_SECOND
        self._window, self._filters = _analysis(rate)
        self._waiting = np.empty(0, np.float32)
        self._incoming: int | None = None
        self._resampler: Any = None

    def feed(self, samples: Samples, rate: int) -> Array:
        """The frames that these samples complete."""
        if self._incoming is None and rate != self._rate:
            self._resampler = require("soxr", "audio").ResampleStream(rate, self._rate, 1)
        if self._incoming not in (None, rate):
            raise DataError(f"the recording began at {self._incoming:,} samples a second, and cannot go on at {rate:,}")
        self._incoming = rate
        return self._framed(samples if self._resampler is None else self._resampler.resample_chunk(samples))

    def finish(self) -> Array:
        """The last frames, whose windows end in silence."""
        silence = np.zeros(len(self._window) - 1, np.float32)
        if self._resampler is None:
            return self._framed(silence)
        return self._framed(np.concatenate([self._resampler.resample_chunk(silence[:0], last=True), silence]))

    def _framed(self, samples: Samples) -> Array:
        samples, width, bins = np.concatenate([self._waiting, samples]), len(self._window), len(self._filters)
        count = max((len(samples) - width) // self._hop + 1, 0)
        self._waiting = samples[count * self._hop :]
        windows = np.ndarray(
            (count, width), np.float32, samples, strides=(self._hop * samples.itemsize, samples.itemsize)
        )
        energies = np.empty((count, BANDS), np.float32)
        for first in range(0, count, _FRAMES_AT_ONCE):
            part = windows[first : first + _FRAMES_AT_ONCE]
            spectrum = np.fft.rfft((part - part.mean(1, keepdims=True)) * self._window, 2 * (bins - 1))
            energies[first : first + _FRAMES_AT_ONCE] = (spectrum.real**2 + spectrum.imag**2) @ self._filters
        return np.log(energies + np.float32(_FLOOR))


@cache
def _analysis(rate: int) -> tuple[Array, Array]:
    """The window, of unit energy, and Kaldi's triangular filters (frequencies, bands)."""
    kaldi = require("kaldi_native_fbank", "audio")
    framing, bands = kaldi.FrameExtractionOptions(), kaldi.MelBanksOptions()
    framing.samp_freq = rate
    bands.num_bins, bands.low_freq, bands.high_freq = BANDS, _LOWEST, _HIGHEST * rate
    window = np.hanning(round(rate * framing.frame_length_ms / 1000))
    filters = kaldi.MelBanks(bands, framing, 1.0).get_matrix()
    return (window / np.linalg.norm(window)).astype(np.float32), np.ascontiguousarray(filters.T)
