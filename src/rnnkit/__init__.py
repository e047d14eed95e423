"""Train and run recurrent networks fast on a CPU. PyTorch is imported only once a name needs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rnnkit.errors import DataError, Error, ModelFileError, OptionError

if TYPE_CHECKING:
    from rnnkit import cells, nn
    from rnnkit.api import train
    from rnnkit.backends.onnx.layers import export_layer, export_module
    from rnnkit.cells import Cell
    from rnnkit.model import Model, load
    from rnnkit.nn import accelerate, scan
    from rnnkit.report import inspect

__all__ = [
    "Cell",
    "DataError",
    "Error",
    "Model",
    "ModelFileError",
    "OptionError",
    "accelerate",
    "cells",
    "export_layer",
    "export_module",
    "inspect",
    "load",
    "nn",
    "scan",
    "train",
]

_HOMES = {
    "Cell": "cells",
    "Model": "model",
    "accelerate": "nn",
    "export_layer": "backends.onnx.layers",
    "export_module": "backends.onnx.layers",
    "inspect": "report",
    "load": "model",
    "scan": "nn",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"rnnkit.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"rnnkit.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("rnnkit")
    raise AttributeError(f"module 'rnnkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
