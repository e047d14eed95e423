"""Converts images of any usual dtype and axis order to uint8 arrays of (height, width, channels)."""

import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from rnnkit import limits
from rnnkit.batch import Array
from rnnkit.errors import DataError, require
from rnnkit.io.images import pixels_of

_MAX_AREA = 64 * 80
_MULTIPLE = 16
_MAX_SIDE = 160
_COLOURED = 12  # a pixel whose channels differ by more is coloured; lossy coding of grey stays below this
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, TypeError, KeyError, struct.error)
_SWAPPED_MODES = {  # Pillow's raw modes for 16-bit colour, and the same with the other byte order
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}.items()
}


class Shape(NamedTuple):
    """The size to which a model resizes its images or video frames."""

    height: Annotated[int, Meta(ge=16, le=1024, multiple_of=_MULTIPLE)]
    width: Annotated[int, Meta(ge=16, le=1024, multiple_of=_MULTIPLE)]
    channels: Annotated[int, Meta(ge=1, le=3)]
    """Number of colour channels: 1 for greyscale or 3 for RGB."""

    @classmethod
    def for_pictures(cls, pictures: Sequence[Array]) -> Shape:
        """Choose a shape with the pictures' median aspect ratio that is small enough to train on quickly."""
        height, width = np.median([picture.shape[:2] for picture in pictures], axis=0)
        scale = min((_MAX_AREA / (height * width)) ** 0.5, 1)
        sides = [np.clip(round(side * scale / _MULTIPLE), 2, _MAX_SIDE // _MULTIPLE) for side in (height, width)]
        pictures = [as_bytes(picture, 8) for picture in pictures]
        coloured = any(np.ptp(picture[..., :3], axis=-1).max() > _COLOURED for picture in pictures)
        return cls(int(sides[0]) * _MULTIPLE, int(sides[1]) * _MULTIPLE, 3 if coloured else 1)


def resized(picture: Array, shape: Shape, bits: int) -> Array:
    """Convert a picture of depth `bits` to uint8 and resize it to `shape`. Transparent pixels become white."""
    picture = as_bytes(picture, bits)
    if picture.shape == shape:
        return picture
    pillow = require("PIL.Image", "video")
    image = pillow.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    if image.mode == "RGBA":
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image)
    image = image.convert("L" if shape.channels == 1 else "RGB")
    return np.asarray(image.resize((shape.width, shape.height), pillow.Resampling.BILINEAR)).reshape(shape)


@contextmanager
def open_image(path: Path) -> Iterator[Any]:
    """Opens an image with Pillow. Any failure to decode it becomes a DataError that names the file."""
    pillow = require("PIL.Image", "video")
    try:
        with pillow.open(path) as file:
            check_pixels(file.width, file.height, path)
            yield file
    except DataError:
        raise
    except (*_DECODING_ERRORS, pillow.DecompressionBombError) as error:
        raise DataError(f"{path}: cannot be read as an image: {getattr(error, 'strerror', None) or error}") from error


def read_frame(image: Any, path: Path) -> Array:
    """Decodes the current frame of an open image file, turned upright.

    Pillow keeps only the high byte of 16-bit colour. Decoding again with the other byte order gives the low byte.
    """
    swapped = [tile._replace(args=_swapped(tile.args)) for tile in image.tile]
    has_low_byte = swapped != list(image.tile)
    pixels = pixels_of(image)
    if has_low_byte:
        with open_image(path) as again:
            again.seek(image.tell())
            again.tile = swapped
            pixels = pixels.astype(np.uint16) << 8 | pixels_of(again)
    return as_pictures(pixels[None], str(path))[0]


def _swapped(arguments: Any) -> Any:
    """Swap the byte order of the raw mode in a Pillow decoder's arguments, which are that mode or a tuple with it."""
    if isinstance(arguments, tuple):
        return tuple(map(_swapped, arguments))
    return _SWAPPED_MODES.get(arguments, arguments) if isinstance(arguments, str) else arguments


def bit_depth(pictures: Array) -> int:
    """Returns the fewest of 8, 10, 12, 14 and 16 bits that hold the colour values. Cameras seldom fill all 16."""
    bits = int(pictures[..., :3].max()).bit_length()
    return max(bits + bits % 2, 8)


def as_bytes(pictures: Array, bits: int) -> Array:
    """Convert 16-bit images to uint8 by keeping the top 8 of their `bits` bits, or of more if the values need more."""
    if pictures.dtype == np.uint8:
        return pictures
    parts = [part for part in (pictures[..., :3], pictures[..., 3:]) if part.size]  # alpha may have its own depth
    return np.concatenate([part >> (max(bits, bit_depth(part)) - 8) for part in parts], -1).astype(np.uint8)


def check_pixels(width: int, height: int, path: Path) -> None:
    """Reject a picture whose declared size exceeds the pixel limit, before it is decoded."""
    if width * height > limits.PICTURE_PIXELS:
        raise DataError(f"{path}: expected at most {limits.PICTURE_PIXELS:,} pixels, found {width} x {height}")


def as_pictures(array: Array, name: str) -> Array:
    """Convert a stack of images to uint8 or uint16 with channels last, from channels first, last or absent."""
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[3] not in (1, 3, 4):
        array = np.moveaxis(array, 1, 3)
    if array.ndim != 4 or array.shape[3] not in (1, 3, 4) or not array.size:
        raise DataError(
            f"{name}: expected pictures of (height, width) or (height, width, 1, 3 or 4 channels); "
            f"found {len(array):,} of {array.shape[1:]}"
        )
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return array.astype(np.uint16, copy=False)
    low, high = array.min(), array.max()
    if not 0 <= low <= high <= 255:
        raise DataError(f"{name}: expected pixels from 0 to 1 or from 0 to 255, found {low} to {high}")
    scale = 255 if array.dtype.kind in "bf" and high <= 1 else 1
    return np.rint(array * np.float32(scale)).astype(np.uint8)
