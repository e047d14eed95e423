"""The commands that prepare a model for production."""

from typing import Annotated

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import Switch


def export(model: str, /, *, output: Annotated[str, Parameter(alias="-o")], int8: Switch = False) -> None:
    """Write a model as one ONNX file, which runs without PyTorch.

    Args:
        model: The model file.
        output: Where to write the ONNX file.
        int8: Store the matrices in 8 bits.
    """
    from rnnkit.io.messages import say
    from rnnkit.storage.outputs import FileKind, check_output

    check_output(output, FileKind.ONNX, inputs=[model])
    loaded = rnnkit.load(model)
    (loaded.quantize() if int8 else loaded).export(output)
    say(f"saved {output}")


def quantize(model: str, /, *, output: Annotated[str, Parameter(alias="-o")]) -> None:
    """Write a copy of a model that is stored and run in int8.

    Args:
        model: The model file.
        output: Where to save the copy.
    """
    from rnnkit.io.messages import say
    from rnnkit.storage.outputs import FileKind, check_output

    check_output(output, FileKind.MODEL, inputs=[model])
    rnnkit.load(model).quantize().save(output)
    say(f"saved {output}")
