"""Batches for text that is too long to backpropagate through: running text, and very long items."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnkit.batch import Array, Batch, Rows, concatenated_ranges

LONGEST_ITEM = 1000
"""Training backpropagates through at most this many tokens of an item."""


class Passage(str):
    """A piece of running text. It continues the previous passage, and no end symbol is added to it."""

    __slots__ = ()


def passages(text: str, size: int, whole_lines: bool = False) -> Iterator[Passage]:
    """Split `text` into pieces of `size` to `2 * size` characters, at a line end if possible, or else at a space.

    With `whole_lines`, a piece has no maximum size, and grows until a line ends.
    """
    start = 0
    while start < len(text):
        earliest, latest = start + size, len(text) if whole_lines else start + 2 * size
        end = text.find("\n", earliest, latest) + 1 or text.find(" ", earliest, latest) + 1 or latest
        yield Passage(text[start:end])
        start = end


class LazyGroups(Sequence[Array]):
    """The minibatch indices of an epoch, each computed on demand, since together they may not fit in memory."""

    def __init__(self, count: int, group: Callable[[int], Array]) -> None:
        self._numbers = range(count)
        self._group = group

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: Any) -> Any:
        return self._group(self._numbers[number])


def at_positions(text: Batch, positions: Array, lengths: Array) -> Batch:
    """Gather the inputs and targets at these token positions, as rows of these lengths."""

    def select(rows: Any) -> Rows:
        return Rows(rows.values[positions].astype(np.int64, copy=False), lengths)

    return Batch(select(text.inputs), {name: select(rows) for name, rows in text.targets.items()})


class LongItems(Batch):
    """Items that training cuts into pieces, since its memory grows with their length. Scoring reads them whole."""

    inputs: Rows

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> Sequence[Array]:
        """For each minibatch, an array (pieces, 2) of the start and the length of its pieces."""
        bounds = zip(self.inputs.starts.tolist(), self.inputs.lengths.tolist(), strict=True)
        starts = np.array([at for start, size in bounds for at in range(start, start + size, LONGEST_ITEM)], np.int64)
        lengths = np.diff(starts, append=len(self.inputs.values))
        pieces = np.stack([starts, lengths], axis=1)
        return [pieces[group] for group in Batch(Rows(self.inputs.values, lengths), {}).groups(tokens, random)]

    def take(self, items: Array) -> Batch:
        """Take whole items by their indices, or pieces as `groups` gives them."""
        if items.ndim == 1:
            return super().take(items)
        starts, lengths = np.ascontiguousarray(items.T)
        return at_positions(self, concatenated_ranges(starts, lengths), lengths)

    def parts(self, tokens: int) -> Iterable[Batch]:
        return Batch(self.inputs, self.targets).parts(tokens)


@dataclass
class Stream(Batch):
    """One running text, read through windows. Each row of a batch continues the same row of the batch before.

    That is truncated backpropagation through time (Williams and Peng 1990): the state passes from one window to the
    next, but the gradient does not. The inputs and each target are `Rows` with a value for each token.
    """

    inputs: Rows
    window: int

    continuous = True

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> Sequence[Array]:
        """The token positions (rows, window) of each minibatch.

        The rows start evenly spaced from a random offset, and wrap around at the end of the text.
        """
        size = len(self.inputs.values)
        window = min(self.window, size)
        rows = max(min(round(tokens / window), size // window), 1)
        starts = np.arange(rows) * size // rows + (0 if random is None else random.integers(size))
        first = starts[:, None] + np.arange(window)
        return LazyGroups(-(-size // (rows * window)), lambda number: (first + number * window) % size)

    def take(self, items: Array) -> Batch:
        return at_positions(self, items.ravel(), np.full(len(items), items.shape[1]))

    def parts(self, tokens: int) -> Iterable[Batch]:
        """The text from start to end, as a single row."""
        positions = np.arange(len(self.inputs.values))[None]
        return map(self.take, np.split(positions, range(tokens, positions.size, tokens), axis=1))
