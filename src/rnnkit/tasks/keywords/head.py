"""The head of `keywords`: a probability for every span of up to `width` tokens."""

import numpy as np
import torch
from torch import Tensor, as_tensor, nn
from torch.nn import functional

from rnnkit.batch import Array, Batch, starts_of
from rnnkit.inputs.text.features import HashedInputs
from rnnkit.network.base import EncoderOutput, Head, Loss, StepScores

_HIDDEN_SIZE = 32
_POSITION_DECAY = 10  # tokens: about a title
_REPEAT_GAIN = 3.0  # scales the repeat count, so that this one feature trains as fast as the states
_HASH_BASE = 0x9E3779B97F4A7C15 - 2**64  # for a polynomial hash that wraps around in int64


class SpanHead(Head):
    """Scores the span from token i to token j with a feed-forward layer on the states h:

        score(i, j) = v . relu(A h_i + B h_j + C (h_i + ... + h_j) + e_(j-i) + r log n + s exp(-i / 10)) + b

    The span's ends, inside and width represent it, as in Lee et al. 2017, section 4. So do its position and n, the
    number of times that the phrase occurs in the item, which a recurrent layer cannot count. The loss is binary
    cross-entropy, divided by n so that a phrase counts once, as it does in the metric.
    """

    time_outputs = ("spans",)

    def __init__(self, size: int, skip_size: int, width: int) -> None:
        super().__init__()
        self.parts = StepScores(size, skip_size, 3 * _HIDDEN_SIZE)
        self.widths = nn.Parameter(torch.zeros(width, _HIDDEN_SIZE))
        self.repeated = nn.Parameter(torch.zeros(_HIDDEN_SIZE))
        self.early = nn.Parameter(torch.zeros(_HIDDEN_SIZE))
        self.weight = nn.Parameter(torch.randn(_HIDDEN_SIZE) * _HIDDEN_SIZE**-0.5)
        self.bias = nn.Parameter(torch.tensor([-4.0]))  # few candidates are keywords

    def _scores(self, encoder_output: EncoderOutput, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logit and the loss weight (1 / repeats of its phrase) of each span, as (first token, width)."""
        assert isinstance(batch.inputs, HashedInputs)
        tokens = batch.inputs.tokens
        row_ids, width, steps = tokens.row_ids(), len(self.widths), tokens.values.shape[0]
        positions = np.arange(steps, like=row_ids) - tokens.starts[row_ids]
        possible = (tokens.lengths[row_ids] - positions)[:, None] > np.arange(width)
        repeats = as_tensor(_repeat_counts(tokens.values, row_ids, possible))

        first, last, inside = functional.pad(self.parts(encoder_output), (0, 0, 0, width)).chunk(3, dim=1)
        total = torch.addr(first[:steps], as_tensor(np.exp(-positions / _POSITION_DECAY, dtype=np.float32)), self.early)
        scores = []
        for extra, (offset, log_repeats) in enumerate(zip(self.widths, _REPEAT_GAIN * repeats.log().T, strict=True)):
            total = total + inside[extra : extra + steps]
            hidden = torch.addr(total + last[extra : extra + steps] + offset, log_repeats, self.repeated)
            scores.append(torch.relu(hidden) @ self.weight)
        return torch.stack(scores, dim=1) + self.bias, as_tensor(possible) / repeats

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        scores, loss_weights = self._scores(encoder_output, batch)
        spans = batch.targets["spans"]
        truth = np.zeros(scores.shape, np.float32)
        truth.ravel()[starts_of(batch.inputs.lengths)[spans.row_ids()] * scores.shape[1] + spans.values] = 1
        total = functional.binary_cross_entropy_with_logits(scores, as_tensor(truth), loss_weights, reduction="sum")
        return Loss(total, len(scores))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        scores, loss_weights = self._scores(encoder_output, batch)
        return {"spans": torch.sigmoid(scores) * (loss_weights > 0)}


def _repeat_counts(words: Array, row_ids: Array, possible: Array) -> Array:
    """Count how often each span's phrase occurs in its item, as (tokens, width). An impossible span gets 1."""
    keys, columns = row_ids, []
    for extra, fits in enumerate(possible.T):
        keys = keys * _HASH_BASE + np.roll(words, -extra)
        _, groups, counts = np.unique(np.where(fits, keys, -1), return_inverse=True, return_counts=True)
        columns.append(np.where(fits, counts[groups], 1))
    return np.stack(columns, 1).astype(np.float32)
