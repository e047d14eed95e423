"""The speed, memory and accuracy of the layers beside torch.nn, JAX and ONNX Runtime."""
