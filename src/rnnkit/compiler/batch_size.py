"""An int subclass that stands for the batch size while a cell is traced, and detects arithmetic on it."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "floordiv", "mod")


class BatchSize(int):
    """The batch size as a traced cell sees it: usable as a tensor's first size, while arithmetic calls `refuse`.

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
        """Replace this batch size by 1 throughout a PyTorch call's arguments, since tracing runs on one row."""
        if type(value) is dict:
            return {key: self.as_one(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.as_one, value))
        return 1 if value is self else value


for _name in ("lt", "le", "gt", "ge", "int", "float", *OPERATORS, *(f"r{each}" for each in OPERATORS)):
    setattr(BatchSize, f"__{_name}__", BatchSize._as_number)
