"""Numeric series: a vector for each step, from its values and from how they have changed."""

import torch
from torch import Tensor

from rnnkit.features.batch import Rows
from rnnkit.features.frames import FrameFeatures
from rnnkit.features.series import Series
from rnnkit.networks.encoders.steps import step_places
from rnnkit.networks.parts import Encoded, Encoder
from rnnkit.nn import Linear, Ragged
from rnnkit.nn.ragged import first_rows

LAGS = (1, 2, 4, 8)
FARTHEST = 20.0
"""In standard deviations. A value beyond, such as a sensor's error code, counts as this far."""


class SeriesEncoder(Encoder):
    """A step is the framer's `stride` frames, and reads nothing later.

    A missing value counts as its channel's mean. If training had any, the step is also told which are missing.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, features: FrameFeatures, size: int) -> None:
        super().__init__()
        assert isinstance(features.framer, Series)
        self.output_size = size
        self.stride = features.framer.stride
        self.gaps = features.gaps
        self.project = Linear(features.framer.channels * (self.stride + len(LAGS) + self.gaps), size)
        self.register_buffer("mean", torch.as_tensor(features.mean), persistent=False)
        self.register_buffer("deviation", torch.as_tensor(features.deviation), persistent=False)

    def forward(self, inputs: Rows) -> Encoded:
        frames, lengths = torch.as_tensor(inputs.values), torch.as_tensor(inputs.lengths)
        frames = ((frames - self.mean) / self.deviation).clamp(-FARTHEST, FARTHEST)
        steps = (lengths + self.stride - 1) // self.stride
        owners, ranks = step_places(steps)
        places = (ranks[:, None] * self.stride + torch.arange(self.stride)).minimum(lengths[owners, None] - 1)
        patches = frames[places + first_rows(lengths)[owners, None]]  # (steps, stride, channels)
        missing, patches = patches.isnan(), patches.nan_to_num(0.0)
        levels = patches.mean(1)
        earlier = torch.arange(len(owners))[:, None] - ranks[:, None].minimum(torch.tensor(LAGS))
        parts = [patches, levels[:, None] - levels[earlier]]
        if self.gaps:
            parts.append(missing.float().mean(1, keepdim=True))
        return Encoded(Ragged(self.project(torch.cat(parts, 1).flatten(1)).relu(), steps))
