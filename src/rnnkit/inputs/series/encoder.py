"""The encoder of numeric time series."""

import torch
from torch import Tensor, nn

from rnnkit.batch import Rows
from rnnkit.inputs.media import MediaFeatures
from rnnkit.inputs.series.features import SeriesPreprocessor
from rnnkit.network.base import Encoded, MediaEncoder, step_places
from rnnkit.nn import Linear, Ragged
from rnnkit.nn.ragged import first_rows

LAGS = (1, 2, 4, 8)
_MAX_AGE = 256  # steps; older ones count as this old, since a long series is trained on in such pieces
_MAX_DEVIATIONS = 20.0
"""Normalised values are clipped to this many standard deviations, which limits outliers such as error codes."""


class SeriesEncoder(MediaEncoder):
    """Causal series encoder: each time step projects a patch of `stride` frames and its differences at several lags.

    A missing value is replaced by its channel's mean. If the training data had any, each patch also gets the fraction
    of missing values per channel. With `history`, the age of the series replaces the differences.
    """

    def __init__(self, preprocessor: SeriesPreprocessor, features: MediaFeatures, size: int) -> None:
        super().__init__()
        self.output_size, self.frame_shape = size, features.mean.shape
        self.stride = preprocessor.stride
        self.gaps = features.gaps
        self.history = preprocessor.history
        views = self.stride + self.gaps + len(LAGS) * (not self.history)
        self.project = Linear(preprocessor.channels * views + self.history, size)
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
        parts = [patches] if self.history else [patches, _differences(levels, ranks)]
        if self.gaps:
            parts.append(missing.float().mean(1, keepdim=True))
        flat = torch.cat(parts, 1).flatten(1)
        if self.history:
            flat = torch.cat([flat, (ranks[:, None].float().clamp(max=_MAX_AGE) / 32).log1p()], 1)
        return Encoded(Ragged(self.project(flat).relu(), steps))


def _differences(levels: Tensor, ranks: Tensor) -> Tensor:
    """The change of each channel over each of `LAGS`, as (steps, lags, channels)."""
    earlier = torch.arange(ranks.shape[0])[:, None] - ranks[:, None].minimum(torch.tensor(LAGS))
    return levels[:, None] - levels[earlier]
