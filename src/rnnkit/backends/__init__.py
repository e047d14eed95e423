"""The back ends that run a trained network, in PyTorch or ONNX Runtime, and the exporter that writes ONNX files."""
