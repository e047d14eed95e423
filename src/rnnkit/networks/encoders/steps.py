"""Where the steps of a ragged batch stand."""

import torch
from torch import Tensor

from rnnkit.nn.ragged import first_rows


def step_places(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each step of items that lie end to end: its item, and its position in that item."""
    owners = torch.repeat_interleave(lengths)
    return owners, torch.arange(len(owners)) - first_rows(lengths)[owners]
