"""Questions as arrays. A sentence, recording or image is stored once, however many questions are about it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import blake2b
from itertools import count
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from msgspec import structs

from rnnkit.batch import Array, Rows, lengths_of, starts_of
from rnnkit.inputs.base import Features
from rnnkit.inputs.media import MediaFeatures
from rnnkit.inputs.text.vectors.table import PieceVectors, WordVectors
from rnnkit.inputs.text.vocabulary import UNKNOWN, Vocabulary
from rnnkit.storage.schema import expect, expect_array, to_state
from rnnkit.tasks.answer.passages import Candidate, Context, Line, QuestionPreprocessor, TokenizedQuestion, Words

if TYPE_CHECKING:
    from rnnkit.network.base import Encoder

CODE_SIZE = 64

_RARE_SHARE = 0.03  # of the words in the lines of training


class Lexicon(NamedTuple):
    """The distinct words of some questions, and an entry for each."""

    words: list[str]
    symbols: Array
    codes: Array
    rarity: Array
    vectors: Array


class QuestionBatch(NamedTuple):
    """All that the network reads of a batch. Its lines are its distinct sentences, questions and choices."""

    symbols: Array
    """(tokens,) numbers in the vocabulary, for the lines end to end."""
    line_lengths: Array
    token_lines: Array
    codes: Array
    """(tokens, CODE_SIZE) a unit vector that stands for the word, known or not, and is all but orthogonal to others."""
    cues: Array
    """(tokens, 2) the place in the line from -1 to 1, and the word's rarity from 0 to 1."""
    vectors: Array
    """(words, size) pretrained vectors; the size is 0 without them."""
    token_words: Array
    questions: Array
    """(items,) a line for each."""
    contexts: Array
    """(items,) the number of each item's recording or image in the batch."""
    sentences: Array
    """The lines of each item's text, end to end."""
    sentence_counts: Array
    candidates: Array
    """(candidates, 6): item, line, first token, last token, 1 + the number of the known answer or 0, 1 for a choice."""
    candidate_codes: Array


@dataclass(frozen=True)
class QuestionInputs:
    """`take` changes only the fields that have an entry an item, which are the first four."""

    lengths: Array
    questions: Array
    sources: Array
    """The number of each item's context. Batches keep those of one context together."""
    candidate_sets: Array
    lexicon: Lexicon
    lines: Rows
    sentences: Rows
    """The lines of each context."""
    frames: Rows | None
    """Of each context."""
    candidates: Rows
    """Of each set: line, start, end, 1 + the number of the known answer or 0, 1 for a choice."""

    def take(self, items: Array) -> Self:
        own = {name: getattr(self, name)[items] for name in ("lengths", "questions", "sources", "candidate_sets")}
        return replace(self, **own)

    @property
    def media(self) -> Rows:
        """The frames of the distinct contexts."""
        assert self.frames is not None
        return self.frames.take(np.unique(self.sources))

    @cached_property
    def arrays(self) -> QuestionBatch:
        sentences, candidates = self.sentences.take(self.sources), self.candidates.take(self.candidate_sets)
        own_lines, starts, ends, known, are_choices = candidates.values.T
        used = np.unique(np.concatenate([self.questions, sentences.values, own_lines[are_choices > 0]]))
        lines, own_lines = self.lines.take(used), used.searchsorted(own_lines)
        row_ids, lexicon = lines.row_ids(), self.lexicon
        words, token_words = np.unique(lines.values, return_inverse=True)
        shares = (np.arange(len(row_ids)) - lines.starts[row_ids] + 0.5) / lines.lengths[row_ids]
        starts, ends = starts + lines.starts[own_lines], ends + lines.starts[own_lines]
        items, sizes = candidates.row_ids(), ends - starts
        codes = lexicon.codes[lines.values]
        candidate_codes = codes[starts]
        for offset in range(1, sizes.max(initial=0)):
            candidate_codes[sizes > offset] += codes[starts[sizes > offset] + offset]

        return QuestionBatch(
            symbols=lexicon.symbols[lines.values],
            line_lengths=lines.lengths,
            token_lines=row_ids,
            codes=codes,
            cues=np.stack([2 * shares - 1, lexicon.rarity[lines.values]], 1, dtype=np.float32),
            vectors=lexicon.vectors[words],
            token_words=token_words,
            questions=used.searchsorted(self.questions),
            contexts=np.unique(self.sources, return_inverse=True)[1],
            sentences=used.searchsorted(sentences.values),
            sentence_counts=sentences.lengths,
            candidates=np.stack([items, own_lines, starts, ends - 1, known, are_choices], 1),
            candidate_codes=candidate_codes / np.sqrt(sizes, dtype=np.float32)[:, None],
        )


class QuestionFeatures(Features):
    preprocessor: QuestionPreprocessor
    vocabulary: Vocabulary
    counts: Array
    """How many lines had each word of the vocabulary. The first entry counts all lines."""
    answers: list[str]
    """Those that can be given without being in the context."""
    frames: MediaFeatures | None
    vectors: WordVectors | PieceVectors | None

    def __post_init__(self) -> None:
        expect_array(self.counts, np.float32, len(self.vocabulary))
        media = self.frames and self.frames.preprocessor
        expect(to_state(media) == to_state(self.preprocessor.media), "features for the kind of context")

    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        from rnnkit.tasks.answer.encoder import QuestionEncoder

        return QuestionEncoder(self, size)

    @cached_property
    def known(self) -> dict[Words, int]:
        """The number of each of `answers`."""
        return {self.preprocessor.words(answer): number for number, answer in enumerate(self.answers)}

    @cached_property
    def _rare(self) -> float:
        """The count that an unknown word is taken to have, so that it stands out no more than rare known ones did."""
        counts = np.sort(self.counts[1:])
        totals = counts.cumsum()
        return float(counts[totals.searchsorted(_RARE_SHARE * totals[-1])])

    def extended(self, steps: Sequence[TokenizedQuestion], size: int) -> Self:
        """With up to `size` more words."""
        lines = lines_of(steps)
        vocabulary = self.vocabulary.extended((line.words for line in _occurrences(steps)), size)
        found = Counter(word for line in lines for word in set(line.words))
        counts = np.array([len(lines), *(found[word] for word in vocabulary.tokens[1:])], np.float32)
        counts[: len(self.counts)] += self.counts
        return structs.replace(self, vocabulary=vocabulary, counts=counts)

    def encode(self, steps: Sequence[TokenizedQuestion]) -> QuestionInputs:
        numbers = {line: number for number, line in enumerate(lines_of(steps))}
        words: defaultdict[str, int] = defaultdict(count().__next__)
        lines = Rows.of([[words[word] for word in line.words] for line in numbers])
        lexicon = self._lexicon(list(words))
        contexts = _contexts(steps)
        sentences = Rows.of([[numbers[line] for line in context.sentences] if context else [] for context in contexts])
        sources = {context: number for number, context in enumerate(contexts)}

        # Questions without choices share the candidates of their context.
        row_ids = [id(each) if each.choices else each.context for each in steps]
        sets = dict(zip(row_ids, steps, strict=True))
        set_numbers = {owner: number for number, owner in enumerate(sets)}

        @cache
        def row(candidate: Candidate, is_choice: bool) -> tuple[int, ...]:
            known = 1 + self.known.get(candidate.words, -1)
            return numbers[candidate.line], candidate.start, candidate.end, known, is_choice

        rows = [[row(candidate, bool(each.choices)) for candidate in each.candidates] for each in sets.values()]
        candidates = Rows(np.array([row for own in rows for row in own], np.int64).reshape(-1, 5), lengths_of(rows))

        return QuestionInputs(
            np.array([len(each) for each in steps]),
            np.array([numbers[each.question] for each in steps]),
            np.array([sources[each.context] for each in steps]),
            np.array([set_numbers[owner] for owner in row_ids]),
            lexicon,
            lines,
            sentences,
            steps[0].context.media and steps[0].context.media[0],
            candidates,
        )

    def graph_inputs(self, inputs: QuestionInputs) -> dict[str, Array]:
        """A candidate is as in `QuestionBatch`, but without its item, and with its tokens counted within its line."""
        arrays = inputs.arrays
        lengths, counts = arrays.line_lengths, inputs.candidates.lengths[inputs.candidate_sets]
        candidates = arrays.candidates[:, 1:].copy()
        candidates[:, 1:3] -= starts_of(lengths)[candidates[:, :1]]
        plain = {"line_lengths": lengths, "questions": arrays.questions, "candidate_counts": counts}
        ragged = {"tokens": (arrays.symbols, lengths), "candidates": (candidates, counts)}
        if self.vectors is not None:
            ragged["vectors"] = arrays.vectors[arrays.token_words], lengths
        if self.frames is not None:
            plain |= self.frames.graph_inputs(inputs.media) | {"contexts": arrays.contexts}
        else:
            plain["sentence_counts"] = arrays.sentence_counts
            ragged |= {"codes": (arrays.codes, lengths), "cues": (arrays.cues, lengths)}
            ragged["sentences"] = arrays.sentences, arrays.sentence_counts
            ragged["candidate_codes"] = arrays.candidate_codes, counts
        return plain | {name: Rows(*each).padded() for name, each in ragged.items()}

    def _lexicon(self, words: list[str]) -> Lexicon:
        symbols = np.fromiter(self.vocabulary.numbers(words), np.int64, len(words))
        digests = b"".join(blake2b(word.encode(), digest_size=CODE_SIZE // 8).digest() for word in words)
        bits = np.unpackbits(np.frombuffer(digests, np.uint8)).reshape(-1, CODE_SIZE)
        codes = (2 * bits.astype(np.float32) - 1) * CODE_SIZE**-0.5
        rarity = 1 - np.log1p(np.where(symbols == UNKNOWN, self._rare, self.counts[symbols])) / np.log(
            self.counts[0] + 2
        )
        vectors = np.zeros((len(words), 0), np.float32) if self.vectors is None else self.vectors.embed(words)
        return Lexicon(words, symbols, codes, rarity, vectors)


def lines_of(steps: Sequence[TokenizedQuestion]) -> list[Line]:
    """Each once."""
    return list(dict.fromkeys(_occurrences(steps)))


def _occurrences(steps: Sequence[TokenizedQuestion]) -> list[Line]:
    """The sentences of each distinct context, then every question with its choices."""
    sentences = (line for context in dict.fromkeys(each.context for each in steps) for line in context.sentences)
    return [*sentences, *(line for each in steps for line in (each.question, *each.choices))]


def _contexts(steps: Sequence[TokenizedQuestion]) -> list[Context | None]:
    """Each once. Media keep their places in their store, which may hold others too."""
    contexts = dict.fromkeys(each.context for each in steps)
    if steps[0].context.media is None:
        return list(contexts)
    places = {context.media[1]: context for context in contexts if context.media}
    return list(map(places.get, range(max(places) + 1)))
