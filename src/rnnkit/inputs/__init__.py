"""One package per kind of input. In each, `features` uses only NumPy, and `encoder` is the PyTorch part."""
