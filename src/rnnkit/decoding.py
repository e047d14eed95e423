"""Beam search and sampling in NumPy, for any network. `rnnkit.nn` has compiled versions of their inner parts."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import OptionError

NOT_FINITE = "cannot draw a token: the network's scores are NaN or infinite"


class SamplingRule(NamedTuple):
    """How a token is chosen from its logits. Tokens that tie at the edge of `top_k` or `top_p` are all kept."""

    temperature: float = 1.0  # divides the logits; 0 takes the most probable token
    top_k: int | None = None  # keep only this many of the most probable tokens
    top_p: float = 1.0  # of those, keep the fewest whose probability adds up to this (Holtzman et al. 2020)
    barred: int | None = None  # a token that is never drawn
    end: int | None = None  # a token that ends its sequence, and is left out of it

    def rule(self, classes: int) -> tuple[float, int, float, int]:
        """Return (1 / temperature, top_k, top_p, forbidden token or -1), checked for a vocabulary of `classes`."""
        if self.barred is not None and not 0 <= self.barred < classes:
            raise OptionError(f"expected tokens from 0 to {classes - 1}, got {self.barred}")
        top_k = min(self.top_k or classes, classes)
        inverse_temperature = 1 / min(max(self.temperature, 1e-30), 1e30)  # never 0, which would turn -inf into NaN
        return inverse_temperature, top_k, self.top_p, -1 if self.barred is None else self.barred


def choose(logits: Array, choice: SamplingRule, random: np.random.Generator) -> Array:
    """Sample a token for each row of `logits` (rows, classes)."""
    inverse_temperature, top_k, top_p, barred = choice.rule(logits.shape[1])
    logits = np.where(np.arange(logits.shape[1]) == barred, -np.inf, logits.astype(np.float64))
    if not np.isfinite(highest := logits.max(1, keepdims=True)).all():
        raise OptionError(NOT_FINITE)
    weights = np.exp((logits - highest) * inverse_temperature)
    if top_k < logits.shape[1] or top_p < 1:
        ranked = -np.sort(-weights)
        totals = (ranked * (ranked >= ranked[:, top_k - 1, None])).cumsum(1)
        last = (totals >= totals[:, -1:] * top_p).argmax(1, keepdims=True)
        weights *= weights >= np.take_along_axis(ranked, last, 1)
    totals = weights.cumsum(1)
    return (totals > totals[:, -1:] * random.random((len(totals), 1), np.float32)).argmax(1)


class Beams(NamedTuple):
    """The unfinished hypotheses of a beam search: one row each, grouped by item."""

    position: int
    """The number of tokens that every hypothesis has so far."""
    tokens: Any
    """The last token of each hypothesis. At position 0, the end symbol."""
    parents: Any
    """For each hypothesis, the row of the one that it extends. At position 0, the index of its input."""
    counts: Any
    """The number of unfinished hypotheses for each input of the batch."""


class Hypotheses(NamedTuple):
    """The finished hypotheses of a beam search, grouped by item, with the best of each item first."""

    tokens: Any
    """The tokens of all hypotheses, concatenated, without end symbols."""
    lengths: Any
    log_probs: Any
    """The log probability of each hypothesis, including its end symbol."""
    counts: Any
    """The number of finished hypotheses for each input of the batch."""


def best_continuations(
    logits: Array, log_probs: Array, counts: Array, wanted: Array, must_end: Array, width: int, end: int, barred: int
) -> tuple[Array, Array]:
    """Do one expansion of beam search: keep the `wanted` most probable one-token extensions for each input.

    `logits` is (rows, classes), with `counts` rows per input, and `log_probs` has each row's log probability so far.
    Both results are (inputs, width): the new log probabilities, and the choices as row * classes + token, or -1 for an
    unused slot. Where `must_end` is true, a hypothesis can only be extended with `end`.
    """
    tokens, items = np.arange(classes := logits.shape[1]), np.arange(len(counts)).repeat(counts)
    scores, firsts = logits - logits.max(1, keepdims=True), counts.cumsum() - counts
    scores += (log_probs - np.log(np.exp(scores).sum(1)))[:, None]
    scores[np.where(must_end[items, None], tokens != end, tokens == barred)] = -np.inf
    candidates = np.full((len(counts), max(counts.max(), -(-width // classes)), classes), -np.inf, np.float32)
    candidates[items, np.arange(len(items)) - firsts[items]] = scores
    candidates = candidates.reshape(len(counts), -1)
    top = np.sort(np.argpartition(-candidates, width - 1)[:, :width])  # sorted, so that ties are in index order
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(candidates, top, 1), kind="stable"), 1)
    best = np.take_along_axis(candidates, top, 1)
    kept = (best > -np.inf) & (np.arange(width) < wanted[:, None])
    return best, np.where(kept, firsts[:, None] * classes + top, -1)


def beam_search(
    step: Callable[[Beams], Any], limits: Array, width: int, end: int, barred: int, length_penalty: float,
    n_best: int | None = None, select: Callable[..., tuple[Array, Array]] = best_continuations,
) -> Hypotheses:  # fmt: skip
    """Run batched beam search in NumPy, with the arguments of `rnnkit.nn.beam_search`. `select` expands the beams."""
    batch = len(limits)
    wanted, counts = np.full(batch, width, np.int64), np.ones(batch, np.int64)
    tokens, parents, log_probs = np.full(batch, end, np.int64), np.arange(batch), np.zeros(batch, np.float32)
    backpointers: list[tuple[Array, Array]] = []
    finished = []
    for position in count():
        logits = step(Beams(position, tokens, parents, counts))
        if logits.ndim != 2 or len(logits) != len(tokens) or not 0 <= end < logits.shape[1]:
            raise OptionError(f"expected logits for {len(tokens)} rows and the end symbol, got {tuple(logits.shape)}")
        best, choices = select(logits, log_probs, counts, wanted, position >= limits, width, end, barred)
        items, ranks = (choices >= 0).nonzero()
        (parents, tokens), log_probs = np.divmod(choices[items, ranks], logits.shape[1]), best[items, ranks]
        ends = tokens == end
        finished.append((items[ends], parents[ends], np.full(ends.sum(), position), log_probs[ends]))
        wanted -= np.bincount(items[ends], minlength=batch)
        items, parents, tokens, log_probs = (each[~ends] for each in (items, parents, tokens, log_probs))
        if not len(items):
            break
        counts = np.bincount(items, minlength=batch)
        backpointers.append((parents, tokens))

    items, rows, lengths, log_probs = map(np.concatenate, zip(*finished, strict=True))
    order = np.lexsort((-log_probs / (lengths + 1.0) ** length_penalty, items))
    counts = np.bincount(items, minlength=batch)
    order = order[np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts) < (n_best or width)]
    tokens = _backtrack(backpointers, rows[order], lengths[order])
    return Hypotheses(tokens, lengths[order], log_probs[order], np.minimum(counts, n_best or width))


def _backtrack(backpointers: list[tuple[Array, Array]], rows: Array, lengths: Array) -> Array:
    """Recover the tokens of the hypotheses that ended on `rows`, from each position's (parents, tokens)."""
    starts, tokens = lengths.cumsum() - lengths, np.empty(lengths.sum(), np.int64)
    for position, (parents, chosen) in reversed(list(enumerate(backpointers))):
        reaching = (lengths > position).nonzero()[0]
        tokens[starts[reaching] + position] = chosen[rows[reaching]]
        rows[reaching] = parents[rows[reaching]]
    return tokens
