"""Rewrites PyTorch's random functions as formulas in uniform or normal noise, which a compiled step gets as an input.

The noise for all time steps is drawn before the loop, so the backward pass sees the same numbers as the forward pass.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnkit.kernels.random import Distribution

Draw = Callable[[Distribution, Sequence[int]], Tensor]  # gives noise of a shape

_TINY = 2.0**-25  # half the spacing of uniform numbers, which keeps them away from 0 and 1


def _sizes(sizes: Sequence[Any], size: Sequence[int] = ()) -> list[int]:
    return [*(sizes[0] if sizes and isinstance(sizes[0], Sequence) else sizes), *size]


def _exponential(draw: Draw, sizes: Sequence[int]) -> Tensor:
    return -torch.log1p(-draw("uniform", sizes).clamp(min=_TINY))


def _dropout(
    draw: Draw, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Tensor:
    if not (training and train and p):
        return input
    mask = (draw("uniform", input.shape) >= p).to(input.dtype) * (1 / (1 - p) if p < 1 else 0)
    return input.mul_(mask) if inplace else input * mask


def _bernoulli(draw: Draw, input: Tensor, p: Tensor | float | None = None) -> Tensor:
    return (draw("uniform", input.shape) < (input if p is None else p)).to(input.dtype)


def _normal(draw: Draw, mean: Any = 0.0, std: Any = 1.0, size: Sequence[int] | None = None) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    return (draw("normal", size or torch.broadcast_tensors(*tensors)[0].shape) * std + mean).detach()


def _multinomial(draw: Draw, input: Tensor, num_samples: int, replacement: bool = False) -> Any:
    """Draw one index by a race of exponential clocks. More than one is left to PyTorch."""
    return (input / _exponential(draw, input.shape)).argmax(-1, keepdim=True) if num_samples == 1 else NotImplemented


def _gumbel_softmax(
    draw: Draw, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    soft = ((logits - _exponential(draw, logits.shape).log()) / tau).softmax(dim)
    if not hard:
        return soft
    chosen = torch.nn.functional.one_hot(soft.argmax(dim), soft.shape[dim]).movedim(-1, dim)
    return chosen.to(soft.dtype) - soft.detach() + soft


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "randn": lambda draw, *sizes, size=(): draw("normal", _sizes(sizes, size)),
    "rand": lambda draw, *sizes, size=(): draw("uniform", _sizes(sizes, size)),
    "randn_like": lambda draw, input: draw("normal", input.shape),
    "rand_like": lambda draw, input: draw("uniform", input.shape),
    "normal": _normal,
    "normal_": lambda draw, input, mean=0, std=1: input.copy_(draw("normal", input.shape) * std + mean),
    "uniform_": lambda draw, input, a=0, to=1: input.copy_(draw("uniform", input.shape) * (to - a) + a),
    "exponential_": lambda draw, input, lambd=1: input.copy_(_exponential(draw, input.shape) / lambd),
    "bernoulli": _bernoulli,
    "bernoulli_": lambda draw, input, p=0.5: input.copy_(_bernoulli(draw, input, p)),
    "dropout": _dropout,
    "multinomial": _multinomial,
    "gumbel_softmax": _gumbel_softmax,
}


class Noise(TorchFunctionMode):
    """A function mode in which random functions take their noise from `draw`, which gives tensors like `like`."""

    def __init__(self, draw: Draw, like: Tensor) -> None:
        super().__init__()
        self._draw, self._defaults = draw, (None, like.dtype, like.device, like.device.type)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if formula := _FORMULAS.get(function.__name__):
            options = {key: kwargs.get(key) for key in ("dtype", "device", "generator")}
            is_complex = any(isinstance(each, Tensor) and each.is_complex() for each in args)
            if all(each in self._defaults for each in options.values()) and not is_complex:
                result = formula(self._draw, *args, **{key: each for key, each in kwargs.items() if key not in options})
                if result is not NotImplemented:
                    return result
        return function(*args, **kwargs)
