"""A probability for every run of up to `width` steps."""

import numpy as np
import torch
from torch import Tensor, from_numpy, nn
from torch.nn import functional

from rnnkit.features.batch import Batch, starts_of
from rnnkit.networks.parts import Head, Loss, Reading, StepScores

_SIZE = 32


class SpanHead(Head):
    """score(i, j) = v . relu(A h_i + B h_j + C (h_i + ... + h_j) + e_(j-i)) + b, with a sigmoid's cross-entropy.

    A span is described by its ends, its inside and its width, as in Lee et al. 2017, section 4.
    """

    def __init__(self, size: int, shortcut: int, width: int) -> None:
        super().__init__()
        self.parts = StepScores(size, shortcut, 3 * _SIZE)
        self.widths = nn.Parameter(torch.zeros(width, _SIZE))
        self.weight = nn.Parameter(torch.randn(_SIZE) * _SIZE**-0.5)
        self.bias = nn.Parameter(torch.tensor([-4.0]))  # few candidates are keywords

    def _scores(self, reading: Reading) -> tuple[Tensor, Tensor]:
        """The scores (steps, width) of the spans that start at each step, and which of them end within their item."""
        width, steps = len(self.widths), len(reading.states.data)
        first, last, inside = functional.pad(self.parts(reading), (0, 0, 0, width)).chunk(3, dim=1)
        total, scores = first[:steps], []
        for extra, offset in enumerate(self.widths):
            total = total + inside[extra : extra + steps]
            scores.append(torch.relu(total + last[extra : extra + steps] + offset) @ self.weight)
        lengths = reading.states.lengths.numpy()
        room = lengths.cumsum().repeat(lengths) - np.arange(steps)
        return torch.stack(scores, dim=1) + self.bias, from_numpy(room[:, None] > np.arange(width))

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        scores, possible = self._scores(reading)
        spans = batch.targets["spans"]
        truth = torch.zeros(scores.shape)
        truth.view(-1).numpy()[starts_of(batch.inputs.lengths)[spans.owners()] * scores.shape[1] + spans.values] = 1
        total = functional.binary_cross_entropy_with_logits(scores, truth, possible.float(), reduction="sum")
        return Loss(total, len(scores))

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        scores, possible = self._scores(reading)
        return {"spans": torch.sigmoid(scores) * possible}
