"""Pillow's images, whether the user opened them or rnnkit did."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import require


def is_image(value: object) -> bool:
    return hasattr(value, "getbands")


def pixels_of(image: Any) -> NDArray[Any]:
    """An image turned upright, in colours. As it stands, it may hold numbers of a palette, or inks."""
    image = require("PIL.ImageOps", "video").exif_transpose(image)
    if not image.mode.startswith(("I", "F")):  # conversion would clip those, which have more than 8 bits
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def is_animated(path: Path) -> bool:
    """Whether a GIF has several frames. A broken one is named later, when its frames are computed."""
    if not os.path.isfile(path):
        return False
    plugin = require("PIL.GifImagePlugin", "video")
    try:
        with plugin.GifImageFile(path) as file:
            return bool(file.is_animated)
    except Exception:  # Pillow raises half a dozen types for a damaged file
        return False
