"""Hashed text: a token's vector is the weighted sum of its features' vectors."""

import numpy as np
import torch
from torch import Tensor, as_tensor, nn

from rnnkit.features.batch import Array, Rows
from rnnkit.features.index import FeatureIndex
from rnnkit.features.text import Lookups, TextFeatures, TextInputs
from rnnkit.networks.parts import Encoded, Encoder
from rnnkit.nn import Linear, Ragged, dropout, embedding_bag

VECTOR_SCALE = 0.25
_VECTOR_DROPOUT = 0.2


class TextEncoder(Encoder):
    def __init__(self, features: TextFeatures, size: int, direct_width: int) -> None:
        super().__init__()
        self.output_size = size
        self.embedding = HashedEmbedding(features.embedded.index, size)
        self.linear = None if features.direct is None else LinearModel(features.direct.index, direct_width)
        self.projection = None if features.vectors is None else Linear(features.vectors.size, size, bias=False)

    def forward(self, inputs: TextInputs) -> Encoded:
        words = self.embedding.words(inputs.embedded)
        if self.projection is not None and inputs.vectors is not None:
            words = words + self.projection(
                dropout(as_tensor(inputs.vectors * VECTOR_SCALE), _VECTOR_DROPOUT, self.training)
            )
        steps = words.index_select(0, as_tensor(inputs.tokens.values))
        if inputs.embedded.phrases.shape[1]:
            steps = steps + self.embedding.phrases(inputs.embedded)
        direct = None if self.linear is None else self.linear(inputs.tokens, inputs.direct)
        return Encoded(Ragged(steps, as_tensor(inputs.lengths)), direct)


class HashedEmbedding(nn.Module):
    """A feature seen n times has the weight n / (n + 1), and in training is kept with that probability, so that the
    network meets unknown words about as often as it will in use (the word dropout of Kiperwasser and Goldberg 2016).

    One draw serves all of a word's features: its rare n-grams would give away a form that was left out.
    """

    def __init__(self, index: FeatureIndex, size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(len(index), size) * 0.1)
        self._kept = index.reliability

    def words(self, lookups: Lookups) -> Tensor:
        """A vector for each distinct word."""
        return self._sums(lookups.words.values, lookups.words.lengths, lookups.weights)

    def phrases(self, lookups: Lookups) -> Tensor:
        """A vector for each token."""
        tokens, windows = lookups.phrases.shape
        rows = lookups.phrases.ravel()
        return self._sums(rows, np.full(tokens, windows), (rows > 0).astype(np.float32))

    def _sums(self, rows: Array, lengths: Array, weights: Array) -> Tensor:
        weights = weights * self._kept[rows]
        if self.training:
            weights *= torch.rand(len(lengths), device="cpu").numpy().repeat(lengths) < self._kept[rows]
        return embedding_bag(self.table, as_tensor(rows), as_tensor(lengths), as_tensor(weights))


class LinearModel(nn.Module):
    """Scores of whole items from their TF-IDF weighted features, scaled to about unit length."""

    def __init__(self, index: FeatureIndex, width: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(len(index), width))
        self._rarity = index.rarity

    def forward(self, tokens: Rows, lookups: Lookups) -> Tensor:
        words, phrases = lookups.words, lookups.phrases
        feature_weights = lookups.weights * self._rarity[words.values]
        per_word = embedding_bag(self.weights, *map(as_tensor, (words.values, words.lengths, feature_weights)))
        terms, word_weights = _damped_counts(tokens)
        scores = nn.functional.embedding_bag(
            as_tensor(terms.values),
            per_word,
            as_tensor(terms.starts),
            mode="sum",
            per_sample_weights=as_tensor(word_weights),
        )
        word_squares = Rows(feature_weights**2, words.lengths).sums()
        squares = Rows(word_squares[terms.values] * word_weights**2, terms.lengths).sums()

        terms, weights = _damped_counts(Rows(phrases.ravel(), tokens.lengths * phrases.shape[1]))
        weights *= self._rarity[terms.values]
        scores = scores + embedding_bag(self.weights, *map(as_tensor, (terms.values, terms.lengths, weights)))
        squares += Rows(weights**2, terms.lengths).sums()
        return scores * as_tensor((squares + 1) ** -0.5)[:, None]


def _damped_counts(rows: Rows) -> tuple[Rows, Array]:
    """The distinct values of each row, and 1 + log(how often each occurs there)."""
    pairs, counts = np.unique(rows.owners() << 32 | rows.values, return_counts=True)
    lengths = np.bincount(pairs >> 32, minlength=len(rows.lengths))
    return Rows(pairs & 0xFFFFFFFF, lengths), 1 + np.log(counts, dtype=np.float32)
