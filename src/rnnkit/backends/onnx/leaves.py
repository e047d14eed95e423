"""Translates rnnkit's other compiled layers (CRF, attention, pooling, embedding bags) into ONNX nodes for export."""

from typing import Any

import torch

from rnnkit import nn
from rnnkit.backends.onnx import crf
from rnnkit.backends.onnx.builder import Value, as_value, lookup, translates, unsupported
from rnnkit.backends.onnx.ragged import MASKED, length_mask, packed, padded
from rnnkit.backends.onnx.shapes import arange, cat, full, full_like, index_add, repeat_interleave
from rnnkit.batch import Rows

_CHUNK = 8

translates(Rows.row_ids)(lambda rows: repeat_interleave(rows.lengths))
translates(Rows.sums)(lambda rows: _segment_sums(rows.values, rows.row_ids(), rows.lengths.size(0)))


def _segment_sums(values: Value, segments: Value, count: Any) -> Value:
    return index_add(full((count, *values.shape[1:]), 0, dtype=values.dtype), 0, segments, values)


@translates(nn.embedding_bag)
def _embedding_bag(table: Any, rows: Value, lengths: Value | None, weights: Value | None) -> Value:
    """Emit ONNX nodes that sum each bag's embeddings. Uneven bags are summed in chunks by matmul, for speed."""
    if lengths is None:
        return lookup(table, rows) if weights is None else lookup(table, rows) * weights[:, None]
    weights = full_like(rows, 1, dtype=torch.float32) if weights is None else weights
    if lengths.fill is not None:
        shape = lengths.size(0), lengths.fill
        return (weights.view(shape)[:, None] @ lookup(table, rows.view(shape)))[:, 0]
    chunks, ends = (lengths + (_CHUNK - 1)) // _CHUNK, lengths.cumsum(0)
    bags = repeat_interleave(chunks)
    starts = (ends - lengths - (chunks.cumsum(0) - chunks) * _CHUNK)[bags] + arange(bags.size(0)) * _CHUNK
    positions, last = starts[:, None] + arange(_CHUNK), ends[bags, None] - 1
    inside, positions = positions <= last, positions.minimum(last)
    sums = ((weights[positions] * inside)[:, None] @ lookup(table, rows[positions]))[:, 0]
    return _segment_sums(sums, bags, lengths.size(0))


@translates("embedding_bag")
def _torch_embedding_bag(
    rows: Value, table: Any, offsets: Value | None = None, *, mode: str, per_sample_weights: Any, **options: Any
) -> Value:
    others = [options[name] for name in ("max_norm", "padding_idx")]
    if mode != "sum" or offsets is None or options["include_last_offset"] or others != [None, None]:
        unsupported("embedding_bag other than as a sum with offsets")
    ends = cat([offsets[1:], as_value(rows.size(0))[None]])
    return _embedding_bag(table, rows, ends - offsets, per_sample_weights)


@translates(nn.max_pool)
def _max_pool(batch: Any) -> Value:
    return padded(batch.data, batch.lengths, fill=MASKED).amax(1).masked_fill(batch.lengths[:, None] == 0, 0.0)


@translates(nn.attend)
def _attend(queries: Any, keys: Any, values: Value, heads: int) -> Value:
    q, k, v = (
        padded(*each).unflatten(2, (heads, -1)).transpose(1, 2) for each in (queries, keys, (values, keys.lengths))
    )
    inside = length_mask(keys.lengths, k.size(2))[:, None, None]
    weights = (q @ k.mT * k.size(3) ** -0.5).masked_fill(~inside, MASKED).softmax(-1) * inside
    return packed((weights @ v).transpose(1, 2).flatten(2), queries.lengths)


@translates(nn.CRF.decode)
def _decode(layer: nn.CRF, emissions: Any) -> Any:
    decoded = crf.decode(layer, padded(emissions.data, emissions.lengths, fill=0.0), emissions.lengths)
    return nn.Decoded._make(packed(each, emissions.lengths) for each in decoded)
