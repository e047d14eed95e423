"""Log-mel spectrograms: the energy in 40 frequency bands, every 10 ms."""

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
FRAMES_PER_SECOND = 100
FRAMES_PER_STEP = 4
"""Number of frames that the encoder stacks into one time step."""
LOOKAHEAD_STEPS = 3
"""How many time steps the convolutional encoder reads beyond the one that it describes."""

_FLOOR = 1e-8  # added to each band's power; above the quantisation noise of 16-bit samples
SILENCE = float(np.log(_FLOOR))
"""The log energy of every band in a silent frame."""

_MIN_HERTZ = 60.0
_MAX_RATE_FRACTION = 0.46  # top of the filter bank as a fraction of the sample rate; resamplers differ above it
_SAMPLE_FILES = 200
_FFT_BATCH = 2048


class AudioPreprocessor(MediaPreprocessor, tag="audio"):
    """Resamples a recording to `rate` and computes log-mel frames, with a 25 ms Hann window and a 10 ms hop."""

    rate: Literal[8000, 16_000]
    convolutional: bool = False
    """Whether the encoder is convolutional, which suits a target for every word, or a projection of the frames."""
    centring: Literal["none", "whole", "running"] = "none"
    """Which mean spectrum the convolutional encoder subtracts: that of the whole recording, or of a stream so far."""

    kind = "audio"
    channels = BANDS
    default_options: ClassVar = {"embedding": 128, "hidden": 96, "dropout": 0.15}
    default_schedule: ClassVar = {"batch_tokens": 1400, "updates": 1500, "epochs": (8, 100), "batch_items": 16}

    @classmethod
    def fit(cls, inputs: Sequence[Media]) -> Self:
        """Choose the sample rate: 16 kHz, which is enough for speech, unless most recordings are nearer to 8 kHz."""
        rates = []
        for recording in inputs[:: len(inputs) // _SAMPLE_FILES + 1]:
            with suppress(DataError):
                rates.append(rate_of(recording) or 16_000)
        return cls(8000 if rates and np.median(rates) < 12_000 else 16_000)

    def frames(self, input: Media) -> Array:
        stream = FrameStream(self.rate, self.delay)
        return np.concatenate([*(stream.feed(*piece) for piece in read_audio(input, self.rate)), stream.finish()])

    @property
    def delay(self) -> int:
        """The time steps by which the encoder's vectors lag behind the sound. A stream must wait for its look-ahead."""
        return LOOKAHEAD_STEPS if self.centring == "running" else 0

    @property
    def band_hertz(self) -> Array:
        """The centre frequency of each mel band."""
        low, high = np.log1p(np.array([_MIN_HERTZ, _MAX_RATE_FRACTION * self.rate]) / 700)
        return 700 * np.expm1(np.linspace(low, high, BANDS + 2)[1:-1])

    def encoder(self, features: MediaFeatures, size: int) -> MediaEncoder:
        from rnnkit.inputs.audio.encoder import ConvolutionalEncoder, ProjectionEncoder

        return (ConvolutionalEncoder if self.convolutional else ProjectionEncoder)(self, features, size)

    def step_labels(self, sequence: Array, count: int) -> Iterable[str]:
        return (f"{step * FRAMES_PER_STEP / FRAMES_PER_SECOND:.2f} s" for step in range(count))


class FrameStream:
    """Computes log-mel frames incrementally. The result does not depend on how the audio is cut into chunks."""

    def __init__(self, rate: int, delay: int = 0) -> None:
        self._rate, self._delay = rate, delay
        self._hop = rate // FRAMES_PER_SECOND
        self._window, self._filters = _window_and_filters(rate)
        self._pending = np.empty(0, np.float32)
        self._source_rate: int | None = None
        self._resampler: Any = None

    def feed(self, samples: Samples, rate: int) -> Array:
        """Add audio samples, and return the log-mel frames whose windows are now complete."""
        if self._source_rate is None and rate != self._rate:
            self._resampler = require("soxr", "audio").ResampleStream(rate, self._rate, 1)
        if self._source_rate not in (None, rate):
            raise DataError(
                f"the recording began at {self._source_rate:,} samples per second, and cannot go on at {rate:,}"
            )
        self._source_rate = rate
        return self._framed(samples if self._resampler is None else self._resampler.resample_chunk(samples))

    def finish(self) -> Array:
        """Return the remaining frames, padding their windows with silence, and then `delay` silent time steps."""
        silence = np.zeros(len(self._window) - 1 + self._delay * FRAMES_PER_STEP * self._hop, np.float32)
        if self._resampler is None:
            return self._framed(silence)
        return self._framed(np.concatenate([self._resampler.resample_chunk(silence[:0], last=True), silence]))

    def _framed(self, samples: Samples) -> Array:
        samples, width, bins = np.concatenate([self._pending, samples]), len(self._window), len(self._filters)
        count = max((len(samples) - width) // self._hop + 1, 0)
        self._pending = samples[count * self._hop :]
        strides = self._hop * samples.itemsize, samples.itemsize
        windows = np.ndarray((count, width), np.float32, samples, strides=strides)
        energies = np.empty((count, BANDS), np.float32)
        for first in range(0, count, _FFT_BATCH):
            part = windows[first : first + _FFT_BATCH]
            spectrum = np.fft.rfft((part - part.mean(1, keepdims=True)) * self._window, 2 * (bins - 1))
            energies[first : first + _FFT_BATCH] = (spectrum.real**2 + spectrum.imag**2) @ self._filters
        return np.log(energies + np.float32(_FLOOR))


@cache
def _window_and_filters(rate: int) -> tuple[Array, Array]:
    """Return the unit-energy Hann window and Kaldi's mel filter bank (frequencies, bands)."""
    kaldi = require("kaldi_native_fbank", "audio")
    framing, bands = kaldi.FrameExtractionOptions(), kaldi.MelBanksOptions()
    framing.samp_freq = rate
    bands.num_bins, bands.low_freq, bands.high_freq = BANDS, _MIN_HERTZ, _MAX_RATE_FRACTION * rate
    window = np.hanning(round(rate * framing.frame_length_ms / 1000))
    filters = kaldi.MelBanks(bands, framing, 1.0).get_matrix()
    return (window / np.linalg.norm(window)).astype(np.float32), np.ascontiguousarray(filters.T)
