"""Finds the context sentences that an answer relied on, from the update gates of each pass over the context."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnnkit.batch import Array
from rnnkit.tasks.answer.passages import TokenizedQuestion

_MIN_WEIGHT = 0.1
_MAX_SENTENCES = 5
_BOUNDARY_LOG_DECAY = -100.0  # lets one scan cover all contexts, as almost nothing crosses between them


@dataclass(slots=True)
class Evidence:
    """A sentence of the context that the model relied on for its answer."""

    index: int
    """The index of the sentence in the context, from 0."""
    text: str
    weight: float
    """How much the answer relied on the sentence, from 0 to 1."""


def sentence_weights(questions: Sequence[TokenizedQuestion], gates: Array) -> list[Array]:
    """Compute how much each context sentence contributed to the answer, from the update `gates` (sentences, hops).

    A hop's state is a weighted sum of the sentences so far. The answer is read from the last hop's final state, and
    each hop reads both directions of the previous one. A sentence gets its highest weight in any hop.
    """
    counts = np.array([len(question.context.sentences) for question in questions])
    if not counts.any():
        return [np.zeros(0) for _ in questions]
    ends = counts.cumsum()
    is_last = np.isin(np.arange(len(gates)), ends - 1)
    *earlier_hops, last_hop = gates.T.astype(float).clip(1e-9, 1 - 1e-9)
    weights = state_weights = _input_weights(last_hop, is_last.astype(float), is_last)
    for hop in reversed(earlier_hops):
        forwards = _input_weights(hop, state_weights, is_last)
        backwards = _input_weights(hop[::-1], state_weights[::-1], np.roll(is_last, 1)[::-1])[::-1]
        state_weights = (forwards + backwards) / 2
        weights = np.maximum(weights, state_weights)
    return np.split(weights, ends[:-1])


def _input_weights(gates: Array, state_weights: Array, is_last: Array) -> Array:
    """Propagate weights from the states of a gated recurrence back to its inputs, in log space.

    Input s gets gates[s] times the sum over t >= s of state_weights[t] * (1 - gates[s + 1]) * ... * (1 - gates[t]).
    """
    log_decay = np.cumsum(np.log1p(-gates) + _BOUNDARY_LOG_DECAY * np.roll(is_last, 1))
    sums = np.logaddexp.accumulate((np.log(state_weights + 1e-30) + log_decay)[::-1])[::-1]
    return gates * np.exp(sums - log_decay)


def top_evidence(question: TokenizedQuestion, weights: Array) -> list[Evidence]:
    """Select the sentence with the highest weight, and up to a few more that reach `_MIN_WEIGHT`."""
    best = np.argsort(-weights.round(4), kind="stable")[:_MAX_SENTENCES].tolist()
    chosen = [index for rank, index in enumerate(best) if rank == 0 or weights[index] >= _MIN_WEIGHT]
    sentences = question.context.sentences
    return [Evidence(index, sentences[index].text, round(float(weights[index]), 4)) for index in chosen]
