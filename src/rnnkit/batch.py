"""Ragged arrays (`Rows`), and `Batch`, which holds a network's inputs and targets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from rnnkit.symbolic import Symbolic

Array = np.ndarray[Any, np.dtype[Any]]


def starts_of(lengths: Array) -> Array:
    """The offset of each row when rows of these lengths are concatenated."""
    return np.add.accumulate(lengths) - lengths  # as cumsum, in half the time for a few rows


def lengths_of(rows: Sequence[Sequence[object]]) -> Array:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def concatenated_ranges(starts: Array, lengths: Array) -> Array:
    """Concatenate `arange(start, start + length)` for each start and length."""
    return (starts - starts_of(lengths)).repeat(lengths) + np.arange(lengths.sum())


def cut[T](values: list[T], lengths: Array) -> list[list[T]]:
    """Split concatenated values into a list for each row."""
    return [values[start:end] for start, end in pairwise(accumulate(lengths.tolist(), initial=0))]


class Rows:
    """A ragged array: rows of unequal length, concatenated along the first axis of `values`."""

    def __init__(self, values: Array, lengths: Array) -> None:
        self.values = values
        self.lengths = lengths

    @cached_property
    def starts(self) -> Array:
        return starts_of(self.lengths)

    @classmethod
    def singles(cls, values: Array) -> Self:
        """Make a row of length 1 from each value."""
        return cls(values, np.ones(len(values), np.int64))

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]], dtype: DTypeLike = np.int64) -> Self:
        return cls(np.fromiter(chain.from_iterable(rows), dtype), lengths_of(rows))

    def positions(self, rows: Array) -> Array:
        """Return the indices into `values` of all elements of the given rows."""
        return concatenated_ranges(self.starts[rows], self.lengths[rows])

    def take(self, rows: Array) -> Rows:
        return Rows(self.values[self.positions(rows)], self.lengths[rows])

    def sums(self) -> Array:
        """The sum of each row; 0 for an empty one."""
        if isinstance(self.lengths, Symbolic):
            return self.lengths.translate(Rows.sums, self)
        return np.add.reduceat(np.append(self.values, self.values.dtype.type(0)), self.starts) * (self.lengths > 0)

    def row_ids(self) -> Array:
        """The index of the row that each value belongs to."""
        if isinstance(self.lengths, Symbolic):
            return self.lengths.translate(Rows.row_ids, self)
        return np.arange(len(self.lengths)).repeat(self.lengths)

    def padded(self) -> Array:
        """The rows as (batch, time, ...), with zeros past each length. There is at least one time step."""
        mask = np.arange(max(self.lengths.max(), 1)) < self.lengths[:, None]
        result = np.zeros((*mask.shape, *self.values.shape[1:]), self.values.dtype)
        result[mask] = self.values
        return result

    @staticmethod
    def from_padded(padded: Array, lengths: Array) -> Rows:
        """Build a ragged array from a padded one (batch, time, ...), by dropping what lies past each length."""
        return Rows(padded[np.arange(padded.shape[1]) < lengths[:, None]], lengths)


class Inputs(Protocol):
    """The features of a batch of items, in the form that their encoder reads."""

    @property
    def lengths(self) -> Array:
        """The number of tokens or frames in each item."""

    def take(self, items: Array) -> Self: ...


@dataclass
class Batch:
    """The inputs and targets of some examples, from one to a whole data set. Each target has a row per example.

    Training calls `take` on each of the `groups`. A subclass may override both to train on slices of the examples.
    """

    inputs: Inputs
    targets: dict[str, Rows]

    continuous: ClassVar[bool] = False
    """Whether each row of a minibatch continues the same row of the previous one, so that the state carries over."""

    def take(self, items: Array) -> Batch:
        return Batch(self.inputs.take(items), {name: rows.take(items) for name, rows in self.targets.items()})

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> Sequence[Array]:
        """Group the item indices into minibatches of about `tokens` tokens or frames, shuffled if `random` is set.

        No item is cut. If the inputs have `sources`, an id for each item, the items of one source are adjacent.
        """
        lengths, sources = self.inputs.lengths, getattr(self.inputs, "sources", None)
        if random is None:
            order = np.arange(len(lengths))
        elif sources is None:
            order = random.permutation(len(lengths))
        else:
            order = np.argsort(random.permutation(sources.max() + 1)[sources], kind="stable")
        sizes = np.maximum(lengths[order], 1)
        count = max(round(sizes.sum() / tokens), 1)
        group = starts_of(sizes) * count // max(sizes.sum(), 1)
        return np.split(order, np.flatnonzero(np.diff(group)) + 1)

    def parts(self, tokens: int) -> Iterable[Batch]:
        """Split the items, in order, into batches of about `tokens` tokens or frames for prediction."""
        if len(self.inputs.lengths) == 1 or self.inputs.lengths.sum() <= tokens:
            return [self]
        return map(self.take, self.groups(tokens))
