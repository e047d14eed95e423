"""Running text: passages that continue one another, and batches that are windows on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnkit.batch import Array, Batch, Rows, starts_of

LONGEST_ITEM = 1000
"""Training backpropagates through at most so many tokens of an item."""


class Passage(str):
    """A stretch of running text. It continues the passage before it, and its end is no end symbol."""

    __slots__ = ()


def passages(text: str, size: int, whole_lines: bool = False) -> Iterator[Passage]:
    """`text` in pieces of `size` to twice that many characters, cut after a line or else after a word.

    With `whole_lines`, a piece grows until a line ends.
    """
    start = 0
    while start < len(text):
        least, most = start + size, len(text) if whole_lines else start + 2 * size
        end = text.find("\n", least, most) + 1 or text.find(" ", least, most) + 1 or most
        yield Passage(text[start:end])
        start = end


class Groups(Sequence[Array]):
    """The groups of an epoch, each made when it is asked for: together they may be larger than memory."""

    def __init__(self, count: int, group: Callable[[int], Array]) -> None:
        self._numbers = range(count)
        self._group = group

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: Any) -> Any:
        return self._group(self._numbers[number])


def at_positions(text: Batch, positions: Array, lengths: Array) -> Batch:
    """The inputs and targets at some positions of a text, as rows of these lengths."""

    def taken(rows: Any) -> Rows:
        return Rows(rows.values[positions].astype(np.int64, copy=False), lengths)

    return Batch(taken(text.inputs), {name: taken(rows) for name, rows in text.targets.items()})


class LongItems(Batch):
    """Items that training cuts into pieces, since its memory grows with their length. Scoring reads them whole."""

    inputs: Rows

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> Sequence[Array]:
        """The start and the length of each piece of each batch."""
        bounds = zip(self.inputs.starts.tolist(), self.inputs.lengths.tolist(), strict=True)
        starts = np.fromiter(
            (at for start, size in bounds for at in range(start, start + size, LONGEST_ITEM)), np.int64
        )
        lengths = np.diff(starts, append=len(self.inputs.values))
        pieces = np.stack([starts, lengths], axis=1)
        return [pieces[group] for group in Batch(Rows(self.inputs.values, lengths), {}).groups(tokens, random)]

    def take(self, items: Array) -> Batch:
        """Whole items by their numbers, or a group of pieces."""
        if items.ndim == 1:
            return super().take(items)
        starts, lengths = np.ascontiguousarray(items.T)
        return at_positions(self, (starts - starts_of(lengths)).repeat(lengths) + np.arange(lengths.sum()), lengths)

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
        """The positions (rows, window) of each batch. The rows start evenly spaced round the text, at random."""
        size = len(self.inputs.values)
        window = min(self.window, size)
        rows = max(min(round(tokens / window), size // window), 1)
        starts = np.arange(rows) * size // rows + (0 if random is None else random.integers(size))
        first = starts[:, None] + np.arange(window)
        return Groups(-(-size // (rows * window)), lambda number: (first + number * window) % size)

    def take(self, items: Array) -> Batch:
        return at_positions(self, items.ravel(), np.full(len(items), items.shape[1]))

    def parts(self, tokens: int) -> Iterable[Batch]:
        """The text from start to end, as a single row."""
        positions = np.arange(len(self.inputs.values))[None]
        return map(self.take, np.split(positions, range(tokens, positions.size, tokens), axis=1))
