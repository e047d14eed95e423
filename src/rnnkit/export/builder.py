"""Writes an ONNX graph as one writes NumPy: `op.Sigmoid(x @ weight + 1)` adds its nodes to the graph being built.

An argument may be a `Value`, a number, a list or an array, which are kept exactly, or a PyTorch tensor. A tensor is a
weight, which an int8 graph stores rounded.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from torch import Tensor

from rnnkit.data.int8 import Int8, to_int8

OPSET, IR_VERSION = 18, 8

Shape = Sequence[int | str | None]
"""A size, or the name of one that varies, for each axis."""

_INTEGER = ("Shape", "Size", "ArgMax")
_BOOLEAN = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_END = 2**62


def _binary(kind: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        other = constant(other, self.dtype) if isinstance(other, int | float) else other
        return node(kind, other, self)[0] if swapped else node(kind, self, other)[0]

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph. Its operators and methods mean what they do in NumPy."""

    name: str
    dtype: np.dtype[Any]

    __array_ufunc__ = None  # so that an array on the left of an operator leaves it to this class

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __floordiv__ = _binary("Div")  # of whole numbers that are not negative
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __matmul__, __and__, __or__ = _binary("MatMul"), _binary("And"), _binary("Or")
    equals, maximum, minimum = _binary("Equal"), _binary("Max"), _binary("Min")

    def __neg__(self) -> Value:
        return op.Neg(self)

    def __invert__(self) -> Value:
        return op.Not(self)

    def __getitem__(self, index: Any) -> Value:
        """Slices without a step, None and an ellipsis; or one number or Value, to gather along its axis."""
        parts = index if isinstance(index, tuple) else (index,)
        split = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        axes = [at if at < split else at - len(parts) for at in range(len(parts))]
        added = [axis for axis, part in zip(axes, parts, strict=True) if part is None]
        result = op.Unsqueeze(self, added) if added else self
        for axis, part in reversed(list(zip(axes, parts, strict=True))):
            if isinstance(part, int | Value):
                result = op.Gather(result, part, axis=axis)
            elif isinstance(part, slice) and (part.start is not None or part.stop is not None):
                start, stop = (0 if part.start is None else part.start), (_END if part.stop is None else part.stop)
                result = op.Slice(result, vector(start), vector(stop), [axis])
        return result

    def __iter__(self) -> Iterator[Value]:
        raise TypeError("the length of a Value is not known until the graph runs")

    def size(self, axis: int) -> Value:
        return op.Shape(self)[axis]

    def astype(self, dtype: DTypeLike) -> Value:
        return node("Cast", self, dtypes=[dtype], to=_element(dtype))[0]

    def reshape(self, *sizes: int | Value) -> Value:
        """A size of 0 keeps the axis as it is."""
        return op.Reshape(self, vector(*sizes))

    def expand(self, *sizes: int | Value) -> Value:
        return op.Expand(self, vector(*sizes))

    def transpose(self, *axes: int) -> Value:
        return op.Transpose(self, perm=axes)

    def sum(self, *axes: int, keepdims: bool = False) -> Value:
        return op.ReduceSum(self, list(axes) or None, keepdims=keepdims)

    def mean(self, *axes: int, keepdims: bool = False) -> Value:
        return op.ReduceMean(self, list(axes) or None, keepdims=keepdims)

    def max(self, *axes: int, keepdims: bool = False) -> Value:
        return op.ReduceMax(self, list(axes) or None, keepdims=keepdims)


class Graph:
    """Collects the nodes that are made inside `with graph.building():`."""

    def __init__(self, int8: bool = False, outer: Graph | None = None) -> None:
        self.int8 = int8
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.constants: dict[str, onnx.TensorProto] = outer.constants if outer else {}
        self._numbers: Iterator[int] = outer._numbers if outer else count()
        self.outer = outer

    @contextmanager
    def building(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def fresh_name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def proto(self) -> onnx.GraphProto:
        """The outermost graph holds the constants of all."""
        constants = [] if self.outer else list(self.constants.values())
        return helper.make_graph(self.nodes, self.fresh_name("graph"), self.inputs, self.outputs, constants)


_current: ContextVar[Graph] = ContextVar("graph")


def _element(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def graph_input(name: str, dtype: DTypeLike, *shape: int | str | None) -> Value:
    """One that is declared inside a `branch` is optional: only the calls that take that branch need to give it."""
    graph, value = _current.get(), Value(name, np.dtype(dtype))
    kind = helper.make_tensor_type_proto(_element(dtype), shape)
    if graph.outer is None:
        graph.inputs.append(helper.make_value_info(name, kind))
        return value
    graph.outer.inputs.append(helper.make_value_info(name, helper.make_optional_type_proto(kind)))
    return op.OptionalGetElement(value)


def graph_output(name: str, value: Value, shape: Shape | None) -> None:
    graph = _current.get()
    graph.nodes.append(helper.make_node("Identity", [value.name], [name]))
    graph.outputs.append(helper.make_tensor_value_info(name, _element(value.dtype), shape))


def constant(value: Any, dtype: DTypeLike | None = None) -> Value:
    """Python's floats become float32. Equal constants are stored once."""
    array = np.asarray(value, dtype, order="C")
    if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray):
        array = array.astype(np.float32)
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(array.data)
    name = f"constant_{digest.hexdigest()[:16]}"
    if name not in (constants := _current.get().constants):
        constants[name] = numpy_helper.from_array(array, name)
    return Value(name, array.dtype)


def _rounded(tensor: Tensor) -> Int8 | None:
    return to_int8(tensor.numpy(force=True)) if _current.get().int8 else None


def weight(tensor: Tensor, *shape: int) -> Value:
    """A tensor, in another `shape` if one is given. Its own rows are what int8 gives a scale each."""
    if (rounded := _rounded(tensor)) is None:
        return constant(tensor.numpy(force=True).reshape(shape or tensor.shape))
    values = constant(rounded.codes).astype(np.float32) * constant(rounded.scales).astype(np.float32)
    return values.reshape(*shape) if shape else values


def lookup(table: Tensor, rows: Value) -> Value:
    """`table[rows]`. A table in int8 stays so in memory."""
    if (rounded := _rounded(table)) is None:
        return weight(table)[rows]
    scales = constant(rounded.scales).astype(np.float32)
    return constant(rounded.codes)[rows].astype(np.float32) * (scales[rows] if len(rounded.scales) > 1 else scales[0])


def _value(argument: Any) -> Value:
    if isinstance(argument, Value):
        return argument
    return weight(argument) if isinstance(argument, Tensor) else constant(argument)


def node(kind: str, *arguments: Any, dtypes: Sequence[DTypeLike] = (), **attributes: Any) -> list[Value]:
    """The results of an ONNX operator. `dtypes` are theirs, where there are several or the type is not the usual."""
    graph, inputs = _current.get(), [None if each is None else _value(each) for each in arguments]
    if not dtypes:
        like = [each for each in inputs if each][kind == "Where"]
        dtypes = [np.int64 if kind in _INTEGER else np.bool_ if kind in _BOOLEAN else like.dtype]
    results = [Value(graph.fresh_name(kind), np.dtype(dtype)) for dtype in dtypes]
    names = [each.name if each else "" for each in inputs]
    graph.nodes.append(helper.make_node(kind, names, [each.name for each in results], **attributes))
    return results


class _Operators:
    """`op.Name(*inputs, **attributes)` is the ONNX operator of that name, if it has one result."""

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return lambda *arguments, **attributes: node(kind, *arguments, **attributes)[0]


op = _Operators()


def vector(*numbers: int | Value) -> Value:
    """Whole numbers, some of which may be known only when the graph runs."""
    if not any(isinstance(each, Value) for each in numbers):
        return constant(numbers, np.int64)
    return op.Concat(*(each[None] if isinstance(each, Value) else [each] for each in numbers), axis=0)


def arange(size: Value) -> Value:
    return op.Range(0, size, 1)


def _inner(function: Callable[..., Sequence[Value]], like: Sequence[Value], shape: Shape | None) -> tuple[Any, ...]:
    """A function as a graph within the present one, and the types of its results."""
    outer = _current.get()
    inner = Graph(outer.int8, outer)
    with inner.building():
        given = [Value(inner.fresh_name("step"), each.dtype) for each in like]
        inner.inputs = [helper.make_tensor_value_info(each.name, _element(each.dtype), shape) for each in given]
        results = function(*given)
        for each in results:
            graph_output(inner.fresh_name("result"), each, shape)
    return inner.proto(), [each.dtype for each in results]


def scan(
    step: Callable[..., Sequence[Value]], states: Sequence[Value], sequences: Sequence[Value], reverse: bool = False
) -> list[Value]:
    """Loops over the first axis of `sequences`. `step(*states, *slices)` gives the new states, then its outputs.

    The results are the last states, then the outputs in the sequences' order. Whatever `step` sees is a matrix.
    """
    body, dtypes = _inner(step, [*states, *sequences], (None, None))
    return node(
        "Scan",
        *states,
        *sequences,
        dtypes=dtypes,
        body=body,
        num_scan_inputs=len(sequences),
        scan_input_directions=[int(reverse)] * len(sequences),
        scan_output_directions=[int(reverse)] * (len(dtypes) - len(states)),
    )


def branch(name: str, given: Callable[[], Sequence[Value]], missing: Callable[[], Sequence[Value]]) -> list[Value]:
    """The results of the first function if a call has the input `name`, else of the second. The other does not run."""
    (first, dtypes), (second, _) = _inner(given, (), None), _inner(missing, (), None)
    test = op.OptionalHasElement(Value(name, np.dtype(bool)))
    return node("If", test, dtypes=dtypes, then_branch=first, else_branch=second)
