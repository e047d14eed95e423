"""Mention replacement (Dai and Adel 2020): training swaps spans of one type, so that the tagger must read context."""

from collections.abc import Sequence

import numpy as np

from rnnkit.batch import Array, Batch, Rows, concatenated_ranges
from rnnkit.inputs.text.features import HashedInputs


class SwappingBatch(Batch):
    """Tagged text whose minibatches have some of their spans replaced.

    The text is cut into pieces: spans, and single tokens outside them. `firsts` is true at each token that begins a
    piece, and `types` numbers each token's span type, with 0 outside spans.
    """

    inputs: HashedInputs

    def __init__(self, batch: Batch, firsts: Array, types: Array, probability: float) -> None:
        super().__init__(batch.inputs, batch.targets)
        self._starts = np.flatnonzero(firsts)
        self._sizes, self._types = np.diff(self._starts, append=len(firsts)), types[self._starts]
        items = self.inputs.tokens.row_ids()[self._starts]
        self._pieces = Rows(np.arange(len(items)), np.bincount(items, minlength=len(self.inputs.lengths)))
        self._by_type = Rows(np.argsort(self._types, kind="stable"), np.bincount(self._types))
        self._probability = probability

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> Sequence[Array]:
        """Return minibatches of rows (item, seed). The seeds decide the swaps, so a resumed run repeats them."""
        seeds = (random or np.random.default_rng(0)).integers(2**62, size=len(self.inputs.lengths))
        return [np.stack([items, seeds[items]], axis=1) for items in super().groups(tokens, random)]

    def take(self, items: Array) -> Batch:
        if items.ndim == 1:
            return super().take(items)
        random, items = np.random.default_rng(items[0, 1]), items[:, 0]
        pieces = self._pieces.take(items)
        types, (swap, choice) = self._types[pieces.values], random.random((2, len(pieces.values)))
        others = self._by_type.values[self._by_type.starts[types] + (choice * self._by_type.lengths[types]).astype(int)]
        chosen = np.where((types > 0) & (swap < self._probability), others, pieces.values)
        sizes = self._sizes[chosen]
        places = Rows(concatenated_ranges(self._starts[chosen], sizes), Rows(sizes, pieces.lengths).sums())
        tags = Rows(self.targets["tags"].values[places.values], places.lengths)
        return Batch(self.inputs.at(places, items), {"tags": tags, "labels": self.targets["labels"].take(items)})
