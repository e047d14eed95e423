"""A cache of per-word features, for callers that predict one sentence at a time."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rnnkit.batch import Array, Rows

_MAX_WORDS = 100  # per call; for more, computing is as fast as reading the cache
_CAPACITY = 50_000
_MAX_WORD_LENGTH = 40


class WordMemo:
    """A cache of each word's hashed feature lookups, which spares small batches about sixty NumPy calls."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[bytes, ...]] = {}
        self._dtypes: list[np.dtype[Any]] = []

    def values(self, words: list[str], compute: Callable[[list[str]], list[Rows]]) -> list[Array]:
        """Return the flat arrays of `compute(words)`, which gives a row per word, computing only uncached words."""
        if not 0 < len(words) <= _MAX_WORDS or max(map(len, words)) > _MAX_WORD_LENGTH:
            return [rows.values for rows in compute(words)]
        if len(self._entries) > _CAPACITY:
            self._entries = {}  # not cleared in place: another thread may be reading it
        entries = self._entries
        if new := [word for word in words if word not in entries]:
            computed = compute(new)
            self._dtypes = [rows.values.dtype for rows in computed]
            entries.update(zip(new, zip(*map(_bytes_of_each, computed), strict=True), strict=True))
        columns = zip(*map(entries.__getitem__, words), strict=True)
        return list(map(np.frombuffer, map(bytearray().join, columns), self._dtypes, strict=True))


def _bytes_of_each(rows: Rows) -> list[bytes]:
    content, size = rows.values.tobytes(), rows.values.itemsize
    return [content[start * size : end * size] for start, end in pairwise(accumulate(rows.lengths.tolist(), initial=0))]
