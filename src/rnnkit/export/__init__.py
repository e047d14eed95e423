"""Networks and layers as ONNX graphs, written directly with the onnx package."""

from rnnkit.errors import require

require("onnx", "onnx")
