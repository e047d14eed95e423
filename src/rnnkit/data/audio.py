"""Recordings, from a file that libsndfile reads or from an array, as one channel of samples between -1 and 1."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnkit import limits
from rnnkit.data.examples import Media
from rnnkit.errors import DataError, require

Samples = NDArray[np.float32]

_LOUDEST = 1000  # floats may overshoot 1, but these are integers that were never scaled
_VALUES_AT_ONCE = 1 << 23
_RAW = {"format": "RAW", "subtype": "PCM_16", "endian": "LITTLE", "channels": 1}
_WRONG_SIZE = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_HEADER_BYTES = 100  # some programs count them as sound
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe declares this much or more
_IN_MEMORY = "audio in memory"


def rate_of(recording: Media) -> int | None:
    """Samples a second. A bare array has no rate of its own."""
    if isinstance(recording, Path):
        with _opened(recording) as file:
            return checked_rate(file.samplerate, str(recording))
    return checked_rate(recording[1]) if isinstance(recording, tuple) else None


def read_audio(recording: Media, usual_rate: int) -> Iterable[tuple[Samples, int]]:
    """A recording in pieces, each with its rate, which for a bare array is the usual one."""
    if isinstance(recording, Path):
        return stream_audio(recording)
    return [(mono(recording[0] if isinstance(recording, tuple) else recording), rate_of(recording) or usual_rate)]


def stream_audio(source: Path | int, raw_rate: int | None = None) -> Iterator[tuple[Samples, int]]:
    """A file in long pieces, or a pipe in short ones. A number is the descriptor of standard input.

    With `raw_rate`, the sound is one channel of 16-bit samples without a header.
    """
    name, count = _name(source), 0
    raw = {} if raw_rate is None else {"samplerate": checked_rate(raw_rate, name), **_RAW}
    with _opened(source, **raw) as file:
        rate = checked_rate(file.samplerate, name)
        if file.seekable():
            _check_length(file, name)
        size = _VALUES_AT_ONCE // file.channels if file.seekable() else rate // 10
        while len(block := file.read(size, "float32", always_2d=True)):
            count += len(block)
            yield _mixed(block, name), rate
    if not count:
        raise DataError(f"{name}: holds no samples")


def checked_rate(rate: Any, name: str = _IN_MEMORY) -> int:
    lowest, highest = limits.AUDIO_RATES
    if not isinstance(rate, Real) or not lowest <= float(rate) <= highest:
        raise DataError(f"{name}: expected {lowest:,} to {highest:,} samples a second, found {rate!r}")
    return round(float(rate))


def mono(samples: Any) -> Samples:
    """An array of floats or of PCM integers. Of two axes, the shorter is the channels."""
    if not isinstance(samples, np.ndarray):
        raise DataError(f"{_IN_MEMORY}: expected a NumPy array of samples, found {type(samples).__name__}")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > limits.AUDIO_CHANNELS):
        raise DataError(f"{_IN_MEMORY}: expected the shape (samples,) or (samples, channels), found {samples.shape}")
    if samples.dtype.kind in "iu" and samples.dtype.itemsize <= 4:
        half = 2.0 ** (8 * samples.dtype.itemsize - 1)
        samples = samples.astype(np.float32) / half - (samples.dtype.kind == "u")
    elif samples.dtype.kind != "f":
        raise DataError(f"{_IN_MEMORY}: expected floats, or integers of 8 to 32 bits, found {samples.dtype}")
    if samples.ndim == 1 or not samples.size:
        samples = samples.reshape(-1, 1)
    return _mixed(samples.T if 0 < len(samples) < samples.shape[1] else samples, _IN_MEMORY)


def _mixed(channels: NDArray[Any], name: str) -> Samples:
    if not (peak := np.abs(channels).max(initial=0)) <= _LOUDEST:
        raise DataError(f"{name}: expected samples between -1 and 1, found {peak:g}")
    count = channels.shape[1]
    return (channels[:, 0] if count == 1 else channels @ np.full(count, 1 / count, np.float32)).astype(np.float32)


def _check_length(file: Any, name: str) -> None:
    if file.frames > limits.AUDIO_HOURS * 3600 * file.samplerate:
        raise DataError(f"{name}: is said to last over {limits.AUDIO_HOURS} hours, which is the limit; cut it up")
    # libsndfile reads what there is of a WAV file that was cut short, and says so only in its log.
    if sizes := _WRONG_SIZE.search(file.extra_info):
        declared, found = map(int, sizes.groups())
        if found + _HEADER_BYTES < declared < _UNKNOWN_SIZE:
            raise DataError(f"{name}: is cut short: expected {declared:,} bytes of sound, found {found:,}")


def _name(source: Path | int) -> str:
    return str(source) if isinstance(source, Path) else "standard input"


@contextmanager
def _opened(source: Path | int, **raw: Any) -> Iterator[Any]:
    soundfile = require("soundfile", "audio")
    try:
        # Given a descriptor, libsndfile goes by the content alone, and the system says why a file cannot be opened.
        # It gets a copy of its own, since it closes the one that it cannot read.
        with open(source, "rb", buffering=0, closefd=isinstance(source, Path)) as stream:
            descriptor = os.dup(stream.fileno())
        with soundfile.SoundFile(descriptor, **raw) as file:
            yield file
    except OSError as error:
        raise DataError(f"{_name(source)}: cannot be read: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise DataError(f"{_name(source)}: cannot be read as WAV, FLAC, OGG or MP3: {error.error_string}") from error
