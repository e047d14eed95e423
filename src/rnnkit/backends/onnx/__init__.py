"""Exports PyTorch modules to ONNX, by running their code on symbolic tensors that record an ONNX graph."""

from rnnkit.errors import require

require("onnx", "onnx")
