"""The two cells of Beck et al. (2024), "xLSTM: extended long short-term memory", which have exponential input gates.

Each keeps a running maximum m of the gates' logarithms, and stores its memory divided by exp(m) so that it cannot
overflow.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rnnkit.cells.base import Cell, ShortConvolution, heads_for, input_map, spread_time_scales


def _stabilised(i: Tensor, f: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input gate exp(i) and the forget gate σ(f), rescaled to the new maximum, and that maximum."""
    decayed = functional.logsigmoid(f) + m
    m = torch.maximum(decayed, i)
    return torch.exp(i - m), torch.exp(decayed - m), m


class SLSTM(Cell):
    """The scalar LSTM: i = exp(Wi[h, x] + bi);  c' = f * c + i * tanh(Wz[h, x]);  n' = f * n + i;  h' = o * c' / n'.

    The recurrent matrices are block-diagonal, with up to four heads, and start at zero. The gate order is i, f, z, o.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size,) * 4)
        heads = math.gcd(hidden_size, 4)
        self.input = input_map(input_size, hidden_size, biases=(0, 0, 0, 0))
        self.recurrent = torch.nn.Parameter(torch.zeros(4, heads, hidden_size // heads, hidden_size // heads))
        self.input.bias.data[hidden_size : 2 * hidden_size] = spread_time_scales(hidden_size)

    def forward(self, x: Tensor, h: Tensor, c: Tensor, n: Tensor, m: Tensor) -> tuple[Tensor, ...]:
        recurrent = torch.einsum("bhi,ghoi->bgho", h.unflatten(1, (self.recurrent.shape[1], -1)), self.recurrent)
        i, f, z, o = (self.input(x) + recurrent.flatten(1)).chunk(4, dim=-1)
        input, forget, m = _stabilised(i, f, m)
        candidate, output = z.tanh(), o.sigmoid()
        c, n = forget * c + input * candidate, forget * n + input
        return output * c / n.clamp(min=1e-6), c, n, m


class MLSTM(Cell):
    """The matrix LSTM: C' = f C + i k vᵀ;  n' = f n + i k;  y = W(o * norm(C'ᵀ q / max(|n'ᵀ q|, 1))), in each head.

    q, k and v are linear maps of the input, each followed by a short convolution. i = exp(wi x + bi) and f are scalars.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        heads, width = heads_for(hidden_size)
        convolution = ShortConvolution(3 * heads * width)
        super().__init__(((heads, width, width), (heads, width), heads, convolution.state_shape), hidden_size)
        self.input, self.convolution = input_map(input_size, heads * width, biases=(0, 0, 0)), convolution
        self.gates, self.output_gate = input_map(input_size, heads, biases=(0, 0)), input_map(input_size, heads * width)
        self.output = input_map(heads * width, hidden_size)
        self.gates.weight.data.zero_()
        self.gates.bias.data[heads:] = spread_time_scales(heads)

    def forward(self, x: Tensor, c: Tensor, n: Tensor, m: Tensor, window: Tensor) -> tuple[Tensor, ...]:
        mixed, window = self.convolution(self.input(x), window)
        q, k, v = functional.silu(mixed).unflatten(1, (3, *n.shape[1:])).unbind(1)
        i, f = self.gates(x).chunk(2, dim=-1)
        input, forget, m = _stabilised(i, f, m)
        k = k * (input / math.sqrt(k.shape[-1]))[..., None]
        c = forget[..., None, None] * c + k[..., None] * v[..., None, :]
        n = forget[..., None] * n + k
        y = torch.einsum("bhk,bhkv->bhv", q, c) / torch.maximum((n * q).sum(-1).abs(), torch.exp(-m))[..., None]
        output = torch.sigmoid(self.output_gate(x))
        return self.output(output * functional.rms_norm(y, y.shape[-1:], eps=1e-5).flatten(1)), c, n, m, window
