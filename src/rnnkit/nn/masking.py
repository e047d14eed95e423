"""Applies recurrent dropout to any cell, by intercepting the matrix multiplications that read its state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum", "bilinear")
_JOINS = ("cat", "concat", "concatenate", "hstack")
_CUTS = ("chunk", "unsafe_chunk", "split", "tensor_split", "hsplit", "narrow", "getitem", "unbind")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute")


class MaskedProducts(TorchFunctionMode):
    """Applies a dropout mask to an RNN state wherever it enters a matmul, also after gating, joining or reshaping.

    Masking the state itself would also drop what a cell carries over unchanged, and scale it up at every step.
    """

    def __init__(self, state: Any, mask: Any) -> None:
        super().__init__()
        self._masks = {id(state): (state, mask)}  # holding a value keeps its id its own

    def _mask(self, value: Any) -> Any:
        return self._masks.get(id(value), (None, None))[1]

    def _masked(self, value: Any) -> Any:
        return value if self._mask(value) is None else value * self._mask(value)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = function.__name__.strip("_"), kwargs or {}
        if name in _PRODUCTS:
            return function(*map(self._masked, args), **{key: self._masked(each) for key, each in kwargs.items()})
        result = function(*args, **kwargs)
        found = [mask for mask in map(self._mask, (*args, *kwargs.values())) if mask is not None]
        if name in _JOINS and args and any(self._mask(each) is not None for each in args[0]):
            pieces = [torch.ones_like(each) if self._mask(each) is None else self._mask(each) for each in args[0]]
            masks = function(pieces, *args[1:], **kwargs)
        elif found and name in _CUTS + _RESHAPES and args:
            masks = function(found[0], *args[1:], **kwargs)
        elif found and isinstance(result, Tensor) and result.shape == found[0].shape:
            masks = found[0]
        else:
            return result
        for pair in zip(result, masks, strict=True) if isinstance(result, tuple) else [(result, masks)]:
            self._masks[id(pair[0])] = pair
        return result
