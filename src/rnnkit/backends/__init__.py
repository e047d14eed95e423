"""What runs a trained network: PyTorch or ONNX Runtime. The package `onnx` writes the graphs for the latter."""
