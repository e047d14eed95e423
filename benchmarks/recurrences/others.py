"""Recurrences with complex numbers, running sums, custom gradients, noise or batch normalisation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.recurrences.base import Recurrence, parameter

Tensors = tuple[Tensor, ...]


class LRU(Recurrence):
    """Orvieto et al. (2023), "Resurrecting recurrent neural networks for long sequences"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.log_rate, self.log_phase, self.skip = parameter(size), parameter(size), parameter(size)
        self.B, self.C = parameter(2, size, size, scale=size**-0.5), parameter(2, size, size, scale=size**-0.5)

    def state(self, batch: int) -> Tensor:
        return torch.randn(batch, self.size, dtype=torch.complex64)

    def forward(self, x: Tensor, h: Tensor) -> Tensors:
        eigenvalues = torch.exp(-torch.exp(self.log_rate) + 1j * torch.exp(self.log_phase))
        gain = torch.sqrt(1 - eigenvalues.abs() ** 2)
        h = eigenvalues * h + gain * (x.to(h.dtype) @ torch.complex(*self.B))
        return (h @ torch.complex(*self.C)).real + self.skip * x, h


class ONLSTM(Recurrence):
    """Shen et al. (2019), "Ordered neurons", with four units to a level."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.levels = size // 4
        self.state_shapes = (size,), (self.levels, 4)
        self.input, self.recurrent = (nn.Linear(size, 4 * size + 2 * self.levels) for _ in range(2))

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        h, c = state
        gates = self.input(x) + self.recurrent(h)
        rising, falling = (each.softmax(-1).cumsum(-1)[:, :, None] for each in gates[:, : 2 * self.levels].chunk(2, 1))
        o, candidate, i, f = gates[:, 2 * self.levels :].view(-1, 4 * self.levels, 4).chunk(4, 1)
        overlap = rising * (1 - falling)
        c = (f.sigmoid() * overlap + rising - overlap) * c + (
            i.sigmoid() * overlap + 1 - falling - overlap
        ) * candidate.tanh()
        h = (o.sigmoid() * c.tanh()).reshape(-1, self.size)
        return h, (h, c)


class Spike(torch.autograd.Function):
    """The step function, with the surrogate gradient of Zenke and Ganguli (2018), "SuperSpike"."""

    @staticmethod
    def forward(ctx: Any, potential: Tensor) -> Tensor:
        ctx.save_for_backward(potential)
        spikes = torch.zeros_like(potential)
        spikes[potential > 0] = 1.0
        return spikes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (potential,) = ctx.saved_tensors
        return gradient.clone() / (10 * potential.abs() + 1) ** 2


class LIF(Recurrence):
    """Leaky integrate-and-fire neurons, as in Neftci, Mostafa and Zenke (2019), "Surrogate gradient learning"."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.state_shapes = (size,), (size,)
        self.input, self.recurrent = nn.Linear(size, size), nn.Linear(size, size, bias=False)

    def forward(self, x: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        current, potential = state
        spikes = Spike.apply(potential - 1)
        with torch.no_grad():
            kept = 1 - spikes
        return spikes, (0.8 * current + self.input(x) + self.recurrent(spikes), (0.9 * potential + current) * kept)


class RSSM(Recurrence):
    """Hafner et al. (2019), "Learning latent dynamics for planning from pixels"."""

    is_random = True

    def __init__(self, size: int) -> None:
        super().__init__(size)
        latent = max(size // 8, 2)
        self.state_shapes = (size,), (latent,)
        self.embed, self.gru = nn.Linear(latent + 3, size), nn.GRUCell(size, size)
        self.prior, self.posterior = (
            nn.Sequential(nn.Linear(inputs, size), nn.ELU(), nn.Linear(size, 2 * latent)) for inputs in (size, 2 * size)
        )

    def inputs(self, steps: int, batch: int) -> Tensors:
        return torch.randn(steps, batch, 3), torch.randn(steps, batch, self.size)

    @staticmethod
    def _distribution(statistics: Tensor) -> torch.distributions.Normal:
        mean, spread = statistics.chunk(2, -1)
        return torch.distributions.Normal(mean, functional.softplus(spread) + 0.1)

    def forward(self, x: Tensors, state: Tensors) -> tuple[dict[str, Tensor], Tensors]:
        (action, observation), (h, z) = x, state
        h = self.gru(functional.elu(self.embed(torch.cat([z, action], -1))), h)
        prior, posterior = (
            self._distribution(self.prior(h)),
            self._distribution(self.posterior(torch.cat([h, observation], -1))),
        )
        z = posterior.rsample()
        return {"features": torch.cat([h, z], -1), "kl": torch.distributions.kl_divergence(posterior, prior).sum(-1)}, (
            h,
            z,
        )


class NoisyRates(Recurrence):
    """The rate network of Song, Yang and Wang (2016), "Training excitatory-inhibitory recurrent neural networks"."""

    is_random = True

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.input, self.recurrent = nn.Linear(size, size), parameter(size, size, scale=1 / size)
        self.register_buffer("signs", torch.where(torch.arange(size) < 0.8 * size, 1.0, -4.0))

    def forward(self, x: Tensor, v: Tensor) -> Tensors:
        drive = functional.linear(torch.relu(v), self.recurrent.abs() * self.signs) + self.input(x)
        v = 0.8 * v + 0.2 * drive + 0.1 * torch.randn_like(v)
        return torch.relu(v), v


class LiGRU(Recurrence):
    """Ravanelli et al. (2018), "Light gated recurrent units", with the running statistics of its batch norm."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.input, self.recurrent = (nn.Linear(size, 2 * size, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm1d(2 * size)
        self.norm(torch.randn(8, 2 * size) * 2 + 1)
        self.norm.eval()

    def forward(self, x: Tensor, h: Tensor) -> Tensors:
        candidate, z = (self.norm(self.input(x)) + self.recurrent(h)).chunk(2, 1)
        h = torch.sigmoid(z) * h + (1 - torch.sigmoid(z)) * torch.relu(candidate)
        return h, h
