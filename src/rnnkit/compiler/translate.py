"""Translates a traced cell's PyTorch calls into nodes of the compiler's graph, and collects the parameters read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler.batch_size import BatchSize
from rnnkit.compiler.functions import FUNCTIONS, KEYWORDS, UnsupportedError
from rnnkit.compiler.graph import Node, linear, node

PRODUCTS = "linear", "matmul", "addmm"


class Translator:
    """Translates PyTorch calls into graph nodes, and collects the parameters and constants they read in `operands`.

    `node_of` returns the node of a tensor that depends on the input or the state, and None for any other value.
    """

    def __init__(self, node_of: Callable[[object], Node | None], dtype: torch.dtype) -> None:
        self.operands: list[Tensor] = []
        self._node_of, self._dtype = node_of, dtype
        self._numbers: dict[tuple[int, str], tuple[int, Tensor]] = {}  # holding a tensor keeps its id unique

    def __call__(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Translate a call of the PyTorch function `name` into a graph node per result, or raise UnsupportedError."""
        try:
            named = {KEYWORDS.get(key, key): value for key, value in kwargs.items()}
            if name in PRODUCTS:
                return getattr(self, f"_{name}")(*args, **named)
            if name not in ("view", "expand") and BatchSize in map(type, (*args, *named.values())):
                raise UnsupportedError("with the batch size as a number")
            if name not in FUNCTIONS:
                raise UnsupportedError
            return FUNCTIONS[name](*map(self.term, args), **{key: self.term(arg) for key, arg in named.items()})
        except UnsupportedError as error:
            raise UnsupportedError(f"{name} {error}".strip()) from error
        except (TypeError, ValueError) as error:
            keywords = "".join(f", {key}=" for key in kwargs)
            raise UnsupportedError(f"{name} with these arguments{keywords}") from error

    def _linear(self, input: Any, weight: Any, bias: Any = None, *, transposed: bool = False) -> Node:
        value = self._node_of(input)
        if not value or self._node_of(weight) or not isinstance(weight, Tensor) or weight.dim() != 2:
            raise UnsupportedError("of anything but a value of the step and a weight matrix")
        number = self._operand(weight, "transposed" if transposed else "matrix")
        width, depth = self.operands[number].shape
        if depth != value.width:
            raise UnsupportedError(f"of {value.width} features and a matrix for {depth}")
        result = linear(value, number, width)
        return result if bias is None else result + self.term(bias)

    def _matmul(self, input: Any, other: Any) -> Node:
        return self._linear(input, other, transposed=True)

    def _addmm(self, input: Any, mat1: Any, other: Any, beta: float = 1, alpha: float = 1) -> Node:
        return self._matmul(mat1, other) * alpha + self.term(input) * beta

    def _operand(self, tensor: Tensor, role: str) -> int:
        key = id(tensor), role
        if key not in self._numbers:
            if not tensor.numel():
                raise UnsupportedError("of an empty tensor")
            self._numbers[key] = len(self.operands), tensor
            if not tensor.is_floating_point() or not tensor.dim():  # PyTorch would promote it
                tensor = tensor.to(self._dtype)
            if role == "vector" and tensor.dim() != 1:
                tensor = tensor.reshape(-1)
            self.operands.append(tensor.t() if role == "transposed" else tensor)
        return self._numbers[key][0]

    def term(self, value: Any) -> Any:
        """Replace each tensor in a PyTorch call's argument by its graph node. An untraced one becomes a parameter."""
        if isinstance(value, (list, tuple)):
            return tuple(map(self.term, value))
        if not isinstance(value, Tensor):
            return value
        if traced := self._node_of(value):
            return traced
        if value.shape not in ((), (value.numel(),), (1, value.numel())):
            raise UnsupportedError(f"with a tensor of shape {tuple(value.shape)}")
        return node("parameter", (), value.numel(), self._operand(value, "vector"))
