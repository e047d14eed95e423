from pathlib import Path

import kaldi_native_fbank as kaldi
import numpy as np
import pytest
import soxr

from rnnkit.errors import DataError
from rnnkit.inputs.audio.features import BANDS, SILENCE, AudioPreprocessor, FrameStream

NOISE = np.random.default_rng(0).normal(0.01, 0.1, 6001).astype(np.float32)


@pytest.mark.parametrize("rate", [8000, 16_000])
def test_frames_are_kaldis_but_for_a_constant(rate):
    options = kaldi.FbankOptions()
    framing, bands = options.frame_opts, options.mel_opts
    framing.samp_freq, framing.dither, framing.preemph_coeff, framing.window_type = rate, 0, 0, "hanning"
    bands.num_bins, bands.low_freq, bands.high_freq = BANDS, 60, 0.46 * rate
    oracle = kaldi.OnlineFbank(options)
    oracle.accept_waveform(rate, NOISE.tolist())
    expected = np.array([oracle.get_frame(at) for at in range(oracle.num_frames_ready)])
    frames = AudioPreprocessor(rate).frames(NOISE)
    assert len(frames) == -(-len(NOISE) * 100 // rate)
    assert np.ptp(frames[: len(expected)] - expected) < 0.01


def test_another_rate_gives_the_same_frames():
    samples = soxr.resample(NOISE[:6000], 8000, 44_100)
    frames = AudioPreprocessor(8000).frames((np.stack([samples, samples], 1), 44_100))
    np.testing.assert_allclose(frames[:-2], AudioPreprocessor(8000).frames(NOISE[:6000])[:-2], atol=0.1)


@pytest.mark.parametrize("rate", [8000, 11_025])
@pytest.mark.parametrize("size", [7, 500])
def test_where_a_stream_is_cut_makes_no_difference(rate, size):
    stream = FrameStream(8000)
    pieces = [stream.feed(NOISE[at : at + size], rate) for at in range(0, len(NOISE), size)]
    np.testing.assert_allclose(
        np.concatenate([*pieces, stream.finish()]), AudioPreprocessor(8000).frames((NOISE, rate)), atol=1e-3
    )
    with pytest.raises(DataError, match="cannot go on at 48,000"):
        stream.feed(NOISE, 48_000)


def test_silence_and_nothing():
    np.testing.assert_allclose(AudioPreprocessor(8000).frames(np.zeros(800)), np.full((10, BANDS), SILENCE), rtol=1e-6)
    assert (
        AudioPreprocessor(8000).frames(np.zeros(0)).shape
        == AudioPreprocessor(8000).frames((np.zeros(0), 44_100)).shape
        == (0, BANDS)
    )


def test_the_rate_follows_most_of_the_data():
    phone, studio, broken = (NOISE, 8000), (NOISE, 48_000), Path("missing.wav")
    sets = [[phone, phone, studio, broken], [phone, studio, studio], [NOISE], [broken]]
    assert [AudioPreprocessor.fit(inputs).rate for inputs in sets] == [8000, 16_000, 16_000, 16_000]
