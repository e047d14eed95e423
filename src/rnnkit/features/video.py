"""Videos and images as small frames of bytes: (steps, height, width, channels). An image is one frame."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from rnnkit import limits
from rnnkit.data.arrays import ARRAY_SUFFIXES, load_array
from rnnkit.data.examples import Media, show
from rnnkit.data.media import suffix_of
from rnnkit.errors import DataError, require
from rnnkit.features.batch import Array, State
from rnnkit.features.frames import Framer
from rnnkit.features.pixels import Shape, as_pictures, check_pixels, read_image, resized
from rnnkit.features.survey import survey

_FASTEST = 30.0  # frames a second
_SLACK = 0.1  # of a frame: containers round their clocks
_USUAL_FRAMES = 128  # a set of longer clips is thinned to about this many


@dataclass(frozen=True)
class Pictures(Framer):
    shape: Shape

    kind = "image"
    unit = "image"

    @classmethod
    def fit(cls, inputs: Sequence[Media]) -> Self:
        return cls(Shape.for_pictures(survey(inputs, _picture)))

    def frames(self, input: Media) -> Array:
        if _is_blank(input):
            return np.zeros((0, *self.shape), np.uint8)
        return resized(_picture(input), self.shape)[None]

    def state(self) -> State:
        return {"shape": list(self.shape)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(Shape(*state["shape"]))


@dataclass(frozen=True)
class Clips(Framer):
    shape: Shape
    rate: float | None
    """Frames a second, to which every video is brought. None if training had only arrays, which have no clock."""
    every: int
    """Of the frames at that rate, one in so many is kept."""

    kind = "video"

    @classmethod
    def fit(cls, inputs: Sequence[Media]) -> Self:
        pictures, counts, rates = zip(*survey(inputs, _outline), strict=True)
        known = [rate for rate in rates if rate]
        rate = min(float(np.median(known)), _FASTEST) if known else None
        count = np.median(
            [count * (rate / own if rate and own else 1) for count, own in zip(counts, rates, strict=True)]
        )
        return cls(Shape.for_pictures(pictures), rate, max(round(count / _USUAL_FRAMES), 1))

    def frames(self, input: Media) -> Array:
        if _is_blank(input):
            return np.zeros((0, *self.shape), np.uint8)
        frames = []
        for picture in self._decoded(input) if _is_coded(input) else _array_frames(input)[:: self.every]:
            frames.append(resized(picture, self.shape))
            if len(frames) > limits.VIDEO_FRAMES:
                raise DataError(f"{_name(input)}: expected at most {limits.VIDEO_FRAMES:,} frames; cut it into clips")
        return np.stack(frames)

    def _decoded(self, path: Any) -> Iterator[Array]:
        """A frame is dropped or repeated to keep to the model's clock."""
        with _video(path) as stream:
            own = _rate(stream)
            given, start = 0, None
            for number, frame in enumerate(stream.container.decode(stream)):
                shown = number + 1.0  # frames by the model's clock, when this one ends
                if self.rate:
                    time = number / own if frame.time is None else frame.time
                    start = time if start is None else start
                    shown = (time - start + 1 / own) * self.rate
                due = math.ceil((shown - _SLACK) / self.every)
                if due > given:
                    picture = _upright(frame, 2 * max(self.shape))
                    yield from (picture for _ in range(due - given))
                    given = due
            if not given:
                raise DataError(f"{path}: the video has no frames")

    def state(self) -> State:
        return vars(self) | {"shape": list(self.shape)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(Shape(*state["shape"]), state["rate"], state["every"])


def _is_blank(input: Media) -> bool:
    return isinstance(input, np.ndarray) and not len(input)


def _is_coded(input: Media) -> bool:
    return isinstance(input, Path) and suffix_of(input) not in ARRAY_SUFFIXES


def _name(input: Media) -> str:
    return str(input) if isinstance(input, Path) else show(input)


def _array(input: Media) -> Array:
    return load_array(input) if isinstance(input, Path) else np.asarray(input)


def _array_frames(input: Media) -> Array:
    if (array := _array(input)).ndim == 3 and array.shape[2] in (1, 3, 4):
        raise DataError(f"{_name(input)}: expected a video of (frames, height, width), found one image")
    return as_pictures(array, _name(input))


def _picture(input: Any) -> Array:
    return read_image(input) if _is_coded(input) else as_pictures(_array(input)[None], _name(input))[0]


def _outline(input: Any) -> tuple[Array, float, float | None]:
    """A video's first picture, about how many it has, and how many a second."""
    if not _is_coded(input):
        frames = _array_frames(input)
        return frames[len(frames) // 2].copy(), len(frames), None
    with _video(input) as stream:
        first = next(stream.container.decode(stream), None)
        if first is None:
            raise DataError(f"{input}: the video has no frames")
        seconds = (stream.container.duration or 0) / 1e6
        return _upright(first, 320), stream.frames or seconds * _rate(stream), _rate(stream)


@contextmanager
def _video(path: Path) -> Iterator[Any]:
    """A file's first video stream. A playlist in the file cannot lead to the network."""
    av = require("av", "video")
    try:
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as file:
            if not file.streams.video:
                raise DataError(f"{path}: expected a video, found no pictures in it")
            stream = file.streams.video[0]
            if stream.codec_context:  # there is none for a codec that cannot be decoded
                check_pixels(stream.codec_context.width, stream.codec_context.height, path)
            yield stream
    except (av.FFmpegError, OSError) as error:
        raise DataError(f"{path}: cannot be read as a video: {error.strerror}") from error


def _rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def _upright(frame: Any, longest: int) -> Array:
    """A decoded frame as a player shows it, shrunk to at most `longest` pixels a side."""
    scale = min(longest / max(frame.width, frame.height), 1)
    width, height = (max(round(side * scale), 1) for side in (frame.width, frame.height))
    picture = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    return np.rot90(picture, round(frame.rotation / 90))
