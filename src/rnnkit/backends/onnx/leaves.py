"""Translates rnnkit's compiled layers (RNNs, CRF, attention, pooling, embedding bags) into ONNX nodes for export."""

from typing import Any

import torch

from rnnkit import nn
from rnnkit.backends.onnx import crf
from rnnkit.backends.onnx.builder import Value, as_value, lookup, translates, unsupported
from rnnkit.backends.onnx.ragged import MASKED, length_mask, packed, padded
from rnnkit.backends.onnx.recurrent import State, time_major
from rnnkit.backends.onnx.shapes import arange, cat, full, full_like, index_add, repeat_interleave, stack
from rnnkit.batch import Rows
from rnnkit.nn import Ragged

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


@translates(nn.Recurrent.forward)
def _recurrent(
    layer: Any, x: Any, state: Any, lengths: Any, reset: Any = None, context: Any = None
) -> tuple[Any, State]:
    if reset is not None or context is not None or type(x) is tuple:
        unsupported("a recurrent layer with reset=, context= or several inputs")
    state = state and [list(map(as_value, entry)) for entry in state]
    if isinstance(x, Ragged):
        data, lengths = map(as_value, x)
        output, final = time_major(layer, padded(data, lengths).transpose(0, 1), lengths, state)
        return x._replace(data=packed(output.transpose(0, 1), lengths)), final  # type: ignore[arg-type]
    x = x.transpose(0, 1) if layer.batch_first else x
    output, final = time_major(layer, x, full([x.size(1)], x.size(0)) if lengths is None else as_value(lengths), state)
    return output.transpose(0, 1) if layer.batch_first else output, final


@translates(nn.LSTM.forward)
def _drop_in(layer: Any, x: Any, hx: Any, lengths: Any, reset: Any) -> tuple[Any, Any]:
    """Translate rnnkit's RNN, GRU or LSTM into ONNX nodes, with states stacked by layer and direction."""
    if not isinstance(x, Ragged) and x.ndim != 3:
        unsupported(f"{type(layer).__name__} on input without a batch axis")
    paired = layer.mode == "LSTM"
    state = None if hx is None else list(zip(*map(as_value, hx if paired else [hx]), strict=True))
    output, final = _recurrent(layer, x, state, lengths, reset)
    stacked = tuple(map(stack, zip(*final, strict=True)))
    return output, stacked if paired else stacked[0]
