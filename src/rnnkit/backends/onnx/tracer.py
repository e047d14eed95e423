"""Runs PyTorch code on symbolic values, and writes the resulting graph as an ONNX file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from onnx import ModelProto, StringStringEntryProto, helper
from torch.overrides import TorchFunctionMode

from rnnkit import limits
from rnnkit.backends.onnx import builder, control_flow, leaves, operations, ragged, recurrent  # noqa: F401  (they register the translations)
from rnnkit.backends.onnx.builder import IR_VERSION, OPSET, Graph, Value, as_value, node, torch_dtype, type_proto
from rnnkit.errors import ModelFileError
from rnnkit.io.examples import FilePath
from rnnkit.network.base import GraphInterface
from rnnkit.storage.modelfile import KEY, state_as_text
from rnnkit.storage.outputs import write_atomically
from rnnkit.storage.schema import State


class Tracer(GraphInterface):
    """Declares the inputs and outputs of the ONNX graph that is being traced."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._inputs: dict[str, Value] = {}
        self._sizes: dict[str, Any] = {}  # the size of each named axis of the required inputs

    def input(self, name: str, dtype: Any, *axes: int | str) -> Any:
        if name not in self._inputs:
            value = Value(name, torch_dtype(dtype), [axis if isinstance(axis, int) else None for axis in axes])
            kind = type_proto(dtype, axes)
            if builder.current.get() is self._graph:
                self._sizes |= {axis: value.size(dim) for dim, axis in enumerate(axes) if isinstance(axis, str)}
            else:
                kind = helper.make_optional_type_proto(kind)
                (value,) = node("OptionalGetElement", value, outputs=[value])
            self._graph.inputs.append(helper.make_value_info(name, kind))
            self._inputs[name] = value
        return self._inputs[name]

    def output(self, name: str, value: Any, *axes: int | str) -> None:
        value = as_value(value)
        self._graph.output(name, value, [*axes, *value.dims[len(axes) :]])

    def packed(self, padded: Any, lengths: Any) -> Any:
        return ragged.packed(padded, lengths)

    def padded(self, rows: Any, lengths: Any, axis: str, fill: float | None = None) -> Any:
        return ragged.padded(rows, lengths, self._sizes.get(axis), fill)

    def branch(self, name: str, given: Callable[[], Sequence[Any]], missing: Callable[[], Sequence[Any]]) -> list[Any]:
        return control_flow.branch(name, given, missing)


class _Tracing(TorchFunctionMode):
    """A PyTorch function mode that turns calls on symbolic tensors into ONNX nodes. Other calls run as usual."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if _is_symbolic([args, *(kwargs or {}).values()]):
            return Value.__torch_function__(function, types, args, kwargs)
        return function(*args, **(kwargs or {}))


def _is_symbolic(argument: Any) -> bool:
    if isinstance(argument, slice):
        argument = argument.start, argument.stop
    return any(map(_is_symbolic, argument)) if isinstance(argument, tuple | list) else isinstance(argument, Value)


def graph_bytes(trace: Callable[[Tracer], None], int8: bool) -> bytes:
    """Run `trace` to record an ONNX graph, and return it as a serialized model."""
    graph = Graph(int8)
    with graph.building(), torch.no_grad(), _Tracing():
        trace(Tracer(graph))
    size = sum(each.ByteSize() for each in graph.constants.values())
    if size > limits.ONNX_BYTES:
        raise ModelFileError(f"the model has {size / 2**30:.1f} GiB, and an ONNX file holds 2; try int8")
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph.proto(), opset_imports=opsets, ir_version=IR_VERSION, producer_name="rnnkit")
    return model.SerializeToString()


def write_graph(path: FilePath, trace: Callable[[Tracer], None], int8: bool, state: State | None = None) -> None:
    """Write the graph that `trace` records to the file `path`, with `state` as its metadata."""
    content = graph_bytes(trace, int8)
    if state is not None:  # concatenated protocol buffers merge, so the metadata can hold the graph's checksum
        entry = StringStringEntryProto(key=KEY, value=state_as_text(state, content))
        content += ModelProto(metadata_props=[entry]).SerializeToString()
    write_atomically(path, content)
