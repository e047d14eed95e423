"""The audio encoders, which map log-mel frames to one vector per 40 ms."""

import math

import torch
from torch import Tensor, nn

from rnnkit.batch import Rows
from rnnkit.inputs.audio import augmentation
from rnnkit.inputs.audio.features import BANDS, FRAMES_PER_STEP, LOOKAHEAD_STEPS, SILENCE, AudioPreprocessor
from rnnkit.inputs.media import MediaFeatures
from rnnkit.network.base import Encoded, MediaEncoder, NamedState, step_places
from rnnkit.nn import Linear, Ragged, dropout
from rnnkit.nn.ragged import first_rows
from rnnkit.symbolic import Symbolic

_STEP_VALUES = FRAMES_PER_STEP * BANDS
_CHANNELS = 32
_BLOCKS = LOOKAHEAD_STEPS - 1  # each looks one step further ahead than the convolutions over frames do
_CONTEXT_STEPS = 2 * LOOKAHEAD_STEPS + 1  # a vector comes from this many steps around its own
_BLOCK_DROPOUT = 0.1
_PRIOR_STEPS = 8  # in a recording's mean spectrum, that of the training data counts as this many steps
_LOUDNESS_EXPONENT = 1 / 3  # a step counts in that mean by this power of its energy, so pauses count for little
_LOWEST = -4.0  # normalised values are cut off here, so that digital silence is no outlier
_SIZE_MULTIPLE = 32  # PyTorch sets a convolution up anew for each size of input
_STEPS_AT_ONCE = 2048


class AudioEncoder(MediaEncoder):
    """What the audio encoders share: frames in time steps of four, augmented in training, and scaled."""

    def __init__(self, preprocessor: AudioPreprocessor, features: MediaFeatures, size: int) -> None:
        super().__init__()
        self.output_size, self.frame_shape, self._preprocessor = size, [BANDS], preprocessor
        self.mean = nn.Buffer(torch.as_tensor(features.mean), persistent=False)
        # The clamp stops a band that was almost silent in training from being amplified in prediction.
        self.deviation = nn.Buffer(torch.as_tensor(features.deviation).clamp(min=1), persistent=False)

    def forward(self, inputs: Rows) -> Encoded:
        return self.step(inputs, None)[0]

    def _time_steps(self, inputs: Rows) -> tuple[Tensor, Tensor]:
        """Group frames as (steps, 4, bands), and count each recording's steps. Silence fills up its last one."""
        frames, lengths = torch.as_tensor(inputs.values).reshape(-1, BANDS), torch.as_tensor(inputs.lengths)
        if self.training:
            frames, steps = augmentation.stretch(frames, lengths)
            return augmentation.distort(frames, torch.repeat_interleave(steps), len(steps), self._preprocessor), steps
        steps = (lengths + FRAMES_PER_STEP - 1) // FRAMES_PER_STEP
        row_ids, places = step_places(steps * FRAMES_PER_STEP)
        sources = torch.where(places < lengths[row_ids], places + first_rows(lengths)[row_ids], frames.shape[0])
        chosen = torch.cat([frames, torch.full((1, BANDS), SILENCE)]).index_select(0, sources)
        return chosen.view(-1, FRAMES_PER_STEP, BANDS), steps

    def _normalise(self, frames: Tensor) -> Tensor:
        return (frames - self.mean) / self.deviation

    def _masked(self, frames: Tensor, steps: Tensor) -> Tensor:
        return augmentation.mask(frames, torch.repeat_interleave(steps), len(steps)) if self.training else frames


class ProjectionEncoder(AudioEncoder):
    """A time step's vector is a projection of its four frames and the four before them.

    Silence precedes a recording. The state is the last step's frames minus `SILENCE`, so that it starts as zeros.
    """

    def __init__(self, preprocessor: AudioPreprocessor, features: MediaFeatures, size: int) -> None:
        super().__init__(preprocessor, features, size)
        self.state_sizes = {"state_frames": _STEP_VALUES}
        self.project = Linear(2 * _STEP_VALUES, size)
        self.norm = nn.LayerNorm(size)

    def step(self, inputs: Rows, state: NamedState | None) -> tuple[Encoded, NamedState]:
        """Encode the next chunk of a stream. Every chunk but the last must have a multiple of four frames."""
        frames, steps = self._time_steps(inputs)
        count = steps.shape[0]
        last = state["state_frames"] if state else torch.zeros(count, _STEP_VALUES)
        normalised = self._masked(self._normalise(frames), steps)
        before = normalised.roll(1, 0)
        earlier = last[steps > 0].unflatten(1, (FRAMES_PER_STEP, BANDS)) + SILENCE
        before[first_rows(steps)[steps > 0]] = self._normalise(earlier)
        vectors = torch.relu(self.norm(self.project(torch.cat([before, normalised], 1).flatten(1))))
        newest = torch.where(steps > 0, count + steps.cumsum(0) - 1, torch.arange(count))
        return Encoded(Ragged(vectors, steps)), {"state_frames": torch.cat([last, frames.flatten(1) - SILENCE])[newest]}


class ConvolutionalEncoder(AudioEncoder):
    """Convolutions over time and frequency, whose shared weights suit voices of any pitch, and then over time alone.

    The first filters are fixed cosines that whiten a patch of frames. That and batch normalisation
    speed learning up. The recordings of a batch are joined into one image, with zeros between them.

    In a stream, a vector comes `LOOKAHEAD_STEPS` after the step that it describes. The state holds the latest steps,
    and the sums that give the mean spectrum so far.
    """

    def __init__(self, preprocessor: AudioPreprocessor, features: MediaFeatures, size: int) -> None:
        super().__init__(preprocessor, features, size)
        self._gap = _CONTEXT_STEPS - LOOKAHEAD_STEPS + preprocessor.delay  # steps before each recording in the image
        self.state_sizes = {"state_frames": self._gap * _STEP_VALUES, "state_sums": BANDS + 2}
        self.cosines = nn.Buffer(_whitening_filters(), persistent=False)
        self.convolution = nn.Conv2d(2 * len(self.cosines), _CHANNELS, (5, 3), stride=2, padding=(0, 1))
        self.running_mean = nn.Buffer(torch.zeros(_CHANNELS * BANDS // 4))
        self.running_variance = nn.Buffer(torch.ones(_CHANNELS * BANDS // 4))
        self.project = Linear(_CHANNELS * BANDS // 4, size)
        self.norm = nn.LayerNorm(size)
        self.blocks = nn.Sequential(*(_ResidualBlock(size) for _ in range(_BLOCKS)))

    def step(self, inputs: Rows, state: NamedState | None) -> tuple[Encoded, NamedState]:
        """Encode the next chunk of a stream. Every chunk but the last must have a multiple of four frames."""
        frames, steps = self._time_steps(inputs)
        count, (row_ids, places) = steps.shape[0], step_places(steps)
        state = state or {name: torch.zeros(count, size) for name, size in self.state_sizes.items()}
        frames, sums = frames - self.mean, state["state_sums"]
        if self._preprocessor.centring != "none":
            frames, sums = self._centred(frames, steps, row_ids, sums)
        frames = self._masked((frames / self.deviation).clamp(min=_LOWEST), steps)

        starts, gap = first_rows(steps + self._gap), torch.arange(self._gap)
        size = frames.shape[0] + count * self._gap + _CONTEXT_STEPS
        image = torch.zeros((size + _SIZE_MULTIPLE - 1) // _SIZE_MULTIPLE * _SIZE_MULTIPLE, _STEP_VALUES)
        image[(starts[:, None] + gap).flatten()] = state["state_frames"].reshape(-1, _STEP_VALUES)
        rows = starts[row_ids] + places
        image[rows + self._gap] = frames.flatten(1)
        latest = image[(starts + steps)[:, None] + gap].flatten(1)
        vectors = self._convolved(image).index_select(0, rows)
        return Encoded(Ragged(vectors, steps)), {"state_frames": latest, "state_sums": sums}

    def _centred(self, frames: Tensor, steps: Tensor, row_ids: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Subtract each recording's mean spectrum, which is mostly that of its speaker and its microphone.

        `sums` has, for the earlier steps of each recording, their weighted spectra, their weights and their number.
        """
        spectra = frames.mean(1)
        weights = (_LOUDNESS_EXPONENT * spectra.mean(1, keepdim=True)).exp()
        terms = torch.cat([weights * spectra, weights, torch.ones_like(weights)], 1).double()
        running = torch.cat([torch.zeros(1, BANDS + 2).double(), terms]).cumsum(0)
        offsets = sums.double() - running[first_rows(steps)]
        totals = offsets + running[steps.cumsum(0)]
        seen = running[1:] + offsets[row_ids] if self._preprocessor.centring == "running" else totals[row_ids]
        share = seen[:, -1:] / (seen[:, -1:] + _PRIOR_STEPS)
        return frames - (seen[:, :BANDS] * share / seen[:, -2:-1]).float()[:, None], totals.float()

    def _convolved(self, image: Tensor) -> Tensor:
        """Map each window of `_CONTEXT_STEPS` + 1 rows to a vector. A long image goes in parts, to bound the memory."""
        if not (self.training or isinstance(image, Symbolic) or len(image) <= _STEPS_AT_ONCE + _CONTEXT_STEPS):
            starts = range(0, len(image) - _CONTEXT_STEPS, _STEPS_AT_ONCE)
            return torch.cat([self._convolved(image[at : at + _STEPS_AT_ONCE + _CONTEXT_STEPS]) for at in starts])
        frames = image.reshape(-1, BANDS)[3:]  # the two convolutions read the last 13 frames of four steps
        x = nn.functional.conv2d(frames[None, None], self.cosines, stride=2, padding=(0, 2))
        x = self.convolution(torch.cat([x, x.abs() - 0.7], 1)).relu()  # 0.7 is about the mean magnitude
        x = x[0].permute(1, 2, 0).flatten(1).float()
        x = nn.functional.batch_norm(x, self.running_mean, self.running_variance, training=self.training)
        return self.blocks(self.norm(self.project(x)))


class _ResidualBlock(nn.Module):
    """A residual convolution over three time steps. Its output is two steps shorter than its input."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.linear = Linear(3 * size, size)

    def forward(self, x: Tensor) -> Tensor:
        normal = self.norm(x)
        change = nn.functional.silu(self.linear(torch.cat([normal[:-2], normal[1:-1], normal[2:]], 1)))
        return x[1:-1] + (dropout(change, _BLOCK_DROPOUT, True) if self.training else change)


def _whitening_filters() -> Tensor:
    """The 16 slowest cosines of a 5 by 5 patch, each scaled to about unit variance on normalised frames."""
    orders = torch.arange(4.0)[:, None]
    cosines = nn.functional.normalize((math.pi * orders * (torch.arange(5) + 0.5) / 5).cos()) * (1 + 1.5 * orders)
    filters = (cosines[:, None, :, None] * cosines[None, :, None, :] / 3).reshape(-1, 1, 5, 5)
    return filters.to(memory_format=torch.channels_last)
