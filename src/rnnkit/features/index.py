"""The hashed features that a model has weights for."""

from functools import cached_property
from typing import Self

import numpy as np

from rnnkit.features.batch import Array, State

_HALF = np.uint64(32)


class FeatureIndex:
    """Gives each key that was frequent enough in training its own row, and every other key row 0, which counts for
    nothing. Unlike hashing into buckets, features never collide and a small data set gives a small model.

    `keys` and `counts` start with row 0's. Rows keep their place when the index is extended. With `short`, only
    the upper half of a key counts, and a stray key finds a row once in some 4 billion / rows.
    """

    def __init__(self, keys: Array, counts: Array, short: bool = False) -> None:
        self.keys = keys
        self.counts = counts
        self.short = short
        # The keys in order, and a directory of where each value of their top bits starts.
        order = np.argsort(keys, kind="stable" if short else None)
        self._rows = np.append(order, 0)
        self._sorted = np.append(keys[order], np.iinfo(np.uint64).max)
        bits = len(keys).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        sizes = np.bincount((keys >> self._shift).view(np.int64), minlength=1 << bits)
        self._directory = (sizes.cumsum() - sizes).astype(np.int32)

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(1, np.uint64), np.zeros(1, np.float32))

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def reliability(self) -> Array:
        """n / (n + 1) for a feature seen n times."""
        return self.counts / (self.counts + 1)

    @cached_property
    def rarity(self) -> Array:
        """Each feature's inverse frequency, as in TF-IDF."""
        return np.log1p(self.counts.max() / np.maximum(self.counts, 1)) * (self.counts > 0)

    def extended(self, keys: Array, counts: Array, limit: int, least: int = 1) -> Self:
        """This index with up to `limit` more rows, for the most frequent new keys among those seen `least` times."""
        keys, inverse = np.unique(self._cut(keys), return_inverse=True)
        counts = np.bincount(inverse, counts).astype(np.float32)
        rows = self.find(keys)
        known = self.counts.copy()
        known[rows[rows > 0]] += counts[rows > 0]
        new = np.flatnonzero((rows == 0) & (counts >= least))
        new = new[np.argsort(-counts[new], kind="stable")[:limit]]
        return type(self)(np.concatenate([self.keys, keys[new]]), np.concatenate([known, counts[new]]), self.short)

    def find(self, keys: Array) -> Array:
        """The row of each key."""
        keys = self._cut(keys)
        if len(keys) < 1000:
            places = self._sorted.searchsorted(keys)
        else:  # several times faster than a binary search, once there are enough keys to pay for the calls
            places = self._directory[(keys >> self._shift).view(np.int64)].astype(np.int64)
            behind = np.flatnonzero(self._sorted[places] < keys)
            while len(behind):
                places[behind] += 1
                behind = behind[self._sorted[places[behind]] < keys[behind]]
        return self._rows[places] * (self._sorted[places] == keys)

    def _cut(self, keys: Array) -> Array:
        return keys >> _HALF << _HALF if self.short else keys

    def state(self) -> State:
        state = {"keys": self.keys, "counts": self.counts}
        return shortened(state) if self.short else state

    @classmethod
    def from_state(cls, state: State) -> Self:
        if "keys" in state:
            return cls(state["keys"], state["counts"])
        return cls(state["halves"].astype(np.uint64) << _HALF, state["levels"].take(state["places"]), short=True)


def shortened(state: State) -> State:
    """An index's state in half the bytes: half of each key, and each count as its place among the distinct counts."""
    levels, places = np.unique(state["counts"], return_inverse=True)
    halves = (state["keys"] >> _HALF).astype(np.uint32)
    return {"halves": halves, "levels": levels, "places": places.astype(np.min_scalar_type(len(levels)))}
