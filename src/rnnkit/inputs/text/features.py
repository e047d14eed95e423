"""Text as hashed features, computed once for each distinct word."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, count
from typing import TYPE_CHECKING, Annotated, NamedTuple, Self, cast

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from rnnkit.batch import Array, Rows, lengths_of, starts_of
from rnnkit.inputs.base import Features
from rnnkit.inputs.text.hashing import WordKeys, hash_phrases, hash_words
from rnnkit.inputs.text.index import FeatureIndex
from rnnkit.inputs.text.memo import WordMemo
from rnnkit.inputs.text.rows import RowTokenizer, RowTokens
from rnnkit.inputs.text.tokens import Tokenizer, compose
from rnnkit.inputs.text.vectors.table import PieceVectors, WordVectors
from rnnkit.storage.schema import Count, Positive, Saved, expect

if TYPE_CHECKING:
    from rnnkit.network.base import Encoder

_Window = Annotated[list[Annotated[int, Meta(ge=-64, le=64)]], Meta(max_length=64)]
_Factor = Annotated[float, Meta(ge=0, le=100)]

LINEAR_COLUMNS = 32
"""The width of a linear text model that has too many outputs for a column each. The rest are combinations of these."""
BUNDLE = 8
"""An exported ONNX graph takes each word's feature indices in zero-padded groups of this size."""


class Lookups(NamedTuple):
    """Indices into a weight table for a batch of text: each word's features, and each token's n-grams."""

    words: Rows
    """For each distinct word, the weight table indices of its features (form, shape, character n-grams)."""
    weights: Array
    """The weight with which each feature in `words.values` enters its word's sum."""
    phrases: Array
    """The weight table indices of the token n-grams around each token, as (tokens, n-gram windows)."""

    def take(self, words: Array, tokens: Array) -> Lookups:
        places = self.words.positions(words)
        rows = Rows(self.words.values[places], self.words.lengths[words])
        return Lookups(rows, self.weights[places], self.phrases[tokens])

    def word_weights(self, factors: Array) -> Array:
        """Return the weight of each word feature, times its entry in `factors` (one per table row, such as IDF)."""
        return self.weights * factors[self.words.values]

    def phrase_factors(self, factors: Array, rows: Array | None = None) -> Array:
        """Look up `factors` (one per table row, such as IDF) for every token n-gram, or only for those in `rows`."""
        return factors[self.phrases.ravel() if rows is None else rows]

    def graph_inputs(self, name: str, factors: Array, lengths: Array) -> dict[str, Array]:
        words, bundles = self.words, -(-self.words.lengths // BUNDLE)
        places = (starts_of(bundles) * BUNDLE - words.starts).repeat(words.lengths) + np.arange(len(words.values))
        rows, weights = (np.zeros((bundles.sum(), BUNDLE), kind) for kind in (np.int64, np.float32))
        rows.ravel()[places], weights.ravel()[places] = words.values, self.word_weights(factors)
        arrays = {"rows": rows, "weights": weights, "words": np.arange(len(bundles)).repeat(bundles)}
        if self.phrases.shape[1]:
            phrases = Rows(self.phrases, lengths).padded()
            arrays |= {"phrases": phrases, "phrase_weights": factors[phrases]}
        return {f"{name}_{part}": values for part, values in arrays.items()}


class HashedInputs(NamedTuple):
    """A batch of text, encoded as indices into the embedding table and into the linear model's weights."""

    tokens: Rows
    """Each item's tokens, as indices into the batch's distinct words."""
    embedded: Lookups
    linear: Lookups | None
    vectors: Array | None
    """The pretrained vector of each distinct word."""
    columns: Array | None = None
    """For inputs of several columns, the vector of each item's numbers and categories."""

    @property
    def lengths(self) -> Array:
        return self.tokens.lengths

    def take(self, items: Array) -> HashedInputs:
        places = self.tokens.positions(items)
        words, tokens = _renumbered(self.tokens.values[places], len(self.embedded.words.lengths))
        return HashedInputs(
            Rows(tokens, self.lengths[items]),
            self.embedded.take(words, places),
            None if self.linear is None else self.linear.take(words, places),
            None if self.vectors is None else self.vectors[words],
            None if self.columns is None else self.columns[items],
        )


class FeatureTable(Saved):
    """Maps words' hashed features and token n-grams to rows of a weight table. `windows` are the n-grams' offsets."""

    index: FeatureIndex
    windows: Annotated[list[_Window], Meta(max_length=64)]
    positional: Count = 0
    """How many of the windows, from the first, also depend on the token's position."""
    factors: tuple[_Factor, _Factor, _Factor] = (1.0, 1.0, 1.0)
    """Multiply the weights of a word's form, its shape and its character n-grams."""

    def __post_init__(self) -> None:
        expect(self.positional <= len(self.windows), "no more positional windows than windows")

    def extended(self, tokens: Rows, words: WordKeys, limit: int, min_count: int) -> Self:
        """Return a copy that indexes up to `limit` more features: whole words, and others seen `min_count` times."""
        occurrences = np.bincount(tokens.values, minlength=len(words.forms))
        index = self.index.extended(words.forms, occurrences, limit // 2)
        others = np.delete(np.arange(len(words.weights)), words.keys.starts)
        phrases = self._phrase_keys(tokens, words.forms).ravel()
        keys = np.concatenate([words.keys.values[others], phrases])
        counts = np.concatenate([occurrences.repeat(words.keys.lengths)[others], np.ones(len(phrases))])
        return replace(self, index=index.extended(keys, counts, limit - (len(index) - len(self.index)), min_count))

    def find_words(self, words: WordKeys) -> list[Rows]:
        """Look up each word's features, and return the number found, their table rows and their weights."""
        rows = self.index.find(words.keys.values)
        known = rows > 0
        lengths = np.add.reduceat(known, words.keys.starts, dtype=np.int64)
        factors = np.full_like(words.weights, self.factors[2])
        factors[words.keys.starts], factors[words.keys.starts + 1] = self.factors[:2]
        return [Rows.singles(lengths), Rows(rows[known], lengths), Rows((words.weights * factors)[known], lengths)]

    def look_up(self, tokens: Rows, forms: Array, lengths: Array, rows: Array, weights: Array) -> Lookups:
        """Build a batch's `Lookups`, by adding the table rows of its token n-grams to the results of `find_words`."""
        keys = self._phrase_keys(tokens, forms)
        phrases = self.index.find(keys.ravel()).reshape(keys.shape) if self.windows else keys.view(np.int64)
        return Lookups(Rows(rows, lengths), weights, phrases)

    def _phrase_keys(self, tokens: Rows, forms: Array) -> Array:
        if not self.windows:
            return np.empty((len(tokens.values), 0), np.uint64)
        return hash_phrases(Rows(forms[tokens.values], tokens.lengths), self.windows, self.positional)


class HashedFeatures(Features, tag="hashed"):
    """Represents text by hashed word features and n-grams, indexed for the embedding and for any linear model."""

    tokenizer: Tokenizer | RowTokenizer
    embedded: FeatureTable
    linear: FeatureTable | None = None
    vectors: WordVectors | PieceVectors | None = None
    linear_width: Positive = LINEAR_COLUMNS
    """The largest number of columns in the linear model."""

    @cached_property
    def _memo(self) -> WordMemo:
        return WordMemo()

    @property
    def preprocessor(self) -> Tokenizer:
        return self.tokenizer

    @property
    def columns(self) -> int:
        """The size of the vector of an item's numbers and categories, or 0."""
        return self.tokenizer.width if isinstance(self.tokenizer, RowTokenizer) else 0

    def _words(self, texts: Sequence[list[str]]) -> tuple[Rows, list[str]]:
        tokens, words = _distinct(texts)  # a clitic such as 's is the same word with either apostrophe
        return tokens, [word.replace("’", "'") for word in words] if self.tokenizer.cuts else words

    def extended(self, texts: Sequence[list[str]], embedded_limit: int, linear_limit: int = 0) -> Self:
        """Return a copy that also indexes the features of `texts`, adding at most the given rows to each table."""
        tokens, words = self._words(texts)
        keys = hash_words(words)
        embedded = self.embedded.extended(tokens, keys, embedded_limit, min_count=2)
        linear = self.linear and self.linear.extended(tokens, keys, linear_limit, min_count=1)
        return replace(self, embedded=embedded, linear=linear)

    def linear_only(self) -> Self:
        """Return a copy that embeds nothing, for a model that uses its linear part alone."""
        return replace(self, embedded=FeatureTable(FeatureIndex.empty(), []), vectors=None)

    def describe(self) -> dict[str, str]:
        table = self.linear or self.embedded
        size = max(map(len, table.windows), default=1)
        return (
            {"features": f"n-grams of up to {size} tokens{', and positions' * bool(table.positional)}"}
            if size > 1
            else {}
        )

    def encode(self, texts: Sequence[list[str]]) -> HashedInputs:
        tokens, words = self._words(texts)
        forms, *found = self._memo.values(words, self._find_words)
        spellings = [] if self.vectors is None else [self.tokenizer.join([compose(word)]) for word in words]
        return HashedInputs(
            tokens,
            self.embedded.look_up(tokens, forms, *found[:3]),
            None if self.linear is None else self.linear.look_up(tokens, forms, *found[3:]),
            None if self.vectors is None else self.vectors.embed(spellings),
            np.array([cast(RowTokens, text).vector for text in texts], np.float32) if self.columns else None,
        )

    def graph_inputs(self, inputs: HashedInputs) -> dict[str, Array]:
        arrays = super().graph_inputs(inputs.tokens)
        arrays |= inputs.embedded.graph_inputs("embedded", self.embedded.index.reliability, inputs.lengths)
        if self.linear and inputs.linear:
            arrays |= inputs.linear.graph_inputs("direct", self.linear.index.rarity, inputs.lengths)
        if inputs.vectors is not None:  # padding is word 0, even if there are no words
            arrays["vectors"] = np.pad(inputs.vectors, ((0, 1), (0, 0)))
        return arrays if inputs.columns is None else arrays | {"columns": inputs.columns}

    def _find_words(self, words: list[str]) -> list[Rows]:
        keys = hash_words(words)
        linear = [] if self.linear is None else self.linear.find_words(keys)
        return [Rows.singles(keys.forms), *self.embedded.find_words(keys), *linear]

    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        from rnnkit.inputs.text.encoder import HashedEncoder

        return HashedEncoder(self, size, min(linear_outputs, self.linear_width))


def _renumbered(numbers: Array, limit: int) -> tuple[Array, Array]:
    """Compute `np.unique(numbers, return_inverse=True)` for numbers below `limit`, avoiding a sort where faster."""
    if limit > 50 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    marks = np.zeros(limit, bool)
    marks[numbers] = True
    distinct, places = marks.nonzero()[0], np.empty(limit, np.int64)
    places[distinct] = np.arange(len(distinct))
    return distinct, places[numbers]


def _distinct(texts: Sequence[list[str]]) -> tuple[Rows, list[str]]:
    """Return the texts as rows of indices into a list of their distinct words, and that list."""
    numbers: defaultdict[str, int] = defaultdict(count().__next__)
    tokens = np.fromiter(map(numbers.__getitem__, chain.from_iterable(texts)), np.int64)
    return Rows(tokens, lengths_of(texts)), list(numbers)
