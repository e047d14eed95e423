"""Preprocessing of videos and images into small uint8 (frames, height, width, channels). An image is one frame."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from msgspec import Meta

from rnnkit import limits
from rnnkit.batch import Array
from rnnkit.errors import DataError, require
from rnnkit.inputs.frames import MediaPreprocessor, sample_inputs
from rnnkit.inputs.vision.pixels import Shape, as_pictures, bit_depth, check_pixels, open_image, read_frame, resized
from rnnkit.io.arrays import ARRAY_SUFFIXES, load_array
from rnnkit.io.examples import Media, show
from rnnkit.io.images import MULTI_FRAME_SUFFIXES, frames_of, is_animated
from rnnkit.io.media import suffix_of
from rnnkit.storage.schema import Count, Positive

if TYPE_CHECKING:
    from rnnkit.inputs.media import MediaFeatures
    from rnnkit.network.base import MediaEncoder

FRAMES_PER_STEP = 2
"""The video encoder makes one time step of this many frames."""

_MAX_FRAME_RATE = 30.0  # frames per second
_SLACK = 0.1  # tolerance in frames, since containers round their timestamps
_CROP = 48
_TARGET_FRAMES = 128  # a set of longer clips is subsampled to about this many frames


class _PicturePreprocessor(MediaPreprocessor):
    shape: Shape
    bits: Annotated[int, Meta(ge=8, le=16)]
    """The bit depth of the training data, by which 16-bit pictures are scaled."""

    @property
    def channels(self) -> int:
        return self.shape.channels

    def pictures(self, input: Media) -> Array:
        return self.frames(input)


class ImagePreprocessor(_PicturePreprocessor, tag="image"):
    """Resizes each image to `shape`, as a single frame."""

    kind = "image"
    unit = "image"
    default_options: ClassVar = {"embedding": 64, "hidden": 48, "dropout": 0.1}
    default_schedule: ClassVar = {"batch_tokens": 32, "updates": 1500, "epochs": (8, 60)}

    @classmethod
    def fit(cls, inputs: Sequence[Media]) -> Self:
        pictures = sample_inputs(inputs, _picture)
        return cls(Shape.for_pictures(pictures), max(map(bit_depth, pictures)))

    def frames(self, input: Media) -> Array:
        if _is_blank(input):
            return np.zeros((0, *self.shape), np.uint8)
        return resized(_picture(input), self.shape, self.bits)[None]

    def encoder(self, features: MediaFeatures, size: int) -> MediaEncoder:
        from rnnkit.inputs.vision.encoder import ImageEncoder

        return ImageEncoder(self, features, size)

    def step_labels(self, sequence: Array, count: int) -> Iterable[str]:
        """Label each time step, which is one cell of the image's feature map, with its "row,column"."""
        columns = round(math.sqrt(count * self.shape.width / self.shape.height))
        return ("{},{}".format(*divmod(step, columns)) for step in range(count))


class VideoPreprocessor(_PicturePreprocessor, tag="video"):
    """Resamples each video to one frame rate, and resizes its frames to `shape`."""

    rate: Annotated[float, Meta(gt=0, le=1000)] | None
    """The frame rate to which videos are resampled. None if training had only arrays, which have no frame rate."""
    every: Positive
    """Subsampling factor: after resampling, one frame in this many is kept."""
    crop: Count = _CROP
    """The side in pixels of the window that follows the motion, or 0 for whole frames."""

    kind = "video"
    settings = ("crop",)
    default_options: ClassVar = {"embedding": 64, "hidden": 64, "dropout": 0.1, "learning_rate": 0.005, "crop": _CROP}
    default_schedule: ClassVar = {"batch_tokens": 256, "updates": 900, "epochs": (8, 120), "batch_items": 6}

    @classmethod
    def fit(cls, inputs: Sequence[Media]) -> Self:
        pictures, counts, rates = zip(*sample_inputs(inputs, _probe_video), strict=True)
        known = [rate for rate in rates if rate]
        rate = min(float(np.median(known)), _MAX_FRAME_RATE) if known else None
        lengths = [count * (rate / own if rate and own else 1) for count, own in zip(counts, rates, strict=True)]
        every = max(round(np.median(lengths) / _TARGET_FRAMES), 1)
        return cls(Shape.for_pictures(pictures), max(map(bit_depth, pictures)), rate, every)

    def frames(self, input: Media) -> Array:
        if _is_blank(input):
            return np.zeros((0, *self.shape), np.uint8)
        frames, depths = [], []
        for picture in self._decoded(input) if _is_encoded_file(input) else _array_frames(input)[:: self.every]:
            depths.append(max(self.bits, bit_depth(picture)) if picture.itemsize > 1 else 8)
            frames.append(resized(picture, self.shape, self.bits))
            if len(frames) > limits.VIDEO_FRAMES:
                raise DataError(f"{_name(input)}: expected at most {limits.VIDEO_FRAMES:,} frames; cut it into clips")
        shifts = (max(depths) - np.array(depths)).astype(np.uint8)  # one scale for the clip keeps its dark frames dark
        return np.stack(frames) >> shifts[:, None, None, None]

    def _decoded(self, path: Any) -> Iterator[Array]:
        """Decode a video file, dropping or repeating frames to match the model's frame rate."""
        emitted = 0
        for number, (end, decode) in enumerate(_timed_frames(path, 2 * max(self.shape)), 1):
            shown = end * self.rate if end and self.rate else number  # this frame's end, in frames at the model's rate
            due = math.ceil((shown - _SLACK) / self.every)
            if due > emitted:
                yield from repeat(decode(), due - emitted)
                emitted = due
        if not emitted:
            raise DataError(f"{path}: the video has no frames")

    def encoder(self, features: MediaFeatures, size: int) -> MediaEncoder:
        from rnnkit.inputs.vision.encoder import VideoEncoder

        return VideoEncoder(self, features, size)

    def step_labels(self, sequence: Array, count: int) -> Iterable[str]:
        frames = (step * FRAMES_PER_STEP * self.every for step in range(count))
        return (f"{frame / self.rate:.2f} s" if self.rate else str(frame) for frame in frames)


def _is_blank(input: Media) -> bool:
    return isinstance(input, np.ndarray) and not len(input)


def _is_encoded_file(input: Media) -> bool:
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
    if not _is_encoded_file(input):
        return as_pictures(_array(input)[None], _name(input))[0]
    with open_image(input) as image:
        if suffix_of(input) in MULTI_FRAME_SUFFIXES and getattr(image, "is_animated", False) and is_animated(input):
            raise DataError(f"{input}: expected one image, found several frames; train on such files as video")
        return read_frame(image, input)


def _timed_frames(path: Path, longest: int) -> Iterator[tuple[float, Callable[[], Array]]]:
    """Yield each frame's end time in seconds (0 if the file has no timing) and a function that decodes the frame."""
    if suffix_of(path) in MULTI_FRAME_SUFFIXES:
        with open_image(path) as image:
            end = 0.0
            for frame in frames_of(image):
                picture = read_frame(frame, path)
                end += frame.info.get("duration", 0) / 1000  # WebP sets this only as it decodes the frame
                yield end, picture.view
        return
    with _open_video(path) as stream:
        rate, start = _rate(stream), None
        for number, frame in enumerate(stream.container.decode(stream)):
            time = number / rate if frame.time is None else frame.time
            start = time if start is None else start
            yield time - start + 1 / rate, partial(_upright, frame, longest)


def _probe_video(input: Any) -> tuple[Array, float, float | None]:
    """Return a sample frame of a video, its approximate frame count, and its frame rate if it has one."""
    if not _is_encoded_file(input):
        frames = _array_frames(input)
        return frames[len(frames) // 2].copy(), len(frames), None
    if suffix_of(input) in MULTI_FRAME_SUFFIXES:
        ends = [end for end, _ in _timed_frames(input, 320)]
        if not ends:
            raise DataError(f"{input}: the video has no frames")
        _, decode = next(_timed_frames(input, 320))
        return decode(), len(ends), len(ends) / ends[-1] if ends[-1] else None
    with _open_video(input) as stream:
        first = next(stream.container.decode(stream), None)
        if first is None:
            raise DataError(f"{input}: the video has no frames")
        seconds = (stream.container.duration or 0) / 1e6
        return _upright(first, 320), stream.frames or seconds * _rate(stream), _rate(stream)


@contextmanager
def _open_video(path: Path) -> Iterator[Any]:
    """Open a file's first video stream. Only local files are allowed, so a playlist cannot reach the network."""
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
    """Convert a decoded frame to RGB in its display orientation, shrunk to at most `longest` pixels per side."""
    scale = min(longest / max(frame.width, frame.height), 1)
    width, height = (max(round(side * scale), 1) for side in (frame.width, frame.height))
    format = "rgb48le" if frame.format.components[0].bits == 16 else "rgb24"
    picture = frame.to_ndarray(width=width, height=height, format=format, interpolation="AREA")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return picture
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # pixel (x, y) is shown at (ax + cy, bx + dy)
    if abs(b) > abs(a):
        picture, a, d = picture.swapaxes(0, 1), c, b
    return picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
