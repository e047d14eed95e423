"""Helpers for Pillow images, whether the user opened them or rnnkit did."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import require

MULTI_FRAME_SUFFIXES = (".png", ".webp", ".tif", ".tiff")
"""Image formats that may hold a video, and whose frames Pillow reads."""


def is_image(value: object) -> bool:
    """Whether a value is a Pillow image. This does not import Pillow."""
    return hasattr(value, "getbands")


def pixels_of(image: Any) -> NDArray[Any]:
    """Convert a Pillow image to an upright array. Palette, CMYK and other 8-bit modes become RGB or RGBA."""
    image = require("PIL.ImageOps", "video").exif_transpose(image)
    if not image.mode.startswith(("I", "F")):  # conversion would clip those, which have more than 8 bits
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def frames_of(image: Any) -> Iterator[Any]:
    """Iterate over the frames of a Pillow image, skipping thumbnails and the smaller levels of a TIFF pyramid."""
    size, has_poster = image.size, image.info.get("default_image", False)
    frames = require("PIL.ImageSequence", "video").Iterator(image)
    return (frame for frame in islice(frames, has_poster, None) if frame.size == size)


def is_animated(path: Path) -> bool:
    """Whether an image file has several frames. A damaged file gives False, and is reported when it is decoded."""
    if not os.path.isfile(path):
        return False
    try:
        with require("PIL.Image", "video").open(path, formats=["GIF", "PNG", "WEBP", "TIFF"]) as file:
            return len(list(islice(frames_of(file), 2))) > 1
    except Exception:  # Pillow raises half a dozen types for a damaged file, and a missing extra is also named later
        return False
