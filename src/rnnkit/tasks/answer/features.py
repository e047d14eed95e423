"""Encodes questions as arrays. A sentence, recording or image is stored once, however many questions are about it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import blake2b
from itertools import chain, count
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from msgspec import structs

from rnnkit.batch import Array, Rows, lengths_of
from rnnkit.inputs.base import Features
from rnnkit.inputs.media import MediaFeatures
from rnnkit.inputs.text.vectors.table import PieceVectors, WordVectors
from rnnkit.inputs.text.vocabulary import UNKNOWN, Vocabulary
from rnnkit.storage.schema import expect, expect_array, to_state
from rnnkit.tasks.answer.passages import Candidate, Line, QuestionPreprocessor, TokenizedQuestion, Words

if TYPE_CHECKING:
    from rnnkit.network.base import Encoder

HASH_VECTOR_SIZE = 64
"""Size of a word's hash vector: a fixed unit vector whose signs are the bits of a hash of its spelling.

Those of different words are nearly orthogonal, so the reader can match and copy words that it never trained on.
"""

_RARE_FRACTION = 0.03  # words are rare if, with all rarer ones, they make up this fraction of the training counts


class Lexicon(NamedTuple):
    """The distinct words of a batch of questions, with each one's vocabulary id, hash vector, rarity and embedding."""

    words: list[str]
    symbols: Array
    hash_vectors: Array
    rarity: Array
    vectors: Array


class QuestionBatch(NamedTuple):
    """A batch of questions as the arrays that the network reads. A "line" is a sentence, question or choice."""

    symbols: Array
    """The vocabulary id of each token, concatenated over all sentences, questions and choices: (tokens,)."""
    line_lengths: Array
    token_lines: Array
    """For each token, the index of its line (sentence, question or choice): (tokens,)."""
    word_hash_vectors: Array
    """Each token's fixed pseudo-random word vector: (tokens, HASH_VECTOR_SIZE). `codes` in an exported graph."""
    position_rarity: Array
    """Each token's position in its line (-1 to 1) and rarity (0 to 1): (tokens, 2). `cues` in an exported graph."""
    vectors: Array
    """The pretrained vector of each distinct word: (words, size). The size is 0 if the model has none."""
    token_words: Array
    """For each token, the index of its word in `vectors`: (tokens,)."""
    questions: Array
    """For each example, the index of its question among the batch's lines (distinct texts): (items,)."""
    contexts: Array
    """For each example, the index of its recording or image among those of the batch: (items,)."""
    sentences: Array
    """The sentences of each example's context, as indices into the batch's lines (distinct texts), concatenated."""
    sentence_counts: Array
    candidates: Array
    """One row per candidate answer: (line index, first token, last token, known answer id + 1 or 0, is a choice)."""
    candidate_counts: Array
    candidate_hash_vectors: Array
    """Each candidate answer's word hash vectors, summed and scaled. `candidate_codes` in an exported graph."""


@dataclass(frozen=True)
class QuestionInputs:
    """A set of encoded questions. The first four fields are per question, and index the shared tables after them."""

    lengths: Array
    questions: Array
    sources: Array
    """The index of each item's context. Batching keeps the items of one context together."""
    candidate_sets: Array
    lexicon: Lexicon
    lines: Rows
    sentences: Rows
    """For each context, its sentences as indices into `lines`."""
    frames: Rows | None
    """The audio or image frames of each context, or None if the contexts are text."""
    candidates: Rows
    """The candidate answers of each context or multiple-choice question, as in `QuestionBatch.candidates`."""

    def take(self, items: Array) -> Self:
        taken = {name: getattr(self, name)[items] for name in ("lengths", "questions", "sources", "candidate_sets")}
        return replace(self, **taken)

    @property
    def media(self) -> Rows:
        """The audio or image frames of each distinct context that these questions are about."""
        assert self.frames is not None
        return self.frames.take(np.unique(self.sources))

    @cached_property
    def arrays(self) -> QuestionBatch:
        """The network's input arrays for these questions, with only the sentences and words that they use."""
        sentences, candidates = self.sentences.take(self.sources), self.candidates.take(self.candidate_sets)
        candidate_lines, firsts, lasts, _, is_choice = candidates.values.T
        used = np.unique(np.concatenate([self.questions, sentences.values, candidate_lines[is_choice > 0]]))
        lines, candidate_lines = self.lines.take(used), used.searchsorted(candidate_lines)
        row_ids, lexicon = lines.row_ids(), self.lexicon
        words, token_words = np.unique(lines.values, return_inverse=True)
        positions = (np.arange(len(row_ids)) - lines.starts[row_ids] + 0.5) / lines.lengths[row_ids]
        starts, sizes = lines.starts[candidate_lines] + firsts, lasts + 1 - firsts
        word_hash_vectors = lexicon.hash_vectors[lines.values]
        candidate_hash_vectors = word_hash_vectors[starts]
        for offset in range(1, sizes.max(initial=0)):
            candidate_hash_vectors[sizes > offset] += word_hash_vectors[starts[sizes > offset] + offset]

        return QuestionBatch(
            symbols=lexicon.symbols[lines.values],
            line_lengths=lines.lengths,
            token_lines=row_ids,
            word_hash_vectors=word_hash_vectors,
            position_rarity=np.stack([2 * positions - 1, lexicon.rarity[lines.values]], 1, dtype=np.float32),
            vectors=lexicon.vectors[words],
            token_words=token_words,
            questions=used.searchsorted(self.questions),
            contexts=np.unique(self.sources, return_inverse=True)[1],
            sentences=used.searchsorted(sentences.values),
            sentence_counts=sentences.lengths,
            candidates=np.column_stack([candidate_lines, candidates.values[:, 1:]]),
            candidate_counts=candidates.lengths,
            candidate_hash_vectors=candidate_hash_vectors / np.sqrt(sizes, dtype=np.float32)[:, None],
        )


class QuestionFeatures(Features):
    preprocessor: QuestionPreprocessor
    vocabulary: Vocabulary
    counts: Array
    """Document frequency of each vocabulary word, over training sentences, questions and choices. [0] is the total."""
    answers: list[str]
    """The known answers, which the model can give even if they are not in the context."""
    frames: MediaFeatures | None
    vectors: WordVectors | PieceVectors | None

    def __post_init__(self) -> None:
        expect_array(self.counts, np.float32, len(self.vocabulary))
        media = self.frames and self.frames.preprocessor
        expect(to_state(media) == to_state(self.preprocessor.media), "features for the kind of context")

    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        from rnnkit.tasks.answer.head import QuestionEncoder

        return QuestionEncoder(self, size)

    @cached_property
    def answer_ids(self) -> dict[Words, int]:
        """Maps each answer kept from training, as a tuple of normalised words, to its index in `answers`."""
        return {self.preprocessor.words(answer): number for number, answer in enumerate(self.answers)}

    @cached_property
    def _unknown_word_count(self) -> float:
        """The count assumed for an unknown word, so that it is no rarer than the rare words of training."""
        counts = np.sort(self.counts[1:])
        totals = counts.cumsum()
        return float(counts[totals.searchsorted(_RARE_FRACTION * totals[-1])])

    def extended(self, questions: Sequence[TokenizedQuestion], size: int) -> Self:
        """Return a copy whose vocabulary has up to `size` more words, and whose counts include these questions."""
        lines = distinct_lines(questions)
        vocabulary = self.vocabulary.extended((line.words for line in _line_occurrences(questions)), size)
        found = Counter(word for line in lines for word in set(line.words))
        counts = np.array([len(lines), *(found[word] for word in vocabulary.tokens[1:])], np.float32)
        counts[: len(self.counts)] += self.counts
        return structs.replace(self, vocabulary=vocabulary, counts=counts)

    def encode(self, questions: Sequence[TokenizedQuestion]) -> QuestionInputs:
        numbers = {line: number for number, line in enumerate(distinct_lines(questions))}
        words: defaultdict[str, int] = defaultdict(count().__next__)
        lines = Rows.of([[words[word] for word in line.words] for line in numbers])

        # A recording or image keeps its index in the frame store, which may hold others too.
        contexts = dict.fromkeys(each.context for each in questions)
        sources = {context: context.media[1] if context.media else number for number, context in enumerate(contexts)}
        sentences = {sources[context]: [numbers[line] for line in context.sentences] for context in contexts}

        # Questions without choices share the candidates of their context.
        set_keys = [id(each) if each.choices else each.context for each in questions]
        sets = dict(zip(set_keys, questions, strict=True))
        set_numbers = {key: number for number, key in enumerate(sets)}

        @cache
        def row(candidate: Candidate, is_choice: bool) -> tuple[int, ...]:
            known = 1 + self.answer_ids.get(candidate.words, -1)
            return numbers[candidate.line], candidate.start, candidate.end - 1, known, is_choice

        rows = [[row(candidate, bool(each.choices)) for candidate in each.candidates] for each in sets.values()]
        candidates = Rows(np.array(list(chain.from_iterable(rows)), np.int64).reshape(-1, 5), lengths_of(rows))

        return QuestionInputs(
            np.array([len(each) for each in questions]),
            np.array([numbers[each.question] for each in questions]),
            np.array([sources[each.context] for each in questions]),
            np.array([set_numbers[key] for key in set_keys]),
            self._lexicon(list(words)),
            lines,
            Rows.of([sentences.get(source, []) for source in range(max(sentences) + 1)]),
            questions[0].context.media and questions[0].context.media[0],
            candidates,
        )

    def graph_inputs(self, inputs: QuestionInputs) -> dict[str, Array]:
        arrays = inputs.arrays
        lengths, counts = arrays.line_lengths, arrays.candidate_counts
        dense = {"line_lengths": lengths, "questions": arrays.questions, "candidate_counts": counts}
        ragged = {"tokens": (arrays.symbols, lengths), "candidates": (arrays.candidates, counts)}
        if self.vectors is not None:
            ragged["vectors"] = arrays.vectors[arrays.token_words], lengths
        if self.frames is not None:
            dense |= self.frames.graph_inputs(inputs.media) | {"contexts": arrays.contexts}
        else:
            dense["sentence_counts"] = arrays.sentence_counts
            ragged |= {"codes": (arrays.word_hash_vectors, lengths), "cues": (arrays.position_rarity, lengths)}
            ragged["sentences"] = arrays.sentences, arrays.sentence_counts
            ragged["candidate_codes"] = arrays.candidate_hash_vectors, counts
        return dense | {name: Rows(*each).padded() for name, each in ragged.items()}

    def _lexicon(self, words: list[str]) -> Lexicon:
        symbols = np.fromiter(self.vocabulary.numbers(words), np.int64, len(words))
        digests = b"".join(blake2b(word.encode(), digest_size=HASH_VECTOR_SIZE // 8).digest() for word in words)
        bits = np.unpackbits(np.frombuffer(digests, np.uint8)).reshape(-1, HASH_VECTOR_SIZE)
        hash_vectors = (2 * bits.astype(np.float32) - 1) * HASH_VECTOR_SIZE**-0.5
        counts = np.where(symbols == UNKNOWN, self._unknown_word_count, self.counts[symbols])
        rarity = 1 - np.log1p(counts) / np.log(self.counts[0] + 2)
        vectors = np.zeros((len(words), 0), np.float32) if self.vectors is None else self.vectors.embed(words)
        return Lexicon(words, symbols, hash_vectors, rarity, vectors)


def distinct_lines(questions: Sequence[TokenizedQuestion]) -> list[Line]:
    """List the context sentences, question texts and choices of these questions, without duplicates."""
    return list(dict.fromkeys(_line_occurrences(questions)))


def _line_occurrences(questions: Sequence[TokenizedQuestion]) -> list[Line]:
    """List the sentences of each distinct context, then every question and its choices, keeping repeats."""
    sentences = (line for context in dict.fromkeys(each.context for each in questions) for line in context.sentences)
    return [*sentences, *(line for each in questions for line in (each.question, *each.choices))]
