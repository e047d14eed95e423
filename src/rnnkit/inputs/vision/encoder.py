"""Images and video, through one small convolutional network."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rnnkit.batch import Rows
from rnnkit.inputs.media import MediaFeatures
from rnnkit.inputs.vision.features import FRAMES_PER_STEP, ImagePreprocessor, VideoPreprocessor
from rnnkit.inputs.vision.pixels import Shape
from rnnkit.network.base import Encoded, MediaEncoder, chunks, step_places
from rnnkit.nn import Ragged
from rnnkit.nn.ragged import first_rows

_AT_ONCE = 512  # pictures, which bounds the memory of prediction
_EDGES = 16  # directions
_GAIN = 4.0  # normalisation undoes it, but large weights change slowly, so the edge detectors last
_WINDOW = 48  # pixels a side
_TEMPO = 0.15  # the most that the logarithm of a clip's speed changes
_SHORTEST = 0.4  # the least of a clip that training sees


class FrameEncoder(MediaEncoder):
    """Three strided convolutions, which give a vector for each cell of a coarse grid, marked with its position."""

    mean: Tensor
    deviation: Tensor
    frame_dtype = "uint8"

    def __init__(self, features: MediaFeatures, size: int, shape: Shape, stride: int) -> None:
        """`shape` is what the convolutions read. The first has this `stride`, and a cell is four times as wide."""
        super().__init__()
        self.output_size = size
        self.cells = math.ceil(shape.height // stride / 4) * math.ceil(shape.width // stride / 4)
        first = _layer(shape.channels, 24, 2 * stride + stride % 2, stride)
        self.layers = nn.Sequential(*first, *_layer(24, 48, 3, 2), *_layer(48, size, 3, 2))
        self.positions = nn.Parameter(torch.zeros(self.cells, size))
        self.register_buffer("mean", torch.as_tensor(features.mean), persistent=False)
        self.register_buffer("deviation", torch.as_tensor(features.deviation), persistent=False)

    def scaled(self, pictures: Tensor) -> Tensor:
        return pictures.float().sub_(self.mean).div_(self.deviation)

    def maps(self, views: Tensor) -> Tensor:
        """From (pictures, height, width, channels) to (pictures, cells, size)."""
        if self.training:
            views = _shifted(views)
        maps = self.layers(views.permute(0, 3, 1, 2)).float()
        return maps.permute(0, 2, 3, 1).flatten(1, 2) + self.positions


class ImageEncoder(FrameEncoder):
    """A step for each cell of an image, row by row.

    Most of the first filters start as edge detectors. From random ones, colours are learned at once and shapes
    sometimes never.
    """

    def __init__(self, preprocessor: ImagePreprocessor, features: MediaFeatures, size: int) -> None:
        super().__init__(features, size, preprocessor.shape, stride=4)
        self.frame_shape = preprocessor.shape
        convolutions = [layer.weight for layer in self.layers if isinstance(layer, nn.Conv2d)]
        with torch.no_grad():
            convolutions[0][:_EDGES] = _edge_filters(convolutions[0].shape[-1])[:, None]
            for weight in convolutions:
                weight *= _GAIN

    def forward(self, inputs: Rows) -> Encoded:
        pictures, lengths = torch.as_tensor(inputs.values), torch.as_tensor(inputs.lengths)
        maps = torch.cat([self.maps(self.scaled(part)) for part in chunks(pictures, _AT_ONCE)])
        return Encoded(Ragged(maps.flatten(0, 1), lengths * self.cells))


class VideoEncoder(FrameEncoder):
    """A step for every two frames. It reads a frame and the change to the next step's, in a window round that change.

    The window keeps a moving subject in the same place, which a small set of clips could not teach the convolutions
    to do without. A step is each feature's strongest cell, and where the window lay.
    """

    running_mean: Tensor
    running_variance: Tensor

    def __init__(self, preprocessor: VideoPreprocessor, features: MediaFeatures, size: int) -> None:
        height, width, channels = preprocessor.shape
        self.window = min(height, _WINDOW), min(width, _WINDOW)
        super().__init__(features, size, Shape(*self.window, 2 * channels), stride=3)
        self.frame_shape = preprocessor.shape
        self.where = nn.Linear(2, size)
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_variance", torch.ones(size))

    def forward(self, inputs: Rows) -> Encoded:
        frames, lengths = torch.as_tensor(inputs.values), torch.as_tensor(inputs.lengths)
        pairs, steps = _pairs(lengths, self.training)
        parts = [self._looks(frames[part[:, 0]], frames[part[:, 1]]) for part in chunks(pairs, _AT_ONCE)]
        seen, corners = map(torch.cat, zip(*parts, strict=True))
        # Most of a maximum is the same in every frame. Batch normalisation leaves the part that differs.
        learning = self.training and len(seen) > 1
        seen = functional.batch_norm(seen, self.running_mean, self.running_variance, training=learning)
        return Encoded(Ragged(seen + self.where(corners), steps))

    def _looks(self, firsts: Tensor, seconds: Tensor) -> tuple[Tensor, Tensor]:
        """The features (steps, size) of each window, and its corner as shares of the height and width."""
        change = (seconds.float() - firsts).square_()
        tops, lefts = _start(change.sum((2, 3)), self.window[0]), _start(change.sum((1, 3)), self.window[1])
        before, after = (self.scaled(_windows(frames, tops, lefts, self.window)) for frames in (firsts, seconds))
        corners = torch.stack([tops / firsts.shape[1], lefts / firsts.shape[2]], 1)
        return self.maps(torch.cat([before, after - before], 3)).amax(1), corners


def _start(change: Tensor, window: int) -> Tensor:
    """Where a window starts that is centred on the change (steps, pixels) along an axis. No change is the middle."""
    weights, side = change.double() + 1, change.shape[1]
    centres = (weights * torch.arange(side)).sum(1) / weights.sum(1)
    return (centres + (0.75 - window / 2)).clamp(0, side - window).long()


def _windows(frames: Tensor, tops: Tensor, lefts: Tensor, window: tuple[int, int]) -> Tensor:
    """Crops each frame (height, width, channels) to the window that has this top left corner."""
    count, height, _, channels = frames.shape
    rows = (torch.arange(count) * height + tops)[:, None] + torch.arange(window[0])
    strips = frames.flatten(0, 1).index_select(0, rows.flatten()).view(count, window[0], frames.shape[2] * channels)
    columns = lefts[:, None, None] * channels + torch.arange(window[1] * channels)
    return strips.gather(2, columns.expand(-1, window[0], -1)).unflatten(2, (window[1], channels))


def _layer(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2), nn.GroupNorm(1, outputs), nn.ReLU()]


def _edge_filters(side: int) -> Tensor:
    """(_EDGES, side, side): the slope of a Gaussian in each direction, of unit length."""
    angles, across = torch.arange(_EDGES)[:, None, None] * 2 * math.pi / _EDGES, torch.linspace(-1, 1, side)
    along = across * angles.cos() + across[:, None] * angles.sin()
    filters = along * torch.exp(-(along**2) / 0.18 - (across**2 + across[:, None] ** 2) / 2)
    return filters / filters.norm(dim=(1, 2), keepdim=True)


def _pairs(lengths: Tensor, vary: bool) -> tuple[Tensor, Tensor]:
    """The two frames of each step, and each clip's steps. `vary` takes a part of each clip, at another speed."""
    count = lengths.shape[0]
    stride, span, first = torch.full((count,), float(FRAMES_PER_STEP)), lengths.float(), torch.zeros(count)
    if vary:
        stride = stride * torch.empty(count).uniform_(-_TEMPO, _TEMPO).exp()
        span = span * torch.empty(count).uniform_(_SHORTEST, 1)
        first = (lengths - span) * torch.rand(count)
    steps = (span / stride).ceil().long()
    row_ids, ranks = step_places(steps)
    places = (first[row_ids] + ranks * stride[row_ids]).long()[:, None] + torch.tensor([0, FRAMES_PER_STEP])
    return places.minimum(lengths[row_ids, None] - 1) + first_rows(lengths)[row_ids, None], steps


def _shifted(views: Tensor) -> Tensor:
    """All moved by up to a sixteenth of their size. Nothing is mirrored, since left and right may matter."""
    down, across = (int(torch.randint(-(side // 16), side // 16 + 1, ())) for side in views.shape[1:3])
    return functional.pad(views, (0, 0, across, -across, down, -down))
