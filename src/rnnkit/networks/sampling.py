"""New sequences from a language model, a token at a time."""

import torch

from rnnkit.features.vocabulary import END, UNKNOWN
from rnnkit.networks.encoders.symbols import SymbolEncoder
from rnnkit.networks.heads.next_token import NextTokenHead
from rnnkit.networks.network import Network
from rnnkit.networks.parts import Encoded
from rnnkit.nn import Ragged


@torch.inference_mode()
def sample(
    network: Network, count: int, prefix: list[int], length: int, temperature: float, seed: int
) -> list[list[int]]:
    """`count` continuations of `prefix`, each up to its end symbol or `length` tokens, with no unknown symbol."""
    encoder, head = network.encoder, network.head
    assert isinstance(encoder, SymbolEncoder)
    assert isinstance(head, NextTokenHead)
    stack = None if network.stack is None else network.stack.freeze()
    generator = torch.Generator().manual_seed(seed)
    tokens, state = torch.tensor([[END, *prefix]] * count), None
    drawn: list[torch.Tensor] = []
    ended = torch.zeros(count, dtype=torch.bool)
    while len(drawn) < length and not ended.all():
        steps = Ragged(encoder.table[tokens.ravel()], torch.full((count,), tokens.shape[1]))
        states, state = (steps, None) if stack is None else stack(steps, state)
        last = network.finish(states, Encoded(steps)).states.data.view(*tokens.shape, -1)[:, -1]
        scores = head.output(last).double()
        scores[:, UNKNOWN] = -torch.inf
        weights = torch.softmax(scores / max(temperature, 1e-9), dim=1)
        tokens = torch.multinomial(weights, 1, generator=generator)
        ended |= tokens[:, 0] == END
        drawn.append(tokens)
    rows = torch.cat([*drawn, torch.full((count, 1), END)], dim=1).tolist()
    return [row[: row.index(END)] for row in rows]
