"""A probability for every run of up to `width` tokens."""

import numpy as np
import torch
from torch import Tensor, as_tensor, nn
from torch.nn import functional

from rnnkit.features.batch import Array, Batch, Rows, starts_of
from rnnkit.features.text import TextInputs
from rnnkit.networks.parts import Head, Loss, Reading, StepScores

_SIZE = 32
OPENING = 10  # tokens: about a title
REPEAT_GAIN = 3.0  # lets the few weights of the repeat count keep up with the many of the states
_BASE = np.uint64(0x9E3779B97F4A7C15)


class SpanHead(Head):
    """score(i, j) = v . relu(A h_i + B h_j + C (h_i + ... + h_j) + e_(j-i) + r log n + s exp(-i / 10)) + b.

    A span is described by its ends, its inside and its width, as in Lee et al. 2017, section 4, and by what a
    recurrent layer cannot tell: the number n of times that its words occur together in the item. The loss is a
    sigmoid's cross-entropy, divided by n so that a phrase counts once, as it does in the metric.
    """

    def __init__(self, size: int, shortcut: int, width: int) -> None:
        super().__init__()
        self.parts = StepScores(size, shortcut, 3 * _SIZE)
        self.widths = nn.Parameter(torch.zeros(width, _SIZE))
        self.repeated = nn.Parameter(torch.zeros(_SIZE))
        self.early = nn.Parameter(torch.zeros(_SIZE))
        self.weight = nn.Parameter(torch.randn(_SIZE) * _SIZE**-0.5)
        self.bias = nn.Parameter(torch.tensor([-4.0]))  # few candidates are keywords

    def _scores(self, reading: Reading, batch: Batch) -> tuple[Tensor, Tensor]:
        """The scores (steps, width) of the spans that start at each step, and 1 / n; 0 if they pass the item's end."""
        assert isinstance(batch.inputs, TextInputs)
        tokens = batch.inputs.tokens
        width, steps = len(self.widths), len(tokens.values)
        positions = np.arange(steps) - tokens.starts.repeat(tokens.lengths)
        possible = (tokens.lengths.repeat(tokens.lengths) - positions)[:, None] > np.arange(width)
        repeats = as_tensor(_repeats(tokens, possible))

        first, last, inside = functional.pad(self.parts(reading), (0, 0, 0, width)).chunk(3, dim=1)
        total = torch.addr(first[:steps], as_tensor(np.exp(-positions / OPENING, dtype=np.float32)), self.early)
        scores = []
        for extra, (offset, log_repeats) in enumerate(zip(self.widths, REPEAT_GAIN * repeats.log().T, strict=True)):
            total = total + inside[extra : extra + steps]
            hidden = torch.addr(total + last[extra : extra + steps] + offset, log_repeats, self.repeated)
            scores.append(torch.relu(hidden) @ self.weight)
        return torch.stack(scores, dim=1) + self.bias, as_tensor(possible) / repeats

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        scores, shares = self._scores(reading, batch)
        spans = batch.targets["spans"]
        truth = np.zeros(scores.shape, np.float32)
        truth.ravel()[starts_of(batch.inputs.lengths)[spans.owners()] * scores.shape[1] + spans.values] = 1
        total = functional.binary_cross_entropy_with_logits(scores, as_tensor(truth), shares, reduction="sum")
        return Loss(total, len(scores))

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        scores, shares = self._scores(reading, batch)
        return {"spans": torch.sigmoid(scores) * (shares > 0)}


def _repeats(tokens: Rows, possible: Array) -> Array:
    """For each possible span (steps, width), how many spans of its item have the same words; 1 for the others."""
    repeats = np.ones(possible.shape, np.float32)
    keys, words = tokens.owners().astype(np.uint64), tokens.values.astype(np.uint64)
    for extra, fits in enumerate(possible.T):
        keys = keys * _BASE + np.roll(words, -extra)
        _, groups, counts = np.unique(keys[fits], return_inverse=True, return_counts=True)
        repeats[fits, extra] = counts[groups]
    return repeats
