"""Traces a step by calling it on symbols.

Nothing is patched, so other threads are not disturbed. What involves no symbol, such as `weight_norm` or the sigmoid
of a parameter, runs in PyTorch with its autograd, and the result becomes an operand of the graph. A trace is cheap
enough to repeat on every call of a layer, so no flag, number or weight that the step reads can go stale.
"""

import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler.functions import FUNCTIONS, KEYWORDS, SYNONYMS, UnsupportedError
from rnnkit.compiler.graph import Graph, Node, linear, node
from rnnkit.compiler.symbols import ARITHMETIC, BATCH, Symbol

# (input, masks, states) -> new states
Step = Callable[[Any, Sequence[Any], Sequence[Any]], Sequence[Any]]

_VIEWS = ("chunk", "split", "tensor_split", "getitem", "narrow", "detach", "to", "view", "view_as", "expand", "flatten")


class Trace(NamedTuple):
    graph: Graph
    operands: list[Tensor]
    gates: dict[str, Node]


def _meaning(name: str) -> tuple[str, bool, bool]:
    """A function's plain name, whether it works in place, and whether its operands are swapped."""
    bare = name.strip("_")
    form = bare[0] if name.startswith("__") and bare[1:] in (*ARITHMETIC, "div") else ""
    bare = bare.removeprefix(form)
    if name == "__float__":
        bare = "item"
    return SYNONYMS.get(bare, bare), form == "i" or (name.endswith("_") and not name.startswith("_")), form == "r"


class _Tracer:
    def __init__(self, named_in: CodeType | None) -> None:
        self.operands: list[Tensor] = []
        self.frame: FrameType | None = None
        self._named_in = named_in
        self._numbers: dict[tuple[int, str], tuple[int, Tensor]] = {}  # holding a tensor keeps its id its own
        self._recording = torch.is_grad_enabled()

    def call(self, spelling: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._recording and not torch.is_grad_enabled():
            raise UnsupportedError("torch.no_grad or a custom autograd.Function")
        if self._named_in and not self.frame:
            self.frame = sys._getframe()
            while self.frame and self.frame.f_code is not self._named_in:
                self.frame = self.frame.f_back
        name, in_place, swapped = _meaning(spelling)
        in_place |= kwargs.pop("inplace", False)
        named = {KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        try:
            result = self._evaluate(name, args[::-1] if swapped else args, named)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name} {error}".strip()) from error
        except (TypeError, ValueError) as error:
            keywords = "".join(f", {key}=" for key in kwargs)
            raise UnsupportedError(f"{name} with these arguments{keywords}") from error
        if in_place:
            if not isinstance(args[0], Symbol) or args[0].shared:
                raise UnsupportedError(f"{name} in place on an input, a state, a parameter or a view")
            args[0].node = result
            return args[0]
        shared = name in _VIEWS and not spelling.startswith("unsafe")
        if shared and isinstance(args[0], Symbol):
            args[0].shared = True
        if isinstance(result, tuple):
            return tuple(Symbol(self, each, shared) for each in result)
        return Symbol(self, result, shared)

    def _evaluate(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "linear":
            return self._linear(*args, **kwargs)
        if name == "matmul":
            return self._matmul(*args, **kwargs)
        if name == "addmm":
            return self._addmm(*args, **kwargs)
        if name not in ("view", "expand") and any(arg is BATCH for arg in args):
            raise UnsupportedError("with the batch size as a number")
        if name not in FUNCTIONS:
            raise UnsupportedError
        return FUNCTIONS[name](*map(self._term, args), **{key: self._term(arg) for key, arg in kwargs.items()})

    def _linear(self, input: Any, weight: Any, bias: Any = None, *, transposed: bool = False) -> Node:
        if not isinstance(input, Symbol) or not isinstance(weight, Tensor) or weight.dim() != 2:
            raise UnsupportedError("of anything but a value of the step and a weight matrix")
        number = self._operand(weight, "transposed" if transposed else "matrix")
        width, depth = self.operands[number].shape
        if depth != input.node.width:
            raise UnsupportedError(f"of {input.node.width} features and a matrix for {depth}")
        result = linear(input.node, number, width)
        return result if bias is None else result + self._term(bias)

    def _matmul(self, input: Any, other: Any) -> Node:
        return self._linear(input, other, transposed=True)

    def _addmm(self, input: Any, mat1: Any, other: Any, beta: float = 1, alpha: float = 1) -> Node:
        return self._matmul(mat1, other) * alpha + self._term(input) * beta

    def _operand(self, tensor: Tensor, role: str) -> int:
        key = id(tensor), role
        if key not in self._numbers:
            if not tensor.numel():
                raise UnsupportedError("of an empty tensor")
            self._numbers[key] = len(self.operands), tensor
            if not tensor.is_floating_point() or not tensor.dim():  # PyTorch would promote it
                tensor = tensor.float()
            if role == "vector" and tensor.dim() != 1:
                tensor = tensor.reshape(-1)
            self.operands.append(tensor.t() if role == "transposed" else tensor)
        return self._numbers[key][0]

    def _term(self, value: Any) -> Any:
        if isinstance(value, Symbol) and value.tracer is not self:
            raise UnsupportedError("of a value kept from another step")
        if isinstance(value, Symbol):
            return value.node
        if isinstance(value, list | tuple):
            return tuple(map(self._term, value))
        if not isinstance(value, Tensor):
            return value
        if value.shape not in ((), (value.numel(),), (1, value.numel())):
            raise UnsupportedError(f"with a tensor of shape {tuple(value.shape)}")
        return node("parameter", (), value.numel(), self._operand(value, "vector"))


def trace(
    step: Step,
    inputs: Sequence[int],
    states: Sequence[int],
    per_sequence: frozenset[int] = frozenset(),
    named_in: CodeType | None = None,
) -> Trace:
    """Trace `step` for inputs and states of the given widths, or raise UnsupportedError.

    Its gates are the local variables of the function `named_in` that hold a sigmoid or a tanh.
    """
    tracer = _Tracer(named_in)
    x, *masks = (Symbol(tracer, node("input", (), width, at), True) for at, width in enumerate(inputs))
    old = [Symbol(tracer, node("state", (), width, at), True) for at, width in enumerate(states)]
    try:
        results = step(x, masks, old)
    except UnsupportedError:
        raise
    except Exception as error:  # if the fault is the step's own, it comes up again on real tensors
        raise UnsupportedError(f"something that fails on symbols ({error})") from error
    if not all(isinstance(each, Symbol) for each in results) or [each.node.width for each in results] != list(states):
        raise UnsupportedError("results that do not match its states")
    new = tuple(each.node for each in results)
    named = tracer.frame.f_locals if tracer.frame else {}
    gates = {
        name: value.node
        for name, value in named.items()
        if isinstance(value, Symbol) and value.node.op in ("sigmoid", "tanh") and value.node not in new
    }
    shapes = tuple(tuple(operand.shape) for operand in tracer.operands)
    return Trace(Graph(tuple(inputs), per_sequence, shapes, new, new[:1]), tracer.operands, gates)
