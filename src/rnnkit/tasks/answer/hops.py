"""One pass (hop) of the `answer` head over a context, after the query-reduction network of Seo et al. (2017).

A time step is a sentence of a text, or a step of the media encoder. Each has its own query: the question as the
previous hop had reduced it by that step. Over text, a hop also carries one word in its state, as a hash vector, and
compares sentences by the hash vectors of their words. What it learns about one name thus holds for any other name.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rnnkit.cells import Cell
from rnnkit.nn import Linear, Ragged, Recurrent
from rnnkit.tasks.answer.features import HASH_VECTOR_SIZE

SLOTS = 3
"""The number of key words (slots) that attention picks out of each sentence, as in who gave what to whom."""


class QueryReduction(Cell):
    """The recurrent cell of a query-reduction network, which updates a query q and a carried word p by gates.

    q' = lerp(q, tanh(W g), z * σ(V g)) and p' = lerp(p, σ(u·g) * w, z). The input is [g, z, w]: a step's features, its
    update gate, and the hash vector of a word in it. The state is [q, p]. If `word_size` is 0, there is no w or p. The
    biases of V and u start at 2, so that those gates are open.
    """

    sealed = True

    def __init__(self, features: int, size: int, word_size: int) -> None:
        super().__init__(state_sizes=(size + word_size,))
        self.features, self.size = features, size
        self.input = init_unit_gain(nn.Linear(features, 2 * size))
        nn.init.constant_(self.input.bias[:size], 2.0)
        self.reset = nn.Linear(features, 1) if word_size else None
        if self.reset is not None:
            nn.init.constant_(self.reset.bias, 2.0)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        g, z = x[..., : self.features], x[..., self.features : self.features + 1]
        update, candidate = self.input(g).chunk(2, dim=-1)
        query = torch.lerp(state[..., : self.size], torch.tanh(candidate), z * torch.sigmoid(update))
        if self.reset is None:
            return query
        word = torch.sigmoid(self.reset(g)) * x[..., self.features + 1 :]
        return torch.cat([query, torch.lerp(state[..., self.size :], word, z)], dim=-1)


class WordSlots(NamedTuple):
    """The key words (slots) that attention picked out of each context sentence, and how they match the question."""

    slots: Tensor
    """The hash vectors of each sentence's key words: (sentences, SLOTS, HASH_VECTOR_SIZE)."""
    matches: Tensor
    """Similarity of each sentence's key words to the question's, and to the words that the previous pass carried."""


class HopOutput(NamedTuple):
    states: Tensor
    """The recurrent state after each time step of this pass over the context: (steps, directions, state size)."""
    final: Tensor
    """The final recurrent state of this pass for each question: (items, directions * state size)."""
    features: Tensor
    gates: Tensor


class Hop(nn.Module):
    """One pass over a context: it gates each time step by its match with the query, then runs `QueryReduction`.

    `matches` is the width of `WordSlots.matches`. It is 0 for media, which have no words. Their gates start nearly
    closed, since they have many steps.
    """

    def __init__(self, size: int, matches: int, bidirectional: bool) -> None:
        super().__init__()
        word_size = HASH_VECTOR_SIZE if matches else 0
        self.hidden = init_unit_gain(Linear(3 * size + matches, 2 * size))
        self.choose = Linear(2 * size, 1 + SLOTS if matches else 1)
        nn.init.constant_(self.choose.bias[:1], -1.0 if matches else -3.0)
        self.matched = Linear(matches, size + 1, bias=False) if matches else None
        if self.matched is not None:
            nn.init.zeros_(self.matched.weight[size:])

        def cell(*_: int) -> Cell:
            return QueryReduction(2 * size, size, word_size)

        self.reduce = Recurrent(cell, 2 * size + 1 + word_size, size, bidirectional=bidirectional)

    def forward(self, steps: Ragged, query: Tensor, words: WordSlots | None) -> HopOutput:
        x = steps.data
        if words is None or self.matched is None:
            features = torch.relu(self.hidden(torch.cat([x, query, x * query], 1)))
            gates = torch.sigmoid(self.choose(features))
            inputs = [features, gates]
        else:
            match_factors, gate_bias = self.matched(words.matches).split([x.shape[1], 1], 1)
            features = torch.relu(self.hidden(torch.cat([x, query, x * (query + match_factors), words.matches], 1)))
            gate, slot_logits = self.choose(features).split([1, SLOTS], 1)
            gates = torch.sigmoid(gate + gate_bias)
            word = (slot_logits[:, :, None].softmax(1) * words.slots).sum(1)
            inputs = [features, gates, word]
        states, final = self.reduce(Ragged(torch.cat(inputs, 1), steps.lengths))
        by_direction = states.data.unflatten(1, (len(final), -1))
        return HopOutput(by_direction, torch.cat([h for (h,) in final], 1), features, gates)


def init_unit_gain(layer: nn.Linear) -> nn.Linear:
    """Initialise a layer to preserve variance. PyTorch's default would about halve the signal at every layer."""
    nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    return layer
