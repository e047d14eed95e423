"""Text encoders: a weighted sum of hashed feature embeddings, or a plain embedding of vocabulary tokens."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, as_tensor, nn

from rnnkit.batch import Array, Rows
from rnnkit.inputs.text.features import BUNDLE, HashedFeatures, HashedInputs, Lookups
from rnnkit.inputs.text.index import FeatureIndex
from rnnkit.inputs.text.linear import LinearModel
from rnnkit.network.base import Encoded, Encoder, GraphInterface
from rnnkit.nn import Linear, Ragged, dropout, embedding_bag
from rnnkit.nn.svm import Sparse

_LINEAR_MODEL_RATE = 6.0  # learning rate multiplier: the linear model's weights start at 0 and its inputs are small
_COLUMN_SCALE = 0.2  # the size of a number or category beside a text of length 1, when the linear model is solved
_VECTOR_SCALE = 0.25
_VECTOR_DROPOUT = 0.2


class HashedEncoder(Encoder):
    """Embeds tokens from their hashed features and pretrained vectors, and runs the linear model if there is one."""

    def __init__(self, features: HashedFeatures, size: int, linear_columns: int) -> None:
        super().__init__()
        self.output_size = size
        self.embedding = HashedEmbedding(features.embedded.index, size)
        self.linear = None if features.linear is None else LinearModel(features.linear.index, linear_columns)
        self.projection = None if features.vectors is None else Linear(features.vectors.size, size, bias=False)
        self.columns = Linear(features.columns, size, bias=False) if features.columns else None
        self.linear_columns = None
        if features.columns and self.linear:
            self.linear_columns = Linear(features.columns, linear_columns, bias=False)
            nn.init.zeros_(self.linear_columns.weight)
        self._windows = [len(table.windows) if table else 0 for table in (features.embedded, features.linear)]

    def forward(self, inputs: HashedInputs) -> Encoded:
        words = self.embedding.words(inputs.embedded)
        if self.projection is not None and inputs.vectors is not None:
            pretrained = dropout(as_tensor(inputs.vectors * _VECTOR_SCALE), _VECTOR_DROPOUT, self.training)
            words = words + self.projection(pretrained)
        embedded_tokens = words.index_select(0, as_tensor(inputs.tokens.values))
        if inputs.embedded.phrases.shape[1]:
            embedded_tokens = embedded_tokens + self.embedding.phrases(inputs.embedded)
        linear = None if self.linear is None or inputs.linear is None else self.linear(inputs.tokens, inputs.linear)
        if self.columns is not None:  # every token is told the item's numbers and categories
            shift = self.columns(columns := as_tensor(inputs.columns))
            embedded_tokens = embedded_tokens + shift.index_select(0, as_tensor(inputs.tokens.row_ids()))
            if linear is not None and self.linear_columns is not None:
                linear = linear + self.linear_columns(columns)
        return Encoded(Ragged(embedded_tokens, as_tensor(inputs.lengths)), linear)

    def linear_design(self, inputs: HashedInputs) -> tuple[Sparse, Sparse]:
        """Return two matrices whose product has the linear model's inputs, with a last column of ones for the bias."""
        assert self.linear is not None
        assert inputs.linear is not None
        dense = np.ones((len(inputs.lengths), 1), np.float32)
        if inputs.columns is not None:
            dense = np.concatenate([_COLUMN_SCALE * inputs.columns, dense], axis=1)
        return self.linear.design(inputs.tokens, inputs.linear, dense)

    @torch.no_grad()
    def set_linear(self, weights: Tensor) -> None:
        """Give the linear model a row of weights for each column of `linear_design` but the last."""
        assert self.linear is not None
        height = len(self.linear.weights)
        self.linear.weights.copy_(weights[:height])
        if self.linear_columns is not None:
            self.linear_columns.weight.copy_(_COLUMN_SCALE * weights[height:].T)

    def declare_inputs(self, graph: GraphInterface) -> HashedInputs:
        tokens = graph.rows("tokens", "int64")
        words = graph.input("tokens", "int64").max() + 1  # padding is word 0
        embedded = _TracedLookups.declared(graph, "embedded", words, self._windows[0])
        projection = self.projection
        vectors: Any = projection and graph.input("vectors", "float32", "words", projection.in_features)[:words]
        linear: Any = self.linear and _TracedLookups.declared(graph, "direct", words, self._windows[1])
        columns: Any = self.columns and graph.input("columns", "float32", "batch", self.columns.in_features)
        return HashedInputs(tokens, embedded, linear, vectors, columns)

    def rate_factors(self, options: Any) -> dict[Tensor, float]:
        linear: dict[Tensor, float] = {self.linear.weights: _LINEAR_MODEL_RATE} if self.linear else {}
        linear |= {self.linear_columns.weight: _LINEAR_MODEL_RATE} if self.linear_columns else {}
        return linear | {self.embedding.table: options.embedding_rate}


class _TracedLookups(NamedTuple):
    """Symbolic version of `Lookups` for ONNX export, whose weights arrive already scaled as graph inputs."""

    words: Rows
    weights: Any
    phrases: Any
    phrase_weights: Any

    @classmethod
    def declared(cls, graph: GraphInterface, name: str, words: Any, windows: int) -> Any:
        rows = graph.input(f"{name}_rows", "int64", name, BUNDLE).ravel()
        weights = graph.input(f"{name}_weights", "float32", name, BUNDLE).ravel()
        lengths = np.bincount(graph.input(f"{name}_words", "int64", name), minlength=words) * BUNDLE
        if not windows:
            return cls(Rows(rows, lengths), weights, rows[:0].view(0, 0), weights[:0])
        phrases = graph.rows(f"{name}_phrases", "int64", windows).values
        phrase_weights = graph.rows(f"{name}_phrase_weights", "float32", windows).values
        return cls(Rows(rows, lengths), weights, phrases, phrase_weights.ravel())

    def word_weights(self, factors: Array) -> Any:
        return self.weights

    def phrase_factors(self, factors: Array, rows: Any = None) -> Any:
        if rows is None:
            return self.phrase_weights
        _, first, groups = np.unique(np.concatenate([self.phrases.ravel(), rows]), True, True)
        return self.phrase_weights[first[groups[self.phrase_weights.shape[0] :]]]


class HashedEmbedding(nn.Module):
    """Embedding table of hashed features, with frequency-dependent word dropout (Kiperwasser and Goldberg 2016).

    A feature seen n times has the weight n / (n + 1), and is kept with that probability in training, so that the
    network meets unknown words about as often as it will in use. All of a word's features share one random draw:
    otherwise its rare n-grams would identify a word that was dropped.
    """

    def __init__(self, index: FeatureIndex, size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(len(index), size) * 0.1)
        self._keep_probability = index.reliability

    def words(self, lookups: Lookups) -> Tensor:
        """Embed each distinct word as the weighted sum of the embeddings of its form, shape and character n-grams."""
        return self._sums(lookups.words.values, lookups.words.lengths, lookups.word_weights(self._keep_probability))

    def phrases(self, lookups: Lookups) -> Tensor:
        """Return, for each token, the weighted sum of the embeddings of the token n-grams around it."""
        rows, lengths = lookups.phrases.ravel(), np.full_like(lookups.phrases[:, 0], lookups.phrases.shape[1])
        return self._sums(rows, lengths, lookups.phrase_factors(self._keep_probability) * (rows > 0))

    def _sums(self, rows: Array, lengths: Array, weights: Array) -> Tensor:
        if self.training:
            weights *= torch.rand(len(lengths), device="cpu").numpy().repeat(lengths) < self._keep_probability[rows]
        return embedding_bag(self.table, as_tensor(rows), as_tensor(lengths), as_tensor(weights))


class TokenEncoder(Encoder):
    """Embedding layer for token ids. The output is scaled up by `gain`, as the table is small for weight tying."""

    gain = 4.0

    def __init__(self, symbols: int, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.embeddings = nn.Parameter(torch.randn(symbols, size) * size**-0.5)

    def forward(self, inputs: Rows) -> Encoded:
        tokens = torch.as_tensor(inputs.values)
        gains = torch.full_like(tokens, self.gain, dtype=torch.float32)
        vectors = embedding_bag(self.embeddings, tokens, weights=gains)
        return Encoded(Ragged(vectors, torch.as_tensor(inputs.lengths)))

    def declare_inputs(self, graph: GraphInterface) -> Rows:
        return graph.rows("tokens", "int64")
