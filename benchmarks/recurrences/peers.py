"""The other ways to train a selective scan and gated linear attention on a CPU: parallel and chunked forms, and JAX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

Form = Callable[..., Tensor]  # (*inputs, state, *parameters) -> outputs, as (time, batch, ...)


def _parallel_scan(values: Tensor, dt: Tensor, b: Tensor, c: Tensor, h: Tensor, rates: Tensor) -> Tensor:
    from mambapy.pscan import pscan

    values, dt, b, c = (each.transpose(0, 1) for each in (values, dt, b, c))
    decays, added = torch.exp(dt[..., None] * rates), (dt * values)[..., None] * b[:, :, None]
    added[:, 0] += decays[:, 0] * h
    return (pscan(decays, added) @ c[..., None]).squeeze(-1).transpose(0, 1)


def _chunked_attention(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, s: Tensor, size: int) -> Tensor:
    """Attend within each chunk of `size` steps by matrix products, and carry the state from chunk to chunk."""
    outputs, later = [], ~torch.ones(size, size, dtype=torch.bool).tril()
    chunks = (each.permute(1, 2, 0, 3).split(size, 2) for each in (q, k, v, gate.log()[..., None]))
    for q, k, v, log_gate in zip(*chunks, strict=True):
        decay, steps = log_gate.cumsum(2), q.shape[2]
        weights = (decay - decay.mT).masked_fill(later[:steps, :steps], -torch.inf).exp()
        outputs.append((q * decay.exp()) @ s + (q @ k.mT * weights) @ v)
        s = decay[:, :, -1:].exp() * s + (k * (decay[:, :, -1:] - decay).exp()).mT @ v
    return torch.cat(outputs, 2).permute(2, 0, 1, 3)


FORMS: dict[str, dict[str, Form]] = {
    "SelectiveScan": {"parallel": _parallel_scan},
    "GLA": {f"chunks of {size}": partial(_chunked_attention, size=size) for size in (16, 32, 64)},
}


def jax_training(name: str, tensors: Sequence[Tensor], gradient: Tensor, checkpoint: bool) -> Callable[[], list[Any]]:
    """Return a call of `jit` of `lax.scan` that gives the outputs and all gradients. `checkpoint` recomputes a step."""
    import jax
    import jax.numpy as jnp

    def selective(rates: Any, h: Any, x: Any) -> Any:
        values, dt, b, c = x
        h = h * jnp.exp(dt[..., None] * rates) + (dt * values)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    def attention(s: Any, x: Any) -> Any:
        q, k, v, gate = x
        s = gate[..., None, None] * s + k[..., None] * v[..., None, :]
        return s, jnp.einsum("bhk,bhkv->bhv", q, s)

    def forward(*arrays: Any) -> Any:
        step = partial({"SelectiveScan": selective, "GLA": attention}[name], *arrays[5:])
        return jax.lax.scan(jax.checkpoint(step) if checkpoint else step, arrays[4], arrays[:4])[1]

    @jax.jit
    def train(gradient: Any, *arrays: Any) -> list[Any]:
        outputs, backward = jax.vjp(forward, *arrays)
        return [outputs, *backward(gradient)]

    given = [jnp.array(np.asarray(each.detach())) for each in (gradient, *tensors)]
    return lambda: jax.block_until_ready(train(*given))
