"""Gated recurrent units. Each starts with orthogonal recurrent matrices, leaning towards keeping its state."""

import torch
from torch import Tensor

from rnnkit.cells.base import Cell, input_map, recurrent_map


class SimpleGRU(Cell):
    """u = σ(Wu[h, x] + bu);  h' = u * tanh(W[h, x] + b) + (1 - u) * h.

    The GRU without its reset gate: the UGRNN of Collins, Sohl-Dickstein and Sussillo (2017), "Capacity and
    trainability in recurrent neural networks". The order is u, candidate.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size,))
        self.input = input_map(input_size, hidden_size, biases=(-1, 0))
        self.recurrent = recurrent_map(hidden_size, hidden_size, gates=2)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        u, n = (self.input(x) + self.recurrent(h)).chunk(2, dim=-1)
        update = torch.sigmoid(u)
        candidate = torch.tanh(n)
        return torch.lerp(h, candidate, update)


class ClassicGRU(Cell):
    """r = σ(Wr[h, x] + br);  u = σ(Wu[h, x] + bu);  h' = u * tanh(W[r * h, x] + b) + (1 - u) * h.

    Cho et al. (2014), "Learning phrase representations using RNN encoder-decoder for statistical machine translation".
    The order is r, u, candidate.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size,))
        self.input = input_map(input_size, hidden_size, biases=(0, -1, 0))
        self.recurrent = recurrent_map(hidden_size, hidden_size, gates=2)
        self.candidate = recurrent_map(hidden_size, hidden_size)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        x_r, x_u, x_n = self.input(x).chunk(3, dim=-1)
        h_r, h_u = self.recurrent(h).chunk(2, dim=-1)
        reset = torch.sigmoid(x_r + h_r)
        update = torch.sigmoid(x_u + h_u)
        candidate = torch.tanh(x_n + self.candidate(reset * h))
        return torch.lerp(h, candidate, update)


class GRU(Cell):
    """r = σ(Wr[h, x] + br);  z = σ(Wz[h, x] + bz);  h' = (1 - z) * tanh(W x + b + r * (U h + c)) + z * h.

    PyTorch's form of Cho et al. (2014): the reset gate is applied after the product, and z keeps the old state. The
    order is r, z, candidate.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size,))
        self.input = input_map(input_size, hidden_size, biases=(0, 1, 0))
        self.recurrent = recurrent_map(hidden_size, hidden_size, gates=3, bias=True)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        x_r, x_z, x_n = self.input(x).chunk(3, dim=-1)
        h_r, h_z, h_n = self.recurrent(h).chunk(3, dim=-1)
        reset = torch.sigmoid(x_r + h_r)
        keep = torch.sigmoid(x_z + h_z)
        candidate = torch.tanh(x_n + reset * h_n)
        return torch.lerp(candidate, h, keep)
