"""Running text: passages that continue one another, and batches that are windows on them."""

from collections.abc import Iterable, Iterator

import numpy as np

from rnnkit.features.batch import Array, Batch, Rows


class Passage(str):
    """A stretch of running text. It continues the passage before it, and its end is no end symbol."""

    __slots__ = ()


def passages(text: str, size: int) -> Iterator[Passage]:
    """`text` in pieces of `size` to twice that many characters, cut after a line or else after a word."""
    start = 0
    while start < len(text):
        least, most = start + size, start + 2 * size
        end = text.find("\n", least, most) + 1 or text.find(" ", least, most) + 1 or most
        yield Passage(text[start:end])
        start = end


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

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> list[Array]:
        """The positions (rows, window) of each batch. The rows start evenly spaced round the text, at random."""
        size = len(self.inputs.values)
        window = min(self.window, size)
        rows = max(min(round(tokens / window), size // window), 1)
        starts = np.arange(rows) * size // rows + (0 if random is None else random.integers(size))
        positions = (starts[:, None] + np.arange(-(-size // (rows * window)) * window)) % size
        return np.split(positions, positions.shape[1] // window, axis=1)

    def take(self, items: Array) -> Batch:
        lengths, positions = np.full(len(items), items.shape[1]), items.ravel()
        targets = {name: Rows(rows.values[positions], lengths) for name, rows in self.targets.items()}
        return Batch(Rows(self.inputs.values[positions], lengths), targets)

    def parts(self, tokens: int) -> Iterable[Batch]:
        """The text from start to end, as a single row."""
        positions = np.arange(len(self.inputs.values))[None]
        return map(self.take, np.split(positions, range(tokens, positions.size, tokens), axis=1))
