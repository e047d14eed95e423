"""Varies log-mel frames in training, as other speakers, microphones and rooms would.

Frames come in time steps of four, as (steps, 4, bands). `row_ids` has the index of each step's recording.
"""

import math

import torch
from torch import Tensor

from rnnkit.inputs.audio.features import BANDS, FRAMES_PER_STEP, SILENCE, AudioPreprocessor
from rnnkit.nn.ragged import first_rows

_DECIBEL = math.log(10) / 10
_MAX_LOG_STRETCH = 0.15  # maximum change in log duration
_MAX_PAUSE = 50  # maximum frames of silence added at each end; most pauses are far shorter
_MAX_LOG_WARP = 0.1  # maximum change in log frequency
_GAIN, _TILT = 12 * _DECIBEL, 4 * _DECIBEL
_NOISE = -70 * _DECIBEL, -25 * _DECIBEL  # range of the noise level, relative to the recording's loudest band
_LOW_PASS_RATE, _LOW_PASS_HERTZ = 0.15, 3900  # probability and cutoff of a low-pass filter that mimics 8 kHz audio
_BAND_MASKS, _MAX_MASKED_BANDS = 2, 8
_TIME_MASK_RATE = 0.05  # the probability that a mask of one or two time steps begins at a step


def stretch(frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Change the tempo of each recording in (frames, bands), and add pauses. Returns time steps and their numbers."""
    count = len(lengths)
    factors = (_MAX_LOG_STRETCH * _uniform(count)).exp().double()
    lead, trail = _MAX_PAUSE * torch.rand(2, count) ** 8 + torch.rand(2, count)
    steps = ((lead + lengths * factors + trail) / FRAMES_PER_STEP).ceil().long()
    sizes = steps * FRAMES_PER_STEP
    row_ids = torch.repeat_interleave(sizes)
    places = (torch.arange(len(row_ids)) - (first_rows(sizes) + lead.double())[row_ids]) / factors[row_ids]
    inside = (places >= 0) & (places < lengths[row_ids])
    sources = torch.where(inside, places.long() + first_rows(lengths)[row_ids], len(frames))
    chosen = torch.cat([frames, torch.full((1, BANDS), SILENCE)]).index_select(0, sources)
    return chosen.view(-1, FRAMES_PER_STEP, BANDS), steps


def distort(frames: Tensor, row_ids: Tensor, count: int, preprocessor: AudioPreprocessor) -> Tensor:
    """Give each recording another vocal tract length (Jaitly and Hinton 2013), noise, gain, tilt and bandwidth."""
    hertz, slope = torch.as_tensor(preprocessor.band_hertz).float(), torch.linspace(-1, 1, BANDS)
    places = _band_places(hertz * (_MAX_LOG_WARP * _uniform(count, 1)).exp(), hertz)
    lower = places.long().clamp(max=BANDS - 2)
    below, above = (frames.gather(2, each[row_ids, None].expand(frames.shape)) for each in (lower, lower + 1))
    floor = math.exp(SILENCE)
    power = (below.lerp_(above, (places - lower)[row_ids, None]).exp_() - floor).clamp_(min=0)
    loudest = torch.zeros(count).scatter_reduce(0, row_ids, power.flatten(1).amax(1), "amax")
    level = torch.empty(count, 1).uniform_(*_NOISE) + 3 * _TILT * _uniform(count, 1) * slope
    noise = level.exp() * loudest[:, None] * (torch.rand(count, 1) < 0.5)
    power += noise[row_ids, None] * torch.rand(power.shape)
    gain = (_GAIN * _uniform(count, 1) + _TILT * _uniform(count, 1) * slope).exp()
    gain *= (hertz < _LOW_PASS_HERTZ) | (torch.rand(count, 1) >= _LOW_PASS_RATE)
    return (power * gain[row_ids, None] + floor).log_()


def mask(frames: Tensor, row_ids: Tensor, count: int) -> Tensor:
    """Apply SpecAugment (Park et al. 2019) to normalised frames: zero some ranges of bands, and some time steps."""
    distances = (torch.arange(BANDS) - BANDS * torch.rand(_BAND_MASKS, count, 1)).abs()
    bands = (distances >= _MAX_MASKED_BANDS / 2 * torch.rand(_BAND_MASKS, count, 1)).all(0)
    draws = torch.rand(len(row_ids), 1)
    steps = (draws >= _TIME_MASK_RATE) & (draws.roll(1) >= _TIME_MASK_RATE / 2)
    return frames * (bands[row_ids] & steps)[:, None]


def _band_places(hertz: Tensor, centres: Tensor) -> Tensor:
    """Where frequencies lie among the centres of the bands, which are evenly spaced in mels."""
    mels, (first, last) = (hertz / 700).log1p(), (centres[[0, -1]] / 700).log1p()
    return ((mels - first) / (last - first)).clamp(0, 1) * (BANDS - 1)


def _uniform(*shape: int) -> Tensor:
    return torch.rand(shape) * 2 - 1
