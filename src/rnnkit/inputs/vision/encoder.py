"""Image and video encoders, which share a small convolutional network."""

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

_CHUNK_SIZE = 512  # pictures, which bounds the memory of prediction
_EDGES = 16  # edge detectors in the first layer, one per direction
_GAIN = 4.0  # initial weight scale: normalisation cancels it, but large weights keep the edge detectors for longer
_MAX_LOG_SPEED = 0.15  # maximum change in a clip's log speed
_MIN_CROP = 0.4  # minimum fraction of a clip that a random temporal crop keeps


class FrameEncoder(MediaEncoder):
    """Three strided convolutions that give a vector for each cell of a coarse grid, plus a position embedding."""

    frame_dtype = "uint8"

    def __init__(self, features: MediaFeatures, size: int, shape: Shape, stride: int) -> None:
        """Build the convolutions for images of `shape`. The first has this `stride`, and the other two have 2."""
        super().__init__()
        self.output_size = size
        self.cells = math.ceil(shape.height // stride / 4) * math.ceil(shape.width // stride / 4)
        first = _layer(shape.channels, 24, 2 * stride + stride % 2, stride)
        self.layers = nn.Sequential(*first, *_layer(24, 48, 3, 2), *_layer(48, size, 3, 2))
        self.positions = nn.Parameter(torch.zeros(self.cells, size))
        self.mean = nn.Buffer(torch.as_tensor(features.mean), persistent=False)
        self.deviation = nn.Buffer(torch.as_tensor(features.deviation), persistent=False)

    def scaled(self, pictures: Tensor) -> Tensor:
        return pictures.float().sub_(self.mean).div_(self.deviation)

    def maps(self, views: Tensor) -> Tensor:
        """Compute feature maps (pictures, cells, size) from normalised (pictures, height, width, channels)."""
        if self.training:
            views = _random_shift(views)
        maps = self.layers(views.permute(0, 3, 1, 2)).float()
        return maps.permute(0, 2, 3, 1).flatten(1, 2) + self.positions


class ImageEncoder(FrameEncoder):
    """Encodes an image as one time step per grid cell, row by row.

    Most first-layer filters are initialised as edge detectors. From random filters, the network learns colours at once
    and may never learn shapes.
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
        maps = torch.cat([self.maps(self.scaled(part)) for part in chunks(pictures, _CHUNK_SIZE)])
        return Encoded(Ragged(maps.flatten(0, 1), lengths * self.cells))


class VideoEncoder(FrameEncoder):
    """Encodes video as one time step per two frames, from a frame and its difference to the next step's frame.

    Both are cropped to a window centred on the motion. This keeps a moving subject in place, since a small data set
    cannot teach translation invariance. The output is the max-pooled features plus an embedding of the crop position.
    """

    def __init__(self, preprocessor: VideoPreprocessor, features: MediaFeatures, size: int) -> None:
        height, width, channels = preprocessor.shape
        self.window = min(height, preprocessor.crop or height), min(width, preprocessor.crop or width)
        super().__init__(features, size, Shape(*self.window, 2 * channels), stride=3)
        self.frame_shape = preprocessor.shape
        self.where = nn.Linear(2, size)
        self.running_mean = nn.Buffer(torch.zeros(size))
        self.running_variance = nn.Buffer(torch.ones(size))

    def forward(self, inputs: Rows) -> Encoded:
        frames, lengths = torch.as_tensor(inputs.values), torch.as_tensor(inputs.lengths)
        pairs, steps = _frame_pairs(lengths, self.training)
        parts = [self._crop_features(frames[part[:, 0]], frames[part[:, 1]]) for part in chunks(pairs, _CHUNK_SIZE)]
        pooled, corners = map(torch.cat, zip(*parts, strict=True))
        # Max-pooled features are nearly the same in every frame. Batch normalisation keeps the part that differs.
        learning = self.training and len(pooled) > 1
        pooled = functional.batch_norm(pooled, self.running_mean, self.running_variance, training=learning)
        return Encoded(Ragged(pooled + self.where(corners), steps))

    def _crop_features(self, firsts: Tensor, seconds: Tensor) -> tuple[Tensor, Tensor]:
        """Crop frame pairs around their motion, and return pooled CNN features and each crop's relative position."""
        change = (seconds.float() - firsts).square_()
        tops = _window_start(change.sum((2, 3)), self.window[0])
        lefts = _window_start(change.sum((1, 3)), self.window[1])
        before, after = (self.scaled(_crop(frames, tops, lefts, self.window)) for frames in (firsts, seconds))
        corners = torch.stack([tops / firsts.shape[1], lefts / firsts.shape[2]], 1)
        return self.maps(torch.cat([before, after - before], 3)).amax(1), corners


def _window_start(change: Tensor, window: int) -> Tensor:
    """Return where a crop of size `window` starts on one axis, to centre it on the motion energy in `change`."""
    weights, side = change.double() + 1, change.shape[1]
    centres = (weights * torch.arange(side)).sum(1) / weights.sum(1)
    return (centres + (0.75 - window / 2)).clamp(0, side - window).long()


def _crop(frames: Tensor, tops: Tensor, lefts: Tensor, window: tuple[int, int]) -> Tensor:
    """Crops each frame (height, width, channels) to the window that has this top left corner."""
    count, height, _, channels = frames.shape
    rows = (torch.arange(count) * height + tops)[:, None] + torch.arange(window[0])
    strips = frames.flatten(0, 1).index_select(0, rows.flatten()).view(count, window[0], frames.shape[2] * channels)
    columns = lefts[:, None, None] * channels + torch.arange(window[1] * channels)
    return strips.gather(2, columns.expand(-1, window[0], -1)).unflatten(2, (window[1], channels))


def _layer(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2), nn.GroupNorm(1, outputs), nn.ReLU()]


def _edge_filters(side: int) -> Tensor:
    """Return (_EDGES, side, side) derivative-of-Gaussian filters of unit norm, one per direction."""
    angles, across = torch.arange(_EDGES)[:, None, None] * 2 * math.pi / _EDGES, torch.linspace(-1, 1, side)
    along = across * angles.cos() + across[:, None] * angles.sin()
    filters = along * torch.exp(-(along**2) / 0.18 - (across**2 + across[:, None] ** 2) / 2)
    return filters / filters.norm(dim=(1, 2), keepdim=True)


def _frame_pairs(lengths: Tensor, augment: bool) -> tuple[Tensor, Tensor]:
    """Pick the two video frames of each time step, and count each clip's steps. `augment` varies span and speed."""
    count = lengths.shape[0]
    stride, span, first = torch.full((count,), float(FRAMES_PER_STEP)), lengths.float(), torch.zeros(count)
    if augment:
        stride = stride * torch.empty(count).uniform_(-_MAX_LOG_SPEED, _MAX_LOG_SPEED).exp()
        span = span * torch.empty(count).uniform_(_MIN_CROP, 1)
        first = (lengths - span) * torch.rand(count)
    steps = (span / stride).ceil().long()
    row_ids, ranks = step_places(steps)
    places = (first[row_ids] + ranks * stride[row_ids]).long()[:, None] + torch.tensor([0, FRAMES_PER_STEP])
    return places.minimum(lengths[row_ids, None] - 1) + first_rows(lengths)[row_ids, None], steps


def _random_shift(views: Tensor) -> Tensor:
    """Shift the batch randomly by up to 1/16 of its size. Nothing is mirrored, since left and right may matter."""
    down, across = (int(torch.randint(-(side // 16), side // 16 + 1, ())) for side in views.shape[1:3])
    return functional.pad(views, (0, 0, across, -across, down, -down))
