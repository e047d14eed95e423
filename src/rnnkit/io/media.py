"""Detection of media inputs: which kind a value is, and which column of a table holds them.

Media files are kept as paths here. They are decoded later, when their frames are computed.
"""

import json
import numbers
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rnnkit.errors import DataError
from rnnkit.io.arrays import ARRAY_SUFFIXES, as_series, load_array
from rnnkit.io.examples import Kind, Media, ReadOptions, Segment, show
from rnnkit.io.images import MULTI_FRAME_SUFFIXES, is_animated, is_image, pixels_of

_SUFFIXES: dict[Kind, str] = {
    "audio": ".wav .wave .flac .ogg .oga .opus .mp3 .aif .aiff .au .caf .sph .m4a .aac",
    "video": ".mp4 .m4v .avi .mov .mkv .webm .mpg .mpeg .wmv .flv .ogv .3gp",
    "image": ".png .jpg .jpeg .bmp .gif .webp .tif .tiff .pgm .ppm",
}
SUFFIX_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
SERIES_TABLES = (".csv", ".tsv")
"""Suffixes of the tables that can hold one series, with one frame per row."""

MEDIA_KINDS: tuple[Kind, ...] = ("audio", "video", "series", "image")
NOUNS: dict[Kind, str] = {
    "text": "text",
    "audio": "audio",
    "video": "video",
    "series": "numeric series",
    "image": "images",
    "music": "music",
}
_FORMS: dict[Kind, str] = {
    "audio": "the path of a sound file, or (samples, rate)",
    "video": "the path of a video, or an array of frames",
    "series": "an array of (steps, channels), or the path of one",
    "image": "the path of an image, or an array of pixels",
}
_SAMPLE = 50
_NOT_IN_PATHS = re.compile(r"[\x00\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes
_NUMBERS_IN_A_CELL = re.compile(r"\[[\s\[]*[-+.\dnN].*\]|[-+.\d][-+.\deE]*([\s,;]+([-+.\deE]+|nan|\?))+", re.I | re.S)


def is_media(value: object) -> bool:
    """Whether a value is a Path, a segment, an array of numbers, or samples with their rate."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biuf"
    return isinstance(value, Path | Segment) or _is_recording(value)


def as_media(value: Any, kind: Kind, place: str, folder: Path = Path()) -> Media:
    """Convert a cell or Python value to a media input: a path (relative to `folder`), an array or (samples, rate)."""
    if isinstance(value, str) and not value.strip():
        return np.zeros(0, np.float32)
    if kind == "series" and isinstance(value, str) and _NUMBERS_IN_A_CELL.fullmatch(value.strip()):
        return as_series(_cell_numbers(value.strip()), place)
    if isinstance(value, str | os.PathLike):
        return _as_path(value, kind, place, folder)
    if isinstance(value, Segment) and kind == "audio":
        return value
    if _is_recording(value):
        if kind == "audio":
            return np.asarray(value[0]), int(value[1])
    elif kind == "series":
        return as_series(value, place)
    elif kind == "image" and is_image(value):
        return pixels_of(value)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if is_media(array):
            return array
    raise DataError(f"{place}: expected {NOUNS[kind]} ({_FORMS[kind]}), found {show(value)}")


def kind_of(name: object, values: Sequence[Any], kinds: Sequence[Kind], folder: Path = Path()) -> Kind:
    """Detect whether a column holds text, audio, video, series or images, from its values, its name and `kinds`."""
    named = next((kind for kind in MEDIA_KINDS if kind == str(name).strip().casefold()), None)
    if str(name).strip().casefold() == "text" and all(isinstance(value, str) for value in values[:_SAMPLE]):
        return "text"
    wanted = [named] if named else [kind for kind in kinds if kind != "text"]
    sample = [value for value in values[:: len(values) // _SAMPLE + 1] if value is not None]
    found = Counter(_plain_kind(value, wanted == ["series"]) for value in sample).most_common(1)
    kind = found[0][0] if found else "text"
    if kind == "image" and "video" in wanted and 2 * sum(_is_clip(value, folder) for value in sample) > len(sample):
        return "video"
    if kind is not None:
        return kind
    if len(wanted) == 1:
        return wanted[0]
    return _array_kind([value for value in sample if _plain_kind(value, False) is None][:3], folder)


def media_column(
    names: Sequence[Any], columns: Sequence[Sequence[Any]], kinds: Sequence[Kind], has_text: bool, folder: Path
) -> int | None:
    """Return the index of the only column that holds media of one of `kinds`, or None.

    If the table also has a text column, the media column must be named after its kind or list files that exist, so that
    a table of reviews with a column of thumbnails stays a table of text.
    """
    if all(kind == "text" for kind in kinds):
        return None
    found = {index: kind_of(names[index], column, kinds, folder) for index, column in enumerate(columns)}
    media = [index for index, kind in found.items() if kind != "text" and kind in kinds]
    named = [index for index in media if str(names[index]).strip().casefold() == found[index]]
    if has_text and not named:
        media = [index for index in media if any(_exists(value, folder) for value in columns[index][:_SAMPLE])]
    matches = named or media
    return matches[0] if len(matches) == 1 else None


def wanted_kinds(kinds: Sequence[Kind], options: ReadOptions) -> Sequence[Kind]:
    """Return the acceptable input kinds: the one that a trained model reads or, before training, all of `kinds`."""
    return kinds if options.kind is None else (options.kind,)


def resolve_kind(found: Kind, kinds: Sequence[Kind], options: ReadOptions, name: str) -> Kind:
    """Check the detected input kind (such as audio) against the task or model, and return the kind to read it as."""
    wanted = wanted_kinds(kinds, options)
    if found in wanted:
        return found
    if found == "text" and options.kind is None:
        return wanted[0]  # files with an unusual suffix
    reader = "this task reads" if options.kind is None else "this model reads"
    raise DataError(f"{name}: found {NOUNS[found]}, but {reader} {' or '.join(NOUNS[kind] for kind in wanted)}")


def suffix_of(name: str | os.PathLike[str]) -> str:
    return os.path.splitext(os.fspath(name).strip())[1].lower()


def fits(path: Path, kind: Kind) -> bool:
    """Whether a file can hold this kind of media, judged by its suffix. An animated image also counts as video."""
    suffix = suffix_of(path)
    if suffix in ARRAY_SUFFIXES:
        return kind not in ("text", "audio")
    if kind == "series":
        return suffix in SERIES_TABLES
    return SUFFIX_KINDS.get(suffix) == kind or (kind == "video" and (suffix == ".gif" or _is_clip(path)))


def _as_path(value: str | os.PathLike[str], kind: Kind, place: str, folder: Path) -> Path:
    written = value.strip() if isinstance(value, str) else os.fspath(value)
    if _NOT_IN_PATHS.search(written):
        raise DataError(f"{place}: expected {NOUNS[kind]} ({_FORMS[kind]}), found {show(value)}")
    path = folder / os.path.expanduser(written)
    if fits(path, kind):
        return path
    if other := SUFFIX_KINDS.get(suffix_of(path)):
        raise DataError(f"{place}: expected {NOUNS[kind]}, but {show(path.name)} is a file of {NOUNS[other]}")
    if isinstance(value, str) and not os.path.exists(path) and not re.fullmatch(r"\.\w{2,4}", suffix_of(path)):
        raise DataError(f"{place}: expected {NOUNS[kind]} ({_FORMS[kind]}), found the text {show(value)}")
    return path


def _is_clip(value: Any, folder: Path = Path()) -> bool:
    is_path = isinstance(value, str | os.PathLike)
    return is_path and suffix_of(value) in MULTI_FRAME_SUFFIXES and is_animated(folder / os.path.expanduser(value))


def _is_recording(value: Any) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2
    return is_pair and getattr(value[0], "ndim", 0) > 0 and isinstance(value[1], numbers.Integral)


def _plain_kind(value: Any, series: bool) -> Kind | None:
    """Detect one value's input kind without opening a file, or None if ambiguous (an array, NumPy file or GIF)."""
    if isinstance(value, str | os.PathLike):
        suffix = suffix_of(value)
        if "://" in os.fspath(value):
            return "text"
        if suffix in SERIES_TABLES and (series or not isinstance(value, str)):
            return "series"
        if series and isinstance(value, str) and _NUMBERS_IN_A_CELL.fullmatch(value.strip()):
            return "series"
        return None if suffix in (*ARRAY_SUFFIXES, ".gif") else SUFFIX_KINDS.get(suffix, "text")
    if isinstance(value, Segment) or _is_recording(value):
        return "audio"
    if is_image(value):
        return "image"
    if isinstance(value, list | tuple):
        first = value[0] if value else ""
        is_step = isinstance(first, list | tuple | np.ndarray) and len(first) and not isinstance(first[0], str)
        return "series" if is_step or isinstance(first, numbers.Real) else "text"
    if isinstance(value, np.ndarray):
        return None if is_media(value) else "text"
    return None if getattr(value, "ndim", 0) or hasattr(value, "__array_interface__") else "text"


def _array_kind(arrays: Sequence[Any], folder: Path) -> Kind:
    """Tell series, images and video apart, for arrays and NumPy files by shape, and for GIFs by frame count."""
    if gifs := [value for value in arrays if isinstance(value, str | os.PathLike) and suffix_of(value) == ".gif"]:
        return "video" if any(is_animated(folder / gif) for gif in gifs) else "image"
    shapes = []
    for value in arrays:
        with suppress(DataError):
            shapes.append(load_array(folder / value).shape if isinstance(value, str | os.PathLike) else np.shape(value))
    if not shapes or len(shapes[0]) < 3:
        return "series"
    channels_first = all(shape[:1] in ((1,), (3,)) for shape in shapes)  # (4, height, width) is usually four frames
    return "image" if len(shapes[0]) == 3 and (shapes[0][2] in (1, 3, 4) or channels_first) else "video"


def _exists(value: Any, folder: Path) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(folder / value)


def _cell_numbers(cell: str) -> Any:
    if not cell.startswith("["):
        return re.split(r"[\s,;]+", cell)
    try:
        return json.loads(re.sub(r"(?i)\b(nan|none)\b", "null", cell))
    except ValueError, RecursionError:
        return cell
