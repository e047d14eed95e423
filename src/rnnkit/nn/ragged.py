"""`Ragged`, a batch of variable-length sequences that are concatenated instead of padded, and its validation."""

import reprlib
from collections.abc import Sequence
from operator import index
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rnnkit.errors import OptionError

Lengths = Tensor | Sequence[int] | np.ndarray


class Ragged(NamedTuple):
    """A batch of concatenated sequences, without padding: `data` is (tokens, features), `lengths` int64 (batch,)."""

    data: Tensor
    lengths: Tensor


def integers(values: Lengths, name: str) -> list[int]:
    listed = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    try:
        return [*map(index, listed)]
    except TypeError:
        raise OptionError(f"{name} must be one whole number for each sequence, not {reprlib.repr(listed)}") from None


def checked_lengths(batch: Ragged) -> list[int]:
    """Check that a batch's lengths add up to its tokens, and return them as a list that the caller cannot change."""
    lengths, tokens = integers(batch.lengths, "lengths"), batch.data.shape[0]
    if min(lengths, default=0) < 0 or sum(lengths) != tokens:
        found = f"{reprlib.repr(lengths)}, which add up to {sum(lengths)}"
        raise OptionError(f"expected lengths of 0 or more that add up to the {tokens} tokens, not {found}")
    return lengths


def first_rows(lengths: Tensor) -> Tensor:
    """Return the offset at which each sequence starts when sequences of these lengths are concatenated."""
    return lengths.cumsum(0) - lengths
