"""Numeric arrays: loading NumPy files, and parsing series from lists and strings."""

import math
import zipfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io.examples import show, show_all

ARRAY_SUFFIXES = (".npy", ".npz")
MISSING_NUMBERS = ("", "?", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_USUAL_NAMES = ("frames", "series", "video", "image", "x", "data")


class _Named(np.ndarray[Any, Any]):
    """A NumPy array of (frames, channels) that also carries the names of its channels."""

    names: list[str] | None

    def __array_finalize__(self, source: Any) -> None:
        same_channels = self.shape[1:] == np.shape(source)[1:]
        self.names = getattr(source, "names", None) if same_channels else None


def with_names(series: NDArray[np.float64], names: list[str] | None) -> NDArray[np.float64]:
    """Attach channel names to a series, for `channel_names` to read back."""
    if names is None:
        return series
    named = series.view(_Named)
    named.names = names
    return named


def channel_names(series: object) -> list[str] | None:
    """Return the lower-case channel names of a series from a table or a data frame, or None if it has none."""
    if isinstance(series, _Named):
        return series.names
    columns = list(getattr(series, "columns", [None]))
    return [name.strip().casefold() for name in columns] if all(isinstance(name, str) for name in columns) else None


def is_number(cell: str) -> bool:
    """Whether a table cell holds a number, or a marker of a missing one such as "NA" or ""."""
    try:
        _number(cell, "")
    except DataError:
        return False
    return True


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Load the arrays of a `.npz` file by lower-case name, or a `.npy` file's array as `x`. Pickles are refused."""
    try:
        if not zipfile.is_zipfile(path):
            return {"x": np.lib.format.open_memmap(path, "r")}
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > limits.ARRAY_BYTES:
                raise ValueError(f"it unpacks to more than {limits.ARRAY_BYTES >> 30} GiB")
            return {name.casefold(): np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # NumPy, zipfile and the decompressors raise a dozen types for a damaged file
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{path}: cannot be read as a NumPy array: {reason}") from error


def load_array(path: Path) -> NDArray[Any]:
    """Load the main numeric array of a `.npy` or `.npz` file."""
    return main_array(load_arrays(path), path)


def main_array(arrays: dict[str, NDArray[Any]], path: Path) -> NDArray[Any]:
    """Pick a file's only array, or the one with a conventional name, and check that it holds real numbers."""
    names = [name for name, array in arrays.items() if array.ndim]
    name = names[0] if len(names) == 1 else next((name for name in _USUAL_NAMES if name in names), None)
    if name is None:
        found = show_all(names) or "none"
        raise DataError(f"{path}: expected one array, or one named 'frames', 'series' or 'x'; found {found}")
    if arrays[name].dtype.kind not in "biuf":
        raise DataError(f"{path}: expected an array of real numbers, found one of {arrays[name].dtype}")
    if len(arrays[name]) and not arrays[name].size:  # a tiny file could declare huge other axes
        raise DataError(f"{path}: expected numbers, found an empty array of the shape {arrays[name].shape}")
    return arrays[name]


def missing_series(steps: int, channels: int, place: str) -> NDArray[np.float64]:
    """Allocate an all-NaN series after checking its size, since a small sparse file can describe a huge one."""
    if 8 * steps * channels > limits.ARRAY_BYTES:
        found = f"{steps:,} steps of {channels:,} channels"
        raise DataError(f"{place}: expected a series of at most {limits.ARRAY_BYTES:,} bytes, found {found}")
    return np.full((steps, channels), np.nan)


def as_series(value: Any, place: str) -> NDArray[np.float64]:
    """Convert a value to (frames, channels), with NaN for a missing number. A flat list is one channel."""
    try:
        series = _floats(value.detach().cpu() if hasattr(value, "detach") else value, place)
    except (TypeError, ValueError, OverflowError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"{place}: expected a series with as many numbers in each step, found {show(value)}") from error
    if series.ndim not in (1, 2):
        raise DataError(f"{place}: expected a series of (steps, channels), found {show(value)}")
    series = series[:, None] if series.ndim == 1 else series
    if (beyond := np.abs(series) > np.finfo(np.float32).max).any():
        step, channel = np.argwhere(beyond)[0]
        found = f"{series[step, channel]} in step {step + 1}, channel {channel + 1}"
        raise DataError(f"{place}: expected finite numbers, or NaN for a missing one; found {found}")
    return with_names(series, channel_names(value))


def as_time(cell: str, place: str) -> float:
    """Parses a time stamp: a number, or an ISO 8601 date or time of day, which is returned in seconds."""
    with suppress(ValueError):
        if math.isfinite(time := float(cell)):  # a NaN would break the sorting by time
            return time
    try:
        moment = datetime.fromisoformat(cell if "-" in cell[:8] else f"2000-01-01 {cell}")
    except ValueError:
        raise DataError(f"{place}: expected a time such as 1.5 or 2024-01-31 14:30, found {show(cell)}") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _floats(value: Any, place: str) -> NDArray[np.float64]:
    if np.iscomplexobj(value):
        raise TypeError
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):  # the first test spares an import
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        return np.asarray(value, np.float64)
    except ValueError:
        cells = np.asarray(value, object)
        return np.array([_number(cell, place) for cell in cells.flat]).reshape(cells.shape)


def _number(cell: Any, place: str) -> float:
    if cell is None or (isinstance(cell, str) and cell.strip().casefold() in MISSING_NUMBERS):
        return math.nan
    try:
        return float(cell.replace("−", "-") if isinstance(cell, str) else cell)
    except ValueError:
        raise DataError(f"{place}: expected a number in the series, found {show(cell)}") from None
