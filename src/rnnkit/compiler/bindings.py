"""Tracks which graph value each tensor of a traced step stands for, and collects the parameters that it reads."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from rnnkit.compiler.geometry import FREE, concrete, is_free
from rnnkit.compiler.graph import leaf
from rnnkit.compiler.purity import storages
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.complex_numbers import as_complex
from rnnkit.compiler.rules.factoring import identity
from rnnkit.compiler.rules.values import Complex, Mask, Traced, where
from rnnkit.compiler.signature import Spec
from rnnkit.compiler.sizes import Extent, Size
from rnnkit.kernels.calls import can_use_kernel

Symbol = Traced | Complex

ROWS = 2  # of the tensors that a step is traced on. With one, `squeeze()` and broadcasting would mislead


def real_part(symbol: Symbol) -> Traced:
    return symbol.real if isinstance(symbol, Complex) else symbol


def parts(symbol: Symbol) -> list[Traced]:
    return [symbol.real, symbol.imag] if isinstance(symbol, Complex) else [symbol]


def as_operands(parameters: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Convert the tensors that a step reads to real ones, in `dtype` wherever PyTorch would promote them to it."""
    real = (part for each in parameters for part in ((each.real, each.imag) if each.is_complex() else (each,)))
    return [each.resolve_neg() if each.is_floating_point() and each.dim() else each.to(dtype) for each in real]


def is_identity(tensor: Tensor) -> bool:
    """Tell whether a tensor is a constant identity matrix, such as `torch.eye` gives."""
    size = tensor.shape[-1] if tensor.ndim > 1 and not tensor.requires_grad else 0
    if size < 2 or tensor.shape[-2] != size or tensor.numel() != size * size or not can_use_kernel(tensor):
        return False
    return bool(tensor.diagonal(0, -2, -1).eq(1).all() and tensor.count_nonzero() == size)


class Bindings:
    """Maps tensors to symbols. A tensor that has none is the same at every step, and becomes one of the `parameters`.

    `like` gives the floating type and the device. The step is told of `batch` rows, and of a free axis of `length`.
    """

    def __init__(self, like: Tensor, batch: int, length: int, refuse: Callable[[str, str], NoReturn]) -> None:
        self.like, self.batch, self._length, self._refuse = like, batch, length, refuse
        self.sizes: dict[str, list[int]] = {"input": [], "context": [], "state": [], "cotangent": [], "parameter": []}
        self._parameters: dict[int, tuple[Tensor, Symbol]] = {}  # holding a tensor keeps its id unique
        self._symbols: dict[int, tuple[Tensor, Symbol | None]] = {}  # None once an in-place operation has outdated it
        self.writable: set[int] = set()  # the storages of traced tensors that the step made

    def __contains__(self, value: object) -> bool:
        return id(value) in self._symbols

    def __getitem__(self, tensor: object) -> Symbol:
        return self._symbols[id(tensor)][1] or self._refuse(
            "a tensor after a view of it was changed in place", "Use the operation that returns a new tensor"
        )

    def get(self, value: object) -> Symbol | None:
        return self._symbols.get(id(value), (None, None))[1]

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for tensor, _ in (*self._symbols.values(), *self._parameters.values()))

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._parameters.values()]

    def new_leaf(self, op: str, shape: Sequence[int], batch: int | None) -> Traced:
        size = math.prod(shape)
        self.sizes[op].append(size)
        return Traced(leaf(op, len(self.sizes[op]) - 1, size), (size,)).reshaped(shape, batch)

    def placeholder(self, op: str, spec: Spec) -> Tensor:
        """Make a tensor that stands for a new leaf of the graph, or for two if it is complex."""
        leaves = [self.new_leaf(op, (1, *spec.shape), 0) for _ in range(spec.parts)]
        return self.blank(Complex(*leaves) if spec.parts == 2 else leaves[0], spec.dtype)

    def blank(self, symbol: Symbol, dtype: torch.dtype | None = None) -> Tensor:
        """Make a tensor of zeros that stands for `symbol`. Under autograd it has a gradient, as a computed one has."""
        zero = self.like.new_zeros((), dtype=dtype)
        zero.requires_grad_(torch.is_grad_enabled() and (zero.is_floating_point() or zero.is_complex()))
        tensor = zero.expand([*map(self.real_size, real_part(symbol).extents)]).clone()
        self._symbols[id(tensor)] = tensor, symbol
        return tensor

    def real_size(self, extent: Extent) -> int:
        """Return the size that an axis has in the tensors that the step is traced on."""
        return concrete(extent.per_row, self._length) * (ROWS if extent.batched else 1)

    def apparent_size(self, extent: Extent) -> int:
        """Return the size that the step is told an axis has."""
        if not extent.batched and not is_free(extent.per_row):
            return extent.per_row
        return Size(
            concrete(extent.per_row, self._length) * (self.batch if extent.batched else 1), extent, self._refuse
        )

    def with_real_sizes(self, value: Any) -> Any:
        """Replace each `Size` in a call's arguments by the size in the tensors that the step is traced on."""
        if type(value) is dict:
            return {key: self.with_real_sizes(each) for key, each in value.items()}
        if type(value) in (list, tuple, torch.Size):
            return type(value)([*map(self.with_real_sizes, value)])
        if type(value) is slice:
            return slice(*self.with_real_sizes((value.start, value.stop, value.step)))
        return self.real_size(value.extent) if isinstance(value, Size) else value

    def bind(self, tensor: Tensor, symbol: Symbol, name: str) -> None:
        """Record what the result of the function `name` stands for, after checking it against the real one."""
        shape = real_part(symbol).extents
        if tensor.shape != (*map(self.real_size, shape),) or tensor.device != self.like.device:
            raise UnsupportedError(f"{name} with another shape or device")
        if real_part(symbol).node.size >= FREE**2:
            raise UnsupportedError(f"{name} with two free axes")
        symbol = as_complex(symbol) if tensor.is_complex() else real_part(symbol)
        if isinstance(symbol, Traced) and tensor.dtype is torch.bool and symbol.node.base.op not in ("lt", "le", "eq"):
            symbol = where(symbol, 1, 0)  # True + True is True
        self._symbols[id(tensor)] = tensor, symbol

    def outdate(self, target: Tensor) -> None:
        """Note that an in-place operation changes `target`, and so the tensors that overlap it."""
        (storage,) = storages([target])
        marks = torch.zeros(target.untyped_storage().nbytes() // target.itemsize, dtype=torch.bool, device="cpu")
        marks.as_strided(target.shape, target.stride(), target.storage_offset()).fill_(True)
        for key, (other, symbol) in self._symbols.items():
            if symbol and storages([other]) == {storage}:
                same_type = other.itemsize == target.itemsize
                if not same_type or marks.as_strided(other.shape, other.stride(), other.storage_offset()).any():
                    self._symbols[key] = other, None

    def _parameter(self, tensor: Tensor) -> Symbol:
        if id(tensor) not in self._parameters:
            if not tensor.numel() or tensor.layout is not torch.strided:
                raise UnsupportedError("with an empty or sparse tensor")
            leaves = [self.new_leaf("parameter", tensor.shape, None) for _ in range(1 + tensor.is_complex())]
            self._parameters[id(tensor)] = tensor, Complex(*leaves) if tensor.is_complex() else leaves[0]
        return self._parameters[id(tensor)][1]

    def term(self, value: Any, indexes: bool = False, identities: bool = False) -> Any:
        """Convert a PyTorch call's argument to what a rule takes.

        With `indexes`, constant index tensors are read. With `identities`, so are identity matrices.
        """
        if isinstance(value, Tensor):
            if indexes and value not in self and value.dtype is torch.int64 and value.dim() <= 1:
                return self.term(value.tolist())
            if identities and value not in self and is_identity(value):
                return identity(value.shape[-1]).reshaped(value.shape, None)
            symbol = self[value] if value in self else self._parameter(value)
            if isinstance(symbol, Complex):
                return symbol
            kind = Mask if value.dtype is torch.bool or (indexes and value.dtype is torch.uint8) else Traced
            return symbol if type(symbol) is kind else kind(symbol.node, symbol.shape, symbol.batch)
        if isinstance(value, (list, tuple)):
            return tuple(self.term(each, indexes, identities) for each in value)
        if type(value) is slice:
            return slice(*self.term((value.start, value.stop, value.step)))
        return value.extent if isinstance(value, Size) else value
