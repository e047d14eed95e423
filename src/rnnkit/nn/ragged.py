"""A batch of sequences without padding."""

import reprlib
from collections.abc import Sequence
from operator import index
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rnnkit.errors import OptionError

Lengths = Tensor | Sequence[int] | np.ndarray


class Ragged(NamedTuple):
    """Sequences laid end to end: `data` is (tokens, features) and `lengths` is int64 (batch,)."""

    data: Tensor
    lengths: Tensor


def integers(values: Lengths, name: str) -> list[int]:
    listed = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    try:
        return [*map(index, listed)]
    except TypeError:
        raise OptionError(f"{name} must be one whole number for each sequence, not {reprlib.repr(listed)}") from None


def checked_lengths(batch: Ragged) -> list[int]:
    """The lengths, once they are known to describe the data. Kernels get these: the caller's tensor may change."""
    lengths, tokens = integers(batch.lengths, "lengths"), batch.data.shape[0]
    if min(lengths, default=0) < 0 or sum(lengths) != tokens:
        found = f"{reprlib.repr(lengths)}, which add up to {sum(lengths)}"
        raise OptionError(f"expected lengths of 0 or more that add up to the {tokens} tokens, not {found}")
    return lengths


def first_rows(lengths: Tensor) -> Tensor:
    """Where each sequence starts when sequences of these lengths are laid end to end."""
    return lengths.cumsum(0) - lengths
