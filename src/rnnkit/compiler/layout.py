"""Where the sequences of a batch lie among the rows of the caller's array.

Step t of a sequence is row `times[t] + starts[sequence]`. That covers padded tensors either way round, a
PackedSequence and sequences laid end to end, so no input is ever sorted, packed or copied.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Size = tuple[int, int, int]  # sequences, positions, and the steps of the longest


class Layout:
    """Whoever builds one has checked that every position lies within the array's `rows` rows."""

    def __init__(self, order: Integers, lengths: Integers, starts: Integers, times: Integers, rows: int) -> None:
        """`order` lists the sequences, longest first; `lengths` and `starts` are in that order."""
        self.batch = len(order)
        self.total = int(lengths.sum())
        self.longest = int(lengths[0]) if self.batch else 0
        self.size: Size = self.batch, self.total, self.longest
        self.padded = self.total < rows
        self.table = np.concatenate([order, lengths, starts, times], dtype=np.int64)
        self.address: int = self.table.__array_interface__["data"][0]

    @property
    def order(self) -> Integers:
        return self.table[: self.batch]

    def _columns(self) -> list[Integers]:
        return np.split(self.table, self.batch * np.arange(1, 4))

    def steps(self) -> list[Integers]:
        """The rows of each step, in `order`."""
        _, lengths, starts, times = self._columns()
        active = np.searchsorted(-lengths, -np.arange(self.longest))
        return [time + starts[:count] for time, count in zip(times, active, strict=False)]

    def neighbours(self) -> tuple[Integers, Integers]:
        """The rows of all positions but the last of each sequence, and the rows of the positions after them."""
        _, lengths, starts, times = self._columns()
        lengths = (lengths - 1).clip(0)
        time = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        return times[time] + starts.repeat(lengths), times[time + 1] + starts.repeat(lengths)


def _longest_first(lengths: Integers) -> Integers:
    return (-lengths).argsort(kind="stable")


def padded(steps: int, lengths: Integers, batch_first: bool) -> Layout:
    order, batch = _longest_first(lengths), len(lengths)
    starts, times = (order * steps, np.arange(steps)) if batch_first else (order, np.arange(steps) * batch)
    return Layout(order, lengths[order], starts, times, steps * batch)


@lru_cache(maxsize=32)
def rectangular(steps: int, batch: int, batch_first: bool) -> Layout:
    return padded(steps, np.full(batch, steps), batch_first)


def end_to_end(lengths: Integers) -> Layout:
    order, ends = _longest_first(lengths), lengths.cumsum()
    lengths = lengths[order]
    return Layout(order, lengths, ends[order] - lengths, np.arange(lengths[0] if len(lengths) else 0), 0)


def packed(batch_sizes: Integers, order: Integers | None) -> Layout:
    ranks = np.arange(batch_sizes[0])
    lengths = np.searchsorted(-batch_sizes, -ranks)
    return Layout(ranks if order is None else order, lengths, ranks, batch_sizes.cumsum() - batch_sizes, 0)
