"""LSTM cells. Each is initialised with orthogonal recurrent matrices."""

import torch
from torch import Tensor

from rnnkit.cells.base import Cell, input_map, recurrent_map, spread_time_scales

_OPEN = 1.0  # the forget gate's initial bias in the variants


class LSTM(Cell):
    """The standard LSTM cell: i, f, o = σ(W[h, x] + b);  c' = f * c + i * tanh(Wg[h, x] + bg);  h' = o * tanh(c').

    Hochreiter and Schmidhuber (1997), "Long short-term memory", with the forget gate of Gers, Schmidhuber and Cummins
    (2000), "Learning to forget". The order is i, f, g, o. With `proj_size`, h' is then multiplied by a matrix, as in
    Sak, Senior and Beaufays (2014). The units start with a spread of time scales. In the slow ones the input gate
    starts mostly closed, so that c does not grow until it saturates the tanh.
    """

    def __init__(self, input_size: int, hidden_size: int, proj_size: int = 0) -> None:
        super().__init__(state_sizes=(proj_size or hidden_size, hidden_size))
        keep = spread_time_scales(hidden_size)
        self.input = input_map(input_size, hidden_size, biases=((1 - keep).clamp(max=0), keep, 0, 0))
        self.recurrent = recurrent_map(proj_size or hidden_size, hidden_size, gates=4)
        self.projection = recurrent_map(hidden_size, proj_size) if proj_size else None

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        i, f, g, o = (self.input(x) + self.recurrent(h)).chunk(4, dim=-1)
        input, forget, candidate, output = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c = forget * c + input * candidate
        h = output * c.tanh()
        return self.projection(h) if self.projection else h, c


class PeepholeLSTM(Cell):
    """An LSTM cell with peephole connections, through which its gates also see the cell state.

    i = σ(Wi[h, x] + bi + pi * c), f = σ(Wf[h, x] + bf + pf * c), o = σ(Wo[h, x] + bo + po * c'). Gers and Schmidhuber
    (2000), "Recurrent nets that time and count". The gate order is i, f, g, o. The peepholes start at zero.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size, hidden_size))
        self.input = input_map(input_size, hidden_size, biases=(0, _OPEN, 0, 0))
        self.recurrent = recurrent_map(hidden_size, hidden_size, gates=4)
        self.peephole_i, self.peephole_f, self.peephole_o = (
            torch.nn.Parameter(torch.zeros(hidden_size)) for _ in range(3)
        )

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        i, f, g, o = (self.input(x) + self.recurrent(h)).chunk(4, dim=-1)
        input = torch.sigmoid(i + c * self.peephole_i)
        forget = torch.sigmoid(f + c * self.peephole_f)
        candidate = torch.tanh(g)
        c = forget * c + input * candidate
        output = torch.sigmoid(o + c * self.peephole_o)
        return output * c.tanh(), c


class CoupledLSTM(Cell):
    """An LSTM cell whose forget gate is 1 - i: c' = (1 - i) * c + i * tanh(Wg[h, x] + bg);  h' = o * tanh(c').

    The CIFG of Greff et al. (2017), "LSTM: a search space odyssey". The order is i, g, o.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size, hidden_size))
        self.input = input_map(input_size, hidden_size, biases=(-_OPEN, 0, 0))
        self.recurrent = recurrent_map(hidden_size, hidden_size, gates=3)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        i, g, o = (self.input(x) + self.recurrent(h)).chunk(3, dim=-1)
        input, candidate, output = i.sigmoid(), g.tanh(), o.sigmoid()
        c = torch.lerp(c, candidate, input)
        return output * c.tanh(), c


class NormLSTM(Cell):
    """An LSTM cell with layer normalisation (LN): i, f, g, o come from LN(W x) + LN(U h), and h' = o * tanh(LN(c')).

    Ba, Kiros and Hinton (2016), "Layer normalization". Each LN has its own gain and bias. The order is i, f, g, o. The
    gain of the recurrent part starts small: at 1, normalising makes gradients grow with distance.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size, hidden_size))
        self.input = input_map(input_size, hidden_size, biases=(0, _OPEN, 0, 0))
        self.recurrent = recurrent_map(hidden_size, hidden_size, gates=4)
        self.input_norm = torch.nn.LayerNorm(4 * hidden_size)
        self.recurrent_norm = torch.nn.LayerNorm(4 * hidden_size)
        self.cell_norm = torch.nn.LayerNorm(hidden_size)
        self.input_norm.bias, self.input.bias = self.input.bias, None  # type: ignore[assignment]
        torch.nn.init.constant_(self.recurrent_norm.weight, 0.25)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        i, f, g, o = (self.input_norm(self.input(x)) + self.recurrent_norm(self.recurrent(h))).chunk(4, dim=-1)
        input, forget, candidate, output = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c = forget * c + input * candidate
        return output * self.cell_norm(c).tanh(), c
