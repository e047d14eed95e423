"""Brings the arguments of a recurrent layer or a scan into the one form that ONNX's loops take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr

from rnnkit.backends.onnx.builder import Value, as_value, op, unsupported
from rnnkit.backends.onnx.ragged import packed, padded
from rnnkit.backends.onnx.shapes import arange
from rnnkit.errors import OptionError
from rnnkit.nn import Ragged
from rnnkit.nn.scanning import Leaves


class Sequences:
    """Symbolic batches of the same sequences, whose `inputs` are (time, batch, ...).

    `mask` (time, batch, 1) is true within the `lengths`. Both are None if there is no padding.
    """

    def __init__(self, batches: Sequence[Any], lengths: Any, batch_first: bool) -> None:
        ragged = [each for each in batches if isinstance(each, Ragged)]
        if not batches or (ragged and (len(ragged) < len(batches) or lengths is not None)):
            raise OptionError("expected one or more inputs: all Ragged, or all tensors with or without lengths=")
        self._ragged, self._swapped = bool(ragged), bool(ragged or batch_first)
        lengths = ragged[0].lengths if ragged else lengths
        self.lengths = None if lengths is None else as_value(lengths)
        values = [_checked(each.data if ragged else each, "each input", 1 if ragged else 2) for each in batches]
        values = [padded(each, as_value(self.lengths)) for each in values] if ragged else values
        self.inputs: list[Any] = [each.transpose(0, 1) if self._swapped else each for each in values]
        self.steps, self.batch = self.inputs[0].shape[:2]
        self.mask = None if self.lengths is None else (arange(self.steps)[:, None] < self.lengths)[..., None]

    def restored(self, output: Value) -> Value:
        """Lay out a tensor (time, batch, size) as the data of the given batches is, with zeros in any padding."""
        output = output if self.mask is None else op.Where(self.mask, output, 0.0)
        output = output.transpose(0, 1) if self._swapped else output
        return packed(output, as_value(self.lengths)) if self._ragged else output


def per_sequence(leaves: Leaves, name: str) -> list[Any]:
    """Convert the leaves of a state or a context, which have a row for each sequence, to symbolic tensors."""
    return [_checked(each, name + keystr(path), 1) for path, each in leaves]


def _checked(tensor: Any, name: str, axes: int) -> Value:
    if not isinstance(tensor, Value | Tensor) or tensor.ndim < axes:
        found = f"one of {tensor.ndim}" if isinstance(tensor, Value | Tensor) else f"a {type(tensor).__name__}"
        raise OptionError(f"to be exported, {name} must be a tensor of {axes} or more axes, not {found}")
    if tensor.dtype not in (torch.float32, torch.int64, torch.bool):
        remedy = "pass the real and imaginary parts" if tensor.dtype.is_complex else "use float32, int64 or bool"
        unsupported(f"a recurrence over {tensor.dtype} in {name}; {remedy}")
    return as_value(tensor)
