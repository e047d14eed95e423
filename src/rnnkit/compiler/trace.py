"""Traces a step by calling it on symbols.

Nothing is patched, so other threads are not disturbed. What involves no symbol, such as `weight_norm` or the sigmoid
of a parameter, runs in PyTorch with its autograd, and the result becomes an operand of the graph. A trace is cheap
enough to repeat on every call of a layer, so no flag, number or weight that the step reads can go stale.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from rnnkit.compiler.functions import FUNCTIONS, SYNONYMS, UnsupportedError
from rnnkit.compiler.graph import Graph, Node, constant, linear, node, widen

# (input, masks, states) -> new states
Step = Callable[[Any, Sequence[Any], Sequence[Any]], Sequence[Any]]

_VIEWS = ("chunk", "split", "getitem", "narrow", "detach", "to")
_FILLS = {"zeros": 0, "ones": 1, "new_zeros": 0, "new_ones": 1}


class Trace(NamedTuple):
    graph: Graph
    operands: list[Tensor]
    gates: dict[str, Node]


class _Traced:
    """PyTorch hands any call that involves one of these to `__torch_function__`."""

    def __init__(self, tracer: _Tracer) -> None:
        self.tracer = tracer

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        flat = (
            each for arg in (*args, *kwargs.values()) for each in (arg if isinstance(arg, list | tuple) else (arg,))
        )
        tracer = next(each.tracer for each in flat if isinstance(each, _Traced))
        return tracer.call(function, args, dict(kwargs))


class _BatchSize(_Traced):
    """Can only give its size to zeros or ones, since a kernel works on any number of rows."""

    def __eq__(self, other: object) -> bool:
        if other is not self:
            raise UnsupportedError("a test of the batch size")
        return True

    __hash__ = None  # type: ignore[assignment]


class Symbol(_Traced):
    """Stands for a (batch, width) tensor."""

    dtype, device, ndim = torch.float32, torch.device("cpu"), 2

    def __init__(self, tracer: _Tracer, value: Node, shared: bool = False) -> None:
        super().__init__(tracer)
        self.node = value
        self.shared = shared  # whether its memory would also be another tensor's

    @property
    def shape(self) -> tuple[_BatchSize, int]:
        return self.tracer.batch, self.node.width

    @property
    def data(self) -> Symbol:
        return self.detach()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def where(self, condition: Any, other: Any) -> Any:
        return torch.where(condition, cast(Tensor, self), other)

    def __bool__(self) -> bool:
        raise UnsupportedError("a branch on the value of a tensor")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name)):
            raise UnsupportedError(f"Tensor.{name}")
        return partial(_method(name), self)


def _method(name: str) -> Callable[..., Any]:
    """A method of Tensor, dispatched as PyTorch would, so that function modes see it."""
    function = getattr(Tensor, name)
    return lambda *args, **kwargs: handle_torch_function(function, args[:1], *args, **kwargs)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "and", "or", "floordiv", "mod")
for _name in (
    "neg",
    "abs",
    "invert",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "getitem",
    "setitem",
    "matmul",
    "float",
    "len",
):
    setattr(Symbol, f"__{_name}__", _method(f"__{_name}__"))
for _name in (form + each for each in _ARITHMETIC for form in ("", "r", "i")):
    setattr(Symbol, f"__{_name}__", _method(f"__{_name}__"))


def _spelling(name: str) -> tuple[str, bool, bool]:
    """A function's plain name, whether it works in place, and whether its operands are swapped."""
    bare = name.strip("_")
    form = bare[0] if name.startswith("__") and bare[1:] in (*_ARITHMETIC, "div") else ""
    bare = bare.removeprefix(form)
    if name == "__float__":
        bare = "item"
    return SYNONYMS.get(bare, bare), form == "i" or (name.endswith("_") and not name.startswith("_")), form == "r"


class _Tracer:
    def __init__(self, named_in: CodeType | None) -> None:
        self.batch = _BatchSize(self)
        self.operands: list[Tensor] = []
        self.frame: FrameType | None = None
        self._named_in = named_in
        self._numbers: dict[tuple[int, str], tuple[int, Tensor]] = {}  # holding a tensor keeps its id its own
        self._recording = torch.is_grad_enabled()

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._recording and not torch.is_grad_enabled():
            raise UnsupportedError("torch.no_grad or a custom autograd.Function")
        if self._named_in and not self.frame:
            self.frame = sys._getframe()
            while self.frame and self.frame.f_code is not self._named_in:
                self.frame = self.frame.f_back
        name, in_place, swapped = _spelling(function.__name__)
        in_place |= kwargs.pop("inplace", False)
        try:
            result = self._evaluate(name, args[::-1] if swapped else args, kwargs)
        except (UnsupportedError, TypeError, ValueError) as error:
            raise UnsupportedError(f"{name} {error}".strip()) from error
        if in_place:
            if not isinstance(args[0], Symbol) or args[0].shared:
                raise UnsupportedError(f"{name} in place on an input, a state, a parameter or a view")
            args[0].node = result
            return args[0]
        shared = name in _VIEWS
        if shared and isinstance(args[0], Symbol):
            args[0].shared = True
        if isinstance(result, tuple):
            return tuple(Symbol(self, each, shared) for each in result)
        return Symbol(self, result, shared)

    def _evaluate(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "linear":
            return self._linear(*args, **kwargs)
        if name == "matmul":
            return self._linear(*args, transposed=True, **kwargs)
        if name == "addmm":
            return self._linear(args[1], args[2], args[0], transposed=True, **kwargs)
        if name in _FILLS:
            *_, rows, width = args[-1] if isinstance(args[-1], list | tuple) else args
            if rows is self.batch and kwargs.get("dtype") in (None, torch.float32):
                return widen(constant(_FILLS[name]), width)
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
        if isinstance(value, _Traced) and (value.tracer is not self or value is self.batch):
            raise UnsupportedError("of the batch size, or of a value kept from another step")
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
