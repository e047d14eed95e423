"""Pictures as bytes (height, width, channels), from image files and from arrays of any usual type."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnnkit import limits
from rnnkit.data.images import pixels_of
from rnnkit.errors import DataError, require
from rnnkit.features.batch import Array

_AREA = 64 * 80
_MULTIPLE = 16
_LONGEST_SIDE = 160
_COLOURED = 12  # the spread between a pixel's channels that lossy coding of grey stays below


class Shape(NamedTuple):
    height: int
    width: int
    channels: int
    """1 for grey, or 3."""

    @classmethod
    def for_pictures(cls, pictures: Sequence[Array]) -> "Shape":
        """The pictures' usual proportions, small enough to train on quickly."""
        height, width = np.median([picture.shape[:2] for picture in pictures], axis=0)
        scale = min((_AREA / (height * width)) ** 0.5, 1)
        sides = [np.clip(round(side * scale / _MULTIPLE), 2, _LONGEST_SIDE // _MULTIPLE) for side in (height, width)]
        coloured = any(np.ptp(picture[..., :3], axis=-1).max() > _COLOURED for picture in pictures)
        return cls(int(sides[0]) * _MULTIPLE, int(sides[1]) * _MULTIPLE, 3 if coloured else 1)


def resized(picture: Array, shape: Shape) -> Array:
    """A picture stretched to a shape. What is transparent shows white."""
    if picture.shape == shape:
        return picture
    pillow = require("PIL.Image", "video")
    image = pillow.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    if image.mode == "RGBA":
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image)
    image = image.convert("L" if shape.channels == 1 else "RGB")
    return np.asarray(image.resize((shape.width, shape.height), pillow.Resampling.BILINEAR)).reshape(shape)


def read_image(path: Path) -> Array:
    """The picture in an image file, turned upright."""
    pillow = require("PIL.Image", "video")
    try:
        with pillow.open(path) as file:
            check_pixels(file.width, file.height, path)
            pixels = pixels_of(file)
    except DataError:
        raise
    except (OSError, ValueError, SyntaxError, struct.error, pillow.DecompressionBombError) as error:
        raise DataError(f"{path}: cannot be read as an image: {getattr(error, 'strerror', None) or error}") from error
    return as_pictures(pixels[None], str(path))[0]


def check_pixels(width: int, height: int, path: Path) -> None:
    """By the header, before any is decoded."""
    if width * height > limits.PICTURE_PIXELS:
        raise DataError(f"{path}: expected at most {limits.PICTURE_PIXELS:,} pixels, found {width} x {height}")


def as_pictures(array: Array, name: str) -> Array:
    """Pictures along the first axis as bytes, with their channels last. They may have been first, or absent."""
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
        return (array >> 8).astype(np.uint8)
    low, high = array.min(), array.max()
    if not 0 <= low <= high <= 255:
        raise DataError(f"{name}: expected pixels from 0 to 1 or from 0 to 255, found {low} to {high}")
    scale = 255 if array.dtype.kind in "bf" and high <= 1 else 1
    return np.rint(array * np.float32(scale)).astype(np.uint8)
