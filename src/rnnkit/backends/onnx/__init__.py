"""Derives ONNX graphs from PyTorch modules by tracing them."""

from rnnkit.errors import require

require("onnx", "onnx")
