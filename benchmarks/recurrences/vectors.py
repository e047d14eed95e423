"""Recurrences whose states are vectors, and which need only elementwise operations and linear maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.recurrences.base import Recurrence, parameter

Pair = tuple[Tensor, Tensor]


class MinGRU(Recurrence):
    """Feng et al. (2024), "Were RNNs all we needed?"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.gate, self.candidate = nn.Linear(size, size), nn.Linear(size, size)

    def forward(self, x: Tensor, h: Tensor) -> Pair:
        z = torch.sigmoid(self.gate(x))
        h = (1 - z) * h + z * self.candidate(x)
        return h, h


class MinLSTM(Recurrence):
    """Feng et al. (2024)."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.maps = nn.Linear(size, 3 * size)

    def forward(self, x: Tensor, h: Tensor) -> Pair:
        f, i, candidate = self.maps(x).chunk(3, -1)
        f, i = f.sigmoid(), i.sigmoid()
        h = f / (f + i) * h + i / (f + i) * candidate
        return h, h


class RWKV4(Recurrence):
    """The time mixing of Peng et al. (2023), "RWKV: reinventing RNNs for the transformer era"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.state_shapes = ((size,),) * 4
        self.key, self.value, self.receptance, self.output = (nn.Linear(size, size, bias=False) for _ in range(4))
        self.mix, self.decay, self.bonus = nn.Parameter(torch.rand(3, size)), parameter(size), parameter(size)

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        last, above, below, scale = state
        k = self.key(x * self.mix[0] + last * (1 - self.mix[0]))
        v = self.value(x * self.mix[1] + last * (1 - self.mix[1]))
        r = torch.sigmoid(self.receptance(x * self.mix[2] + last * (1 - self.mix[2])))
        top = torch.maximum(scale, self.bonus + k)
        old, new = torch.exp(scale - top), torch.exp(self.bonus + k - top)
        wkv = (old * above + new * v) / (old * below + new)
        decayed = scale - torch.exp(self.decay)
        top = torch.maximum(decayed, k)
        old, new = torch.exp(decayed - top), torch.exp(k - top)
        return self.output(r * wkv), (x, old * above + new * v, old * below + new, top)


class SRU(Recurrence):
    """Lei et al. (2018), "Simple recurrent units for highly parallelizable recurrence"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.maps, self.forget, self.reset = nn.Linear(size, 3 * size), parameter(size), parameter(size)

    def forward(self, x: Tensor, c: Tensor) -> Pair:
        candidate, f, r = self.maps(x).chunk(3, -1)
        f, r = torch.sigmoid(f + self.forget * c), torch.sigmoid(r + self.reset * c)
        c = f * c + (1 - f) * candidate
        return r * c + (1 - r) * x, c


class IndRNN(Recurrence):
    """Li et al. (2018), "Independently recurrent neural network"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.input, self.recurrent = nn.Linear(size, size), nn.Parameter(torch.rand(size))

    def forward(self, x: Tensor, h: Tensor) -> Pair:
        h = torch.relu(self.input(x) + self.recurrent.clamp(-1, 1) * h)
        return h, h


class Mogrifier(Recurrence):
    """Melis, Kočiský and Blunsom (2020), "Mogrifier LSTM"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.state_shapes = (size,), (size,)
        self.rounds, self.lstm = nn.ModuleList(nn.Linear(size, size) for _ in range(5)), nn.LSTMCell(size, size)

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        h, c = state
        for number, linear in enumerate(self.rounds):
            if number % 2:
                h = 2 * torch.sigmoid(linear(x)) * h
            else:
                x = 2 * torch.sigmoid(linear(h)) * x
        h, c = self.lstm(x, (h, c))
        return h, (h, c)


class CfC(Recurrence):
    """Hasani et al. (2022), "Closed-form continuous-time neural networks"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.backbone = nn.Linear(2 * size, size)
        self.first, self.second, self.slope, self.offset = (nn.Linear(size, size) for _ in range(4))

    def inputs(self, steps: int, batch: int) -> Pair:
        return torch.randn(steps, batch, self.size), torch.rand(steps, batch, 1)

    def forward(self, inputs: Pair, h: Tensor) -> Pair:
        x, elapsed = inputs
        z = 1.7159 * torch.tanh(0.666 * self.backbone(torch.cat([x, h], 1)))
        gate = torch.sigmoid(self.slope(z) * elapsed + self.offset(z))
        h = torch.tanh(self.first(z)) * (1 - gate) + gate * torch.tanh(self.second(z))
        return h, h


class GRUD(Recurrence):
    """Che et al. (2018), "Recurrent neural networks for multivariate time series with missing values"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.state_shapes = (size,), (size,)
        self.input_decay, self.state_decay = parameter(size), nn.Linear(size, size)
        self.gru = nn.GRUCell(2 * size, size)

    def inputs(self, steps: int, batch: int) -> dict[str, Tensor]:
        shape = steps, batch, self.size
        return {"values": torch.randn(shape), "observed": torch.rand(shape) < 0.5, "gaps": torch.rand(shape)}

    def forward(self, x: dict[str, Tensor], state: Pair) -> tuple[Tensor, Pair]:
        h, last = state
        last = torch.where(x["observed"], x["values"], last)
        filled = torch.where(x["observed"], last, torch.exp(-torch.relu(self.input_decay * x["gaps"])) * last)
        h = torch.exp(-torch.relu(self.state_decay(x["gaps"]))) * h
        h = self.gru(torch.cat([filled, x["observed"].to(h.dtype)], -1), h)
        return h, (h, last)


class LMU(Recurrence):
    """Voelker, Kajić and Eliasmith (2019), "Legendre memory units"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.state_shapes = (size,), (size,)
        self.encoders, self.hidden = nn.Linear(3 * size, 1, bias=False), nn.Linear(3 * size, size, bias=False)
        row, column = torch.arange(size)[:, None], torch.arange(size)
        continuous = torch.where(row < column, -1.0, (-1.0) ** (row - column + 1)) * (2 * row + 1) / (4 * size)
        self.register_buffer("A", torch.matrix_exp(continuous))
        self.register_buffer("B", (-1.0) ** row * (2 * row + 1) / (4 * size))

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        h, m = state
        u = self.encoders(torch.cat([x, h, m], -1))
        m = functional.linear(m, self.A) + functional.linear(u, self.B)
        h = torch.tanh(self.hidden(torch.cat([x, h, m], -1)))
        return h, (h, m)


class EchoState(Recurrence):
    """Jaeger (2001), with leaky units and a trained readout."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("input", torch.randn(size, size) / size**0.5)
        self.register_buffer("reservoir", 0.9 * torch.randn(size, size) / size**0.5)
        self.readout = nn.Linear(size, 3)

    def forward(self, x: Tensor, h: Tensor) -> Pair:
        h = 0.7 * h + 0.3 * torch.tanh(x @ self.input + (self.reservoir @ h.T).T)
        return self.readout(h), h


class Biquads(Recurrence):
    """A bank of second-order filters, in the transposed direct form II."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.state_shapes = (size,), (size,)
        self.b, self.a = parameter(3, size), parameter(2, size, scale=0.1)

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        y = self.b[0] * x + state[0]
        return y, (self.b[1] * x - self.a[0] * y + state[1], self.b[2] * x - self.a[1] * y)
