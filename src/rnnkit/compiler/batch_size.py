"""The batch size as a step sees it while it is traced."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "floordiv", "mod")


class BatchSize(int):
    """An integer that may be used as the first size of a tensor. Any arithmetic on it calls `refuse`.

    Some of Python reads an integer without calling its methods, as `range` does, so its value is the true batch size.
    """

    refuse: Callable[[str], NoReturn]

    def __new__(cls, value: int, refuse: Callable[[str], NoReturn]) -> Self:
        size = super().__new__(cls, value)
        size.refuse = refuse
        return size

    def _as_number(self, *_: object) -> NoReturn:
        self.refuse("the batch size as a number")

    def __eq__(self, other: object) -> bool:
        return other is self or self._as_number()

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def as_one(self, value: Any) -> Any:
        """The arguments of a PyTorch function, with 1 in place of the batch size."""
        if type(value) is dict:
            return {key: self.as_one(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.as_one, value))
        return 1 if value is self else value


for _name in ("lt", "le", "gt", "ge", "int", "float", *OPERATORS, *(f"r{each}" for each in OPERATORS)):
    setattr(BatchSize, f"__{_name}__", BatchSize._as_number)
