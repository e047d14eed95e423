"""The index from feature hashes to rows of a weight table."""

from functools import cached_property
from typing import Self

import numpy as np

from rnnkit.batch import Array, starts_of
from rnnkit.storage.schema import Saved, State, expect, expect_array


class FeatureIndex(Saved):
    """Maps the hash of each feature that was frequent enough in training to a table row, and any other to row 0.

    Row 0 has zero weight. Unlike hashing into buckets, features never collide and a small data set gives a small
    model. Rows keep their place when the index is extended.
    """

    keys: Array
    """The hash of each row. An int8 model keeps only the upper 32 bits, for a false match rate of rows / 2**32."""
    distinct_counts: Array
    count_ids: Array
    """How often each row's feature occurred in training, as an index into `distinct_counts`."""

    def __post_init__(self) -> None:
        expect(len(self) and self.keys.ndim == 1 and self.keys.dtype in (np.uint32, np.uint64), "a vector of hashes")
        expect_array(self.distinct_counts, np.float32, len(self.distinct_counts))
        expect_array(self.count_ids, np.integer, len(self), high=len(self.distinct_counts) - 1)

    @classmethod
    def of(cls, keys: Array, counts: Array) -> Self:
        distinct, ids = np.unique(counts, return_inverse=True)
        return cls(keys, distinct, ids.astype(np.min_scalar_type(len(distinct))))

    @classmethod
    def empty(cls) -> Self:
        return cls.of(np.zeros(1, np.uint64), np.zeros(1, np.float32))

    def int8_fields(self) -> State:
        return {"keys": self.keys if self.keys.dtype == np.uint32 else _upper_halves(self.keys)}

    @cached_property
    def counts(self) -> Array:
        return self.distinct_counts[self.count_ids]

    @cached_property
    def _search_tables(self) -> tuple[Array, Array, Array, int]:
        """Lookup tables for `find`: sorted hashes, their rows, the start of each top-bits bucket, and the bit shift."""
        order = np.argsort(self.keys, kind="stable" if self.keys.itemsize < 8 else None)
        bits = len(self).bit_length() + 1
        shift = 8 * self.keys.itemsize - bits
        sizes = np.bincount((self.keys >> shift).astype(np.int64), minlength=1 << bits)
        ordered = np.append(self.keys[order], ~np.zeros(1, self.keys.dtype))
        return ordered, np.append(order, 0), starts_of(sizes).astype(np.int32), shift

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def reliability(self) -> Array:
        """The weight of each feature in the embedding: n / (n + 1) if it was seen n times."""
        return self.counts / (self.counts + 1)

    @cached_property
    def rarity(self) -> Array:
        """Each feature's inverse frequency, as in TF-IDF."""
        return np.log1p(self.counts.max() / np.maximum(self.counts, 1)) * (self.counts > 0)

    def extended(self, keys: Array, counts: Array, limit: int, min_count: int = 1) -> Self:
        """Return an index with up to `limit` more rows: the most frequent new keys seen at least `min_count` times."""
        keys, inverse = np.unique(self._truncate(keys), return_inverse=True)
        counts = np.bincount(inverse, counts).astype(np.float32)
        rows = self.find(keys)
        known = self.counts.copy()
        known[rows[rows > 0]] += counts[rows > 0]
        new = np.flatnonzero((rows == 0) & (counts >= min_count))
        new = new[np.argsort(-counts[new], kind="stable")[:limit]]
        return self.of(np.concatenate([self.keys, keys[new]]), np.concatenate([known, counts[new]]))

    def find(self, keys: Array) -> Array:
        """Return the weight table row of each feature hash in `keys`, or 0 for an unknown one."""
        keys, (ordered, rows, directory, shift) = self._truncate(keys), self._search_tables
        if len(keys) < 1000:
            places = ordered.searchsorted(keys)
        else:  # several times faster than a binary search, once there are enough keys to pay for the calls
            places = directory[(keys >> shift).astype(np.int64)].astype(np.int64)
            behind = np.flatnonzero(ordered[places] < keys)
            while len(behind):
                places[behind] += 1
                behind = behind[ordered[places[behind]] < keys[behind]]
        return rows[places] * (ordered[places] == keys)

    def _truncate(self, keys: Array) -> Array:
        return _upper_halves(keys) if keys.itemsize > self.keys.itemsize else keys


def _upper_halves(keys: Array) -> Array:
    return (keys >> 32).astype(np.uint32)
