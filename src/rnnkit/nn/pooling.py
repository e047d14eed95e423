"""Pools each sequence of a ragged batch into one vector."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnnkit.errors import OptionError
from rnnkit.kernels import pooling
from rnnkit.kernels.calls import as_buffer, can_use_kernel, launch_parallel, save, saved
from rnnkit.kernels.kernel import Kernel
from rnnkit.kernels.launch import parts_for
from rnnkit.kernels.memory import empty
from rnnkit.nn.ragged import Ragged, checked_lengths
from rnnkit.symbolic import Symbolic


def max_pool(batch: Ragged) -> Tensor:
    """Max-pool each sequence over time, giving (batch, features). An empty sequence gives 0.

    The gradient goes to the first step that has that value.
    """
    data = batch.data
    if isinstance(data, Symbolic):
        return data.translate(max_pool, batch)
    if data.ndim != 2:
        raise OptionError(f"expected data of shape (tokens, features), got {tuple(data.shape)}")
    sizes = checked_lengths(batch)
    if not can_use_kernel(data):
        rows = [each.max(0).values if len(each) else each.sum(0) for each in data.split(sizes)]
        return torch.stack(rows) if rows else data
    pool = _MaxPool.apply if data.requires_grad and torch.is_grad_enabled() else _maxima
    return pool(data.contiguous(), np.array(sizes, np.int64))


def _run(kernel: Kernel, results: Tensor, data: Tensor, lengths: np.ndarray, *more: Tensor) -> Tensor:
    parts = parts_for(data.numel(), 50_000)
    launch_parallel(kernel, parts, results, data, *data.shape, lengths, lengths.shape[0], *more)
    return results


def _maxima(data: Tensor, lengths: np.ndarray) -> Tensor:
    return _run(pooling.maxima(), empty(lengths.shape[0], data.shape[1]), data, lengths)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, lengths: np.ndarray) -> Tensor:
        pooled = _maxima(data, lengths)
        ctx.lengths = lengths
        save(ctx, data, pooled)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        data, pooled, gradients = map(as_buffer, (*saved(ctx), gradients))
        return _run(pooling.gradients(), empty(*data.shape), data, ctx.lengths, pooled, gradients), None
