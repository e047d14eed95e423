"""The encoders of text. `runtime.feeds` makes the inputs that they declare."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from rnnkit.export.blocks import Encoded, Steps, apply, bag_sums, groups, paired
from rnnkit.export.builder import Value, arange, graph_input, lookup, op
from rnnkit.features.text import Table, TextFeatures
from rnnkit.networks.encoders import text
from rnnkit.networks.encoders.symbols import SymbolEncoder
from rnnkit.runtime.feeds import BUNDLE


def symbol_vectors(encoder: SymbolEncoder, tokens: Value) -> Value:
    return lookup(encoder.embeddings, tokens) * encoder.gain


class _Lookups(NamedTuple):
    """The distinct words' features in bundles, the word of each bundle, and any phrases (batch, time, windows)."""

    rows: Value
    weights: Value
    words: Value
    phrases: Value | None
    phrase_weights: Value | None

    @classmethod
    def declared(cls, name: str, table: Table) -> "_Lookups":
        rows = graph_input(f"{name}_rows", "int64", name, BUNDLE)
        weights = graph_input(f"{name}_weights", "float32", name, BUNDLE)
        words = graph_input(f"{name}_words", "int64", name)
        if not table.windows:
            return cls(rows, weights, words, None, None)
        shape = "batch", "time", len(table.windows)
        phrases = graph_input(f"{name}_phrases", "int64", *shape)
        return cls(rows, weights, words, phrases, graph_input(f"{name}_phrase_weights", "float32", *shape))

    def of_words(self, values: Value, width: int, tokens: Value) -> Value:
        """For each token, the weighted sum of `values` (bundles, features, width) over its word's features."""
        return bag_sums((self.weights[:, None] @ values).reshape(-1, width), self.words, tokens.max() + 1, width)[
            tokens
        ]


def hashed(encoder: text.TextEncoder, features: TextFeatures, tokens: Steps) -> Encoded:
    """`tokens` are the numbers of distinct words."""
    found, table = _Lookups.declared("embedded", features.embedded), encoder.embedding.table
    steps = found.of_words(lookup(table, found.rows), table.shape[1], tokens.data)
    if found.phrases and found.phrase_weights:
        steps = steps + (lookup(table, found.phrases) * found.phrase_weights[..., None]).sum(2)
    if encoder.projection is not None:
        vectors = graph_input("vectors", "float32", "words", encoder.projection.in_features)
        steps = steps + apply(encoder.projection, vectors * text.VECTOR_SCALE)[tokens.data]
    direct = None
    if encoder.linear is not None and features.direct is not None:
        direct = _linear_model(encoder.linear.weights, _Lookups.declared("direct", features.direct), tokens)
    return Encoded(Steps(steps, tokens.lengths), direct, tokens.data)


def _linear_model(table: Tensor, found: _Lookups, tokens: Steps) -> Value:
    """A term that occurs n times in an item counts 1 + log n, which its n occurrences share."""
    terms = [
        (
            tokens.data[..., None],
            found.of_words(lookup(table, found.rows), table.shape[1], tokens.data)[:, :, None],
            found.of_words(found.weights[..., None], 1, tokens.data),
        )
    ]
    if found.phrases and (weights := found.phrase_weights):
        terms.append((found.phrases, lookup(table, found.phrases) * weights[..., None], weights * weights))
    keys, scores, squares = zip(*terms, strict=True)
    mask, items = tokens.mask[..., None], arange(tokens.data.size(0))[:, None, None]
    repeats = op.Concat(*(groups(paired(items, op.Where(mask, each, -1)))[1] for each in keys), axis=2)
    damped = (op.Log(repeats) + 1) * mask.astype(np.float32)
    total = (op.Concat(*scores, axis=2) * (damped / repeats)[..., None]).sum(1, 2)
    return total / op.Sqrt((op.Concat(*squares, axis=2) * damped * damped / repeats).sum(1, 2) + 1)[:, None]
