"""One vector for a whole input, from which each position can be read again."""

import math

import torch
from torch import Tensor, nn

from rnnkit.nn import Linear, Ragged

_UNORDERED = 0.25  # the share of the vector that ignores position


class Summary(nn.Module):
    """The sum of the steps' vectors, each multiplied elementwise by a code for its position, at unit length.

    Codes are cosines of many frequencies, so those of two positions are nearly orthogonal. Multiplying the sum by a
    code therefore brings back that step's vector, with the others as noise (vector binding: Plate 1995). A decoder
    learns to use that far sooner than it learns to unpack a last state.
    """

    frequencies: Tensor
    phases: Tensor

    def __init__(self, size: int, vector_size: int, width: int) -> None:
        super().__init__()
        self.write = Linear(size, vector_size)
        self.read = Linear(vector_size, width, bias=False)
        ordered = torch.linspace(-_UNORDERED, 1 - _UNORDERED, vector_size).clamp(min=0) / (1 - _UNORDERED)
        phases = torch.where(ordered > 0, torch.rand(vector_size) * 2 * math.pi, math.pi / 4)
        self.register_buffer("frequencies", ordered * math.pi)
        self.register_buffer("phases", phases)

    def forward(self, steps: Ragged, places: Tensor) -> Tensor:
        """(items, vector size). `places` has each step's position; 0 is the vector of an item with no steps."""
        bound = self.write(steps.data) * self._codes(places)
        row_ids = torch.repeat_interleave(steps.lengths)
        return nn.functional.normalize(
            bound.new_zeros(steps.lengths.shape[0], bound.shape[1]).index_add(0, row_ids, bound)
        )

    def unbind(self, vectors: Tensor, places: Tensor) -> Tensor:
        """What each vector holds about the position beside it, as (rows, width)."""
        return self.read(vectors * self._codes(places, vectors.shape[1] ** 0.5))

    def _codes(self, places: Tensor, scale: float = 1.0) -> Tensor:
        distinct, rows = places.unique(return_inverse=True)
        return ((distinct[:, None] * self.frequencies + self.phases).cos() * (scale * 2**0.5)).index_select(0, rows)
