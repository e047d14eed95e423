"""The encoder of numeric time series."""

import torch
from torch import nn

from rnnkit.batch import Rows
from rnnkit.inputs.media import MediaFeatures
from rnnkit.inputs.series.features import SeriesPreprocessor
from rnnkit.network.base import Encoded, MediaEncoder, step_places
from rnnkit.nn import Linear, Ragged
from rnnkit.nn.ragged import first_rows

LAGS = (1, 2, 4, 8)
_MAX_DEVIATIONS = 20.0
"""Normalised values are clipped to this many standard deviations, which limits outliers such as error codes."""


class SeriesEncoder(MediaEncoder):
    """Causal series encoder: each time step projects a patch of `stride` frames and its differences at several lags.

    A missing value is replaced by its channel's mean. If the training data had any, each patch also gets the fraction
    of missing values per channel.
    """

    def __init__(self, preprocessor: SeriesPreprocessor, features: MediaFeatures, size: int) -> None:
        super().__init__()
        self.output_size, self.frame_shape = size, features.mean.shape
        self.stride = preprocessor.stride
        self.gaps = features.gaps
        self.project = Linear(preprocessor.channels * (self.stride + len(LAGS) + self.gaps), size)
        self.mean = nn.Buffer(torch.as_tensor(features.mean), persistent=False)
        self.deviation = nn.Buffer(torch.as_tensor(features.deviation), persistent=False)

    def forward(self, inputs: Rows) -> Encoded:
        frames, lengths = torch.as_tensor(inputs.values), torch.as_tensor(inputs.lengths)
        frames = ((frames - self.mean) / self.deviation).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        steps = (lengths + self.stride - 1) // self.stride
        row_ids, ranks = step_places(steps)
        places = (ranks[:, None] * self.stride + torch.arange(self.stride)).minimum(lengths[row_ids, None] - 1)
        patches = frames[places + first_rows(lengths)[row_ids, None]]  # (steps, stride, channels)
        missing, patches = patches.isnan(), patches.nan_to_num(0.0)
        levels = patches.mean(1)
        earlier = torch.arange(row_ids.shape[0])[:, None] - ranks[:, None].minimum(torch.tensor(LAGS))
        parts = [patches, levels[:, None] - levels[earlier]]
        if self.gaps:
            parts.append(missing.float().mean(1, keepdim=True))
        return Encoded(Ragged(self.project(torch.cat(parts, 1).flatten(1)).relu(), steps))
