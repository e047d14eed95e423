"""The encoder and head of `music`, which predict the next event one field at a time."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from rnnkit.batch import Batch, Rows
from rnnkit.network.base import Encode, Encoded, Encoder, EncoderOutput, GraphInterface, Head, Loss
from rnnkit.nn import Linear, Ragged, cross_entropy, embedding_bag
from rnnkit.nn.dense import linear
from rnnkit.tasks.music.events import FIELDS, MASKED_LOGIT, NONE, PITCH, SIZES
from rnnkit.tasks.music.features import NoteFeatures, Reference

_HIDDEN_SIZE = 128
_TARGETS = "events", "guides", "clues"
"""The keys of a music batch's targets: the note events, their `reference_values` and their `previous_fields`."""


class NoteHead(Head):
    """The music head: it predicts a note's fields (wait, pitch, ...) in turn, each by a softmax given earlier ones."""

    prediction_batch_tokens = 8192
    streams = True

    def __init__(self, features: NoteFeatures, size: int) -> None:
        super().__init__()
        self.fields = nn.ModuleList(_FieldHead(features, field, size, _HIDDEN_SIZE) for field in features.fields)
        # The embedding table that `previous_fields` indexes.
        self.clues = nn.Parameter(torch.randn(sum(map(sum, features.previous_field_sizes)), _HIDDEN_SIZE) * 0.1)
        self._previous_offsets = [0, *accumulate(map(len, features.previous_field_sizes))]
        self._reference_offsets = [0, *accumulate(1 + len(features.references(field)) for field in features.fields)]
        self._note_fields = len(features.note_fields)
        self._outputs = [f"{FIELDS[field]}_log_probs" for field in features.fields]

    def logits(self, index: int, states: Tensor, reference_values: Tensor, previous_fields: Tensor) -> Tensor:
        """Compute the logits of the note field at `index`, given the recurrent states and the note's earlier fields."""
        count = self._previous_offsets[index]
        conditioning = sum_embeddings(self.clues, previous_fields[:, :count]) if count else None
        start, end = self._reference_offsets[index : index + 2]
        return self.fields[index](states, conditioning, reference_values[:, start:end])

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        losses = self._losses(encoder_output, batch, len(self.fields))
        return Loss(losses.sum(), len(losses))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        return {"log_probs": -self._losses(encoder_output, batch, self._note_fields)}

    def _losses(self, encoder_output: EncoderOutput, batch: Batch, fields: int) -> Tensor:
        """Return each event's cross-entropy, summed over its first so many fields."""
        events, reference_values, previous_fields = (torch.as_tensor(batch.targets[name].values) for name in _TARGETS)
        states = encoder_output.states.data
        logits = (self.logits(index, states, reference_values, previous_fields) for index in range(fields))
        return torch.stack([cross_entropy(each, events[:, index]) for index, each in enumerate(logits)]).sum(0)

    def validation_loss(self, encoder_output: EncoderOutput, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        return Loss(-outputs["log_probs"].sum(), len(outputs["log_probs"]))

    def step_output(self, name: str, encoder_output: EncoderOutput, **given: Tensor) -> Tensor:
        """Return the log probabilities of the note field that `name` selects, such as "pitch_log_probs"."""
        logits = self.logits(self._outputs.index(name), encoder_output.states.data, given["guides"], given["clues"])
        return logits.log_softmax(1)

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        """Declare the ONNX outputs: each note field's distribution, and the log probability of the input `events`."""
        encoder_output = encode()[0]
        widths = len(self.fields), self._reference_offsets[-1], self._previous_offsets[-1]
        targets = (graph.rows(name, "int64", width).values for name, width in zip(_TARGETS, widths, strict=True))
        events, guides, clues = map(torch.as_tensor, targets)
        outputs = {name: self.step_output(name, encoder_output, guides=guides, clues=clues) for name in self._outputs}
        scores = [log_probs.gather(1, events[:, index, None]) for index, log_probs in enumerate(outputs.values())]
        for name, value in (outputs | {"log_probs": torch.cat(scores[: self._note_fields], 1).sum(1)}).items():
            graph.output(name, graph.padded(value, encoder_output.states.lengths, "time"), "batch", "time")


class _FieldHead(nn.Module):
    """Output layer for one note field, such as pitch, with extra logits for a repeat and for each reference.

    In a piano roll, only pitches below the last one and the end of the step are allowed. Each set of pitches then has
    exactly one encoding, so the probabilities of all sets sum to 1.
    """

    pitch_mask: Tensor | None

    def __init__(self, features: NoteFeatures, field: int, size: int, width: int) -> None:
        super().__init__()
        self.hidden = Linear(size, width)
        self.values = Linear(width, SIZES[field])
        self.echo = Linear(width, 1)  # the bonus for the repeat prediction
        self.leaps = nn.ModuleList(_RelationScores(width, each) for each in features.references(field))
        counts = torch.as_tensor(features.counts[field, : SIZES[field]]).float()
        with torch.no_grad():
            self.values.bias.copy_(((counts + 1) / (counts + 1).max()).log())
        pitches = torch.arange(NONE + 1)
        possible = (pitches < pitches[:, None]) | (pitches == NONE) if features.preprocessor.rolls else pitches < NONE
        pitch_mask = torch.where(possible, 0.0, MASKED_LOGIT).expand(NONE + 1, -1).contiguous()
        self.register_buffer("pitch_mask", pitch_mask if field == PITCH else None, persistent=False)

    def forward(self, states: Tensor, conditioning: Tensor | None, reference_values: Tensor) -> Tensor:
        """Compute the field's logits. `reference_values` has a repeat's predicted value, then the references."""
        hidden = torch.relu(self.hidden(states) if conditioning is None else self.hidden(states) + conditioning)
        logits = self.values(hidden).scatter_add(1, reference_values[:, :1], self.echo(hidden))
        for column, layer in enumerate(self.leaps, 1):
            logits = logits + layer(hidden, reference_values[:, column])
        return logits if self.pitch_mask is None else logits + self.pitch_mask.index_select(0, reference_values[:, 1])


class _RelationScores(nn.Module):
    """Scores each value of a note field by its relation to a reference, such as its interval from the last pitch."""

    def __init__(self, width: int, reference: Reference) -> None:
        super().__init__()
        layer = Linear(width, reference.size)
        self.weight, self.bias = layer.weight, layer.bias
        self.relations = nn.Buffer(torch.as_tensor(reference.relations.copy()), persistent=False)

    def forward(self, hidden: Tensor, references: Tensor) -> Tensor:
        return linear(hidden, self.weight, self.bias).gather(1, self.relations.index_select(0, references))


class NoteEncoder(Encoder):
    def __init__(self, features: NoteFeatures, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.embeddings = nn.Parameter(torch.randn(features.num_input_embeddings, size) * 0.1)

    def forward(self, inputs: Rows) -> Encoded:
        vectors = sum_embeddings(self.embeddings, torch.as_tensor(inputs.values))
        return Encoded(Ragged(vectors, torch.as_tensor(inputs.lengths)))

    def declare_inputs(self, graph: GraphInterface) -> Rows:
        return graph.rows("tokens", "int64", "columns")


def sum_embeddings(table: Tensor, ids: Tensor) -> Tensor:
    """For each row of `ids`, sum those rows of `table`."""
    return embedding_bag(table, ids.reshape(-1), torch.full_like(ids[:, 0], ids.shape[1]))
