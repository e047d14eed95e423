"""Stand-ins for tensors, which hand every operation on them to a tracer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from rnnkit.compiler.functions import UnsupportedError
from rnnkit.compiler.graph import Node

ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "and", "or", "floordiv", "mod")
_ORDERS = ("lt", "le", "gt", "ge")


class Tracer(Protocol):
    def call(self, spelling: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...


class _BatchSize(int):
    """As a size it is 1, so that `torch.zeros(x.size(0), n)` is a row, which broadcasts. It has no other use."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError("the batch size as a number")

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


for _name in (*_ORDERS, *ARITHMETIC, *(f"r{each}" for each in ARITHMETIC), "float"):
    setattr(_BatchSize, f"__{_name}__", _BatchSize._refuse)

BATCH = _BatchSize(1)


class Symbol:
    """Stands for a (batch, width) tensor."""

    dtype, device, ndim, is_cuda = torch.float32, torch.device("cpu"), 2, False

    def __init__(self, tracer: Tracer, value: Node, shared: bool = False) -> None:
        self.tracer, self.node = tracer, value
        self.shared = shared  # whether its memory would also be another tensor's

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        given = (*args, *(kwargs or {}).values())
        flat = (each for arg in given for each in (arg if isinstance(arg, list | tuple) else (arg,)))
        tracer = next(each.tracer for each in flat if isinstance(each, Symbol))
        return tracer.call(function.__name__, args, dict(kwargs or {}))

    @property
    def shape(self) -> tuple[int, int]:
        return BATCH, self.node.width

    @property
    def data(self) -> Symbol:
        return self.detach()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def where(self, condition: Any, other: Any) -> Any:
        return _method("where")(condition, self, other)

    def __bool__(self) -> bool:
        raise UnsupportedError("a branch on the value of a tensor")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name.startswith("new_"):  # these take only a type and a device from the tensor
            return getattr(torch.empty(0, dtype=self.dtype, device=self.device), name)
        if not callable(getattr(Tensor, name)):
            raise UnsupportedError(f"Tensor.{name}")
        return partial(_method(name), self)


@cache
def _method(name: str) -> Callable[..., Any]:
    """A method of Tensor, dispatched as PyTorch would, so that function modes see it."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return handle_torch_function(method, [each for each in args if isinstance(each, Symbol)], *args, **kwargs)

    method.__name__ = name
    return method


_OPERATORS = ("neg", "pos", "abs", "invert", "eq", "ne", "getitem", "setitem", "matmul", "float", "len", *_ORDERS)
for _name in (*_OPERATORS, *(form + each for each in ARITHMETIC for form in ("", "r", "i"))):
    setattr(Symbol, f"__{_name}__", _method(f"__{_name}__"))
