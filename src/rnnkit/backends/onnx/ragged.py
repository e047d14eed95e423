"""Emits ONNX nodes that convert between padded batches and concatenated (ragged) sequences without padding."""

from typing import Any

from rnnkit.backends.onnx.builder import Value, as_value
from rnnkit.backends.onnx.shapes import arange, cat, full

MASKED = -1e30
"""The logit given to padding and illegal choices. Unlike -inf, it gives no NaN when a whole row is masked."""


def length_mask(lengths: Value, time: Any) -> Value:
    """Emit ONNX nodes for a boolean mask (batch, time) that is true within each sequence's length."""
    return arange(time) < lengths[:, None]


def packed(padded: Value, lengths: Value) -> Value:
    """Emit ONNX nodes that strip the padding from a batch (batch, time, ...), giving (tokens, ...)."""
    rows = padded.flatten(0, 1)
    if not _all_ones(lengths):
        rows = rows[length_mask(lengths, padded.size(1)).flatten()]
    rows.packed_from = padded, lengths
    return rows


def padded(rows: Value, lengths: Value, time: Any = None, fill: float | None = None) -> Value:
    """Emit ONNX nodes that pad concatenated sequences to (batch, time, ...). `time` defaults to the longest length.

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
