"""Elman cells: simple RNNs without gates, whose hidden units are fed back at the next time step."""

from collections.abc import Callable

import torch
from torch import Tensor

from rnnkit.cells.base import Cell, input_map, recurrent_map


class Elman(Cell):
    """The simple RNN cell: h' = g(W[h, x] + b), where the activation g is tanh unless given.

    Elman (1990), "Finding structure in time". The recurrent matrix starts orthogonal, times `gain`.
    """

    def __init__(
        self, input_size: int, hidden_size: int, activation: Callable[[Tensor], Tensor] = torch.tanh, gain: float = 1
    ) -> None:
        super().__init__(state_sizes=(hidden_size,))
        self.activation = activation
        self.input = input_map(input_size, hidden_size)
        self.recurrent = recurrent_map(hidden_size, hidden_size, gain=gain)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return self.activation(self.input(x) + self.recurrent(h))


class ElmanRelu(Elman):
    """The simple RNN cell with a ReLU activation: h' = relu(W[h, x] + b).

    Elman (1990), with the rectifier of Nair and Hinton (2010), "Rectified linear units improve restricted Boltzmann
    machines". Nothing bounds the state, so the recurrent matrix starts as a contraction.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, torch.relu, gain=0.8)


class ElmanSigmoid(Elman):
    """The simple RNN cell with a sigmoid activation: h' = σ(W[h, x] + b).

    Elman (1990), "Finding structure in time", in its first form. The slope of σ is at most 1/4, so the recurrent matrix
    starts larger, and the bias starts so as to cancel the units' mean of 1/2.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, torch.sigmoid, gain=4)
        with torch.no_grad():
            self.input.bias.copy_(-self.recurrent.weight.sum(1) / 2)


class IRNN(Elman):
    """The simple RNN cell h' = relu(W[h, x] + b), with its recurrent matrix initialised to the identity.

    Le, Jaitly and Hinton (2015), "A simple way to initialize recurrent networks of rectified linear units". The state
    at first adds up its inputs, so their weights start small.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, torch.relu)
        torch.nn.init.eye_(self.recurrent.weight)
        torch.nn.init.normal_(self.input.weight, std=0.01 / input_size**0.5)
