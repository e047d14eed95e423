"""A graph as a file."""

from collections.abc import Callable, Mapping

import torch
from onnx import helper

from rnnkit.data.examples import FilePath
from rnnkit.data.modelfile import write_whole
from rnnkit.errors import ModelFileError
from rnnkit.export.builder import IR_VERSION, OPSET, Graph

_MOST_BYTES = 2**31 - 2**24  # a protocol buffer holds 2 GiB, and the nodes need some of them


def write_graph(path: FilePath, build: Callable[[], None], int8: bool, metadata: Mapping[str, str]) -> None:
    """Write what `build` puts in a graph as one file. A file already there stays whole if this fails."""
    graph = Graph(int8)
    with graph.building(), torch.no_grad():
        build()
    size = sum(each.ByteSize() for each in graph.constants.values()) + sum(map(len, metadata.values()))
    if size > _MOST_BYTES:
        raise ModelFileError(f"{path}: the model has {size / 2**30:.1f} GiB, and an ONNX file holds 2; try int8")
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph.proto(), opset_imports=opsets, ir_version=IR_VERSION, producer_name="rnnkit")
    helper.set_model_props(model, dict(metadata))
    write_whole(path, model.SerializeToString())
