"""The AdamW optimizer used for training. It avoids `torch.optim`, whose import outlasts a short training run."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnkit.errors import OptionError
from rnnkit.kernels import adamw
from rnnkit.kernels.calls import as_buffer, can_use_kernel, launch_parallel
from rnnkit.kernels.launch import parts_for
from rnnkit.nn.bags import is_merged, merged


@dataclass(slots=True)
class _State:
    weights: Tensor
    rate: float
    decay: float
    steps: int = 0
    moments: Tensor | None = None  # (height, 2, width); the height is 1 if the gradient is dense


class _Update(NamedTuple):
    state: _State
    moments: Tensor
    gradient: Tensor  # contiguous
    rows: Tensor | None  # distinct; None if the gradient is dense


class AdamW:
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019, algorithm 2), with clipping built in.

        m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g^2
        w = (1 - lr decay) w - lr (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    A group is a mapping with `params`, and optionally `lr` and `weight_decay`. Where a gradient is sparse, only its
    rows are updated and decayed, so an update costs the same however large the table is.
    """

    def __init__(
        self, groups: Iterable[Mapping[str, Any]], betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas) or not eps > 0:
            raise OptionError(f"expected betas in [0, 1) and a positive eps, got {betas} and {eps}")
        self.betas, self.eps = betas, eps
        self._states = [
            _State(weights, group.get("lr", 1e-3), group.get("weight_decay", 0.0))
            for group in groups
            for weights in group["params"]
        ]
        if len({id(state.weights) for state in self._states}) < len(self._states):
            raise OptionError("a parameter is given to the optimizer twice")

    @torch.no_grad()
    def step(
        self,
        rate_scale: float = 1.0,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        gradient_scale: float = 1.0,
    ) -> float:
        """Update the weights and drop their gradients. Returns the norm of the gradient before any clipping.

        Each group's learning rate is multiplied by `rate_scale`, and the gradient, first of all, by `gradient_scale`.
        If the norm is not finite, nothing is updated.
        """
        if any(limit is not None and not limit > 0 for limit in (clip_norm, clip_value)):
            raise OptionError(f"expected a positive limit for clipping, got {clip_norm=} and {clip_value=}")
        taken = [(state, state.weights.grad) for state in self._states if state.weights.grad is not None]
        weights = [state.weights for state, _ in taken]
        compiled = can_use_kernel(*weights) and all(map(Tensor.is_contiguous, weights))
        updates = [_take_gradient(state, gradient, compiled) for state, gradient in taken]
        compiled = compiled and can_use_kernel(*(update.moments for update in updates))
        settings = [self._settings(update.state, rate_scale, clip_value) for update in updates]
        if compiled:
            records = np.frombuffer(b"".join(map(_record, updates, settings, strict=True)), np.int64)
            parts = parts_for(sum(update.gradient.numel() for update in updates), 20_000)
            totals = np.zeros(parts)
            launch_parallel(adamw.sum_squares(), parts, records, len(updates), totals)
            norm = math.sqrt(sum(totals.tolist()))
        else:
            norm = math.hypot(*(float(update.gradient.norm()) for update in updates))
        norm *= gradient_scale
        if not math.isfinite(norm):
            return norm

        scale = gradient_scale * (1.0 if clip_norm is None else min(1.0, clip_norm / (norm + 1e-6)))
        if compiled:
            fresh = [1.0 - beta for beta in self.betas]
            launch_parallel(adamw.update(), parts, records, len(updates), scale, *fresh, self.eps)
            torch.autograd.graph.increment_version(weights)
        else:
            for update, setting in zip(updates, settings, strict=True):
                self._update_plainly(update, scale, *setting)
        for update in updates:
            update.state.steps += 1
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Return the update count and Adam moments of each parameter updated so far, keyed by its index."""
        return {
            str(number): {"steps": state.steps, "moments": state.moments}
            for number, state in enumerate(self._states)
            if state.moments is not None
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for number, state in enumerate(self._states):
            own = saved.get(str(number))
            state.steps = own["steps"] if own else 0
            state.moments = own and own["moments"].to(state.weights, copy=True).contiguous()

    def _settings(self, state: _State, rate_scale: float, limit: float | None) -> tuple[float, float, float, float]:
        """Compute the scalar coefficients of a parameter's next AdamW update.

        They are the weight decay factor, the bias-corrected learning rate, the bias correction for the root of the
        second moment, and the value at which gradients are clipped.
        """
        rate, step, (beta1, beta2) = state.rate * rate_scale, state.steps + 1, self.betas
        return 1 - rate * state.decay, rate / (1 - beta1**step), (1 - beta2**step) ** -0.5, limit or math.inf

    def _update_plainly(
        self, update: _Update, scale: float, kept: float, rate: float, correction: float, limit: float
    ) -> None:
        weights, rows = update.state.weights, update.rows
        gradient = (update.gradient * scale).clamp_(-limit, limit)
        moments = update.moments if rows is None else update.moments[rows]
        mean, square = (moment.view_as(gradient) for moment in moments.unbind(1))
        mean.lerp_(gradient, 1 - self.betas[0])
        square.lerp_(gradient.square(), 1 - self.betas[1])
        change = mean * rate / (square.sqrt() * correction + self.eps)
        if rows is None:
            weights.mul_(kept).sub_(change)
        else:
            weights[rows] = weights[rows] * kept - change
            update.moments[rows] = moments


def _take_gradient(state: _State, gradient: Tensor, compilable: bool) -> _Update:
    weights, rows = state.weights, None
    weights.grad = None
    if gradient.shape != weights.shape or gradient.dtype is not weights.dtype or gradient.device != weights.device:
        raise OptionError(f"a gradient differs in shape, type or device from its {tuple(weights.shape)} parameter")
    if gradient.is_sparse:
        if gradient.sparse_dim() != 1 or gradient.dense_dim() != 1:
            raise OptionError("a sparse gradient must be made of whole rows of a matrix")
        rows, gradient = _distinct_rows(gradient, compilable)
        shape = (weights.shape[0], 2, weights.shape[1])
    else:
        shape = (1, 2, weights.numel())
    if state.moments is None:
        state.moments = weights.new_zeros(shape)
    elif state.moments.shape != shape:
        raise OptionError("a parameter changed size, or its gradient changed between sparse and dense")
    return _Update(state, state.moments, as_buffer(gradient) if compilable else gradient.contiguous(), rows)


def _distinct_rows(gradient: Tensor, compilable: bool) -> tuple[Tensor, Tensor]:
    if compilable:
        height, rows, values = gradient.shape[0], as_buffer(gradient._indices()[0], torch.int64), gradient._values()
        return (rows, values) if is_merged(height, rows) else merged(height, values, rows)
    gradient = gradient.coalesce()
    return gradient.indices()[0], gradient.values()


def _record(update: _Update, settings: tuple[float, ...]) -> bytes:
    state, moments, gradient, rows = update
    layout = (0, 1, gradient.numel()) if rows is None else (rows.data_ptr(), *gradient.shape)
    if not gradient.numel():  # an empty tensor of rows has no address, and would be taken for a dense gradient
        layout = (0, 0, 0)
    return adamw.RECORD.pack(state.weights.data_ptr(), moments.data_ptr(), gradient.data_ptr(), *layout, *settings)
