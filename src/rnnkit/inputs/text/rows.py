"""Inputs of several columns: texts that are read one after another, with numbers and categories beside them."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from msgspec import field
from msgspec.structs import asdict

from rnnkit.batch import Array
from rnnkit.errors import DataError
from rnnkit.inputs.text.tokens import Tokenizer
from rnnkit.io.examples import Fields, Text, show
from rnnkit.storage.schema import Positive, expect

_SEPARATOR = "¶"
_MAX_BINS = 16
_MAX_CATEGORIES = 256


class RowTokens(list[str]):
    """The tokens of a row's texts, and the vector of its other columns."""

    vector: Array


class RowTokenizer(Tokenizer, tag="row"):
    """Tokenises the texts of a row, with a separator between them, and encodes its other columns as a vector.

    A number gets the piecewise linear encoding of Gorishniy et al. 2022 ("On embeddings for numerical features in
    tabular deep learning"), which needs no scaling and bounds outliers, and a flag for a missing value. A category is
    one-hot. For each two neighbouring texts, the vector also has the share of their tokens that are in both.
    """

    texts: Positive = 1
    numbers: dict[str, list[float]] = field(default_factory=dict)
    """The edges of each numeric column's bins, which are quantiles of the training data."""
    categories: dict[str, list[str]] = field(default_factory=dict)
    """The values of each categorical column that recurred in training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        expect(all(low < high for edges in self.numbers.values() for low, high in pairwise(edges)), "rising edges")

    @classmethod
    def of(cls, tokenizer: Tokenizer, rows: Sequence[Fields]) -> Self:
        """Fit the encoding of the rows' features, and add it to the tokenizer of their texts."""
        fitted = cls(**asdict(tokenizer), texts=len(rows[0].texts))
        for name in rows[0].features:
            values: list[Any] = [row.features[name] for row in rows if row.features[name] is not None]
            if values and isinstance(values[0], float):
                levels = np.linspace(0, 1, min(round(len(values) ** (1 / 3)), _MAX_BINS) + 1)
                distinct, quantiles = np.unique(values), np.unique(np.quantile(values, levels, method="nearest"))
                fitted.numbers[name] = (distinct if len(distinct) <= len(levels) else quantiles).tolist()
            else:
                fitted.categories[name] = [each for each, n in Counter(values).most_common(_MAX_CATEGORIES) if n > 1]
        return fitted

    @property
    def width(self) -> int:
        """The size of a row's vector."""
        return self.texts - 1 + sum(map(len, self.numbers.values())) + sum(map(len, self.categories.values()))

    def reading(self) -> dict[str, Any]:
        return super().reading() | {"numbers": list(self.numbers)}

    def extended(self, rows: Sequence[Any]) -> Self:
        return super().extended([text for row in self._checked(rows) for text in row.texts])

    def split_all(self, inputs: Sequence[Any], broken: dict[int, str] | None = None) -> list[list[str]]:
        rows = self._checked(inputs)
        texts = zip(
            *(Tokenizer.split_all(self, [row.texts[at] for row in rows]) for at in range(self.texts)), strict=True
        )
        vectors, sequences = np.zeros((len(rows), self.width), np.float32), list[list[str]]()
        vectors[:, self.texts - 1 :] = self._features(rows)
        for parts, vector in zip(texts, vectors, strict=True):
            tokens = RowTokens([token for part in parts for token in (_SEPARATOR, *part)][1:])
            words = [set(map(str.lower, part)) for part in parts] if self.texts > 1 else []
            vector[: self.texts - 1] = [len(one & two) / max(len(one | two), 1) for one, two in pairwise(words)]
            tokens.vector = vector
            sequences.append(tokens)
        return sequences

    def _features(self, rows: Sequence[Fields]) -> Array:
        parts: list[Array] = [np.zeros((len(rows), 0))]
        for name, edges in self.numbers.items():
            values = np.array([row.features[name] for row in rows], float)[:, None]
            filled = np.clip((values - edges[:-1]) / np.diff(edges), 0, 1)
            parts += [np.nan_to_num(2 * filled - 1), np.isnan(values)]
        for name, known in self.categories.items():
            parts.append(np.array([row.features[name] for row in rows], object)[:, None] == np.array(known, object))
        return np.concatenate(parts, axis=1)

    def _checked(self, inputs: Sequence[Fields | Text]) -> list[Fields]:
        names = [*self.numbers, *self.categories]
        rows: list[Any] = [row or Fields(("",) * self.texts, dict.fromkeys(names)) for row in inputs]
        for row in rows:
            if not isinstance(row, Fields) or len(row.texts) != self.texts or row.features.keys() != set(names):
                columns = ", ".join([f"{self.texts} text(s)", *map(show, names)])
                raise DataError(f"this model reads the columns of a table or a dict ({columns}); found {show(row)}")
        return rows
