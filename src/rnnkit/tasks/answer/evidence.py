"""The sentences that a reader relied on, traced back through the gates of its hops."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnnkit.batch import Array
from rnnkit.tasks.answer.passages import TokenizedQuestion

_LEAST_WEIGHT = 0.1
_MOST_SENTENCES = 5
_BARRIER = -100.0  # the logarithm of what passes from one context to the next


@dataclass(slots=True)
class Evidence:
    index: int
    """Among the context's sentences, from 0."""
    text: str
    weight: float
    """From 0 to 1."""


def reliance(steps: Sequence[TokenizedQuestion], gates: Array) -> list[Array]:
    """A weight for each sentence of each question's context. `gates` is (sentences, hops), for all end to end.

    A hop's state is a mixture of the sentences so far, in which each has its own gate times what the later ones kept.
    The answer is read from the last hop's final state, and a hop reads the two directions of the one before.
    """
    counts = np.array([len(asked.context.sentences) for asked in steps])
    if not counts.any():
        return [np.zeros(0) for _ in steps]
    ends = counts.cumsum()
    lasts = np.isin(np.arange(len(gates)), ends - 1)
    *earlier, last = gates.T.astype(float).clip(1e-9, 1 - 1e-9)
    weights = read = _mixed(last, lasts.astype(float), lasts)
    for hop in reversed(earlier):
        backwards = _mixed(hop[::-1], read[::-1], np.roll(lasts, 1)[::-1])[::-1]
        read = (_mixed(hop, read, lasts) + backwards) / 2
        weights = np.maximum(weights, read)
    return np.split(weights, ends[:-1])


def _mixed(gates: Array, read: Array, lasts: Array) -> Array:
    """For each s, gates[s] times the sum over t >= s of read[t] * (1 - gates[s + 1]) * ... * (1 - gates[t])."""
    kept = np.cumsum(np.log1p(-gates) + _BARRIER * np.roll(lasts, 1))
    sums = np.logaddexp.accumulate((np.log(read + 1e-30) + kept)[::-1])[::-1]
    return gates * np.exp(sums - kept)


def evidence(asked: TokenizedQuestion, weights: Array) -> list[Evidence]:
    """The weightiest sentence, and any others that count."""
    best = np.argsort(-weights.round(4), kind="stable")[:_MOST_SENTENCES].tolist()
    chosen = [index for rank, index in enumerate(best) if rank == 0 or weights[index] >= _LEAST_WEIGHT]
    return [Evidence(index, asked.context.sentences[index].text, round(float(weights[index]), 4)) for index in chosen]
