"""A graph as a file."""

from collections.abc import Callable

import torch
from onnx import ModelProto, StringStringEntryProto, helper

from rnnkit import limits
from rnnkit.data.examples import FilePath
from rnnkit.data.modelfile import KEY, state_as_text
from rnnkit.data.outputs import write_whole
from rnnkit.errors import ModelFileError
from rnnkit.export.builder import IR_VERSION, OPSET, Graph
from rnnkit.features.batch import State


def write_graph(path: FilePath, build: Callable[[], None], int8: bool, state: State | None = None) -> None:
    """Write what `build` puts in a graph as one file, with `state` as its metadata."""
    graph = Graph(int8)
    with graph.building(), torch.no_grad():
        build()
    size = sum(each.ByteSize() for each in graph.constants.values())
    if size > limits.ONNX_BYTES:
        raise ModelFileError(f"{path}: the model has {size / 2**30:.1f} GiB, and an ONNX file holds 2; try int8")
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph.proto(), opset_imports=opsets, ir_version=IR_VERSION, producer_name="rnnkit")
    content = model.SerializeToString()
    if state is not None:  # protocol buffers that are joined merge, so the metadata can hold the checksum of the rest
        entry = StringStringEntryProto(key=KEY, value=state_as_text(state, content))
        content += ModelProto(metadata_props=[entry]).SerializeToString()
    write_whole(path, content)
