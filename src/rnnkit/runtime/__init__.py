"""Exported models in ONNX Runtime, with no PyTorch."""
