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
"""A word's hash vector is a fixed unit vector of this size, whose signs are the bits of a hash of its spelling.

Those of different words are nearly orthogonal, so the reader can match and copy words that it never trained on.
"""

_RARE_FRACTION = 0.03  # words are rare if, with all rarer ones, they make up this fraction of the training counts


class Lexicon(NamedTuple):
    """The distinct words of some questions. Each array has one entry per word."""

    words: list[str]
    symbols: Array
    hash_vectors: Array
    rarity: Array
    vectors: Array


class QuestionBatch(NamedTuple):
    """The arrays that the network reads. A batch's lines are its distinct sentences, questions and choices."""

    symbols: Array
    """(tokens,) vocabulary indices, with all lines concatenated."""
    line_lengths: Array
    token_lines: Array
    """(tokens,) the line that each token is in."""
    word_hash_vectors: Array
    """(tokens, HASH_VECTOR_SIZE), named `codes` in an exported graph."""
    position_rarity: Array
    """(tokens, 2) position in the line from -1 to 1, and rarity from 0 to 1; named `cues` in an exported graph."""
    vectors: Array
    """(words, size) pretrained vectors; the size is 0 without them."""
    token_words: Array
    """(tokens,) each token's row of `vectors`."""
    questions: Array
    """(items,) the line that holds each item's question."""
    contexts: Array
    """(items,) the index of each item's recording or image in the batch."""
    sentences: Array
    """The lines of each item's context, concatenated."""
    sentence_counts: Array
    candidates: Array
    """(candidates, 5): line, first and last token in it, 1 + the index of the known answer or 0, 1 for a choice."""
    candidate_counts: Array
    candidate_hash_vectors: Array
    """(candidates, HASH_VECTOR_SIZE) the scaled sum over its words; named `candidate_codes` in an exported graph."""


@dataclass(frozen=True)
class QuestionInputs:
    """Encoded questions. The first four fields have one entry per item, and index the others, which `take` shares."""

    lengths: Array
    questions: Array
    sources: Array
    """The index of each item's context. Batching keeps the items of one context together."""
    candidate_sets: Array
    lexicon: Lexicon
    lines: Rows
    sentences: Rows
    """The lines of each context."""
    frames: Rows | None
    """The frames of each context, unless contexts are text."""
    candidates: Rows
    """The candidates of each candidate set, with the columns of `QuestionBatch.candidates`."""

    def take(self, items: Array) -> Self:
        taken = {name: getattr(self, name)[items] for name in ("lengths", "questions", "sources", "candidate_sets")}
        return replace(self, **taken)

    @property
    def media(self) -> Rows:
        """The frames of the distinct contexts."""
        assert self.frames is not None
        return self.frames.take(np.unique(self.sources))

    @cached_property
    def arrays(self) -> QuestionBatch:
        """Gather the lines that these items use, and renumber all indices to match."""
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
    """How many training lines had each word of the vocabulary. The first entry counts all lines."""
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
        """The index of each known answer, by its words."""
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
    """The sentences, questions and choices, without duplicates."""
    return list(dict.fromkeys(_line_occurrences(questions)))


def _line_occurrences(questions: Sequence[TokenizedQuestion]) -> list[Line]:
    """The sentences of each distinct context, then every question with its choices."""
    sentences = (line for context in dict.fromkeys(each.context for each in questions) for line in context.sentences)
    return [*sentences, *(line for each in questions for line in (each.question, *each.choices))]
