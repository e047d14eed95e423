"""Conversions between ragged and padded batches. Networks compute on the first, and ONNX's RNNs take the second."""

from typing import Any

from rnnkit.backends.onnx.builder import Value, as_value
from rnnkit.backends.onnx.shapes import arange, cat, full

MASKED = -1e30
"""The score of a masked position. Unlike minus infinity, it gives no NaN when all positions are masked."""


def length_mask(lengths: Value, time: Any) -> Value:
    """Builds a mask (batch, time) that is true within each sequence's length."""
    return arange(time) < lengths[:, None]


def packed(padded: Value, lengths: Value) -> Value:
    """Converts a padded batch (batch, time, ...) to its rows without padding, end to end."""
    rows = padded.flatten(0, 1)
    if not _all_ones(lengths):
        rows = rows[length_mask(lengths, padded.size(1)).flatten()]
    rows.packed_from = padded, lengths
    return rows


def padded(rows: Value, lengths: Value, time: Any = None, fill: float | None = None) -> Value:
    """Converts ragged rows to a padded batch (batch, time, ...). `time` defaults to the longest length, or 1.

    The padding is `fill`. Without one it is zero, unless the rows come straight from a padded batch, which is reused.
    """
    if fill is None and rows.packed_from is not None and rows.packed_from[1] is lengths:
        return rows.packed_from[0]
    if time is None and _all_ones(lengths):
        return rows[:, None]
    time = lengths.max().clamp(min=1) if time is None else time
    positions = (lengths.cumsum(0) - lengths)[:, None] + arange(time)
    with_padding = cat([rows, full((1, *rows.shape[1:]), fill or 0, dtype=rows.dtype)])
    return with_padding[positions.masked_fill(~length_mask(lengths, time), as_value(rows.size(0)))]


def _all_ones(lengths: Value) -> bool:
    return isinstance(lengths.fill, int) and lengths.fill == 1
