"""Embedding bags: sums of rows looked up in an embedding table, with a sparse gradient for the table."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnnkit.errors import OptionError
from rnnkit.kernels import bags
from rnnkit.kernels.calls import as_buffer, can_use_kernel, launch_parallel, save, saved
from rnnkit.kernels.launch import parts_for
from rnnkit.kernels.memory import empty
from rnnkit.nn.ragged import first_rows
from rnnkit.symbolic import Symbolic


def embedding_bag(table: Tensor, rows: Tensor, lengths: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
    """Sum the embeddings in each bag (group) of indices, giving (bags, width). The table's gradient is sparse.

    `rows` holds all bags' indices into `table` (height, width), and `lengths` the bags' sizes, by default 1 each.
    `weights` has a factor for each of `rows`.
    """
    if isinstance(rows, Symbolic):
        return rows.translate(embedding_bag, table, rows, lengths, weights)
    if table.ndim != 2:
        raise OptionError(f"expected a table of shape (height, width), got {tuple(table.shape)}")
    for name, tensor in ("rows", rows), ("lengths", lengths):
        if tensor is not None and (tensor.ndim != 1 or tensor.dtype is not torch.int64):
            raise OptionError(f"expected {name} as an int64 vector, got {tensor.dtype} of shape {tuple(tensor.shape)}")
    if weights is not None and weights.shape != rows.shape:
        raise OptionError(f"expected a weight for each of {rows.numel()} rows, got shape {tuple(weights.shape)}")
    constant_weights = weights is None or not weights.requires_grad
    if not (can_use_kernel(table, weights) and can_use_kernel(rows, lengths, dtype=torch.int64) and constant_weights):
        return _plain(table, rows, lengths, weights)
    bag = [each if each is None else each.contiguous() for each in (lengths, weights)]
    if table.requires_grad and torch.is_grad_enabled():
        return _Bags.apply(table, rows.contiguous(), *bag)
    return _sums(table, rows.contiguous(), *bag)


def merged(
    height: int, gradients: Tensor, rows: Tensor, lengths: Tensor | None = None, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Coalesce an embedding bag's gradient: return the distinct table rows used, and the summed gradient of each."""
    size, (count, width) = rows.shape[0], gradients.shape
    distinct, sums, found = torch.empty_like(rows), empty(min(size, height), width), np.full(1, -1, np.int64)
    bag, workspace = (rows, size, lengths, count, weights), empty(bags.merge_workspace_size(height))
    launch_parallel(bags.merge_rows(), 1, distinct, sums, found, height, width, as_buffer(gradients), *bag, workspace)
    if found[0] < 0:
        raise _bad_bags(height, rows, lengths)
    return distinct.resize_(int(found[0])), sums.resize_(int(found[0]), width)


def is_merged(height: int, rows: Tensor) -> bool:
    """Check whether a sparse gradient's row indices are already coalesced: strictly ascending and in range."""
    failed = np.zeros(1, np.int64)
    launch_parallel(bags.check_merged(), 1, failed, rows, rows.shape[0], height)
    return not failed[0]


def _bad_bags(height: int, rows: Tensor, lengths: Tensor | None) -> OptionError:
    invalid = rows[(rows < 0) | (rows >= height)]
    if len(invalid) or lengths is None:
        return OptionError(f"expected rows from 0 to {height - 1}, got {invalid[:5].tolist()}")
    return OptionError(f"expected lengths of 0 or more that add up to the {len(rows)} rows")


def _sums(table: Tensor, rows: Tensor, lengths: Tensor | None, weights: Tensor | None) -> Tensor:
    (height, width), size = table.shape, rows.shape[0]
    count = size if lengths is None else lengths.shape[0]
    sums, failed = empty(count, width), np.zeros(1, np.int64)
    parts, table = parts_for(size * (width + 32), 40_000), table.contiguous()
    launch_parallel(bags.sum_bags(), parts, sums, table, height, width, rows, size, lengths, count, weights, failed)
    if failed[0]:
        raise _bad_bags(height, rows, lengths)
    return sums


def _plain(table: Tensor, rows: Tensor, lengths: Tensor | None, weights: Tensor | None) -> Tensor:
    if lengths is None:
        lengths = torch.ones_like(rows)
    if ((rows < 0) | (rows >= len(table))).any() or (lengths < 0).any() or lengths.sum() != len(rows):
        raise _bad_bags(len(table), rows, lengths)
    factors = None if weights is None else weights.to(table.dtype)
    starts = first_rows(lengths)
    return torch.nn.functional.embedding_bag(rows, table, starts, mode="sum", sparse=True, per_sample_weights=factors)


class _Bags(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, lengths: Tensor | None, weights: Tensor | None) -> Tensor:
        ctx.shape = table.shape
        save(ctx, rows, lengths, weights)
        return _sums(table, rows, lengths, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        given = zip(saved(ctx), (torch.int64, torch.int64, torch.float32), strict=True)
        bag: list[Any] = [each if each is None else as_buffer(each, dtype) for each, dtype in given]
        rows, sums = merged(ctx.shape[0], gradients, *bag)
        return torch.sparse_coo_tensor(rows[None], sums, ctx.shape, check_invariants=False), None, None, None
