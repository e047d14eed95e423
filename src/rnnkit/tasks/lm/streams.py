"""Batches for text that is too long to backpropagate through: running text, and very long items."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnkit.batch import Array, Batch, Rows, concatenated_ranges

LONGEST_ITEM = 1000
"""Training backpropagates through at most this many tokens of an item."""


class Passage(str):
    """A chunk of one long running text. It continues the previous chunk, so no end symbol is added to it."""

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
    """A data set whose long texts are cut into chunks for training, to bound memory. Evaluation reads them whole."""

    inputs: Rows

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> Sequence[Array]:
        """Cut the texts into chunks, and group those into minibatches: arrays with a (start, length) row per chunk."""
        bounds = zip(self.inputs.starts.tolist(), self.inputs.lengths.tolist(), strict=True)
        starts = np.array([at for start, size in bounds for at in range(start, start + size, LONGEST_ITEM)], np.int64)
        lengths = np.diff(starts, append=len(self.inputs.values))
        pieces = np.stack([starts, lengths], axis=1)
        return [pieces[group] for group in Batch(Rows(self.inputs.values, lengths), {}).groups(tokens, random)]

    def take(self, items: Array) -> Batch:
        """Build a minibatch of whole texts from their indices, or of chunks from (start, length) rows."""
        if items.ndim == 1:
            return super().take(items)
        starts, lengths = np.ascontiguousarray(items.T)
        return at_positions(self, concatenated_ranges(starts, lengths), lengths)

    def parts(self, tokens: int) -> Iterable[Batch]:
        return Batch(self.inputs, self.targets).parts(tokens)


@dataclass
class Stream(Batch):
    """One long text as training data, in windows. Each row of a minibatch continues that row of the one before.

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
        """Split the text, in order, into single-row batches of `tokens` tokens for evaluation."""
        positions = np.arange(len(self.inputs.values))[None]
        return map(self.take, np.split(positions, range(tokens, positions.size, tokens), axis=1))
