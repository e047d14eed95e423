"""The back ends that run a trained network: PyTorch and ONNX Runtime. The package `onnx` exports the graphs."""
