"""Compiled dropout and random masks, which are vectorised; PyTorch's CPU versions draw one number at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnkit.errors import OptionError
from rnnkit.kernels import random
from rnnkit.kernels.calls import can_use_kernel


def check_probability(name: str, value: float) -> float:
    if isinstance(value, bool) or not 0 <= value <= 1:
        raise OptionError(f"{name} must be a probability between 0 and 1, not {value!r}")
    return value


def scale_of_kept(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def random_mask(like: Tensor, shape: Sequence[int], probability: float, kept: float) -> Tensor:
    """Draw a dropout mask whose elements are 0 with the given probability, and have the value `kept` otherwise."""
    if can_use_kernel(like):
        return random.drop(like.new_empty(shape), None, probability, kept, random.new_seed())
    return (torch.rand(shape, device=like.device) >= probability).to(like.dtype) * kept


class _Dropout(torch.autograd.Function):
    """Dropout that stores only its seed, and draws the mask again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float, seed: int) -> Tensor:
        ctx.settings = probability, seed
        source = x.contiguous()
        return random.drop(torch.empty_like(source), source, probability, scale_of_kept(probability), seed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if can_use_kernel(gradient):
            return _Dropout.apply(gradient, *ctx.settings), None, None
        probability, seed = ctx.settings
        with torch._C._DisableFuncTorch():
            mask = torch.empty(gradient.shape, dtype=torch.float32, device="cpu")
            random.drop(mask, None, probability, scale_of_kept(probability), seed)
        return gradient * mask, None, None


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Apply dropout like `torch.nn.functional.dropout`. PyTorch's generator seeds it, but the masks differ."""
    if not check_probability("p", p) or not training:
        return x
    return _Dropout.apply(x, p, random.new_seed()) if can_use_kernel(x) else torch.nn.functional.dropout(x, p)
