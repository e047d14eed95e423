"""The next event of a piece of music, a field at a time."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from rnnkit.batch import Batch, Rows
from rnnkit.network.base import Encode, Encoded, Encoder, EncoderOutput, GraphInterface, Head, Loss
from rnnkit.nn import Linear, Ragged, cross_entropy, embedding_bag
from rnnkit.tasks.music.events import FIELDS, IMPOSSIBLE, NONE, PITCH, SIZES
from rnnkit.tasks.music.features import ANCHORS, INTERVAL, INTERVALS, NoteFeatures

_WIDTH = 128


class NoteHead(Head):
    """P(event) is the product over its fields of P(field | the state, the fields before it), each a softmax."""

    prediction_batch_tokens = 8192
    streams = True

    def __init__(self, features: NoteFeatures, size: int) -> None:
        super().__init__()
        self.fields = nn.ModuleList(_Field(features, field, size, _WIDTH) for field in features.fields)
        self.clues = nn.Parameter(torch.randn(sum(map(sum, features.clue_sizes)), _WIDTH) * 0.1)
        self._clues_before = [0, *accumulate(map(len, features.clue_sizes))]
        self._guides_before = [0, *accumulate(1 + len(ANCHORS[field]) for field in features.fields)]
        self._outputs = [f"{FIELDS[field]}_log_probs" for field in features.fields]

    def logits(self, number: int, states: Tensor, guides: Tensor, clues: Tensor) -> Tensor:
        """For one of the fields. Of `clues`, only those of the fields before it are read."""
        known = self._clues_before[number]
        told = summed(self.clues, clues[:, :known]) if known else None
        return self.fields[number](states, told, guides[:, slice(*self._guides_before[number : number + 2])])

    def _costs(self, encoder_output: EncoderOutput, batch: Batch) -> Tensor:
        events, guides, clues = (torch.as_tensor(batch.targets[name].values) for name in ("events", "guides", "clues"))
        logits = (self.logits(number, encoder_output.states.data, guides, clues) for number in range(len(self.fields)))
        return torch.stack([cross_entropy(each, events[:, number]) for number, each in enumerate(logits)]).sum(0)

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        costs = self._costs(encoder_output, batch)
        return Loss(costs.sum(), len(costs))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        return {"log_probs": -self._costs(encoder_output, batch)}

    def validation_loss(self, encoder_output: EncoderOutput, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        return Loss(-outputs["log_probs"].sum(), len(outputs["log_probs"]))

    def step_output(self, name: str, encoder_output: EncoderOutput, **given: Tensor) -> Tensor:
        """The distribution of one field, given the `guides` and the `clues` of the fields before it."""
        return self.logits(self._outputs.index(name), encoder_output.states.data, **given).log_softmax(1)

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        """The graph gives each field's distribution, and the log probability of `events`."""
        encoder_output, widths = encode()[0], (len(self.fields), self._guides_before[-1], self._clues_before[-1])
        events, guides, clues = (
            torch.as_tensor(graph.rows(name, "int64", width).values)
            for name, width in zip(("events", "guides", "clues"), widths, strict=True)
        )
        outputs = {name: self.step_output(name, encoder_output, guides=guides, clues=clues) for name in self._outputs}
        scores = [log_probs.gather(1, events[:, at, None]) for at, log_probs in enumerate(outputs.values())]
        for name, value in (outputs | {"log_probs": torch.cat(scores, 1).sum(1)}).items():
            graph.output(name, graph.padded(value, encoder_output.states.lengths, "time"), "batch", "time")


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
        possible = (pitches < pitches[:, None]) | (pitches == NONE) if features.preprocessor.rolls else pitches < NONE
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


class NoteEncoder(Encoder):
    def __init__(self, features: NoteFeatures, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.embeddings = nn.Parameter(torch.randn(features.input_vectors, size) * 0.1)

    def forward(self, inputs: Rows) -> Encoded:
        vectors = summed(self.embeddings, torch.as_tensor(inputs.values))
        return Encoded(Ragged(vectors, torch.as_tensor(inputs.lengths)))

    def declare_inputs(self, graph: GraphInterface) -> Rows:
        return graph.rows("tokens", "int64", "columns")


def summed(table: Tensor, numbers: Tensor) -> Tensor:
    """For each row of `numbers`, the sum of those rows of `table`."""
    return embedding_bag(table, numbers.reshape(-1), torch.full_like(numbers[:, 0], numbers.shape[1]))
