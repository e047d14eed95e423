"""A probability for every run of up to `width` tokens."""

import numpy as np
import torch
from torch import Tensor, as_tensor, nn
from torch.nn import functional

from rnnkit.batch import Array, Batch, starts_of
from rnnkit.inputs.text.features import HashedInputs
from rnnkit.network.base import EncoderOutput, Head, Loss, StepScores

_SIZE = 32
_OPENING = 10  # tokens: about a title
_REPEAT_GAIN = 3.0  # lets the few weights of the repeat count keep up with the many of the states
_BASE = 0x9E3779B97F4A7C15 - 2**64  # of a rolling hash in int64


class SpanHead(Head):
    """score(i, j) = v . relu(A h_i + B h_j + C (h_i + ... + h_j) + e_(j-i) + r log n + s exp(-i / 10)) + b.

    A span is described by its ends, its inside and its width, as in Lee et al. 2017, section 4, and by what a
    recurrent layer cannot tell: the number n of times that its words occur together in the item. The loss is a
    sigmoid's cross-entropy, divided by n so that a phrase counts once, as it does in the metric.
    """

    time_outputs = ("spans",)

    def __init__(self, size: int, skip_size: int, width: int) -> None:
        super().__init__()
        self.parts = StepScores(size, skip_size, 3 * _SIZE)
        self.widths = nn.Parameter(torch.zeros(width, _SIZE))
        self.repeated = nn.Parameter(torch.zeros(_SIZE))
        self.early = nn.Parameter(torch.zeros(_SIZE))
        self.weight = nn.Parameter(torch.randn(_SIZE) * _SIZE**-0.5)
        self.bias = nn.Parameter(torch.tensor([-4.0]))  # few candidates are keywords

    def _scores(self, encoder_output: EncoderOutput, batch: Batch) -> tuple[Tensor, Tensor]:
        """The scores (steps, width) of the spans that start at each step, and 1 / n; 0 if they pass the item's end."""
        assert isinstance(batch.inputs, HashedInputs)
        tokens = batch.inputs.tokens
        row_ids, width, steps = tokens.row_ids(), len(self.widths), tokens.values.shape[0]
        positions = np.arange(steps, like=row_ids) - tokens.starts[row_ids]
        possible = (tokens.lengths[row_ids] - positions)[:, None] > np.arange(width)
        repeats = as_tensor(_repeats(tokens.values, row_ids, possible))

        first, last, inside = functional.pad(self.parts(encoder_output), (0, 0, 0, width)).chunk(3, dim=1)
        total = torch.addr(first[:steps], as_tensor(np.exp(-positions / _OPENING, dtype=np.float32)), self.early)
        scores = []
        for extra, (offset, log_repeats) in enumerate(zip(self.widths, _REPEAT_GAIN * repeats.log().T, strict=True)):
            total = total + inside[extra : extra + steps]
            hidden = torch.addr(total + last[extra : extra + steps] + offset, log_repeats, self.repeated)
            scores.append(torch.relu(hidden) @ self.weight)
        return torch.stack(scores, dim=1) + self.bias, as_tensor(possible) / repeats

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        scores, shares = self._scores(encoder_output, batch)
        spans = batch.targets["spans"]
        truth = np.zeros(scores.shape, np.float32)
        truth.ravel()[starts_of(batch.inputs.lengths)[spans.row_ids()] * scores.shape[1] + spans.values] = 1
        total = functional.binary_cross_entropy_with_logits(scores, as_tensor(truth), shares, reduction="sum")
        return Loss(total, len(scores))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        scores, shares = self._scores(encoder_output, batch)
        return {"spans": torch.sigmoid(scores) * (shares > 0)}


def _repeats(words: Array, row_ids: Array, possible: Array) -> Array:
    """For each possible span (steps, width), how many spans of its item have the same words; 1 for the others."""
    keys, columns = row_ids, []
    for extra, fits in enumerate(possible.T):
        keys = keys * _BASE + np.roll(words, -extra)
        _, groups, counts = np.unique(np.where(fits, keys, -1), return_inverse=True, return_counts=True)
        columns.append(np.where(fits, counts[groups], 1))
    return np.stack(columns, 1).astype(np.float32)
