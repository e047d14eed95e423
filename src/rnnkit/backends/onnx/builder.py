"""Symbolic tensors, and the ONNX graph that records what is done to them.

`op.Sigmoid(x @ w + 1)` adds three nodes to the current graph. An argument may be a `Value`, a number, a list, an array
or a tensor. Every value has a known type and rank, and knows which of its sizes are fixed.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, partialmethod
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from rnnkit.errors import OptionError
from rnnkit.storage.int8 import Int8, to_int8
from rnnkit.symbolic import Symbolic

OPSET, IR_VERSION = 18, 8

Dims = tuple[int | None, ...]
"""A symbolic tensor's shape: the size of each axis, or None where it is known only when the ONNX graph runs."""

TRANSLATIONS: dict[Hashable, Callable[..., Any]] = {}
"""The function that emits ONNX nodes for each operation, keyed by PyTorch name, "numpy.NAME", or rnnkit function."""

_VIEWS = {"getitem", "reshape", "view", "flatten", "ravel", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"}
_VIEWS |= {"t", "movedim", "expand", "expand_as", "narrow", "select", "split", "chunk", "unbind"}
_SMALL = 1024  # elements; shape inference sees constants up to this size, and larger integer ones may be narrowed


def translates[Function: Callable[..., Any]](*keys: Hashable) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the ONNX translation of `keys`, by default its own name."""

    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(keys or [function.__name__.strip("_")], function))
        return function

    return register


def unsupported(what: str) -> NoReturn:
    """Abort an ONNX export with an OptionError that names `what`, the operation that cannot be translated."""
    raise OptionError(f"this network cannot be exported, because it uses {what}")


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Emit the ONNX nodes for the PyTorch or NumPy operation `name`. A trailing underscore means in place."""
    if name.endswith("_") and name[:-1] in TRANSLATIONS:
        if not isinstance(args[0], Value):
            unsupported(f"{name} to change a tensor in place that does not depend on the inputs")
        return args[0].overwrite(call(name[:-1], *args, **kwargs))
    if name not in TRANSLATIONS:
        unsupported(f"{name}, which has no ONNX translation")
    kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(key, key): value for key, value in kwargs.items()}
    in_place = kwargs.pop("inplace", False)
    try:
        result = TRANSLATIONS[name](*args, **kwargs)
    except OptionError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        unsupported(f"{name} with arguments that have no ONNX translation ({error})")
    if name in _VIEWS and isinstance(args[0], Value) and not (name == "getitem" and _copies(args[1])):
        for view in result if isinstance(result, tuple) else [result]:
            view.aliases = args[0].aliases
            view.aliases.append(view)
    return args[0].overwrite(result) if in_place else result


def _copies(index: Any) -> bool:
    """Tell whether `tensor[index]` is advanced indexing, for which PyTorch returns a copy and not a view."""
    parts = index if type(index) is tuple else [index]
    return any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts)


class Value(Symbolic):
    """A symbolic tensor in an ONNX graph. It has the methods and operators of `torch.Tensor`, which add ONNX nodes."""

    device, is_cpu, is_cuda, requires_grad = torch.device("cpu"), True, False, False
    is_nested, is_sparse, grad_fn = False, False, None

    def __init__(self, name: str, dtype: torch.dtype, dims: Sequence[int | None]) -> None:
        self.name, self.dtype, self.dims = name, dtype, tuple(dims)
        self.aliases: list[Value] = [self]
        """The symbolic tensors that would share memory with this one in PyTorch, as views, including itself."""
        self.fill: Any = None
        """The number that every element of this tensor is known to equal, as after `torch.full`, or else None."""
        self.packed_from: tuple[Value, Value] | None = None
        """The (padded batch, lengths) that this tensor was made from by removing the padding, or else None."""

    def __repr__(self) -> str:
        return f"Value({self.name}, {self.dtype}, {self.dims})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name in TRANSLATIONS or hasattr(Tensor, name)):
            raise AttributeError(name)
        return partial(call, name, self)

    def translate(self, leaf: Callable[..., Any], *arguments: Any) -> Any:
        return TRANSLATIONS[leaf](*arguments)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.replace("__setitem__", "setitem_")
        return call(name.strip("_") if name.startswith("_") else name, *args, **(kwargs or {}))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(f"numpy.{function.__name__}", *args, **kwargs)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
        name = function.__name__ if method == "__call__" else f"numpy.{function.__name__}.{method}"
        return call(name, *(args if dtype is None else [cast(each, dtype) for each in args]), **kwargs)

    def overwrite(self, new: Value) -> Value:
        """Emulate an in-place update by rebinding this tensor to `new`. Its other views go stale, and are refused."""
        name, dims = cast(new, self.dtype).name, new.dims
        for alias in self.aliases:
            alias.name = ""
        vars(self).update(vars(Value(name, self.dtype, dims)), aliases=[self])
        return self

    def shaped(self, dims: Sequence[int | None]) -> Value:
        """Set this symbolic tensor's static shape, where ONNX's shape inference cannot tell it, and return it."""
        self.dims = tuple(dims)
        return self

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The tensor's shape: an int for each static axis, and a symbolic `Size` for each dynamic one."""
        return tuple(map(self.size, range(self.ndim)))

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return self.shape
        return Size(op.Gather(op.Shape(self), dim % self.ndim)) if self.dims[dim] is None else self.dims[dim]

    data = property(lambda self: self)
    T = property(lambda self: self.permute(*reversed(range(self.ndim))))
    mT = property(lambda self: self.transpose(-2, -1))

    def __len__(self) -> int:
        if self.dims[0] is None:
            unsupported("len() of, or a loop over, an axis whose size is free; x.shape[0] gives that size")
        return self.dims[0]

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __bool__(self, *_: Any, **__: Any) -> NoReturn:
        unsupported("a tensor's values or free sizes in Python, as in `if`, `range`, `int`, `item` or `tolist`")

    __int__ = __float__ = __index__ = __array__ = item = tolist = numpy = __bool__

    def __setitem__(self, index: Any, new: Any) -> None:
        call("setitem_", self, index, new)

    def __hash__(self) -> int:
        return id(self)

    if TYPE_CHECKING:  # the loop below adds the operators

        def __getitem__(self, index: Any) -> Value: ...

        def __neg__(self) -> Value: ...

        __invert__ = __neg__
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __floordiv__ = __getitem__
        __mod__ = __matmul__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __getitem__


class Size(Value, torch.SymInt):  # type: ignore[misc]
    """The symbolic size of a dynamic axis. It is a `SymInt`, so that PyTorch accepts it in `zeros(size, 3)`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init__(self, value: Value) -> None:
        Value.__init__(self, value.name, torch.int64, ())


def _operator(self: Value, name: str, *others: Any, swapped: bool = False) -> Any:
    if not all(isinstance(each, int | Size) for each in (self, *others)):
        return call(name, *others, self) if swapped else call(name, self, *others)
    name = name.rstrip("_")  # like an int, a size is never changed in place
    if name in ("mul", "floordiv") and isinstance(others[0], int) and others[0] == 1 and (name == "mul" or not swapped):
        return self
    result = call(name, *others, self) if swapped else call(name, self, *others)
    return Size(result) if result.dtype == torch.int64 else result


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "lshift", "rshift"):
    setattr(Value, f"__{_name}__", partialmethod(_operator, _name))
    setattr(Value, f"__r{_name}__", partialmethod(_operator, _name, swapped=True))
    setattr(Value, f"__i{_name}__", partialmethod(_operator, f"{_name}_"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem"):
    setattr(Value, f"__{_name}__", partialmethod(_operator, _name))


class Graph:
    """An ONNX graph under construction, which collects the nodes made inside `with graph.building():`."""

    def __init__(self, int8: bool = False, outer: Graph | None = None) -> None:
        self.int8, self.outer = int8, outer
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.constants: dict[str, onnx.TensorProto] = outer.constants if outer else {}
        self.computed: dict[str, list[Value]] = {}
        """The outputs of each distinct ONNX node added so far, for common subexpression elimination."""
        self._numbers: Iterator[int] = outer._numbers if outer else count()

    @contextmanager
    def building(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def fresh_name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"

    def output(self, name: str, value: Value, axes: Sequence[int | str | None]) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self.outputs.append(helper.make_value_info(name, type_proto(value.dtype, axes)))

    def proto(self) -> onnx.GraphProto:
        """Build the ONNX protobuf, without unused nodes. The outermost graph holds its subgraphs' constants too."""
        needed, nodes = {each.name for each in self.outputs}, []
        for each in reversed(self.nodes):
            if not needed.isdisjoint(each.output):
                nodes.append(each)
                needed.update(_names_read(each))
        constants = [] if self.outer else [tensor for name, tensor in self.constants.items() if name in needed]
        return helper.make_graph(nodes[::-1], self.fresh_name("graph"), self.inputs, self.outputs, constants)


current: ContextVar[Graph] = ContextVar("graph")


def _names_read(node: onnx.NodeProto) -> list[str]:
    return [*node.input, *(name for each in node.attribute for inner in each.g.node for name in _names_read(inner))]


def torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(str(torch_dtype(dtype)).removeprefix("torch."))


def type_proto(dtype: Any, axes: Sequence[int | str | None]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(_numpy_dtype(dtype)), axes)


def constant(value: Any, dtype: Any = None) -> Value:
    """Add an unquantized constant to the ONNX graph, stored once however often used. Python floats become float32."""
    if dtype is None and not isinstance(value, np.ndarray | Tensor) and np.asarray(value).dtype == np.float64:
        dtype = np.float32
    value = value.numpy(force=True) if isinstance(value, Tensor) else value
    array = np.asarray(value, None if dtype is None else _numpy_dtype(dtype), order="C")
    if array.dtype == np.int64 and array.size > _SMALL and np.array_equal(array, narrow := array.astype(np.int16)):
        return cast(constant(narrow), np.int64)
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(array.data)
    name = f"constant_{digest.hexdigest()[:16]}"
    if name not in (constants := current.get().constants):
        constants[name] = numpy_helper.from_array(array, name)
    return Value(name, torch_dtype(array.dtype), array.shape)


def _quantized(tensor: Tensor) -> Int8 | None:
    return to_int8(tensor.numpy(force=True)) if current.get().int8 else None


def weight(tensor: Tensor, *shape: int) -> Value:
    """Add a weight tensor to the ONNX graph, reshaped to `shape` if given. An int8 export stores it quantized."""
    if (quantized := _quantized(tensor)) is None:
        return constant(tensor.reshape(shape or tensor.shape))
    values = constant(quantized.codes).float() * constant(quantized.scales).float()
    return values.reshape(*shape) if shape else values


def lookup(table: Any, rows: Value) -> Value:
    """Emit ONNX nodes for the embedding lookup `table[rows]`. An int8 export dequantizes only the gathered rows."""
    if not isinstance(table, torch.nn.Parameter) or (quantized := _quantized(table)) is None:
        return op.Gather(table, rows)
    scales = constant(quantized.scales).float()
    return constant(quantized.codes)[rows].float() * (scales[rows] if len(quantized.scales) > 1 else scales[0])


def as_value(argument: Any) -> Value:
    """Convert an argument to a symbolic ONNX tensor: a parameter becomes a weight, and other data a constant."""
    if not isinstance(argument, Value):
        return weight(argument) if isinstance(argument, torch.nn.Parameter) else constant(argument)
    if not argument.name:
        unsupported("a tensor after changing another view of it in place")
    return argument


def cast(argument: Any, dtype: Any) -> Value:
    if isinstance(argument, int | float):
        return constant(argument, dtype)
    value = as_value(argument)
    same = value.dtype == torch_dtype(dtype)
    return value if same else op.Cast(value, to=type_proto(dtype, ()).tensor_type.elem_type)


def node(kind: str, *arguments: Any, outputs: int | Sequence[Value] = 1, **attributes: Any) -> list[Value]:
    """Add an ONNX node of type `kind` and return its outputs. `outputs` is their number, or examples of their types."""
    graph, inputs = current.get(), [None if each is None else as_value(each) for each in arguments]
    sources = ["" if each is None else each.name for each in inputs]
    while sources and not sources[-1]:  # ONNX Runtime crashes on some optional inputs that are named as missing
        sources.pop()
    if (key := repr((kind, sources, attributes))) not in graph.computed:
        names = [graph.fresh_name(kind) for _ in (range(outputs) if isinstance(outputs, int) else outputs)]
        graph.nodes.append(proto := helper.make_node(kind, sources, names, **attributes))
        like = _inferred(proto, inputs) if isinstance(outputs, int) else outputs
        graph.computed[key] = [Value(name, each.dtype, each.dims) for name, each in zip(names, like, strict=True)]
    return [Value(each.name, each.dtype, each.dims) for each in graph.computed[key]]


def _inferred(proto: onnx.NodeProto, inputs: Sequence[Value | None]) -> list[Value]:
    """Infers the types and sizes of a node's outputs with ONNX's shape inference."""
    graph, kind = current.get(), proto.op_type
    types = {each.name: type_proto(each.dtype, each.dims) for each in inputs if each is not None}
    known = {name: graph.constants[name] for name in types.keys() & graph.constants.keys()}
    known = {name: tensor for name, tensor in known.items() if np.prod(tensor.dims) <= _SMALL}
    opsets, schema = [helper.make_opsetid("", OPSET)], onnx.defs.get_schema(kind, OPSET)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, known, opset_imports=opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        unsupported(f"ONNX's {kind} on {inputs} ({error})")
    return [_typed(name, inferred[name].tensor_type) for name in proto.output]


def _typed(name: str, kind: Any) -> Value:
    dims = [each.dim_value if each.HasField("dim_value") else None for each in kind.shape.dim]
    return Value(name, torch_dtype(helper.tensor_dtype_to_np_dtype(kind.elem_type)), dims)


class _Operators:
    """A namespace in which `op.Name(*inputs, **attributes)` adds the ONNX node `Name` and returns its one output."""

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return lambda *arguments, **attributes: node(kind, *arguments, **attributes)[0]


op = _Operators()


def vector(*numbers: int | Value) -> Value:
    """Build a 1-D int64 ONNX tensor, such as a shape, from ints and scalars that are known only at run time."""
    if not any(isinstance(each, Value) for each in numbers):
        return constant(numbers, np.int64)
    return op.Concat(*(op.Unsqueeze(cast(each, np.int64), [0]) for each in numbers), axis=0)
