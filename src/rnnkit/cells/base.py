"""The base class of cells, and the weight initialisation that the built-in cells share."""

from collections.abc import Sequence

import torch

from rnnkit.errors import OptionError


class Cell(torch.nn.Module):
    """Base class of recurrent cells. A subclass defines one time step of the network, in ordinary PyTorch.

    `forward(x, *states)` takes a (batch, input_size) tensor and a (batch, size) tensor for each of `state_sizes`. It
    returns the new states in the same order, as a tuple or, if there is only one, as a tensor. The first state is the
    layer's output.
    """

    def __init__(self, state_sizes: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(state_sizes, Sequence) or not state_sizes or any(size < 1 for size in state_sizes):
            raise OptionError(f"state_sizes must list one positive size for each state, not {state_sizes!r}")
        self.state_sizes = tuple(map(int, state_sizes))


def input_map(input_size: int, hidden_size: int, biases: Sequence[float] = (0,)) -> torch.nn.Linear:
    """Create the linear layer from a cell's input to its gates: Glorot-uniform, with one of `biases` for each gate."""
    layer = torch.nn.Linear(input_size, len(biases) * hidden_size)
    with torch.no_grad():
        for block in layer.weight.split(hidden_size):
            torch.nn.init.xavier_uniform_(block)
        layer.bias.copy_(torch.tensor(biases).repeat_interleave(hidden_size))
    return layer


def recurrent_map(
    state_size: int, hidden_size: int, gates: int = 1, bias: bool = False, gain: float = 1
) -> torch.nn.Linear:
    """Create the linear layer from a cell's state to its gates, initialised orthogonally for each gate."""
    layer = torch.nn.Linear(state_size, gates * hidden_size, bias=bias)
    with torch.no_grad():
        for block in layer.weight.split(hidden_size):
            torch.nn.init.orthogonal_(block, gain)
        if bias:
            layer.bias.zero_()
    return layer
