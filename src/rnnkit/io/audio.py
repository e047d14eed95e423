"""Reads recordings, from files or arrays, as one channel of samples between -1 and 1."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, groupby, pairwise
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from rnnkit import limits
from rnnkit.errors import DataError, require
from rnnkit.io.examples import Media, Segment

Samples = NDArray[np.float32]
_Blocks = Iterator[tuple[Samples, int]]
"""An iterator of decoded audio: arrays of (samples, channels), each with its sample rate."""

_MAX_AMPLITUDE = 1000  # floats may overshoot 1, but larger values are integers that were never scaled
_MAX_OVERRUN = 1.0  # seconds by which a segment's rounded end may pass the end of its file
_VALUES_AT_ONCE = 1 << 23
_RAW = {"format": "RAW", "subtype": "PCM_16", "endian": "LITTLE", "channels": 1}
_WRONG_SIZE = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_HEADER_BYTES = 100  # some programs count them as sound
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes to a pipe declares this much or more
_IN_MEMORY = "audio in memory"
_MPEG = re.compile(rb"ID3|\xff[\xe0-\xff]|....ftyp", re.DOTALL)  # how MP3, AAC and M4A files begin
_OGG_PAGE = re.compile(rb"OggS\0([\0-\7])")  # and its flags, of which 2 marks the first page of a stream


def rate_of(recording: Media) -> int | None:
    """Return a recording's sample rate, or None for a bare array."""
    if isinstance(recording, Segment):
        return rate_of(recording.path)
    if isinstance(recording, Path):
        return next((rate for _, rate in _blocks(recording, None, 1)), None)
    return checked_rate(recording[1]) if isinstance(recording, tuple) else None


def read_audio(recording: Media, default_rate: int) -> Iterable[tuple[Samples, int]]:
    """Read a recording as chunks of (mono samples, sample rate). A bare array is taken to be at `default_rate`."""
    if isinstance(recording, Path):
        return stream_audio(recording)
    if isinstance(recording, Segment):
        return [_cut(recording)]
    return [(mono(recording[0] if isinstance(recording, tuple) else recording), rate_of(recording) or default_rate)]


def _cut(segment: Segment) -> tuple[Samples, int]:
    samples, rate = _decoded(segment.path, os.path.exists(segment.path) and segment.path.stat().st_mtime_ns)
    seconds = len(samples) / rate
    if segment.start >= seconds or (segment.end or 0) > seconds + _MAX_OVERRUN:
        raise DataError(f"{segment}: the file ends after {seconds:g} s; a segment's start and end are in seconds")
    return samples[round(segment.start * rate) : round((segment.end or seconds) * rate)], rate


@lru_cache(maxsize=1)  # the segments of one file usually follow each other
def _decoded(path: Path, modified: int) -> tuple[Samples, int]:
    chunks, rates = zip(*stream_audio(path), strict=True)
    return np.concatenate(chunks), rates[0]


def stream_audio(source: Path | int, raw_rate: int | None = None) -> Iterator[tuple[Samples, int]]:
    """Yield (mono samples, sample rate) from a file in long chunks, or from a pipe in short ones.

    An integer `source` is the file descriptor of standard input. With `raw_rate`, the source is headerless 16-bit mono
    PCM at that rate.
    """
    name, count, rate = _name(source), 0, 0
    for block, own_rate in _blocks(source, raw_rate, _VALUES_AT_ONCE):
        rate = rate or own_rate
        samples = _downmix(block, name)
        if own_rate != rate:
            samples = require("soxr", "audio").resample(samples, own_rate, rate)
        count += len(samples)
        if isinstance(source, Path):
            _check_duration(count / rate, name)
        yield samples, rate
    if not count:
        raise DataError(f"{name}: holds no samples")


def checked_rate(rate: Any, name: str = _IN_MEMORY) -> int:
    """Validate a sample rate, and round it to an integer."""
    lowest, highest = limits.AUDIO_RATES
    if not isinstance(rate, Real) or not lowest <= float(rate) <= highest:
        raise DataError(f"{name}: expected {lowest:,} to {highest:,} samples per second, found {rate!r}")
    return round(float(rate))


def mono(samples: Any) -> Samples:
    """Convert an array of floats or PCM integers to mono float32. In a 2-D array, the shorter axis is the channels."""
    if not isinstance(samples, np.ndarray):
        raise DataError(f"{_IN_MEMORY}: expected a NumPy array of samples, found {type(samples).__name__}")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > limits.AUDIO_CHANNELS):
        raise DataError(f"{_IN_MEMORY}: expected the shape (samples,) or (samples, channels), found {samples.shape}")
    if samples.dtype.kind in "iu" and samples.dtype.itemsize <= 4:
        samples = samples.astype(np.float32) / 2.0 ** (_bit_depth(samples) - 1) - (samples.dtype.kind == "u")
    elif samples.dtype.kind != "f":
        raise DataError(f"{_IN_MEMORY}: expected floats, or integers of 8 to 32 bits, found {samples.dtype}")
    if samples.ndim == 1 or not samples.size:
        samples = samples.reshape(-1, 1)
    return _downmix(samples.T if 0 < len(samples) < samples.shape[1] else samples, _IN_MEMORY)


def _bit_depth(samples: NDArray[Any]) -> int:
    """Return the bit depth of integer PCM samples: their dtype's, or 16 for 16-bit values stored in 32 bits.

    Read as 32-bit, those would lie below -96 dB. Real 32-bit audio that quiet is padded 24-bit, with a low byte of 0.
    """
    if samples.itemsize == 4 and (samples & 0xFF).any() and (samples == samples.astype(f"{samples.dtype.kind}2")).all():
        return 16
    return 8 * samples.itemsize


def _downmix(channels: NDArray[Any], name: str) -> Samples:
    """Average audio channels to mono, first inverting any channel that would cancel those before it."""
    if not (peak := np.abs(channels).max(initial=0)) <= _MAX_AMPLITUDE:
        raise DataError(f"{name}: expected samples between -1 and 1, found {peak:g}")
    total, *others = channels.T.astype(np.float32, order="C")
    for channel in others:
        added, subtracted = total + channel, total - channel
        total = subtracted if 4 * added.var() < subtracted.var() else added  # a correlation below -0.6
    return total / channels.shape[1]


def _check_duration(seconds: float, name: str) -> None:
    if seconds > limits.AUDIO_HOURS * 3600:
        raise DataError(f"{name}: its length exceeds the limit of {limits.AUDIO_HOURS} hours; cut it up")


def _check_length(file: Any, name: str) -> None:
    _check_duration(file.frames / file.samplerate, name)
    # libsndfile reads what there is of a WAV file that was cut short, and says so only in its log.
    if sizes := _WRONG_SIZE.search(file.extra_info):
        declared, found = map(int, sizes.groups())
        if found + _HEADER_BYTES < declared < _UNKNOWN_SIZE:
            raise DataError(f"{name}: is cut short: expected {declared:,} bytes of sound, found {found:,}")


def _name(source: Path | int) -> str:
    return str(source) if isinstance(source, Path) else "standard input"


def _blocks(source: Path | int, raw_rate: int | None, size: int) -> _Blocks:
    """Decode an audio file in blocks of about `size` values. Its format is detected from its content."""
    name = _name(source)
    raw = {} if raw_rate is None else {"samplerate": checked_rate(raw_rate, name), **_RAW}
    try:
        with open(source, "rb", buffering=0, closefd=isinstance(source, Path)) as stream:
            head = b""
            if stream.seekable() and not raw:
                head = stream.read(8)
                stream.seek(-len(head), os.SEEK_CUR)
            if _MPEG.match(head):  # libsndfile would stop at a length that it estimates from the first frame
                yield from _ffmpeg_blocks(stream, name, size)
            elif head.startswith(b"OggS"):
                for link in _ogg_links(stream.read()):
                    yield from _sndfile_blocks(io.BytesIO(link), name, size)
            else:  # libsndfile gets its own descriptor, since it closes one that it cannot read
                yield from _sndfile_blocks(os.dup(stream.fileno()), name, size, **raw)
    except OSError as error:
        raise DataError(f"{name}: cannot be read: {error.strerror}") from error


def _ogg_links(content: bytes) -> list[bytes]:
    """Split a chained Ogg file into its streams, since neither libsndfile nor FFmpeg reads every such file whole."""
    runs = groupby(_OGG_PAGE.finditer(content), lambda page: page[1][0] & 2)
    starts = [next(pages).start() for begins_stream, pages in runs if begins_stream]
    return [content[start:end] for start, end in pairwise([0, *starts[1:], len(content)])]


def _sndfile_blocks(source: int | BinaryIO, name: str, size: int, **raw: Any) -> _Blocks:
    soundfile = require("soundfile", "audio")
    try:
        with soundfile.SoundFile(source, **raw) as file:
            rate = checked_rate(file.samplerate, name)
            if file.seekable():
                _check_length(file, name)
            count = max(size // file.channels, 1) if file.seekable() else rate // 10
            while len(block := file.read(count, "float32", always_2d=True)):
                yield block, rate
    except soundfile.LibsndfileError as error:
        raise DataError(f"{name}: cannot be read as WAV, FLAC, OGG, MP3 or M4A: {error.error_string}") from error


def _ffmpeg_blocks(stream: BinaryIO, name: str, size: int) -> _Blocks:
    av = require("av", "audio")

    def frames(file: Any) -> Iterator[Any]:
        for packet in file.demux(audio=0):
            with suppress(av.InvalidDataError):  # such as the tag between two MP3 files that were joined
                yield from packet.decode()

    try:
        with av.open(stream, options={"format_whitelist": "mp3,aac,mov,flac"}) as file:
            if not file.streams.audio:
                raise DataError(f"{name}: holds no sound")
            for (rate, *_), run in groupby(frames(file), lambda at: (at.sample_rate, at.layout.name, at.format.name)):
                converter = av.AudioResampler("fltp", frame_size=min(size, checked_rate(rate, name) * 10))
                for frame in chain(run, [None]):  # None flushes the converter
                    yield from ((block.to_ndarray().T, rate) for block in converter.resample(frame))
    except av.FFmpegError as error:
        raise DataError(f"{name}: cannot be read as MP3, AAC or M4A: {error.strerror}") from error
