"""Describes the tensors that a step takes and gives, and converts them to and from the flat rows of a graph."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler.geometry import Shape, concrete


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


def flat_sizes(specs: Iterable[Spec]) -> tuple[int, ...]:
    return tuple(math.prod(spec.shape) for spec in specs for _ in range(spec.parts))


def flattened(tensors: Iterable[Tensor], leading: int, dtype: torch.dtype) -> list[Tensor]:
    """Convert tensors to real ones of `dtype` that have one axis after the `leading` ones. A complex one gives two."""
    parts = (part for each in tensors for part in ((each.real, each.imag) if each.is_complex() else (each,)))
    rows = (each if each.ndim == leading + 1 else each[..., None].flatten(leading) for each in parts)
    return [each if each.is_floating_point() else each.to(dtype) for each in rows]


def unflattened(flat: Iterable[Tensor], specs: Sequence[Spec], length: int = 0) -> Iterator[Tensor]:
    """Undo `flattened`."""
    parts = iter(flat)
    for spec in specs:
        rows = torch.complex(next(parts), next(parts)) if spec.parts == 2 else next(parts)
        rows = rows if len(spec.shape) == 1 else rows.reshape(*rows.shape[:-1], *spec.sizes(length))
        yield rows if spec.parts == 2 or not spec.dtype else rows.to(spec.dtype)
