"""The encoder and head of `answer`. The head makes several passes (hops) over the context, then scores answers."""

from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, as_tensor, nn

from rnnkit.batch import Batch
from rnnkit.inputs.text.vocabulary import UNKNOWN
from rnnkit.network.base import Encode, Encoded, Encoder, EncoderOutput, GraphInterface, Head, Loss, step_places
from rnnkit.nn import Linear, Ragged, cross_entropy, embedding_bag, max_pool
from rnnkit.nn.ragged import first_rows
from rnnkit.tasks.answer import AnswerOptions
from rnnkit.tasks.answer.features import HASH_VECTOR_SIZE, QuestionBatch, QuestionFeatures, QuestionInputs
from rnnkit.tasks.answer.hops import SLOTS, Hop, HopOutput, WordSlots, init_unit_gain
from rnnkit.tasks.answer.task import Answer

MATCH_GAIN = 8.0
POINTER_GAIN = 16.0
MAX_SLOT_LOGIT = 30.0
"""Bound on the logits of the attention over a sentence's words, so that their exponentials stay finite."""

_MASKED_LOGIT = -1e4
_WORD_DROPOUT = 0.02
_INIT_STD = 0.5
_VECTOR_SCALE = 0.25


class QuestionEncoder(Encoder):
    """Embeds one sequence for each distinct sentence, question and choice, then one for each recording or image.

    Word dropout replaces some training words by <unk>, rare ones more often, so that the reader copes with new words.
    """

    word_dropout_rates: Tensor

    def __init__(self, features: QuestionFeatures, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.table = torch.nn.Parameter(torch.randn(len(features.vocabulary), size) * _INIT_STD)
        self.projection = None if features.vectors is None else Linear(features.vectors.size, size, bias=False)
        self.media = None if features.frames is None else features.frames.encoder(size)
        rates = (_WORD_DROPOUT if self.media is None else 0.0) + 0.1 / (features.counts + 1) ** 2
        self.register_buffer("word_dropout_rates", as_tensor(rates), persistent=False)

    def forward(self, inputs: QuestionInputs) -> Encoded:
        arrays = inputs.arrays
        symbols, lengths = as_tensor(arrays.symbols), as_tensor(arrays.line_lengths)
        if self.training:
            symbols = symbols.masked_fill(torch.rand(len(symbols)) < self.word_dropout_rates[symbols], UNKNOWN)
        steps = embedding_bag(self.table, symbols)
        if self.projection is not None:
            vectors = self.projection(as_tensor(arrays.vectors) * _VECTOR_SCALE)
            steps = steps + vectors.index_select(0, as_tensor(arrays.token_words))
        if self.media is None:
            return Encoded(Ragged(steps, lengths))
        media = self.media(inputs.media).steps
        return Encoded(Ragged(torch.cat([steps, media.data]), torch.cat([lengths, media.lengths])))

    def declare_inputs(self, graph: GraphInterface) -> SimpleNamespace:
        """Declare the ONNX graph's inputs for questions, and return a symbolic stand-in for `QuestionInputs`."""

        def per_word(name: str, dtype: str, *sizes: int) -> Any:
            return graph.rows(name, dtype, *sizes, axes=("lines", "words"), lengths="line_lengths")

        def per_item(name: str, dtype: str, counts: str, *sizes: int) -> Any:
            return graph.rows(name, dtype, *sizes, axes=("batch", counts), lengths=counts)

        lines, media = per_word("tokens", "int64"), None
        arrays = dict.fromkeys(QuestionBatch._fields, lines.values)  # any value will do for a field that is not read
        arrays |= {"line_lengths": lines.lengths, "token_lines": lines.row_ids()}
        arrays["questions"] = graph.input("questions", "int64", "batch")
        if self.projection is not None:
            arrays["vectors"] = per_word("vectors", "float32", self.projection.in_features).values
            arrays["token_words"] = torch.arange(lines.values.shape[0])
        if self.media is None:
            sentences = per_item("sentences", "int64", "sentence_counts")
            arrays |= {"sentences": sentences.values, "sentence_counts": sentences.lengths}
            arrays["position_rarity"] = per_word("cues", "float32", 2).values
            arrays["word_hash_vectors"] = per_word("codes", "float32", HASH_VECTOR_SIZE).values
            hashes = per_item("candidate_codes", "float32", "candidate_counts", HASH_VECTOR_SIZE)
            arrays["candidate_hash_vectors"] = hashes.values
        else:
            arrays["contexts"] = graph.input("contexts", "int64", "batch")
            media = self.media.declare_inputs(graph, "media")
        candidates = per_item("candidates", "int64", "candidate_counts", 5)
        arrays |= {"candidates": candidates.values, "candidate_counts": candidates.lengths}
        return SimpleNamespace(arrays=QuestionBatch(**arrays), media=media)

    def rate_factors(self, options: Any) -> dict[Tensor, float]:
        return {self.table: options.embedding_rate}


class ReaderHead(Head):
    """The question-answering head: it makes several gated passes (hops) over the context, then scores each answer.

    The logit of a span of the context is a sum: its logit as a known answer, its similarity to the carried word
    (a pointer), and a match of its first and last token with the question. For a choice, a match of its encoding with
    the summary of the hops replaces the last term.
    """

    prediction_batch_tokens = 100_000

    def __init__(self, task: Answer, options: AnswerOptions, size: int) -> None:
        super().__init__()
        features, width = task.features, options.hidden
        self.width, self.is_text = width, features.frames is None
        self.project = init_unit_gain(Linear(size, width))
        self.hops = nn.ModuleList()
        for number in range(options.hops):
            matches = SLOTS * (SLOTS + 2 * (number > 0)) if self.is_text else 0
            self.hops.append(Hop(width, matches, bidirectional=number < options.hops - 1 or not self.is_text))
        self.summary = init_unit_gain(Linear((2 if self.is_text else 5) * width, 2 * width))
        self.known = Linear(2 * width, 1 + len(features.answers))  # output 0 is for any other candidate
        self.edges = Linear(size, 2 * width) if features.preprocessor.width else None
        self.choices = Linear(2 * width, width) if task.max_correct else None
        self.counts = Linear(2 * width, task.max_correct) if task.max_correct > 1 else None
        if self.is_text:
            self.roles = Linear(size, SLOTS)
            # The weights of `position_rarity`. At first the slots prefer rare words: early, anywhere and late.
            self.cues = nn.Parameter(torch.stack([torch.linspace(-3, 3, SLOTS), torch.full((SLOTS,), 10.0)]))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        arrays: Any = QuestionBatch._make(map(as_tensor, cast(QuestionInputs, batch.inputs).arrays))
        vectors, lengths = encoder_output.states
        tokens = vectors if self.is_text else vectors[: arrays.symbols.shape[0]]
        lines = self.project(max_pool(Ragged(tokens, arrays.line_lengths)))
        question = lines.index_select(0, arrays.questions)
        if self.is_text:
            final, gates = self._read_text(lines, self._slots(tokens, arrays), question, arrays)
            final, carried_word = final[:, : self.width], final[:, self.width :]
        else:
            media = Ragged(self.project(vectors[tokens.shape[0] :]), lengths[lines.shape[0] :])
            final, gates = self._read_media(media, question, arrays.contexts)
        summary = torch.relu(self.summary(torch.cat([question, final], 1)))

        items = torch.repeat_interleave(arrays.candidate_counts)
        candidate_lines, firsts, lasts, answer_ids, is_choice = arrays.candidates.unbind(1)
        known = self.known(summary)
        scores = known[items, answer_ids]
        if self.is_text:
            scores = scores + POINTER_GAIN * _row_dots(carried_word, items, arrays.candidate_hash_vectors)
        if self.edges is not None:
            starts, ends = self.edges(tokens).chunk(2, 1)
            offsets = first_rows(arrays.line_lengths)[candidate_lines]
            spans = starts.index_select(0, offsets + firsts) + ends.index_select(0, offsets + lasts)
            scores = scores + _row_dots(question, items, spans) * (1 - is_choice)
        if self.choices is not None:
            choices = lines.index_select(0, candidate_lines)
            scores = scores + _row_dots(self.choices(summary), items, choices) * is_choice
        outputs = {"known": known[:, 1:], "scores": scores, "gates": gates}
        return outputs if self.counts is None else outputs | {"counts": self.counts(summary)}

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        encoder_output, batch = encode()
        outputs, arrays = self.predict(encoder_output, batch), cast(Any, batch.inputs).arrays
        steps = arrays.sentence_counts
        if not self.is_text:
            steps = encoder_output.states.lengths[arrays.line_lengths.shape[0] :][arrays.contexts]
        graph.output("gates", graph.padded(outputs.pop("gates"), steps, "steps"), "batch", "steps")
        graph.output("steps", steps, "batch")
        scores = graph.padded(outputs.pop("scores"), arrays.candidate_counts, "candidate_counts", fill=-1e30)
        graph.output("scores", scores, "batch", "candidate_counts")
        for name, value in outputs.items():
            graph.output(name, value, "batch")

    def _slots(self, tokens: Tensor, arrays: Any) -> Tensor:
        """Pick out `SLOTS` key words per sentence by attention, as mixtures of hash vectors: (lines, SLOTS, size)."""
        logits = self.roles(tokens) + arrays.position_rarity @ self.cues
        exps = logits.clamp(-MAX_SLOT_LOGIT, MAX_SLOT_LOGIT).exp().float()
        num_lines = arrays.line_lengths.shape[0]
        totals = exps.new_zeros(num_lines, SLOTS).index_add(0, arrays.token_lines, exps)
        attention = exps / totals.index_select(0, arrays.token_lines)
        weighted = attention[:, :, None] * arrays.word_hash_vectors[:, None]
        return weighted.new_zeros(num_lines, SLOTS, HASH_VECTOR_SIZE).index_add(0, arrays.token_lines, weighted)

    def _read_text(self, lines: Tensor, line_slots: Tensor, question: Tensor, arrays: Any) -> tuple[Tensor, Tensor]:
        """Make all passes (hops) over the context's sentences. Return the last one's final state, and all gates."""
        steps = Ragged(lines.index_select(0, arrays.sentences), arrays.sentence_counts)
        row_ids = torch.repeat_interleave(steps.lengths)
        slots = line_slots.index_select(0, arrays.sentences)
        question_matches = _similarities(slots, line_slots.index_select(0, arrays.questions[row_ids]))
        last, gates = self._run_hops(steps, question.index_select(0, row_ids), WordSlots(slots, question_matches))
        return last.final, gates

    def _read_media(self, media: Ragged, question: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """Make all passes (hops) over each question's recording or image. Return a summary vector, and all gates."""
        counts = media.lengths[contexts]
        row_ids, positions = step_places(counts)
        steps = Ragged(media.data.index_select(0, first_rows(media.lengths)[contexts][row_ids] + positions), counts)
        last, gates = self._run_hops(steps, question.index_select(0, row_ids), None)
        return torch.cat([last.final, max_pool(Ragged(last.features, counts))], 1), gates

    def _run_hops(self, steps: Ragged, question: Tensor, words: WordSlots | None) -> tuple[HopOutput, Tensor]:
        """Run each pass (hop) over the context in turn. Return the last one's output, and all gates (steps, hops)."""
        first, *others = self.hops
        output = first(steps, question, words)
        gates = [output.gates]
        for hop in others:
            queries, carried = output.states.split([self.width, output.states.shape[2] - self.width], 2)
            hop_words = None
            if words is not None:
                hop_words = WordSlots(words.slots, torch.cat([words.matches, _similarities(words.slots, carried)], 1))
            output = hop(steps, question + queries.sum(1), hop_words)
            gates.append(output.gates)
        return output, torch.cat(gates, 1)

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        return self.validation_loss(encoder_output, batch, self.predict(encoder_output, batch))

    def validation_loss(self, encoder_output: EncoderOutput, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        """Cross-entropy against a uniform target over the correct answers, plus that of predicting their number."""
        known, correct, arrays = outputs["known"], batch.targets["right"], cast(QuestionInputs, batch.inputs).arrays
        items = np.arange(len(known)).repeat(arrays.candidate_counts)
        *_, answer_ids, is_choice = arrays.candidates.T
        has_choices = np.isin(np.arange(len(known)), items[is_choice > 0])
        # One row of logits per item: the known answers, then its candidates. A known answer is masked if it is also
        # a candidate, or if the item has choices.
        masked = np.tile(has_choices[:, None], 1 + known.shape[1])
        masked[items, answer_ids] = True
        ranks = np.arange(len(items)) - items.searchsorted(items)
        candidate_logits = known.new_full((len(known), int(ranks.max(initial=0)) + 1), _MASKED_LOGIT)
        candidate_logits = candidate_logits.index_put((as_tensor(items), as_tensor(ranks)), outputs["scores"])
        known_logits = known.masked_fill(as_tensor(masked[:, 1:]), _MASKED_LOGIT)
        log_probs = torch.cat([known_logits, candidate_logits], 1).log_softmax(1)
        row_ids = correct.row_ids()
        total = -(log_probs[as_tensor(row_ids), as_tensor(correct.values)] / as_tensor(correct.lengths[row_ids])).sum()
        if "counts" in outputs:
            counts = as_tensor(correct.lengths.clip(1, outputs["counts"].shape[1]) - 1)
            total = total + cross_entropy(outputs["counts"], counts)[as_tensor(has_choices)].sum()
        return Loss(total, int((correct.lengths > 0).sum()))


def _similarities(slots: Tensor, others: Tensor) -> Tensor:
    """Scaled dot products between each sentence's key-word vectors and its `others`: (steps, SLOTS * others)."""
    return (slots @ others.transpose(1, 2)).flatten(1).float() * MATCH_GAIN


def _row_dots(vectors: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    """The dot product of `vectors[rows[i]]` and `others[i]`, for each i."""
    return (vectors.index_select(0, rows) * others).sum(1)
