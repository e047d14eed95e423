"""Log-mel frames as a vector for every 40 ms, and the ways in which training varies them."""

import math

import torch
from torch import Tensor, nn

from rnnkit.batch import Rows
from rnnkit.inputs.audio.features import BANDS, FRAMES_A_STEP, SILENCE, AudioPreprocessor
from rnnkit.inputs.media import MediaFeatures
from rnnkit.network.base import Encoded, MediaEncoder, NamedState
from rnnkit.nn import Linear, Ragged
from rnnkit.nn.ragged import first_rows

_DECIBEL = math.log(10) / 10
_TEMPO = 0.15  # the most that the logarithm of a duration changes
_PAUSE = 50  # the most frames of silence before and after; most pauses are far shorter
_WARP = 1.0  # the most bands that the spectrum moves
_GAIN, _TILT = 12 * _DECIBEL, 4 * _DECIBEL
_NOISE = -70 * _DECIBEL, -25 * _DECIBEL  # beside the loudest band of the recording
_TELEPHONE, _TELEPHONE_HERTZ = 0.15, 3900  # the share of recordings that lose all that 8 kHz cannot hold
_MASKED_BANDS = 6
_MASKED_STEPS = 0.03


class AudioEncoder(MediaEncoder):
    """A step reads its own four frames and the four before them, and nothing later, so a recording can be streamed.

    There is silence before a recording, and after it up to a whole step. The state of a stream is the frames of its
    last step minus silence, so that it starts as zeros.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, preprocessor: AudioPreprocessor, features: MediaFeatures, size: int) -> None:
        super().__init__()
        self.output_size, self.frame_shape = size, [BANDS]
        self.state_sizes = {"state_frames": FRAMES_A_STEP * BANDS}
        self.project = Linear(2 * FRAMES_A_STEP * BANDS, size)
        self.norm = nn.LayerNorm(size)
        self.register_buffer("mean", torch.as_tensor(features.mean), persistent=False)
        # A band that is all but silent in training must not magnify whatever it holds later.
        self.register_buffer("deviation", torch.as_tensor(features.deviation).clamp(min=1), persistent=False)
        self._telephone_bands = preprocessor.bands_below(_TELEPHONE_HERTZ)

    def forward(self, inputs: Rows) -> Encoded:
        frames, steps = _in_steps(inputs, self.training)
        if self.training:
            row_ids = torch.repeat_interleave(steps)
            frames = _masked(
                self._scaled(_distorted(frames, row_ids, len(steps), self._telephone_bands)), row_ids, len(steps)
            )
        else:
            frames = self._scaled(frames)
        return self._encoded(frames, steps, self._scaled(torch.tensor(SILENCE)))

    def step(self, inputs: Rows, state: NamedState | None) -> tuple[Encoded, NamedState]:
        """Every call but the last must give a multiple of four frames."""
        frames, steps = _in_steps(inputs, vary=False)
        count = steps.shape[0]
        last = state["state_frames"] if state else torch.zeros(count, FRAMES_A_STEP * BANDS)
        earlier = self._scaled(last[steps > 0].unflatten(1, (FRAMES_A_STEP, BANDS)) + SILENCE)
        newest = torch.where(steps > 0, count + steps.cumsum(0) - 1, torch.arange(count))
        last = torch.cat([last, frames.flatten(1) - SILENCE])[newest]
        return self._encoded(self._scaled(frames), steps, earlier), {"state_frames": last}

    def _scaled(self, frames: Tensor) -> Tensor:
        return (frames - self.mean) / self.deviation

    def _encoded(self, frames: Tensor, steps: Tensor, earlier: Tensor) -> Encoded:
        """`frames` are scaled. `earlier` has the scaled frames before each recording that is not empty."""
        before = frames.roll(1, 0)
        before[first_rows(steps)[steps > 0]] = earlier
        return Encoded(Ragged(torch.relu(self.norm(self.project(torch.cat([before, frames], 1).flatten(1)))), steps))


def _uniform(*shape: int) -> Tensor:
    return torch.rand(shape) * 2 - 1


def _in_steps(inputs: Rows, vary: bool) -> tuple[Tensor, Tensor]:
    """The frames as (steps, 4, bands), and each recording's steps. `vary` changes the tempo and adds pauses."""
    frames, lengths = torch.as_tensor(inputs.values).reshape(-1, BANDS), torch.as_tensor(inputs.lengths)
    count = lengths.shape[0]
    stretch = (_TEMPO * _uniform(count)).exp().double() if vary else torch.ones(count, dtype=torch.float64)
    lead, trail = _PAUSE * torch.rand(2, count) ** 8 + torch.rand(2, count) if vary else torch.zeros(2, count)
    steps = ((lead + lengths * stretch + trail) / FRAMES_A_STEP).ceil().long()
    sizes = steps * FRAMES_A_STEP
    row_ids = torch.repeat_interleave(sizes)
    places = (
        ((torch.arange(row_ids.shape[0]) - (first_rows(sizes) + lead.double())[row_ids]) / stretch[row_ids])
        .floor()
        .long()
    )
    inside = (places >= 0) & (places < lengths[row_ids])
    sources = torch.where(inside, places + first_rows(lengths)[row_ids], frames.shape[0])
    chosen = torch.cat([frames, torch.full((1, BANDS), SILENCE)]).index_select(0, sources)
    return chosen.view(-1, FRAMES_A_STEP, BANDS), steps


def _distorted(frames: Tensor, row_ids: Tensor, count: int, telephone_bands: int) -> Tensor:
    """As if by another voice, through another microphone, in a noisier room. `row_ids` has each step's recording."""
    bands, slope = torch.arange(BANDS), torch.linspace(-1, 1, BANDS)
    shift = _uniform(count, 1, 1)[row_ids] * _WARP
    neighbours = torch.cat([frames[..., :1], frames, frames[..., -1:]], 2)
    frames = (
        frames
        + shift.clamp(min=0) * (neighbours[..., 2:] - frames)
        - shift.clamp(max=0) * (neighbours[..., :-2] - frames)
    )
    floor = math.exp(SILENCE)
    power = (frames.exp() - floor).clamp_(min=0)
    loudest = torch.zeros(count).scatter_reduce(0, row_ids, power.flatten(1).amax(1), "amax")
    level = torch.empty(count, 1).uniform_(*_NOISE) + 3 * _TILT * _uniform(count, 1) * slope
    noise = level.exp() * loudest[:, None] * (torch.rand(count, 1) < 0.5)
    power += noise[row_ids, None] * torch.rand(power.shape)
    gain = (_GAIN * _uniform(count, 1) + _TILT * _uniform(count, 1) * slope).exp()
    gain *= (bands < telephone_bands) | (torch.rand(count, 1) >= _TELEPHONE)
    return (power * gain[row_ids, None] + floor).log_()


def _masked(frames: Tensor, row_ids: Tensor, count: int) -> Tensor:
    """SpecAugment (Park et al. 2019): some neighbouring bands of each recording, and some steps, are at their mean."""
    distance = (torch.arange(BANDS) - BANDS * torch.rand(count, 1)).abs()
    bands = distance >= _MASKED_BANDS / 2 * torch.rand(count, 1)
    return frames * (bands[row_ids] & (torch.rand(len(row_ids), 1) >= _MASKED_STEPS))[:, None]
