"""Softmax cross-entropy in two passes over the logits, one for the loss and one for its gradient."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnnkit.errors import OptionError
from rnnkit.kernels import softmax
from rnnkit.kernels.calls import as_buffer, can_use_kernel, launch_parallel, save, saved
from rnnkit.kernels.launch import parts_for
from rnnkit.kernels.memory import empty

_GRAIN = 20_000  # the minimum number of logits per thread


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """Compute the softmax cross-entropy of each row of `logits` (rows, classes), given int64 `targets` (rows,).

    `smoothing` is label smoothing: that fraction of the target's probability is spread evenly over all the classes.
    """
    if logits.ndim != 2 or targets.shape != logits.shape[:1] or targets.dtype is not torch.int64:
        raise OptionError(
            "expected logits of shape (rows, classes) and an int64 target for each row, "
            f"got {tuple(logits.shape)} and {targets.dtype} of shape {tuple(targets.shape)}"
        )
    if can_use_kernel(logits) and can_use_kernel(targets, dtype=torch.int64):
        return _CrossEntropy.apply(logits.contiguous(), targets.contiguous(), float(smoothing))
    _check_targets(targets, logits.shape[1])
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


def _check_targets(targets: Tensor, classes: int) -> None:
    invalid = targets[(targets < 0) | (targets >= classes)]
    if len(invalid):
        raise OptionError(f"expected targets from 0 to {classes - 1}, got {invalid[:5].tolist()}")


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        rows, classes = logits.shape
        losses, normalisers, failed = empty(rows), empty(2 * rows), np.zeros(1, np.int64)
        parts = parts_for(rows * classes, _GRAIN)
        launch_parallel(softmax.losses(), parts, losses, normalisers, logits, rows, classes, targets, smoothing, failed)
        if failed[0]:
            _check_targets(targets, classes)
        save(ctx, logits, targets, normalisers)
        ctx.smoothing = smoothing
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor, None, None]:
        logits, targets, normalisers = saved(ctx)
        rows, classes = logits.shape
        gradients, parts = empty(rows, classes), parts_for(rows * classes, _GRAIN)
        launch_parallel(
            softmax.gradients(), parts, gradients, as_buffer(normalisers), as_buffer(logits), rows, classes,
            as_buffer(targets, torch.int64), ctx.smoothing, as_buffer(factors),
        )  # fmt: skip
        return gradients, None, None
