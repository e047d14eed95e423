"""Exports the built-in cells that match ONNX's own RNN, GRU or LSTM operator, as one such node per layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rnnkit import cells
from rnnkit.backends.onnx.builder import Value, node, op, weight


class OperatorSpec(NamedTuple):
    operator: str
    gates: tuple[int, ...]
    """For each gate in ONNX's order, its number in the cell's order, from 1. Negative means one minus that gate."""
    attributes: dict[str, Any]


class Standard(NamedTuple):
    """The ONNX operator (RNN, GRU or LSTM) for one direction of one layer, and its weights in the cell's gate order."""

    spec: OperatorSpec
    input: Tensor
    recurrent: Tensor
    input_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None
    peepholes: Tensor | None = None


_LSTM = OperatorSpec("LSTM", (1, 4, 2, 3), {})
_GRU = OperatorSpec("GRU", (2, 1, 3), {"linear_before_reset": 1})
_GATED: dict[type, OperatorSpec] = {
    cells.LSTM: _LSTM,
    cells.PeepholeLSTM: _LSTM,
    cells.CoupledLSTM: OperatorSpec("LSTM", (1, 3, -1, 2), {}),
    cells.GRU: _GRU,
    cells.ClassicGRU: OperatorSpec("GRU", (-2, 1, 3), {}),
}
_ELMAN = cells.Elman, cells.ElmanRelu, cells.ElmanSigmoid, cells.IRNN
_PLAIN = {
    function: OperatorSpec("RNN", (1,), {"activations": [function.__name__.title()]})
    for function in (torch.tanh, torch.relu, torch.sigmoid)
}
_MODES = {"LSTM": _LSTM, "GRU": _GRU, "RNN_TANH": _PLAIN[torch.tanh], "RNN_RELU": _PLAIN[torch.relu]}


def of_cell(cell: Any) -> Standard | None:
    """Return the ONNX recurrent operator that equals `cell`, with its weights. None for a custom or modified cell."""
    spec = _PLAIN.get(cell.activation) if type(cell) in _ELMAN else _GATED.get(type(cell))
    altered = "forward" in vars(cell) or any(type(part) is not nn.Linear for part in cell.children())
    if spec is None or altered or getattr(cell, "projection", None):
        return None
    recurrent, bias, peepholes = cell.recurrent.weight, cell.recurrent.bias, None
    if isinstance(cell, cells.ClassicGRU):
        if bias is not None or cell.candidate.bias is not None:
            return None
        recurrent = torch.cat([recurrent, cell.candidate.weight])
    if isinstance(cell, cells.PeepholeLSTM):
        peepholes = torch.cat([cell.peephole_i, cell.peephole_o, cell.peephole_f])
    return Standard(spec, cell.input.weight, recurrent, cell.input.bias, bias, peepholes)


def of_drop_in(layer: Any) -> list[Standard | None]:
    """List the ONNX operator and weights for each layer and direction of an RNN, GRU or LSTM; None if it projects."""
    return [None if layer.proj_size else Standard(_MODES[layer.mode], *weights) for weights in layer.all_weights]


def fused(
    weights: Sequence[Standard], x: Value, lengths: Value, initial: Sequence[Sequence[Value]] | None
) -> tuple[Value, list[list[Value]]]:
    """Add one ONNX RNN, GRU or LSTM node for a layer. Returns its outputs and each direction's final states.

    `x` is (time, batch, features), and no length may be 0.
    """
    (operator, gates, attributes), directions, size = weights[0].spec, len(weights), weights[0].recurrent.shape[1]

    def ordered(tensor: Tensor | None) -> Tensor:
        if tensor is None:
            return torch.zeros(len(gates) * size)
        return torch.cat([tensor.split(size)[abs(gate) - 1] * (1 if gate > 0 else -1) for gate in gates])

    def joined(tensors: Sequence[Tensor | None], *shape: int) -> Value:
        return weight(torch.cat(list(map(ordered, tensors))), directions, *shape)

    count = 2 if operator == "LSTM" else 1
    states = [op.Concat(*(each[None] for each in state), axis=0) for state in zip(*initial or (), strict=True)]
    peepholes = [each.peepholes for each in weights if each.peepholes is not None]
    outputs, *final = node(
        operator,
        x,
        joined([each.input for each in weights], len(gates) * size, -1),
        joined([each.recurrent for each in weights], len(gates) * size, -1),
        joined([bias for each in weights for bias in (each.input_bias, each.recurrent_bias)], -1),
        lengths.int(),
        *(states if initial else [None for _ in range(count)]),
        *[weight(torch.cat(peepholes), directions, -1)] if peepholes else [],
        outputs=1 + count,
        hidden_size=size,
        direction="bidirectional" if directions == 2 else "forward",
        **{name: value * directions if name == "activations" else value for name, value in attributes.items()},
    )
    outputs = outputs.transpose(1, 2).flatten(2)
    return outputs, [[state[direction] for state in final] for direction in range(directions)]
