"""The linear model of whole texts, on the TF-IDF of their hashed features."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, as_tensor, nn

from rnnkit.batch import Array, Rows, concatenated_ranges
from rnnkit.inputs.text.features import Lookups
from rnnkit.inputs.text.index import FeatureIndex
from rnnkit.nn import embedding_bag
from rnnkit.nn.svm import Sparse


class _Terms(NamedTuple):
    """The distinct words or n-grams of each item, with their weights."""

    ids: Rows
    weights: Array


class LinearModel(nn.Module):
    """Scores whole items from their TF-IDF features, normalised to about unit length."""

    def __init__(self, index: FeatureIndex, width: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(len(index), width))
        self._idf = index.rarity

    def _features(self, tokens: Rows, lookups: Lookups) -> tuple[Array, _Terms, _Terms, Array]:
        """Return the weights of the words' features, each item's words and n-grams, and its normalising factor."""
        feature_weights, words = lookups.word_weights(self._idf), _term_frequencies(tokens)
        word_squares = Rows(feature_weights**2, lookups.words.lengths).sums()
        squares = Rows(word_squares[words.ids.values] * words.weights**2, words.ids.lengths).sums()
        ids, weights = _term_frequencies(Rows(lookups.phrases.ravel(), tokens.lengths * lookups.phrases.shape[1]))
        weights *= lookups.phrase_factors(self._idf, ids.values)
        squares += Rows(weights**2, ids.lengths).sums()
        return feature_weights, words, _Terms(ids, weights), (squares + 1) ** -0.5

    def forward(self, tokens: Rows, lookups: Lookups) -> Tensor:
        feature_weights, words, phrases, factors = self._features(tokens, lookups)
        features = lookups.words
        per_word = embedding_bag(self.weights, *map(as_tensor, (features.values, features.lengths, feature_weights)))
        ids, starts, frequencies = map(as_tensor, (words.ids.values, words.ids.starts, words.weights))
        scores = nn.functional.embedding_bag(ids, per_word, starts, mode="sum", per_sample_weights=frequencies)
        bags = map(as_tensor, (phrases.ids.values, phrases.ids.lengths, phrases.weights))
        return (scores + embedding_bag(self.weights, *bags)) * as_tensor(factors)[:, None]

    def design(self, tokens: Rows, lookups: Lookups, dense: Array) -> tuple[Sparse, Sparse]:
        """Return two matrices whose product has the features that `forward` weighs, and then the columns of `dense`."""
        feature_weights, words, phrases, factors = self._features(tokens, lookups)
        (count, extra), height, distinct = dense.shape, len(self.weights), len(lookups.words.lengths)
        # The terms are the distinct words, and then every feature on its own.
        alone = np.arange(height + extra)
        features = Rows(np.append(lookups.words.values, alone), np.append(lookups.words.lengths, np.ones_like(alone)))
        terms = Sparse(features, np.append(feature_weights, np.ones(len(alone), np.float32)), len(alone))

        columns = Rows(np.tile(alone[height:], count), np.full(count, extra))
        parts = [(ids, weights * factors.repeat(ids.lengths)) for ids, weights in (words, phrases)]
        lengths = words.ids.lengths + phrases.ids.lengths + extra
        items, values = Rows(np.empty(lengths.sum(), np.int64), lengths), np.empty(lengths.sum(), np.float32)
        starts = items.starts.copy()
        for (ids, weights), first in zip([*parts, (columns, dense.ravel())], (0, distinct, distinct), strict=True):
            places = concatenated_ranges(starts, ids.lengths)
            items.values[places], values[places] = ids.values + first, weights
            starts += ids.lengths
        return Sparse(items, values, distinct + len(alone)), terms


def _term_frequencies(rows: Rows) -> _Terms:
    """Return the distinct values of each row and their sublinear term frequencies, 1 + log(count)."""
    pairs, counts = np.unique(rows.row_ids() << 32 | rows.values, return_counts=True)
    lengths = np.bincount(pairs >> 32, minlength=rows.lengths.shape[0])
    return _Terms(Rows(pairs & 0xFFFFFFFF, lengths), 1 + np.log(counts, dtype=np.float32))
