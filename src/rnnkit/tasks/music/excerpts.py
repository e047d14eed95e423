"""Training batches of music: random excerpts, randomly transposed."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rnnkit.batch import Array, Batch, Rows, starts_of
from rnnkit.tasks.music.events import NONE, PITCH, PITCH_COLUMNS
from rnnkit.tasks.music.features import NoteFeatures


@dataclass
class Excerpts(Batch):
    """Holds the rows of whole pieces as `inputs`. Each epoch cuts them at new offsets, and transposes each excerpt.

    A batch thus has many sequences from many pieces, however long those are. Scoring always reads whole pieces.
    """

    inputs: Rows
    features: NoteFeatures
    window: int
    transpose: int

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> list[Array]:
        """The start, length and shift in semitones of each excerpt of each batch. Every event is in one excerpt."""
        random = random or np.random.default_rng(0)
        rows, size = self.inputs, len(self.inputs.values)
        window = min(self.window, tokens, size)
        starts = np.union1d(rows.starts, np.arange(random.integers(window), size, window))
        pitches, row_ids = rows.values[:, PITCH], rows.starts.searchsorted(starts, "right") - 1
        down = np.minimum(np.minimum.reduceat(pitches, rows.starts), self.transpose)
        up = np.minimum(NONE - 1 - np.maximum.reduceat(pitches % NONE, rows.starts), self.transpose)
        shifts = random.integers(-down[row_ids], up[row_ids], endpoint=True)
        excerpts = random.permutation(np.stack([starts, np.diff(starts, append=size), shifts], axis=1))
        return np.array_split(excerpts, max(size // tokens, 1))

    def take(self, items: Array) -> Batch:
        starts, lengths, shifts = items.T
        values = self.inputs.values[(starts - starts_of(lengths)).repeat(lengths) + np.arange(lengths.sum())]
        pitches, shifts = values[:, PITCH_COLUMNS], shifts.repeat(lengths)
        values[:, PITCH_COLUMNS] = pitches + shifts[:, None] * (pitches != NONE)
        return self.features.batch(Rows(values, np.ascontiguousarray(lengths)), shifts)

    def parts(self, tokens: int) -> Iterable[Batch]:
        return (self.features.batch(self.inputs.take(items)) for items in super().groups(tokens))
