"""Inference in ONNX Runtime, through its own LSTM, GRU and RNN operators."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.layers.cases import GATES, Contender, Problem
from benchmarks.layers.torch_contenders import TOLERANCES

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before ONNX Runtime is imported

_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}  # ONNX's gates, by their place in torch.nn


def _model(problem: Problem) -> Any:
    """One node, for one direction and equal lengths, with constant weights so that the runtime packs them once."""
    from onnx import TensorProto, helper, numpy_helper

    case = problem.case
    input_weight, weight, *biases = (
        np.concatenate([np.split(each.detach().numpy(), GATES[case.cell])[gate] for gate in _GATE_ORDER[case.cell]])
        for each in problem.layer.parameters()
    )
    constants = {"W": input_weight, "R": weight, "B": np.concatenate(biases)}
    attributes = {"linear_before_reset": 1} if case.cell == "gru" else {}
    node = helper.make_node(case.cell.upper(), ["X", *constants], ["Y"], "layer", hidden_size=case.hidden, **attributes)
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, list(problem.x.shape))],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, [case.steps, 1, case.batch, case.hidden])],
        [numpy_helper.from_array(value[None], name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _quantised(model: Any) -> bytes:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    logging.disable(logging.WARNING)  # it advises preprocessing, which has nothing to do on one node
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(model, path, weight_type=QuantType.QInt8)
        content = path.read_bytes()
    if b"DynamicQuantizeLSTM" not in content:
        raise SystemExit("ONNX Runtime did not quantise the layer")
    return content


def onnx_runtime(problem: Problem, threads: int, int8: bool = False) -> Contender:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = _model(problem)
    content = _quantised(model) if int8 else model.SerializeToString()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    inputs = {"X": problem.x.numpy()}
    return Contender(
        lambda: session.run(["Y"], inputs), lambda result: [result[0][:, 0]], TOLERANCES["int8" if int8 else "float32"]
    )
