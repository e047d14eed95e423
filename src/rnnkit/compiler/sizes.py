"""The sizes that a traced step sees for the batch axis and the free axis: integers that notice how they are used."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from rnnkit.compiler.geometry import FREE

OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor", "floordiv", "mod", "matmul")


@dataclass(frozen=True, slots=True)
class Extent:
    """The size of an axis: `per_row`, which may be a multiple of FREE, times the batch size if it is `batched`."""

    per_row: int
    batched: bool = False


class Size(int):
    """An `Extent` as a traced step sees it. It can be a tensor's size, and be multiplied. Other uses call `refuse`.

    Some of Python reads an integer without calling its methods, as `range` does, so its value is the true size.
    """

    extent: Extent
    refuse: Callable[[str, str], NoReturn]

    def __new__(cls, value: int, extent: Extent, refuse: Callable[[str, str], NoReturn]) -> Self:
        size = super().__new__(cls, value)
        size.extent, size.refuse = extent, refuse
        return size

    def _as_number(self, *_: object) -> NoReturn:
        name = "the batch size" if self.extent.batched else "a context's length"
        self.refuse(f"{name} as a number", "Use it only as the size of a tensor's axis")

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return self._as_number() if isinstance(other, float | complex) else NotImplemented
        factor = other.extent if isinstance(other, Size) else Extent(other)
        extent = Extent(self.extent.per_row * factor.per_row, self.extent.batched or factor.batched)
        if (self.extent.batched and factor.batched) or not 0 < extent.per_row < FREE**2:
            self._as_number()
        return Size(int.__mul__(self, other), extent, self.refuse)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return self._equals(other)

    def __ne__(self, other: object) -> bool:
        return not self._equals(other)

    def _equals(self, other: object) -> bool:
        if isinstance(other, Size) and other.extent == self.extent:
            return True
        # torch.distributions compares sizes with 1 to validate arguments, whose shapes the trace checks anyway.
        is_validation = sys._getframe(2).f_globals.get("__name__", "").startswith("torch.distributions.")
        return int.__eq__(self, other) is True if is_validation else self._as_number()

    def __hash__(self) -> int:
        return hash((int.__index__(self), self.extent))  # a cache must not take it for a plain integer


for _name in ("lt", "le", "gt", "ge", "int", "float", *OPERATORS, *(f"r{each}" for each in OPERATORS)):
    if f"__{_name}__" not in vars(Size):
        setattr(Size, f"__{_name}__", Size._as_number)
