"""A fixed-size vector for a whole sequence, from which each position can be approximately recovered."""

import math

import torch
from torch import Tensor, nn

from rnnkit.nn import Linear, Ragged

_PLAIN_SUM = 0.25  # this fraction of the vector has frequency 0, so it is a plain sum


class Summary(nn.Module):
    """Pools a sequence into one unit vector, by summing its vectors, each multiplied by a code for its position.

    The codes are cosines of many frequencies, so those of two positions are nearly orthogonal. Multiplying the sum by a
    code therefore recovers that time step's vector, with the others as noise (vector binding: Plate 1995). A decoder
    learns to use this much faster than it learns to unpack a final recurrent state.
    """

    frequencies: Tensor
    phases: Tensor

    def __init__(self, size: int, vector_size: int, width: int) -> None:
        super().__init__()
        self.write = Linear(size, vector_size)
        self.read = Linear(vector_size, width, bias=False)
        ordered = torch.linspace(-_PLAIN_SUM, 1 - _PLAIN_SUM, vector_size).clamp(min=0) / (1 - _PLAIN_SUM)
        phases = torch.where(ordered > 0, torch.rand(vector_size) * 2 * math.pi, math.pi / 4)
        self.register_buffer("frequencies", ordered * math.pi)
        self.register_buffer("phases", phases)

    def forward(self, steps: Ragged, positions: Tensor) -> Tensor:
        """Pool each sequence into one unit vector, as (items, vector size). An empty sequence gets zeros."""
        bound = self.write(steps.data) * self._codes(positions)
        row_ids, items = torch.repeat_interleave(steps.lengths), steps.lengths.shape[0]
        return nn.functional.normalize(bound.new_zeros(items, bound.shape[1]).index_add(0, row_ids, bound))

    def unbind(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """Read out of each summary vector an estimate of its sequence's element at `positions`, as (rows, width)."""
        return self.read(vectors * self._codes(positions, vectors.shape[1] ** 0.5))

    def _codes(self, positions: Tensor, scale: float = 1.0) -> Tensor:
        distinct, rows = positions.unique(return_inverse=True)
        return ((distinct[:, None] * self.frequencies + self.phases).cos() * (scale * 2**0.5)).index_select(0, rows)
