"""The hook that lets the ONNX tracer intercept compiled operations."""

from collections.abc import Callable
from typing import Any


class Symbolic:
    """Base class of the values that stand in for tensors and arrays while a network is traced for export.

    A tracer follows ordinary PyTorch and NumPy calls by itself, but it cannot see inside compiled code. A function that
    runs such code is a leaf: if it is given a symbolic value, it returns `value.translate(itself, *its arguments)`.
    """

    def translate(self, leaf: Callable[..., Any], *arguments: Any) -> Any:
        raise NotImplementedError
