"""The next event of a piece of music, a field at a time."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from rnnkit.features.batch import Batch
from rnnkit.features.events import NONE, PITCH, SIZES
from rnnkit.features.notes import ANCHORS, INTERVAL, INTERVALS, NoteFeatures
from rnnkit.networks.encoders.notes import summed
from rnnkit.networks.parts import Head, Loss, Reading
from rnnkit.nn import Linear, cross_entropy

IMPOSSIBLE = -1e9
"""A logit whose probability is exactly 0."""
_WIDTH = 128


class NoteHead(Head):
    """P(event) is the product over its fields of P(field | the state, the fields before it), each a softmax."""

    tokens_at_once = 8192

    def __init__(self, features: NoteFeatures, size: int) -> None:
        super().__init__()
        self.fields = nn.ModuleList(_Field(features, field, size, _WIDTH) for field in features.fields)
        self.clues = nn.Parameter(torch.randn(sum(map(sum, features.clue_sizes)), _WIDTH) * 0.1)
        self._clues_before = [0, *accumulate(map(len, features.clue_sizes))]
        self._guides_before = [0, *accumulate(1 + len(ANCHORS[field]) for field in features.fields)]

    def logits(self, number: int, states: Tensor, guides: Tensor, clues: Tensor) -> Tensor:
        """For one of the fields. Of `clues`, only those of the fields before it are read."""
        known = self._clues_before[number]
        told = summed(self.clues, clues[:, :known]) if known else None
        return self.fields[number](states, told, guides[:, slice(*self._guides_before[number : number + 2])])

    def _costs(self, reading: Reading, batch: Batch) -> Tensor:
        events, guides, clues = (torch.as_tensor(batch.targets[name].values) for name in ("events", "guides", "clues"))
        logits = (self.logits(number, reading.states.data, guides, clues) for number in range(len(self.fields)))
        return torch.stack([cross_entropy(each, events[:, number]) for number, each in enumerate(logits)]).sum(0)

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        costs = self._costs(reading, batch)
        return Loss(costs.sum(), len(costs))

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        return {"log_probs": -self._costs(reading, batch)}

    def validation_loss(self, reading: Reading, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        return Loss(-outputs["log_probs"].sum(), len(outputs["log_probs"]))


class _Field(nn.Module):
    """A value's logit is a score of its own, one for agreeing with the echo, and one for its interval from each anchor.

    In a piano roll only the pitches below the last, and the end of the step, are possible. Each set of pitches then
    has exactly one spelling, so that the probabilities of all sets add up to 1.
    """

    intervals: Tensor
    order: Tensor | None

    def __init__(self, features: NoteFeatures, field: int, size: int, width: int) -> None:
        super().__init__()
        self.hidden = Linear(size, width)
        self.values = Linear(width, SIZES[field])
        self.echo = Linear(width, 1)
        self.leaps = nn.ModuleList(Linear(width, INTERVALS) for _ in ANCHORS[field])
        counts = torch.as_tensor(features.counts[field, : SIZES[field]]).float()
        with torch.no_grad():
            self.values.bias.copy_(((counts + 1) / (counts + 1).max()).log())
        pitches = torch.arange(NONE + 1)
        possible = (pitches < pitches[:, None]) | (pitches == NONE) if features.notation.rolls else pitches < NONE
        order = torch.where(possible, 0.0, IMPOSSIBLE).expand(NONE + 1, -1).contiguous()
        self.register_buffer("order", order if field == PITCH else None, persistent=False)
        self.register_buffer("intervals", torch.as_tensor(INTERVAL[:, : SIZES[field]].copy()), persistent=False)

    def forward(self, states: Tensor, told: Tensor | None, guides: Tensor) -> Tensor:
        """`guides` are the echo's value and the anchors, of which a pitch's first is the last pitch."""
        hidden = torch.relu(self.hidden(states) if told is None else self.hidden(states) + told)
        logits = self.values(hidden).scatter_add(1, guides[:, :1], self.echo(hidden))
        for number, leaps in enumerate(self.leaps, 1):
            logits = logits + leaps(hidden).gather(1, self.intervals.index_select(0, guides[:, number]))
        return logits if self.order is None else logits + self.order.index_select(0, guides[:, 1])
