"""A batch of sequences without padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from rnnkit.errors import OptionError


class Ragged(NamedTuple):
    """Sequences laid end to end: `data` is (tokens, features) and `lengths` is int64 (batch,)."""

    data: Tensor
    lengths: Tensor


def checked_lengths(batch: Ragged) -> list[int]:
    """The lengths, once they are known to describe the data."""
    data, lengths = batch
    sizes: list[int] = lengths.tolist()
    vector = lengths.ndim == 1 and lengths.dtype is torch.int64
    if not vector or min(sizes, default=0) < 0 or sum(sizes) != data.shape[0]:
        raise OptionError(f"expected int64 lengths of 0 or more that add up to the {data.shape[0]} tokens")
    return sizes
