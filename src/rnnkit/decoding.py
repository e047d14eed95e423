"""Beam search and sampling in NumPy, for any network. `rnnkit.nn` has compiled versions of their inner parts."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import OptionError

Array = NDArray[Any]

NOT_FINITE = "cannot draw a token: the network's scores are NaN or infinite"


class SamplingRule(NamedTuple):
    """How a token is chosen from its logits. Tokens that tie at the edge of `top_k` or `top_p` are all kept."""

    temperature: float = 1.0  # divides the logits; 0 takes the most probable token
    top_k: int | None = None  # keep only so many of the most probable tokens
    top_p: float = 1.0  # of those, keep the fewest whose probability adds up to this (Holtzman et al. 2020)
    barred: int | None = None  # a token that is never drawn
    end: int | None = None  # a token that ends its sequence, and is left out of it

    def rule(self, classes: int) -> tuple[float, int, float, int]:
        """The inverse temperature, `top_k`, `top_p` and the barred token or -1, as the kernels take them."""
        if self.barred is not None and not 0 <= self.barred < classes:
            raise OptionError(f"expected tokens from 0 to {classes - 1}, got {self.barred}")
        top_k = min(self.top_k or classes, classes)
        coldness = 1 / min(max(self.temperature, 1e-30), 1e30)  # never 0, which would turn -inf into NaN
        return coldness, top_k, self.top_p, -1 if self.barred is None else self.barred


def choose(logits: Array, choice: SamplingRule, random: np.random.Generator) -> Array:
    """Samples a token for each row of `logits` (rows, classes)."""
    coldness, top_k, top_p, barred = choice.rule(logits.shape[1])
    logits = np.where(np.arange(logits.shape[1]) == barred, -np.inf, logits.astype(np.float64))
    if not np.isfinite(highest := logits.max(1, keepdims=True)).all():
        raise OptionError(NOT_FINITE)
    weights = np.exp((logits - highest) * coldness)
    if top_k < logits.shape[1] or top_p < 1:
        ranked = -np.sort(-weights)
        totals = (ranked * (ranked >= ranked[:, top_k - 1, None])).cumsum(1)
        last = (totals >= totals[:, -1:] * top_p).argmax(1, keepdims=True)
        weights *= weights >= np.take_along_axis(ranked, last, 1)
    totals = weights.cumsum(1)
    return (totals > totals[:, -1:] * random.random((len(totals), 1), np.float32)).argmax(1)


class Beams(NamedTuple):
    """The hypotheses that are still growing, a row each, in the order of their items."""

    position: int
    """How many tokens each has."""
    tokens: Any
    """The last token of each; at first, the end symbol."""
    parents: Any
    """The row that each had in the step before; at first, its item."""
    counts: Any
    """How many rows each item has."""


class Hypotheses(NamedTuple):
    """Finished hypotheses in the order of their items, the best of each item first."""

    tokens: Any
    """End to end, without the end symbol."""
    lengths: Any
    log_probs: Any
    """The end symbol included."""
    counts: Any
    """How many each item has."""


def best_continuations(
    logits: Array, log_probs: Array, counts: Array, wanted: Array, closing: Array, width: int, end: int, barred: int
) -> tuple[Array, Array]:
    """The `wanted` likeliest ways to continue each item's `counts` rows, whose log probabilities so far are given.

    Both results are (items, width): the new log probabilities, and row x classes + token or else -1. An item that is
    `closing` may only continue with `end`.
    """
    tokens, items = np.arange(classes := logits.shape[1]), np.arange(len(counts)).repeat(counts)
    scores, firsts = logits - logits.max(1, keepdims=True), counts.cumsum() - counts
    scores += (log_probs - np.log(np.exp(scores).sum(1)))[:, None]
    scores[np.where(closing[items, None], tokens != end, tokens == barred)] = -np.inf
    grid = np.full((len(counts), max(counts.max(), -(-width // classes)), classes), -np.inf, np.float32)
    grid[items, np.arange(len(items)) - firsts[items]] = scores
    grid = grid.reshape(len(counts), -1)
    places = np.sort(np.argpartition(-grid, width - 1)[:, :width])
    places = np.take_along_axis(places, np.argsort(-np.take_along_axis(grid, places, 1), kind="stable"), 1)
    best = np.take_along_axis(grid, places, 1)
    return best, np.where(
        (best > -np.inf) & (np.arange(width) < wanted[:, None]), firsts[:, None] * classes + places, -1
    )


def beam_search(
    step: Callable[[Beams], Any], limits: Array, width: int, end: int, barred: int, length_penalty: float,
    n_best: int | None = None, select: Callable[..., tuple[Array, Array]] = best_continuations,
) -> Hypotheses:  # fmt: skip
    """`rnnkit.nn.beam_search` on arrays. `select` does what `best_continuations` does, for the logits of `step`."""
    batch = len(limits)
    wanted, counts = np.full(batch, width, np.int64), np.ones(batch, np.int64)
    tokens, parents, log_probs = np.full(batch, end, np.int64), np.arange(batch), np.zeros(batch, np.float32)
    trail: list[tuple[Array, Array]] = []
    finished = []
    for position in count():
        logits = step(Beams(position, tokens, parents, counts))
        if logits.ndim != 2 or len(logits) != len(tokens) or not 0 <= end < logits.shape[1]:
            raise OptionError(f"expected logits for {len(tokens)} rows and the end symbol, got {tuple(logits.shape)}")
        best, choices = select(logits, log_probs, counts, wanted, position >= limits, width, end, barred)
        items, places = (choices >= 0).nonzero()
        (parents, tokens), log_probs = np.divmod(choices[items, places], logits.shape[1]), best[items, places]
        ends = tokens == end
        finished.append((items[ends], parents[ends], np.full(ends.sum(), position), log_probs[ends]))
        wanted -= np.bincount(items[ends], minlength=batch)
        items, parents, tokens, log_probs = (each[~ends] for each in (items, parents, tokens, log_probs))
        if not len(items):
            break
        counts = np.bincount(items, minlength=batch)
        trail.append((parents, tokens))
    items, rows, lengths, log_probs = map(np.concatenate, zip(*finished, strict=True))
    order = np.lexsort((-log_probs / (lengths + 1.0) ** length_penalty, items))
    counts = np.bincount(items, minlength=batch)
    order = order[np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts) < (n_best or width)]
    tokens = _backtracked(trail, rows[order], lengths[order])
    return Hypotheses(tokens, lengths[order], log_probs[order], np.minimum(counts, n_best or width))


def _backtracked(trail: list[tuple[Array, Array]], rows: Array, lengths: Array) -> Array:
    """The tokens of the hypotheses that ended on these rows, followed back through their parents."""
    starts, tokens = lengths.cumsum() - lengths, np.empty(lengths.sum(), np.int64)
    for position, (parents, chosen) in reversed(list(enumerate(trail))):
        reaching = (lengths > position).nonzero()[0]
        tokens[starts[reaching] + position] = chosen[rows[reaching]]
        rows[reaching] = parents[rows[reaching]]
    return tokens
