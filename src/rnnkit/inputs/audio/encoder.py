"""The audio encoder, which maps log-mel frames to one vector per 40 ms, and its data augmentation."""

import math

import torch
from torch import Tensor, nn

from rnnkit.batch import Rows
from rnnkit.inputs.audio.features import BANDS, FRAMES_PER_STEP, SILENCE, AudioPreprocessor
from rnnkit.inputs.media import MediaFeatures
from rnnkit.network.base import Encoded, MediaEncoder, NamedState
from rnnkit.nn import Linear, Ragged
from rnnkit.nn.ragged import first_rows

_DECIBEL = math.log(10) / 10
_MAX_LOG_STRETCH = 0.15  # maximum change in log duration
_MAX_PAUSE = 50  # maximum frames of silence added at each end; most pauses are far shorter
_MAX_BAND_SHIFT = 1.0  # maximum frequency shift, in bands
_GAIN, _TILT = 12 * _DECIBEL, 4 * _DECIBEL
_NOISE = -70 * _DECIBEL, -25 * _DECIBEL  # range of the noise level, relative to the recording's loudest band
_LOW_PASS_RATE, _LOW_PASS_HERTZ = 0.15, 3900  # probability and cutoff of a low-pass filter that mimics 8 kHz audio
_MASKED_BANDS = 6
_MASKED_STEPS = 0.03


class AudioEncoder(MediaEncoder):
    """Causal audio encoder: a time step is a projection of four log-mel frames and the four before them.

    A recording is padded with silence at the start, and at the end up to a whole time step. The streaming state is the
    last step's frames minus `SILENCE`, so that the initial state is zeros.
    """

    def __init__(self, preprocessor: AudioPreprocessor, features: MediaFeatures, size: int) -> None:
        super().__init__()
        self.output_size, self.frame_shape = size, [BANDS]
        self.state_sizes = {"state_frames": FRAMES_PER_STEP * BANDS}
        self.project = Linear(2 * FRAMES_PER_STEP * BANDS, size)
        self.norm = nn.LayerNorm(size)
        self.mean = nn.Buffer(torch.as_tensor(features.mean), persistent=False)
        # The clamp stops a band that was almost silent in training from being amplified in prediction.
        self.deviation = nn.Buffer(torch.as_tensor(features.deviation).clamp(min=1), persistent=False)
        self._telephone_bands = preprocessor.bands_below(_LOW_PASS_HERTZ)

    def forward(self, inputs: Rows) -> Encoded:
        frames, steps = _stack_frames(inputs, self.training)
        if self.training:
            row_ids = torch.repeat_interleave(steps)
            frames = _distort(frames, row_ids, len(steps), self._telephone_bands)
            frames = _spec_augment(self._normalise(frames), row_ids, len(steps))
        else:
            frames = self._normalise(frames)
        return self._project_frames(frames, steps, self._normalise(torch.tensor(SILENCE)))

    def step(self, inputs: Rows, state: NamedState | None) -> tuple[Encoded, NamedState]:
        """Encode the next chunk of a stream. Every chunk but the last must have a multiple of four frames."""
        frames, steps = _stack_frames(inputs, augment=False)
        count = steps.shape[0]
        last = state["state_frames"] if state else torch.zeros(count, FRAMES_PER_STEP * BANDS)
        earlier = self._normalise(last[steps > 0].unflatten(1, (FRAMES_PER_STEP, BANDS)) + SILENCE)
        newest = torch.where(steps > 0, count + steps.cumsum(0) - 1, torch.arange(count))
        last = torch.cat([last, frames.flatten(1) - SILENCE])[newest]
        return self._project_frames(self._normalise(frames), steps, earlier), {"state_frames": last}

    def _normalise(self, frames: Tensor) -> Tensor:
        return (frames - self.mean) / self.deviation

    def _project_frames(self, frames: Tensor, steps: Tensor, earlier: Tensor) -> Encoded:
        """Embed each group of four frames with the group before it. `earlier` precedes each recording's first group."""
        before = frames.roll(1, 0)
        before[first_rows(steps)[steps > 0]] = earlier
        return Encoded(Ragged(torch.relu(self.norm(self.project(torch.cat([before, frames], 1).flatten(1)))), steps))


def _uniform(*shape: int) -> Tensor:
    return torch.rand(shape) * 2 - 1


def _stack_frames(inputs: Rows, augment: bool) -> tuple[Tensor, Tensor]:
    """Stack frames as (steps, 4, bands), and count each recording's steps. `augment` varies tempo and adds pauses."""
    frames, lengths = torch.as_tensor(inputs.values).reshape(-1, BANDS), torch.as_tensor(inputs.lengths)
    count = lengths.shape[0]
    stretch = (_MAX_LOG_STRETCH * _uniform(count)).exp().double() if augment else torch.ones(count, dtype=torch.float64)
    lead, trail = _MAX_PAUSE * torch.rand(2, count) ** 8 + torch.rand(2, count) if augment else torch.zeros(2, count)
    steps = ((lead + lengths * stretch + trail) / FRAMES_PER_STEP).ceil().long()
    sizes = steps * FRAMES_PER_STEP
    row_ids = torch.repeat_interleave(sizes)
    elapsed = torch.arange(row_ids.shape[0]) - (first_rows(sizes) + lead.double())[row_ids]
    places = (elapsed / stretch[row_ids]).floor().long()
    inside = (places >= 0) & (places < lengths[row_ids])
    sources = torch.where(inside, places + first_rows(lengths)[row_ids], frames.shape[0])
    chosen = torch.cat([frames, torch.full((1, BANDS), SILENCE)]).index_select(0, sources)
    return chosen.view(-1, FRAMES_PER_STEP, BANDS), steps


def _distort(frames: Tensor, row_ids: Tensor, count: int, telephone_bands: int) -> Tensor:
    """Augment log-mel frames with a random frequency shift, noise, gain, tilt and low-pass filter per recording."""
    bands, slope = torch.arange(BANDS), torch.linspace(-1, 1, BANDS)
    shift = _uniform(count, 1, 1)[row_ids] * _MAX_BAND_SHIFT
    padded = torch.cat([frames[..., :1], frames, frames[..., -1:]], 2)
    above, below = padded[..., 2:] - frames, padded[..., :-2] - frames
    frames = frames + shift.clamp(min=0) * above - shift.clamp(max=0) * below
    floor = math.exp(SILENCE)
    power = (frames.exp() - floor).clamp_(min=0)
    loudest = torch.zeros(count).scatter_reduce(0, row_ids, power.flatten(1).amax(1), "amax")
    level = torch.empty(count, 1).uniform_(*_NOISE) + 3 * _TILT * _uniform(count, 1) * slope
    noise = level.exp() * loudest[:, None] * (torch.rand(count, 1) < 0.5)
    power += noise[row_ids, None] * torch.rand(power.shape)
    gain = (_GAIN * _uniform(count, 1) + _TILT * _uniform(count, 1) * slope).exp()
    gain *= (bands < telephone_bands) | (torch.rand(count, 1) >= _LOW_PASS_RATE)
    return (power * gain[row_ids, None] + floor).log_()


def _spec_augment(frames: Tensor, row_ids: Tensor, count: int) -> Tensor:
    """Apply SpecAugment (Park et al. 2019): zero a range of bands in each recording, and random time steps."""
    distance = (torch.arange(BANDS) - BANDS * torch.rand(count, 1)).abs()
    bands = distance >= _MASKED_BANDS / 2 * torch.rand(count, 1)
    return frames * (bands[row_ids] & (torch.rand(len(row_ids), 1) >= _MASKED_STEPS))[:, None]
