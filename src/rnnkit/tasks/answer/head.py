"""The reader: hops over the context, then a score for each known answer and each candidate."""

from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, as_tensor, nn

from rnnkit.batch import Batch
from rnnkit.network.base import Encode, EncoderOutput, GraphInterface, Head, Loss
from rnnkit.nn import Linear, Ragged, cross_entropy, max_pool
from rnnkit.nn.ragged import first_rows
from rnnkit.tasks.answer import AnswerOptions
from rnnkit.tasks.answer.encoder import TracedQuestions
from rnnkit.tasks.answer.features import CODE_SIZE, QuestionBatch, QuestionInputs
from rnnkit.tasks.answer.hops import SLOTS, Hop, Hopped, WordSlots, unit_gain
from rnnkit.tasks.answer.task import Answer

MATCH_GAIN = 8.0
POINTER_GAIN = 16.0
ROLE_LIMIT = 30.0
"""On the scores of words for slots, whose exponentials must stay finite."""

_IMPOSSIBLE = -1e4


class _Read(NamedTuple):
    summary: Tensor
    """(items, features) what the hops found."""
    word: Tensor | None
    """(items, CODE_SIZE) the code that the last hop carried to the end."""
    gates: Tensor
    """(steps, hops)"""


class ReaderHead(Head):
    """The stack has read each line, recording or image by itself. The hops go over a text's sentences, or over the
    steps of media.

    A candidate scores for being a known answer, for being the word that was carried, and for being the kind of thing
    that the question asks for. A choice is instead compared with what the hops found.
    """

    prediction_batch_tokens = 100_000

    def __init__(self, task: Answer, options: AnswerOptions, size: int) -> None:
        super().__init__()
        features, width = task.features, options.hidden
        self.width, self.is_text = width, features.frames is None
        self.project = unit_gain(Linear(size, width))
        self.hops = nn.ModuleList()
        for number in range(options.hops):
            matches = SLOTS * (SLOTS + 2 * (number > 0)) if self.is_text else 0
            self.hops.append(Hop(width, matches, bidirectional=number < options.hops - 1 or not self.is_text))
        self.summary = unit_gain(Linear((2 if self.is_text else 5) * width, 2 * width))
        self.known = Linear(2 * width, 1 + len(features.answers))  # the first is for all that are not known
        self.edges = Linear(size, 2 * width) if features.preprocessor.width else None
        self.choices = Linear(2 * width, width) if task.max_correct else None
        self.counts = Linear(2 * width, task.max_correct) if task.max_correct > 1 else None
        if self.is_text:
            # At first the slots hold the rare words near the start, anywhere, and near the end.
            self.roles = Linear(size, SLOTS)
            self.cues = nn.Parameter(torch.stack([torch.linspace(-3, 3, SLOTS), torch.full((SLOTS,), 10.0)]))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        arrays: Any = QuestionBatch._make(map(as_tensor, cast(QuestionInputs, batch.inputs).arrays))
        vectors, lengths = encoder_output.states
        tokens = vectors if self.is_text else vectors[: arrays.symbols.shape[0]]
        lines = self.project(max_pool(Ragged(tokens, arrays.line_lengths)))
        question = lines.index_select(0, arrays.questions)
        if self.is_text:
            read = self._read_text(lines, self._slots(tokens, arrays), question, arrays)
        else:
            media = Ragged(self.project(vectors[tokens.shape[0] :]), lengths[lines.shape[0] :])
            read = self._read_media(media, question, arrays.contexts)
        summary = torch.relu(self.summary(torch.cat([question, read.summary], 1)))

        items, own_lines, firsts, lasts, numbers, are_choices = arrays.candidates.unbind(1)
        known = self.known(summary)
        scores = known[items, numbers]
        if read.word is not None:
            scores = scores + POINTER_GAIN * _dots(read.word, items, arrays.candidate_codes)
        if self.edges is not None:
            starts, ends = self.edges(tokens).chunk(2, 1)
            kinds = starts.index_select(0, firsts) + ends.index_select(0, lasts)
            scores = scores + _dots(question, items, kinds) * (1 - are_choices)
        if self.choices is not None:
            scores = scores + _dots(self.choices(summary), items, lines.index_select(0, own_lines)) * are_choices
        outputs = {"known": known[:, 1:], "scores": scores, "gates": read.gates}
        return outputs if self.counts is None else outputs | {"counts": self.counts(summary)}

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        encoder_output, batch = encode()
        outputs, inputs = self.predict(encoder_output, batch), cast(TracedQuestions, batch.inputs)
        steps: Any = inputs.arrays.sentence_counts
        if not self.is_text:
            steps = encoder_output.states.lengths[inputs.arrays.line_lengths.shape[0] :][inputs.arrays.contexts]
        graph.output("gates", graph.padded(outputs.pop("gates"), steps, "steps"), "batch", "steps")
        graph.output("steps", steps, "batch")
        scores = graph.padded(outputs.pop("scores"), inputs.candidate_counts, "candidate_counts", fill=-1e30)
        graph.output("scores", scores, "batch", "candidate_counts")
        for name, value in outputs.items():
            graph.output(name, value, "batch")

    def _slots(self, tokens: Tensor, arrays: Any) -> Tensor:
        """(lines, SLOTS, CODE_SIZE): for each slot, the mean of the line's codes under a softmax over its words."""
        weights = (self.roles(tokens) + arrays.cues @ self.cues).clamp(-ROLE_LIMIT, ROLE_LIMIT).exp().float()
        count = arrays.line_lengths.shape[0]
        totals = weights.new_zeros(count, SLOTS).index_add(0, arrays.token_lines, weights)
        parts = (weights / totals.index_select(0, arrays.token_lines))[:, :, None] * arrays.codes[:, None]
        return parts.new_zeros(count, SLOTS, CODE_SIZE).index_add(0, arrays.token_lines, parts)

    def _read_text(self, lines: Tensor, line_slots: Tensor, question: Tensor, arrays: Any) -> _Read:
        steps = Ragged(lines.index_select(0, arrays.sentences), arrays.sentence_counts)
        row_ids = torch.repeat_interleave(steps.lengths)
        slots = line_slots.index_select(0, arrays.sentences)
        asked = _matches(slots, line_slots.index_select(0, arrays.questions[row_ids]))
        last, gates = self._hop(steps, question.index_select(0, row_ids), WordSlots(slots, asked))
        return _Read(last.final[:, : self.width], last.final[:, self.width :], gates)

    def _read_media(self, media: Ragged, question: Tensor, contexts: Tensor) -> _Read:
        """Each item gets its own copy of its context's steps."""
        counts = media.lengths[contexts]
        row_ids = torch.repeat_interleave(counts)
        shifts = first_rows(media.lengths)[contexts] - first_rows(counts)
        steps = Ragged(media.data.index_select(0, torch.arange(row_ids.shape[0]) + shifts[row_ids]), counts)
        last, gates = self._hop(steps, question.index_select(0, row_ids), None)
        return _Read(torch.cat([last.final, max_pool(Ragged(last.features, counts))], 1), None, gates)

    def _hop(self, steps: Ragged, question: Tensor, words: WordSlots | None) -> tuple[Hopped, Tensor]:
        """The last hop, and the gates of all. `question` has a row for each step."""
        first, *others = self.hops
        hopped = first(steps, question, words)
        gates = [hopped.gates]
        for hop in others:
            queries, carried = hopped.states.split([self.width, hopped.states.shape[2] - self.width], 2)
            own = words and WordSlots(words.slots, torch.cat([words.matches, _matches(words.slots, carried)], 1))
            hopped = hop(steps, question + queries.sum(1), own)
            gates.append(hopped.gates)
        return hopped, torch.cat(gates, 1)

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        return self.validation_loss(encoder_output, batch, self.predict(encoder_output, batch))

    def validation_loss(self, encoder_output: EncoderOutput, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        """Cross-entropy with an even share for each right answer, and that of the number of right choices."""
        known, right = outputs["known"], batch.targets["right"]
        items, _, _, _, numbers, are_choices = cast(QuestionInputs, batch.inputs).arrays.candidates.T
        choosing = np.isin(np.arange(len(known)), items[are_choices > 0])
        # A row an item: the known answers that are not among its candidates, then its candidates.
        shut = np.tile(choosing[:, None], 1 + known.shape[1])
        shut[items, numbers] = True
        ranks = np.arange(len(items)) - items.searchsorted(items)
        own = known.new_full((len(known), ranks.max(initial=0) + 1), _IMPOSSIBLE)
        own = own.index_put((as_tensor(items), as_tensor(ranks)), outputs["scores"])
        logs = torch.cat([known.masked_fill(as_tensor(shut[:, 1:]), _IMPOSSIBLE), own], 1).log_softmax(1)
        row_ids = right.row_ids()
        total = -(logs[as_tensor(row_ids), as_tensor(right.values)] / as_tensor(right.lengths[row_ids])).sum()
        if "counts" in outputs:
            counts = as_tensor(right.lengths.clip(1, outputs["counts"].shape[1]) - 1)
            total = total + cross_entropy(outputs["counts"], counts)[as_tensor(choosing)].sum()
        return Loss(total, int((right.lengths > 0).sum()))


def _matches(slots: Tensor, others: Tensor) -> Tensor:
    """Each slot's likeness to each of the other codes of its step."""
    return (slots @ others.transpose(1, 2)).flatten(1).float() * MATCH_GAIN


def _dots(vectors: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    return (vectors.index_select(0, rows) * others).sum(1)
