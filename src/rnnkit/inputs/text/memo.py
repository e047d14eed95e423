"""Remembers the features of recent words, for callers that predict a sentence at a time."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from rnnkit.batch import Array, Rows

_FEW_WORDS = 100  # for more, computing is as quick as recalling
_CAPACITY = 50_000
_LONGEST_WORD = 40


class WordMemo:
    """Hashing a few words and finding their rows takes some sixty NumPy calls; recalling them takes a handful."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[bytes, ...]] = {}
        self._types: list[np.dtype[Any]] = []

    def values(self, words: list[str], compute: Callable[[list[str]], list[Rows]]) -> list[Array]:
        """The `values` of each of `compute(words)`, which have a row for each word that depends on it alone."""
        if not 0 < len(words) <= _FEW_WORDS or max(map(len, words)) > _LONGEST_WORD:
            return [rows.values for rows in compute(words)]
        if len(self._entries) > _CAPACITY:
            self._entries = {}  # not cleared in place: another thread may be reading it
        entries = self._entries
        if new := [word for word in words if word not in entries]:
            computed = compute(new)
            self._types = [rows.values.dtype for rows in computed]
            entries.update(zip(new, zip(*map(_bytes_of_each, computed), strict=True), strict=True))
        columns = zip(*map(entries.__getitem__, words), strict=True)
        return list(map(np.frombuffer, map(bytearray().join, columns), self._types, strict=True))


def _bytes_of_each(rows: Rows) -> list[bytes]:
    content, edges = rows.values.tobytes(), [0]
    for length in rows.lengths.tolist():
        edges.append(edges[-1] + length * rows.values.itemsize)
    return [content[start:end] for start, end in pairwise(edges)]
