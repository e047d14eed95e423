"""Matrices as 8-bit integers with a scale for each row."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FEWEST = 1024  # values; a smaller matrix saves nothing worth its rounding
_NARROW = 8  # columns; up to here the rows' scales would weigh a quarter as much as the rows, so columns get them
_SCALES = np.finfo(np.float16)


class Int8(NamedTuple):
    """`codes * scales` is the array. Rounding that again changes nothing, since the product is exact in float32."""

    codes: NDArray[np.int8]
    scales: NDArray[np.float16]


def to_int8(array: NDArray[Any]) -> Int8 | None:
    """None for what is better left alone: vectors, small matrices, whole numbers, and values beyond any scale."""
    if array.ndim < 2 or array.size < _FEWEST or array.dtype.kind != "f":
        return None
    array = array.astype(np.float32, copy=False)
    axes = tuple(range(1, array.ndim)) if array[0].size > _NARROW else 0
    steps = np.abs(array).max(axes, keepdims=True) / 127
    if not steps.max() <= _SCALES.max:
        return None
    scales = np.maximum(steps, _SCALES.tiny).astype(np.float16)
    return Int8(np.rint(array / scales).astype(np.int8), scales)


def stored_as_int8(array: NDArray[Any]) -> Any:
    """The array as an int8 model file holds it."""
    return rounded._asdict() if (rounded := to_int8(array)) else array
