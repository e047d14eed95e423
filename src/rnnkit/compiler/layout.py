"""Index tables that locate each time step of each sequence among the rows of a batch's tensor.

Step t of a sequence is row `times[t] + starts[sequence]`. That covers padded tensors either way round, a
PackedSequence and sequences laid end to end, so no input is ever sorted, packed or copied.

Layouts are built from lists. The kernels leave the caches cold, and a dozen NumPy calls then cost several times more.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Size = tuple[int, int, int]  # sequences, positions, and the steps of the longest


class Layout:
    """An index table that maps (sequence, time step) to a row of a batch's tensor. Its creator checks the bounds."""

    padding: tuple[int, list[int], bool]  # the arguments of `padded`, if that made this layout

    def __init__(
        self, order: Sequence[int], lengths: Sequence[int], starts: Iterable[int], times: Iterable[int], rows: int = 0
    ) -> None:
        """Build the table. `order` lists the sequences, longest first; `lengths` and `starts` are in that order."""
        self.size: Size = len(order), sum(lengths), lengths[0] if lengths else 0
        self.batch, self.total, self.longest = self.size
        self.padded = self.total < rows
        self.table = array("q", [*order, *lengths, *starts, *times])
        self.address = self.table.buffer_info()[0]

    def slots(self, transposed_input: bool = False, transposed_output: bool = False) -> tuple[int, int, int, int]:
        """Return what kernels need of a batch: its input's and output's index table addresses, size and token count.

        A padded batch is transposed if its time and batch axes lie in memory in the other order.
        """
        source = self._transposed() if transposed_input else self
        result = self._transposed() if transposed_output else self
        return source.address, result.address, self.batch, self.total

    def _transposed(self) -> Layout:
        # Not a cached_property: a second thread would replace, and so free, a table whose address is in use.
        steps, lengths, batch_first = self.padding
        return vars(self).get("_twin") or vars(self).setdefault("_twin", padded(steps, lengths, not batch_first))

    def _columns(self) -> list[Integers]:
        return np.split(np.array(self.table, np.int64), self.batch * np.arange(1, 4))

    @property
    def order(self) -> Integers:
        return self._columns()[0]

    @property
    def lengths(self) -> list[int]:
        """The lengths of the sequences, longest first."""
        return self._columns()[1].tolist()

    def span(self, first: int, stop: int) -> Layout:
        """Return the layout of the time steps from `first` to `stop` alone, in the same tensor."""
        order, lengths, starts, times = self._columns()
        lengths = (lengths - first).clip(0, stop - first)
        span = Layout(order.tolist(), lengths.tolist(), starts.tolist(), times[first:stop].tolist())
        span.padded = True  # the other steps' rows are not written
        return span

    def steps(self) -> list[Integers]:
        """List, for each time step, the tensor rows of the sequences that have not ended, longest sequence first."""
        _, lengths, starts, times = self._columns()
        active = np.searchsorted(-lengths, -np.arange(self.longest))
        return [time + starts[:count] for time, count in zip(times, active, strict=False)]

    def neighbours(self) -> tuple[Integers, Integers]:
        """Return the tensor rows of all pairs of consecutive tokens in a sequence, as (earlier rows, later rows)."""
        _, lengths, starts, times = self._columns()
        lengths = (lengths - 1).clip(0)
        time = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        return times[time] + starts.repeat(lengths), times[time + 1] + starts.repeat(lengths)


def _longest_first(lengths: list[int]) -> tuple[list[int], list[int]]:
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), sorted(lengths, reverse=True)


def padded(steps: int, lengths: list[int], batch_first: bool) -> Layout:
    (order, descending), batch = _longest_first(lengths), len(lengths)
    if batch_first:
        layout = Layout(order, descending, [steps * row for row in order], range(steps), steps * batch)
    else:
        layout = Layout(order, descending, order, range(0, steps * batch, batch or 1), steps * batch)
    layout.padding = steps, lengths, batch_first
    return layout


@lru_cache(maxsize=32)
def rectangular(steps: int, batch: int, batch_first: bool) -> Layout:
    return padded(steps, [steps] * batch, batch_first)


def end_to_end(lengths: list[int]) -> Layout:
    """Build the index table for sequences of these lengths that are concatenated without padding, as in `Ragged`."""
    starts, (order, lengths) = [*accumulate(lengths, initial=0)], _longest_first(lengths)
    return Layout(order, lengths, map(starts.__getitem__, order), range(lengths[0] if lengths else 0))


def packed(batch_sizes: list[int], order: Sequence[int]) -> Layout:
    """Build the table that locates each sequence's time steps in a PyTorch PackedSequence."""
    rising, ranks = batch_sizes[::-1], range(len(order))
    lengths = [len(rising) - bisect_left(rising, rank + 1) for rank in ranks]
    return Layout(order, lengths, ranks, accumulate(batch_sizes, initial=0))
