"""GRU cells. Each is initialised with orthogonal recurrent matrices."""

import torch
from torch import Tensor

from rnnkit.cells.base import Cell, input_map, recurrent_map, spread_time_scales


class SimpleGRU(Cell):
    """A GRU cell without a reset gate: u = σ(Wu[h, x] + bu);  h' = u * tanh(W[h, x] + b) + (1 - u) * h.

    The UGRNN of Collins, Sohl-Dickstein and Sussillo (2017), "Capacity and trainability in recurrent neural networks".
    The gate order is u, candidate.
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
    """The original GRU cell: r, u = σ(W[h, x] + b);  h' = u * tanh(Wn[r * h, x] + bn) + (1 - u) * h.

    Cho et al. (2014), "Learning phrase representations using RNN encoder-decoder for statistical machine translation".
    The gate order is r, u, candidate.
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
    """PyTorch's GRU cell: r, z = σ(W[h, x] + b);  h' = (1 - z) * tanh(Wn x + bn + r * (U h + c)) + z * h.

    It differs from Cho et al. (2014) in applying the reset gate after the matrix product. z keeps the old state. The
    gate order is r, z, candidate. The units start with a spread of time scales.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size,))
        self.input = input_map(input_size, hidden_size, biases=(0, spread_time_scales(hidden_size), 0))
        self.recurrent = recurrent_map(hidden_size, hidden_size, gates=3, bias=True)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        x_r, x_z, x_n = self.input(x).chunk(3, dim=-1)
        h_r, h_z, h_n = self.recurrent(h).chunk(3, dim=-1)
        reset = torch.sigmoid(x_r + h_r)
        keep = torch.sigmoid(x_z + h_z)
        candidate = torch.tanh(x_n + reset * h_n)
        return torch.lerp(candidate, h, keep)
