"""The commands that prepare a model for production."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import Switch
from rnnkit.errors import OptionError


def export(model: str, /, *, output: Annotated[str, Parameter(alias="-o")], int8: Switch = False) -> None:
    """Write a model as one ONNX file, which runs without PyTorch.

    Args:
        model: The model file.
        output: Where to write the ONNX file.
        int8: Store the matrices in 8 bits.
    """
    from rnnkit.cli.paths import is_model

    if is_model(Path(output)):
        raise OptionError(f"{output} is a trained model, which an ONNX file cannot replace; choose another path")
    loaded = _opened(model, output)
    (loaded.quantize() if int8 else loaded).export(output)
    print(f"saved {output}", file=sys.stderr)


def quantize(model: str, /, *, output: Annotated[str, Parameter(alias="-o")]) -> None:
    """Write a copy of a model that is stored and run in int8.

    Args:
        model: The model file.
        output: Where to save the copy.
    """
    _opened(model, output).quantize().save(output)
    print(f"saved {output}", file=sys.stderr)


def _opened(model: str, output: str) -> "rnnkit.Model":
    from rnnkit.cli.paths import check_apart_from_data, check_not_learned

    check_apart_from_data(output, [model])
    check_not_learned(output, loaded := rnnkit.load(model))
    return loaded
