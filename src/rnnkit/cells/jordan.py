"""The Jordan cell: a simple RNN that feeds back its output, not its hidden units."""

import torch
from torch import Tensor

from rnnkit.cells.base import Cell, input_map, recurrent_map


class Jordan(Cell):
    """A simple RNN cell that feeds back its output y: h = tanh(W[y, x] + b);  y' = tanh(V h + c).

    Jordan (1986), "Serial order: a parallel distributed processing approach". y has `output_size` units, by default as
    many as h. Both matrices round the loop start orthogonal.
    """

    def __init__(self, input_size: int, hidden_size: int, output_size: int | None = None) -> None:
        output_size = hidden_size if output_size is None else output_size
        super().__init__(state_sizes=(output_size,))
        self.input = input_map(input_size, hidden_size)
        self.recurrent = recurrent_map(output_size, hidden_size)
        self.output = recurrent_map(hidden_size, output_size, bias=True)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = torch.tanh(self.input(x) + self.recurrent(y))
        return torch.tanh(self.output(hidden))
