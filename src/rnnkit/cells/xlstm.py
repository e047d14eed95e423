"""The two cells of Beck et al. (2024), "xLSTM: extended long short-term memory", whose input gates are exponential."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rnnkit.cells.base import SLOWEST, Cell, ShortConvolution, heads_for, input_map, normalised, spread_time_scales


class SLSTM(Cell):
    """The scalar LSTM: i = exp(Wi[h, x] + bi);  c' = f * c + i * z;  n' = f * n + i;  h' = o * c' / n'.

    z is a tanh, f and o are sigmoids, and the order is i, f, z, o. The states are h, the ratio c / n and log n, none of
    which can overflow. So n starts at 1, where the paper's starts at 0. The recurrent matrices are block-diagonal, with
    up to four heads, and start at zero.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size,) * 3)
        self.heads = math.gcd(hidden_size, 4)
        self.input = input_map(input_size, hidden_size, biases=(0, spread_time_scales(hidden_size), 0, 0))
        self.recurrent = torch.nn.Parameter(torch.zeros(4 * hidden_size, hidden_size // self.heads))

    def forward(self, x: Tensor, h: Tensor, ratio: Tensor, log_n: Tensor) -> tuple[Tensor, ...]:
        blocks = self.recurrent.unflatten(0, (4, self.heads, -1))
        recurrent = torch.einsum("bhi,ghoi->bgho", h.unflatten(1, (self.heads, -1)), blocks)
        i, f, z, o = (self.input(x) + recurrent.flatten(1)).chunk(4, dim=-1)
        odds = i - functional.logsigmoid(f) - log_n  # the logarithm of i / (f * n)
        update, candidate, output = odds.sigmoid(), z.tanh(), o.sigmoid()
        ratio = torch.lerp(ratio, candidate, update)
        return output * ratio, ratio, i - functional.logsigmoid(odds)


class MLSTM(Cell):
    """The matrix LSTM: C' = f C + i k vᵀ;  n' = f n + i k;  y = W(o * norm(C'ᵀ q / max(|n'ᵀ q|, 1))), in each head.

    q, k and v are linear maps of the input, each followed by a short convolution. i = exp(wi x + bi) and f are scalars.
    So that they cannot overflow, C and n are stored divided by exp(m), a running maximum of the gates' products.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        heads, width = heads_for(hidden_size)
        convolution = ShortConvolution(3 * heads * width)
        super().__init__(((heads, width, width), (heads, width), heads, convolution.state_shape), hidden_size)
        self.input, self.convolution = input_map(input_size, heads * width, biases=(0, 0, 0)), convolution
        self.gates = input_map(input_size, heads, biases=(0, torch.linspace(SLOWEST, 0, heads)))
        self.output_gate, self.output = input_map(input_size, heads * width), input_map(heads * width, hidden_size)
        self.gates.weight.data.zero_()

    def forward(self, x: Tensor, c: Tensor, n: Tensor, m: Tensor, window: Tensor) -> tuple[Tensor, ...]:
        mixed, window = self.convolution(self.input(x), window)
        q, k, v = functional.silu(mixed).unflatten(1, (3, *n.shape[1:])).unbind(1)
        i, f = self.gates(x).chunk(2, dim=-1)
        decayed = functional.logsigmoid(f) + m
        m = torch.maximum(decayed, i)
        input, forget = torch.exp(i - m), torch.exp(decayed - m)
        k = k * (input / math.sqrt(k.shape[-1]))[..., None]
        c = forget[..., None, None] * c + k[..., None] * v[..., None, :]
        n = forget[..., None] * n + k
        y = torch.einsum("bhk,bhkv->bhv", q, c) / torch.maximum((n * q).sum(-1).abs(), torch.exp(-m))[..., None]
        output = torch.sigmoid(self.output_gate(x))
        return self.output(output * normalised(y).flatten(1)), c, n, m, window
