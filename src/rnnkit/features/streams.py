"""Running text: passages that continue one another, and batches that are windows on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rnnkit.features.batch import Array, Batch, Rows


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


class Stream(Batch):
    """One running text, read through windows. Each row of a batch continues the same row of the batch before.

    That is truncated backpropagation through time (Williams and Peng 1990): the state passes from one window to the
    next, but the gradient does not. The inputs and each target are `Rows` with a value for each token.
    """

    inputs: Rows
    window: int

    @classmethod
    def of(cls, batch: Batch, window: int) -> "Stream":
        stream = cls(*batch)
        stream.window = window
        return stream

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
