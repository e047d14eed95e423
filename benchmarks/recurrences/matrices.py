"""Recurrences with heads, matrix states or attention."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.recurrences.base import Recurrence, parameter

Tensors = tuple[Tensor, ...]
HEADS = 4


class SLSTM(Recurrence):
    """Beck et al. (2024), "xLSTM", with a block-diagonal recurrent matrix."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        width = size // HEADS
        self.state_shapes = ((HEADS, width),) * 4
        self.input, self.recurrent = nn.Linear(size, 4 * size), parameter(4, HEADS, width, width, scale=width**-0.5)
        self.norm = nn.GroupNorm(HEADS, size)

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        h, c, n, m = state
        gates = self.input(x).view(x.size(0), 4, HEADS, -1) + torch.einsum("bhi,ghoi->bgho", h, self.recurrent)
        i, f, z, o = gates.unbind(1)
        decayed = functional.logsigmoid(f) + m
        m = torch.max(decayed, i)
        i, f = torch.exp(i - m), torch.exp(decayed - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        h = torch.sigmoid(o) * c / n
        return self.norm(h.flatten(1)), (h, c, n, m)


class MLSTM(Recurrence):
    """Beck et al. (2024), "xLSTM"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        width = size // HEADS
        self.state_shapes = (HEADS, width, width), (HEADS, width, 1), (HEADS, 1, 1)
        self.maps, self.gates = nn.Linear(size, 4 * size), nn.Linear(size, 2 * HEADS)

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        c, n, m = state
        batch = x.shape[0]
        q, k, v, o = (each.reshape(batch, HEADS, -1, 1) for each in self.maps(x).chunk(4, -1))
        i, f = self.gates(x).view(batch, 2 * HEADS, 1, 1).chunk(2, 1)
        k = k / math.sqrt(k.shape[2])
        decayed = functional.logsigmoid(f) + m
        m = torch.max(decayed, i)
        i, f = torch.exp(i - m), torch.exp(decayed - m)
        c = f * c + i * (v @ k.transpose(-1, -2))
        n = f * n + i * k
        h = c @ q / torch.maximum((n.transpose(-1, -2) @ q).abs(), torch.exp(-m))
        return (torch.sigmoid(o) * h).view(batch, -1), (c, n, m)


class SelectiveScan(Recurrence):
    """The recurrence alone of Gu and Dao (2023), "Mamba"."""

    def __init__(self, size: int, states: int = 16) -> None:
        super().__init__(size)
        self.state_shapes = ((size, states),)
        self.A = nn.Parameter(-torch.rand(size, states) - 0.5)

    def inputs(self, steps: int, batch: int) -> Tensors:
        b, c = torch.randn(2, steps, batch, self.A.shape[1])
        return torch.randn(steps, batch, self.size), torch.rand(steps, batch, self.size) / 10, b, c

    def forward(self, x: Tensors, h: Tensor) -> Tensors:
        values, dt, b, c = x
        h = h * torch.exp(dt[..., None] * self.A) + (dt * values)[..., None] * b[:, None]
        return torch.einsum("bdn,bn->bd", h, c), h


class Mamba(Recurrence):
    """The whole block of Gu and Dao (2023), with its projections and its causal convolution."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.sizes = [-(-size // 16), 16, 16]
        self.state_shapes = (size, 4), (size, 16)
        self.input, self.output = nn.Linear(size, 2 * size, bias=False), nn.Linear(size, size, bias=False)
        self.convolution = nn.Conv1d(size, size, 4, groups=size)
        self.selection, self.step = nn.Linear(size, sum(self.sizes), bias=False), nn.Linear(self.sizes[0], size)
        self.log_rates, self.skip = nn.Parameter(torch.arange(1.0, 17).log().repeat(size, 1)), parameter(size)

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        window, h = state
        x, z = self.input(x).chunk(2, dim=-1)
        window = torch.roll(window, shifts=-1, dims=-1)
        window[:, :, -1] = x
        x = functional.silu((window * self.convolution.weight.squeeze(1)).sum(-1) + self.convolution.bias)
        dt, b, c = self.selection(x).split(self.sizes, dim=-1)
        dt = functional.softplus(self.step(dt))
        decay = torch.exp(torch.einsum("bd,dn->bdn", dt, -torch.exp(self.log_rates)))
        h = h * decay + x.unsqueeze(-1) * torch.einsum("bd,bn->bdn", dt, b)
        y = torch.einsum("bdn,bn->bd", h, c) + self.skip * x
        return self.output(y * functional.silu(z)), (window, h)


class GLA(Recurrence):
    """The recurrence alone of Yang et al. (2024), "Gated linear attention", with one gate for each head."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.state_shapes = ((HEADS, size // HEADS, size // HEADS),)

    def inputs(self, steps: int, batch: int) -> Tensors:
        q, k, v = torch.randn(3, steps, batch, HEADS, self.size // HEADS)
        return q, functional.normalize(k, dim=-1), v, torch.sigmoid(torch.randn(steps, batch, HEADS) + 3)

    def forward(self, x: Tensors, s: Tensor) -> Tensors:
        q, k, v, gate = x
        s = gate[..., None, None] * s + k.unsqueeze(-1) * v.unsqueeze(-2)
        return torch.einsum("bhk,bhkv->bhv", q, s), s


class DeltaNet(Recurrence):
    """Yang et al. (2024), "Parallelizing linear transformers with the delta rule over sequence length"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.state_shapes = ((HEADS, size // HEADS, size // HEADS),)
        self.maps, self.rate = nn.Linear(size, 3 * size, bias=False), nn.Linear(size, HEADS)

    def forward(self, x: Tensor, s: Tensor) -> Tensors:
        q, k, v = functional.silu(self.maps(x)).unflatten(-1, (3, HEADS, -1)).unbind(1)
        q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
        error = (v - (s * k[..., None]).sum(-2)) * torch.sigmoid(self.rate(x))[..., None]
        s = s + k.unsqueeze(-1) * error.unsqueeze(-2)
        return torch.einsum("bhd,bhdm->bhm", q, s).flatten(1), s


class RGLRU(Recurrence):
    """De et al. (2024), "Griffin", with block-diagonal gates."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        width = size // HEADS
        self.blocks, self.biases = parameter(2, HEADS, width, width, scale=width**-0.5), parameter(2, HEADS, width)
        self.rates = parameter(size)

    def _gate(self, x: Tensor, number: int) -> Tensor:
        blocks = torch.einsum("...hi,hij->...hj", x.unflatten(-1, (HEADS, -1)), self.blocks[number])
        return torch.sigmoid(blocks + self.biases[number]).flatten(-2)

    def forward(self, x: Tensor, h: Tensor) -> Tensors:
        log_a = -8 * self._gate(x, 0) * functional.softplus(self.rates)
        h = torch.exp(log_a) * h + torch.sqrt(-torch.expm1(2 * log_a)) * (self._gate(x, 1) * x)
        return h, h


class LTC(Recurrence):
    """Hasani et al. (2021), "Liquid time-constant networks", with six steps of the fused solver."""

    def __init__(self, size: int) -> None:
        super().__init__(size := max(size // 4, 2))  # each pair of units has a synapse of its own
        self.centres, self.slopes, self.weights, self.targets = (parameter(2, size, size) for _ in range(4))
        self.capacity, self.leak, self.rest = parameter(size), parameter(size), parameter(size)

    def _currents(self, v: Tensor, kind: int) -> Tensors:
        opening = torch.sigmoid((v.unsqueeze(-1) - self.centres[kind]) * self.slopes[kind])
        conductance = functional.softplus(self.weights[kind]) * opening
        return torch.sum(conductance * self.targets[kind], dim=1), torch.sum(conductance, dim=1)

    def forward(self, x: Tensor, v: Tensor) -> Tensors:
        sensed, sensing = self._currents(x, 0)
        capacity, leak = 6 * functional.softplus(self.capacity), functional.softplus(self.leak)
        for _ in range(6):
            above, below = self._currents(v, 1)
            v = (capacity * v + leak * self.rest + above + sensed) / (capacity + leak + below + sensing + 1e-8)
        return v, v


class AttentionDecoder(Recurrence):
    """Bahdanau, Cho and Bengio (2015), "Neural machine translation by jointly learning to align and translate"."""

    length = 30

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.query, self.key, self.score = (
            nn.Linear(size, size),
            nn.Linear(size, size, bias=False),
            nn.Linear(size, 1, bias=False),
        )
        self.gru = nn.GRUCell(2 * size, size)

    def context(self, batch: int) -> Tensors:
        memory = torch.randn(batch, self.length, self.size)
        keys = self.key(memory).detach()
        return memory, keys, torch.arange(self.length) >= torch.randint(1, self.length + 1, (batch, 1))

    def forward(self, x: Tensor, h: Tensor, context: Tensors) -> tuple[Tensors, Tensor]:
        memory, keys, padding = context
        scores = self.score(torch.tanh(self.query(h).unsqueeze(1) + keys)).squeeze(2)
        weights = functional.softmax(scores.masked_fill(padding, -math.inf), dim=-1)
        attended = torch.bmm(weights.unsqueeze(1), memory).squeeze(1)
        h = self.gru(torch.cat([x, attended], dim=1), h)
        return (h, weights), h
