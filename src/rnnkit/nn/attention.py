"""Multi-head dot-product attention between two batches of variable-length sequences, without padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import pad_sequence

from rnnkit.errors import OptionError
from rnnkit.kernels import attention
from rnnkit.kernels.calls import as_buffer, can_use_kernel, launch_parallel, save, saved
from rnnkit.kernels.launch import parts_for
from rnnkit.kernels.memory import empty
from rnnkit.nn.ragged import Ragged, checked_lengths
from rnnkit.symbolic import Symbolic

_GRAIN = 100_000  # the minimum number of multiplications per thread
_MAX_HEAD_SIZE = 1024  # the kernels unroll a head


def attend(queries: Ragged, keys: Ragged, values: Tensor, heads: int = 1) -> Tensor:
    """Compute scaled dot-product attention from each query to the keys of its own sequence; 0 if that has no keys.

    Queries, keys and values are (tokens, heads x size), each head with its own columns. So is the result, per query.
    """
    if isinstance(values, Symbolic):
        return values.translate(attend, queries, keys, values, heads)
    query_sizes, key_sizes = _checked(queries, keys, heads)
    if values.shape != keys.data.shape:
        raise OptionError(f"expected values of the keys' shape {tuple(keys.data.shape)}, got {tuple(values.shape)}")
    if not can_use_kernel(queries.data, keys.data, values) or values.shape[1] > heads * _MAX_HEAD_SIZE:
        mixed = attention_weights(queries, keys, heads) @ _padded(values, key_sizes, heads)
        return mixed.transpose(1, 2).flatten(2)[_inside(query_sizes, mixed)]
    lengths = np.array(query_sizes, np.int64), np.array(key_sizes, np.int64)
    tensors = queries.data.contiguous(), keys.data.contiguous(), values.contiguous()
    return _Attend.apply(*tensors, lengths, int(heads), max(key_sizes))


def attention_weights(queries: Ragged, keys: Ragged, heads: int = 1) -> Tensor:
    """Compute the softmax weights that `attend` uses, padded to (batch, heads, queries, keys). Padding keys get 0."""
    query_sizes, key_sizes = _checked(queries, keys, heads)
    padded_queries, padded_keys = _padded(queries.data, query_sizes, heads), _padded(keys.data, key_sizes, heads)
    scores = padded_queries @ padded_keys.mT * padded_keys.shape[-1] ** -0.5
    inside = _inside(key_sizes, scores)[:, None, None]
    return scores.masked_fill(~inside, torch.finfo(scores.dtype).min).softmax(-1) * inside


def _checked(queries: Ragged, keys: Ragged, heads: int) -> tuple[list[int], list[int]]:
    shapes = tuple(queries.data.shape), tuple(keys.data.shape)
    if len(shapes[0]) != 2 or shapes[0][1:] != shapes[1][1:] or not 0 < heads <= shapes[0][1] or shapes[0][1] % heads:
        raise OptionError(f"expected queries and keys of one width that {heads} heads can share, got shapes {shapes}")
    query_sizes, key_sizes = checked_lengths(queries), checked_lengths(keys)
    if len(query_sizes) != len(key_sizes) or not key_sizes:
        raise OptionError(
            f"expected one or more sequences, as many of each; got {len(query_sizes)} and {len(key_sizes)}"
        )
    return query_sizes, key_sizes


def _padded(data: Tensor, sizes: list[int], heads: int) -> Tensor:
    """Pad concatenated sequences and split their attention heads, giving (batch, heads, longest, size)."""
    return pad_sequence(list(data.split(sizes)), batch_first=True).unflatten(2, (heads, -1)).transpose(1, 2)


def _inside(sizes: list[int], like: Tensor) -> Tensor:
    return torch.arange(max(sizes), device=like.device) < torch.tensor(sizes, device=like.device)[:, None]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, lengths: tuple[Any, Any], heads: int, longest: int
    ) -> Tensor:
        results, batch = empty(*queries.shape), len(lengths[0])
        parts = parts_for(queries.shape[0] * keys.numel() // batch, _GRAIN)
        ctx.settings = parts, lengths, heads, longest
        save(ctx, queries, keys, values)
        launch_parallel(
            attention.attend(size=queries.shape[1] // heads), parts, results, queries, keys, values, *lengths,
            batch, heads, empty(parts * (longest + 32)), longest + 32,
        )  # fmt: skip
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        (parts, lengths, heads, longest), (queries, keys, values) = ctx.settings, map(as_buffer, saved(ctx))
        gradients = empty(*queries.shape), empty(*keys.shape).zero_(), empty(*keys.shape).zero_()
        launch_parallel(
            attention.gradients(size=queries.shape[1] // heads), parts, *gradients, as_buffer(incoming),
            queries, keys, values, *lengths, len(lengths[0]), heads, empty(2 * parts * (longest + 32)), longest + 32,
        )  # fmt: skip
        return *gradients, None, None, None
