"""Beam search over a batch, for any network that gives the next token's logits."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rnnkit.errors import OptionError
from rnnkit.kernels import beams
from rnnkit.kernels.calls import as_buffer, spread
from rnnkit.kernels.launch import parts_for

Ints = NDArray[np.int64]

_GRAIN = 20_000  # logits that repay a thread


class Beams(NamedTuple):
    """The hypotheses that are still growing, a row each, in the order of their items."""

    position: int
    """How many tokens each has."""
    tokens: Tensor
    """The last token of each; at first, the end symbol."""
    parents: Tensor
    """The row that each had in the step before; at first, its item."""
    counts: Tensor
    """How many rows each item has."""


class Hypotheses(NamedTuple):
    """Finished hypotheses in the order of their items, the best of each item first."""

    tokens: Tensor
    """End to end, without the end symbol."""
    lengths: Tensor
    log_probs: Tensor
    """The end symbol included."""
    counts: Tensor
    """How many each item has."""


def beam_search(
    step: Callable[[Beams], Tensor], limits: Tensor, width: int, end: int, barred: int = -1, length_penalty: float = 1.0
) -> Hypotheses:
    """`width` hypotheses for each item, ranked by log probability / (tokens + 1) ** `length_penalty`.

    `step` gives the logits (rows, classes) of the next token. A hypothesis that ends keeps its place in the beam, so
    the search narrows as it goes (Sutskever et al. 2014), and no item affects another. `limits` has each item's most
    tokens, after which only the end symbol may follow. The token `barred` is never chosen.
    """
    if width < 1 or limits.ndim != 1 or not len(limits):
        raise OptionError(f"expected a width of 1 or more and a limit for each item, got {width} and {limits}")
    most, batch = limits.cpu().numpy(), len(limits)
    wanted, counts = np.full(batch, width, np.int64), np.ones(batch, np.int64)
    tokens, parents, log_probs = np.full(batch, end, np.int64), np.arange(batch), np.zeros(batch, np.float32)
    trail: list[tuple[Ints, Ints]] = []
    finished = []
    for position in count():
        logits = step(Beams(position, *(torch.as_tensor(each.copy()) for each in (tokens, parents, counts))))
        if logits.ndim != 2 or len(logits) != len(tokens) or not 0 <= end < logits.shape[1]:
            raise OptionError(f"expected logits for {len(tokens)} rows and the end symbol, got {tuple(logits.shape)}")
        logits = as_buffer(logits)
        best, choices = np.full((batch, width), -np.inf, np.float32), np.full((batch, width), -1, np.int64)
        spread(
            beams.continuations(), parts_for(logits.numel(), _GRAIN), best, choices, width, logits, *logits.shape,
            log_probs, counts, wanted, (position >= most).astype(np.int64), batch, end, barred,
        )  # fmt: skip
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
    found = _traced(trail, rows[order], lengths[order]), lengths[order], log_probs[order]
    return Hypotheses(*map(torch.as_tensor, (*found, np.bincount(items, minlength=batch))))


def _traced(trail: list[tuple[Ints, Ints]], rows: Ints, lengths: Ints) -> Ints:
    """The tokens of the hypotheses that ended on these rows, followed back through their parents."""
    starts, tokens = lengths.cumsum() - lengths, np.empty(lengths.sum(), np.int64)
    for position, (parents, chosen) in reversed(list(enumerate(trail))):
        reaching = (lengths > position).nonzero()[0]
        tokens[starts[reaching] + position] = chosen[rows[reaching]]
        rows[reaching] = parents[rows[reaching]]
    return tokens
