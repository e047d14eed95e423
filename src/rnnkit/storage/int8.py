"""Quantizes matrices to 8-bit integers with one scale per row."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MIN_VALUES = 1024  # a smaller matrix saves too little to be worth the rounding error
_NARROW_COLUMNS = 8  # up to this width, row scales would add a quarter or more, so columns get the scales
_FLOAT16 = np.finfo(np.float16)


class Int8(NamedTuple):
    """A quantized array, equal to `codes * scales`. That product is exact in float32, so requantizing is lossless."""

    codes: NDArray[np.int8]
    scales: NDArray[np.float16]


def to_int8(array: NDArray[Any]) -> Int8 | None:
    """Quantize an array. Returns None for vectors, small matrices, integers, and values too large for a scale."""
    if array.ndim < 2 or array.size < _MIN_VALUES or array.dtype.kind != "f":
        return None
    array = array.astype(np.float32, copy=False)
    axes = tuple(range(1, array.ndim)) if array[0].size > _NARROW_COLUMNS else 0
    exact_scales = np.abs(array).max(axes, keepdims=True) / 127
    if not exact_scales.max() <= _FLOAT16.max:
        return None
    scales = np.maximum(exact_scales, _FLOAT16.tiny).astype(np.float16)
    return Int8(np.rint(array / scales).astype(np.int8), scales)


def stored_as_int8(array: NDArray[Any]) -> Any:
    """Return an array as an int8 model file stores it: a large float matrix as codes and scales, any other as it is."""
    return quantized._asdict() if (quantized := to_int8(array)) else array
