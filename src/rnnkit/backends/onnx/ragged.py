"""Conversions between ragged and padded batches. Networks compute on the first, and ONNX's RNNs take the second."""

from typing import Any

from rnnkit.backends.onnx.builder import Value, as_value
from rnnkit.backends.onnx.shapes import arange, cat, full

LOWEST = -1e30
"""The score of what cannot be chosen. Unlike minus infinity, it gives no NaN where nothing can be."""


def real_steps(lengths: Value, time: Any) -> Value:
    """A mask (batch, time) that is true within each length."""
    return arange(time) < lengths[:, None]


def packed(padded: Value, lengths: Value) -> Value:
    """The real steps of a batch (batch, time, ...), end to end."""
    rows = padded.flatten(0, 1)
    if not _all_ones(lengths):
        rows = rows[real_steps(lengths, padded.size(1)).flatten()]
    rows.packed_from = padded, lengths
    return rows


def padded(rows: Value, lengths: Value, time: Any = None, fill: float | None = None) -> Value:
    """Rows that lie end to end as (batch, time, ...). By default `time` is the longest length, and at least 1.

    The padding is `fill`. Without one it is zero, unless the rows come straight from a padded batch, which is reused.
    """
    if fill is None and rows.packed_from is not None and rows.packed_from[1] is lengths:
        return rows.packed_from[0]
    if time is None and _all_ones(lengths):
        return rows[:, None]
    time = lengths.max().clamp(min=1) if time is None else time
    places = (lengths.cumsum(0) - lengths)[:, None] + arange(time)
    with_padding = cat([rows, full((1, *rows.shape[1:]), fill or 0, dtype=rows.dtype)])
    return with_padding[places.masked_fill(~real_steps(lengths, time), as_value(rows.size(0)))]


def _all_ones(lengths: Value) -> bool:
    return isinstance(lengths.fill, int) and lengths.fill == 1
