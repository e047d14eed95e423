"""A batch of sequences without padding."""

from typing import NamedTuple

from torch import Tensor


class Ragged(NamedTuple):
    """Sequences laid end to end: `data` is (tokens, features) and `lengths` is int64 (batch,)."""

    data: Tensor
    lengths: Tensor
