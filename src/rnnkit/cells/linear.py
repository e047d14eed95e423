"""Cells whose new state is linear in the old one, with gates that depend on the input alone."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rnnkit.cells.base import Cell, ShortConvolution, heads_for, input_map, normalised, spread_time_scales


class MinGRU(Cell):
    """A GRU whose gate and candidate see only the input: z = σ(Wz x + bz);  h' = (1 - z) * h + z * (W x + b).

    Feng et al. (2024), "Were RNNs all we needed?". The gate order is z, candidate.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size,))
        self.input = input_map(input_size, hidden_size, biases=(-spread_time_scales(hidden_size), 0))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, candidate = self.input(x).chunk(2, dim=-1)
        update = torch.sigmoid(z)
        return torch.lerp(h, candidate, update)


class Mamba(Cell):
    """A selective state-space layer: H' = exp(Δ A) * H + b (Δ * u)ᵀ;  y = W norm((H'ᵀ c + D * u) * silu(z)).

    Gu and Dao (2023), "Mamba: linear-time sequence modeling with selective state spaces". u is a linear map of the
    input followed by a short convolution, and Δ, b and c are maps of u. Each unit has `states` numbers in H, whose
    rates -A start at 1, 2, 3 and so on. Δ starts between 0.001 and 0.1. The norm is that of Mamba-2.
    """

    def __init__(self, input_size: int, hidden_size: int, states: int = 16) -> None:
        convolution = ShortConvolution(hidden_size)
        super().__init__(((states, hidden_size), convolution.state_shape), hidden_size)
        self.sizes = (math.ceil(hidden_size / 16), states, states)
        self.input, self.convolution = input_map(input_size, hidden_size, biases=(0, 0)), convolution
        self.selection = torch.nn.Linear(hidden_size, sum(self.sizes), bias=False)
        self.interval, self.output = torch.nn.Linear(self.sizes[0], hidden_size), input_map(hidden_size, hidden_size)
        # As a vector, it is spared weight decay and rounding to int8.
        self.log_rates = torch.nn.Parameter(torch.arange(1.0, states + 1).log().repeat_interleave(hidden_size))
        self.skip = torch.nn.Parameter(torch.ones(hidden_size))
        self.interval.bias.data.copy_(torch.logspace(-3, -1, hidden_size).expm1().log())

    def forward(self, x: Tensor, h: Tensor, window: Tensor) -> tuple[Tensor, ...]:
        u, z = self.input(x).chunk(2, dim=-1)
        u, window = self.convolution(u, window)
        u = functional.silu(u)
        d, b, c = self.selection(u).split(self.sizes, dim=-1)
        interval, a = functional.softplus(self.interval(d)), -self.log_rates.exp().view(h.shape[1:])
        h = torch.exp(interval[:, None] * a) * h + b[..., None] * (interval * u)[:, None]
        y = (torch.einsum("bn,bnd->bd", c, h) + self.skip * u) * functional.silu(z)
        return self.output(normalised(y)), h, window


class DeltaNet(Cell):
    """A memory that the delta rule corrects: S' = S + β k (v - Sᵀ k)ᵀ;  y = W norm(S'ᵀ q), in each head.

    Yang et al. (2024), "Parallelizing linear transformers with the delta rule over sequence length". q, k and v are
    linear maps of the input, each followed by a short convolution. q and k have length 1, and β = σ(w x + b).
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        heads, width = heads_for(hidden_size)
        convolution = ShortConvolution(3 * heads * width)
        super().__init__(((heads, width, width), convolution.state_shape), hidden_size)
        self.input, self.convolution = input_map(input_size, heads * width, biases=(0, 0, 0)), convolution
        self.rate, self.output = input_map(input_size, heads), input_map(heads * width, hidden_size)

    def forward(self, x: Tensor, s: Tensor, window: Tensor) -> tuple[Tensor, ...]:
        mixed, window = self.convolution(self.input(x), window)
        q, k, v = functional.silu(mixed).unflatten(1, (3, *s.shape[1:3])).unbind(1)
        q, k = functional.normalize(q, dim=-1, eps=1e-6), functional.normalize(k, dim=-1, eps=1e-6)
        rate = torch.sigmoid(self.rate(x))
        error = v - torch.einsum("bhk,bhkv->bhv", k, s)
        s = s + k[..., None] * (rate[..., None] * error)[..., None, :]
        y = torch.einsum("bhk,bhkv->bhv", q, s)
        return self.output(normalised(y).flatten(1)), s, window
