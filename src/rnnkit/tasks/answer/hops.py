"""A hop over a context, after the query-reduction network of Seo et al. (2017).

Each step of the context has a query of its own: the question as the hop before had reduced it by that step. Over a
text, a hop also carries a word, as its code, and steps are compared by the codes in their slots. What is learned about
one name therefore holds for every other, known or not.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rnnkit.cells import Cell
from rnnkit.nn import Linear, Ragged, Recurrent
from rnnkit.tasks.answer.features import CODE_SIZE

SLOTS = 3
"""The words of a sentence that the reader can tell apart, such as who gave what to whom."""


class QueryReduction(Cell):
    """q' = lerp(q, tanh(W g), z * σ(V g));  p' = lerp(p, σ(u·g) * w, z).

    The input is [g, z, w]: a step's features, its gate, and the word that it offers. The state is [q, p]: the query,
    and the word that is carried. With a `code_size` of 0 there is no w or p. V's gates and u's start open.
    """

    sealed = True

    def __init__(self, features: int, size: int, code_size: int) -> None:
        super().__init__(state_sizes=(size + code_size,))
        self.features, self.size = features, size
        self.input = unit_gain(nn.Linear(features, 2 * size))
        nn.init.constant_(self.input.bias[:size], 2.0)
        self.reset = nn.Linear(features, 1) if code_size else None
        if self.reset is not None:
            nn.init.constant_(self.reset.bias, 2.0)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        g, z = x[..., : self.features], x[..., self.features : self.features + 1]
        share, candidate = self.input(g).chunk(2, dim=-1)
        query = torch.lerp(state[..., : self.size], torch.tanh(candidate), z * torch.sigmoid(share))
        if self.reset is None:
            return query
        word = torch.sigmoid(self.reset(g)) * x[..., self.features + 1 :]
        return torch.cat([query, torch.lerp(state[..., self.size :], word, z)], dim=-1)


class WordSlots(NamedTuple):
    """What a hop knows of the words in each step of a text."""

    slots: Tensor
    """(steps, SLOTS, CODE_SIZE)"""
    matches: Tensor
    """(steps, matches) of each slot with the question's slots, and with the words that the hop before carried."""


class Hopped(NamedTuple):
    states: Tensor
    """(steps, directions, the cell's state)"""
    final: Tensor
    """(items, directions * the cell's state)"""
    features: Tensor
    gates: Tensor


class Hop(nn.Module):
    """`matches` is 0 over media, whose steps are many and have no words."""

    def __init__(self, size: int, matches: int, bidirectional: bool) -> None:
        super().__init__()
        code_size = CODE_SIZE if matches else 0
        self.hidden = unit_gain(Linear(3 * size + matches, 2 * size))
        self.choose = Linear(2 * size, 1 + SLOTS if matches else 1)
        nn.init.constant_(self.choose.bias[:1], -1.0 if matches else -3.0)
        self.matched = Linear(matches, size + 1, bias=False) if matches else None
        if self.matched is not None:
            nn.init.zeros_(self.matched.weight[size:])
        self.reduce = Recurrent(
            lambda *_: QueryReduction(2 * size, size, code_size),
            2 * size + 1 + code_size,
            size,
            bidirectional=bidirectional,
        )

    def forward(self, steps: Ragged, query: Tensor, words: WordSlots | None) -> Hopped:
        x = steps.data
        if words is None or self.matched is None:
            features = torch.relu(self.hidden(torch.cat([x, query, x * query], 1)))
            gates = torch.sigmoid(self.choose(features))
            inputs = [features, gates]
        else:
            factors, opening = self.matched(words.matches).split([x.shape[1], 1], 1)
            features = torch.relu(self.hidden(torch.cat([x, query, x * (query + factors), words.matches], 1)))
            gate, offered = self.choose(features).split([1, SLOTS], 1)
            gates = torch.sigmoid(gate + opening)
            inputs = [features, gates, (offered[:, :, None].softmax(1) * words.slots).sum(1)]
        states, final = self.reduce(Ragged(torch.cat(inputs, 1), steps.lengths))
        return Hopped(states.data.unflatten(1, (len(final), -1)), torch.cat([h for (h,) in final], 1), features, gates)


def unit_gain(layer: nn.Linear) -> nn.Linear:
    """PyTorch's weights would halve a signal at each of the many layers between a word and the answer."""
    nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    return layer
