"""Text as hashed features, computed once for each distinct word."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import NamedTuple, Self

import numpy as np

from rnnkit.data.vectors import Vectors
from rnnkit.features.base import Features
from rnnkit.features.batch import Array, Rows, State, lengths_of
from rnnkit.features.hashing import WordKeys, hash_phrases, hash_words
from rnnkit.features.index import FeatureIndex
from rnnkit.features.memo import WordMemo
from rnnkit.features.tokens import Tokenizer, compose


class Lookups(NamedTuple):
    """The rows of one table that make up each token: those of its word, and those of the phrases round it."""

    words: Rows
    """A row of table rows for each distinct word."""
    weights: Array
    """A weight for each of `words.values`."""
    phrases: Array
    """Table rows, (tokens, windows)."""

    def take(self, words: Array, tokens: Array) -> "Lookups":
        places = self.words.positions(words)
        rows = Rows(self.words.values[places], self.words.lengths[words])
        return Lookups(rows, self.weights[places], self.phrases[tokens])


class TextInputs(NamedTuple):
    tokens: Rows
    """For each item, its tokens as numbers of distinct words."""
    embedded: Lookups
    direct: Lookups | None
    vectors: Array | None
    """The pretrained vector of each distinct word."""

    @property
    def lengths(self) -> Array:
        return self.tokens.lengths

    def take(self, items: Array) -> "TextInputs":
        places = self.tokens.positions(items)
        words, tokens = _renumbered(self.tokens.values[places], len(self.embedded.words.lengths))
        return TextInputs(
            Rows(tokens, self.lengths[items]),
            self.embedded.take(words, places),
            None if self.direct is None else self.direct.take(words, places),
            None if self.vectors is None else self.vectors[words],
        )


@dataclass(frozen=True)
class Table:
    """The features that one table of weights has rows for. `windows` and `placed` are as in `hash_phrases`."""

    index: FeatureIndex
    windows: Sequence[Sequence[int]]
    placed: int = 0

    def extended(self, tokens: Rows, words: WordKeys, limit: int) -> Self:
        """With rows for up to `limit` more features of this text. What occurs once gets one only if it is a word."""
        occurrences = np.bincount(tokens.values, minlength=len(words.forms))
        index = self.index.extended(words.forms, occurrences, limit // 2)
        others = np.delete(np.arange(len(words.weights)), words.keys.starts)
        phrases = self._phrase_keys(tokens, words.forms).ravel()
        keys = np.concatenate([words.keys.values[others], phrases])
        counts = np.concatenate([occurrences.repeat(words.keys.lengths)[others], np.ones(len(phrases))])
        return replace(self, index=index.extended(keys, counts, limit - (len(index) - len(self.index)), least=2))

    def find_words(self, words: WordKeys) -> list[Rows]:
        """For each word: how many of its features have a row, those rows, and their weights."""
        rows = self.index.find(words.keys.values)
        known = rows > 0
        lengths = np.add.reduceat(known, words.keys.starts, dtype=np.int64)
        return [Rows.singles(lengths), Rows(rows[known], lengths), Rows(words.weights[known], lengths)]

    def look_up(self, tokens: Rows, forms: Array, lengths: Array, rows: Array, weights: Array) -> Lookups:
        """The last three arguments are the values that `find_words` gave."""
        keys = self._phrase_keys(tokens, forms)
        phrases = self.index.find(keys.ravel()).reshape(keys.shape) if self.windows else keys.view(np.int64)
        return Lookups(Rows(rows, lengths), weights, phrases)

    def _phrase_keys(self, tokens: Rows, forms: Array) -> Array:
        if not self.windows:
            return np.empty((len(tokens.values), 0), np.uint64)
        return hash_phrases(Rows(forms[tokens.values], tokens.lengths), self.windows, self.placed)

    def state(self) -> State:
        return {"index": self.index.state(), "windows": self.windows, "placed": self.placed}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(FeatureIndex.from_state(state["index"]), state["windows"], state["placed"])


@dataclass(frozen=True)
class TextFeatures(Features):
    """`embedded` features make each token's vector; `direct` ones are a linear model beside the network."""

    tokenizer: Tokenizer
    embedded: Table
    direct: Table | None = None
    vectors: Vectors | None = None
    _memo: WordMemo = field(default_factory=WordMemo, init=False, repr=False, compare=False)

    @property
    def splitter(self) -> Tokenizer:
        return self.tokenizer

    def extended(self, texts: Sequence[list[str]], embedded_limit: int, direct_limit: int = 0) -> Self:
        """With rows for the features of these tokens too, up to so many more in each table."""
        tokens, words = _distinct(texts)
        keys = hash_words(words)
        return replace(
            self,
            embedded=self.embedded.extended(tokens, keys, embedded_limit),
            direct=self.direct and self.direct.extended(tokens, keys, direct_limit),
        )

    def encode(self, texts: Sequence[list[str]]) -> TextInputs:
        tokens, words = _distinct(texts)
        forms, *found = self._memo.values(words, self._find_words)
        return TextInputs(
            tokens,
            self.embedded.look_up(tokens, forms, *found[:3]),
            None if self.direct is None else self.direct.look_up(tokens, forms, *found[3:]),
            None if self.vectors is None else self.vectors.embed(self._spellings(words)),
        )

    def _find_words(self, words: list[str]) -> list[Rows]:
        keys = hash_words(words)
        direct = [] if self.direct is None else self.direct.find_words(keys)
        return [Rows.singles(keys.forms), *self.embedded.find_words(keys), *direct]

    def _spellings(self, words: list[str]) -> list[str]:
        return [self.tokenizer.join([compose(word)]) for word in words]

    def state(self) -> State:
        return {
            "tokenizer": self.tokenizer.state(),
            "embedded": self.embedded.state(),
            "direct": None if self.direct is None else self.direct.state(),
            "vectors": None if self.vectors is None else self.vectors.pack(),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(
            Tokenizer.from_state(state["tokenizer"]),
            Table.from_state(state["embedded"]),
            None if state["direct"] is None else Table.from_state(state["direct"]),
            None if state["vectors"] is None else Vectors.unpack(state["vectors"]),
        )


def _renumbered(numbers: Array, limit: int) -> tuple[Array, Array]:
    """`np.unique` with its inverse, for numbers below `limit`: by marking them, where that beats sorting."""
    if limit > 50 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    marks = np.zeros(limit, bool)
    marks[numbers] = True
    distinct, places = marks.nonzero()[0], np.empty(limit, np.int64)
    places[distinct] = np.arange(len(distinct))
    return distinct, places[numbers]


def _distinct(texts: Sequence[list[str]]) -> tuple[Rows, list[str]]:
    """The tokens as numbers, and the words that the numbers stand for."""
    numbers: defaultdict[str, int] = defaultdict(count().__next__)
    tokens = np.fromiter(map(numbers.__getitem__, chain.from_iterable(texts)), np.int64)
    return Rows(tokens, lengths_of(texts)), list(numbers)
