"""Describes the tensors that a step takes and gives, and converts them to and from the flat rows of a graph."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler.geometry import Shape, concrete

INTEGERS = torch.int64, torch.int32  # a graph holds them as floats


class Spec(NamedTuple):
    """The shape of a tensor's part for one sequence and one step, and its type. None stands for the floating type."""

    shape: Shape
    dtype: torch.dtype | None = None

    @classmethod
    def of(cls, tensor: Tensor, leading: int) -> Spec:
        return cls(tuple(tensor.shape[leading:]), None if tensor.is_floating_point() else tensor.dtype)

    @property
    def parts(self) -> int:
        """The number of real arrays that hold it."""
        return 2 if self.dtype and self.dtype.is_complex else 1

    def sizes(self, length: int) -> list[int]:
        return [concrete(size, length) for size in self.shape]


class Signature(NamedTuple):
    inputs: tuple[Spec, ...]
    contexts: tuple[Spec, ...]
    states: tuple[Spec, ...]
    length: int = 0  # what FREE stands for in the contexts' shapes


def flattened(tensors: Iterable[Tensor], leading: int, dtype: torch.dtype) -> list[Tensor]:
    """Convert tensors to real ones of `dtype` that have one axis after the `leading` ones. A complex one gives two."""
    flat = []
    for tensor in tensors:
        for part in (tensor.real, tensor.imag) if tensor.is_complex() else (tensor,):
            rows = part if part.ndim == leading + 1 else part[..., None].flatten(leading)
            flat.append(rows if rows.is_floating_point() else rows.to(dtype))
    return flat


def unflattened(flat: Iterable[Tensor], specs: Sequence[Spec], length: int = 0) -> list[Tensor]:
    """Undo `flattened`."""
    parts, tensors = iter(flat), []
    for spec in specs:
        rows = next(parts)
        if spec.dtype:
            rows = torch.complex(rows, next(parts)) if spec.dtype.is_complex else rows.to(spec.dtype)
        tensors.append(rows if len(spec.shape) == 1 else rows.reshape(*rows.shape[:-1], *spec.sizes(length)))
    return tensors
