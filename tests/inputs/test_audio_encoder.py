import numpy as np
import pytest
import torch
from toy_speech import say

from rnnkit.batch import Rows
from rnnkit.inputs.audio.features import AudioPreprocessor
from rnnkit.inputs.media import MediaFeatures

PREPROCESSOR = AudioPreprocessor(16_000)
FRAMES = PREPROCESSOR.split_all([say("abc"), np.zeros(0), say("d"), np.zeros(0)])
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture
def encoder():
    return MediaFeatures.fit(PREPROCESSOR, FRAMES).encoder(16).eval()


def convolutional(centring):
    torch.manual_seed(0)
    return MediaFeatures.fit(AudioPreprocessor(16_000, True, centring), FRAMES).encoder(16).eval()


def test_a_step_depends_on_nothing_later_and_on_no_other_recording(encoder):
    steps = encoder(FRAMES).steps
    assert steps.lengths.tolist() == [8, 0, 3, 0]
    torch.testing.assert_close(encoder(Rows(FRAMES[0][:12], np.array([12]))).steps.data, steps.data[:3])
    torch.testing.assert_close(encoder(FRAMES.take(np.array([2]))).steps.data, steps.data[8:])


def test_training_varies_a_recording_by_the_seed_and_leaves_its_frames_alone(encoder):
    before, runs = FRAMES.values.copy(), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(encoder.train()(FRAMES).steps)
        assert runs[-1].data.isfinite().all()
        assert runs[-1].lengths.sum() == len(runs[-1].data)
    assert torch.equal(runs[0].data, runs[1].data)
    assert not torch.equal(runs[0].data[:3], runs[2].data[:3])
    np.testing.assert_array_equal(FRAMES.values, before)


@pytest.mark.parametrize("centring", ["none", "whole"])
def test_convolutions_give_a_recording_the_same_vectors_alone_in_a_batch_and_in_parts(centring, monkeypatch):
    encoder = convolutional(centring)
    steps = encoder(FRAMES).steps
    assert steps.lengths.tolist() == [8, 0, 3, 0]
    torch.testing.assert_close(encoder(FRAMES.take(np.array([2]))).steps.data, steps.data[8:], **CLOSE)
    monkeypatch.setattr("rnnkit.inputs.audio.encoder._STEPS_AT_ONCE", 5)
    torch.testing.assert_close(encoder(FRAMES).steps.data, steps.data, **CLOSE)


def test_a_stream_in_chunks_has_the_vectors_of_the_whole():
    encoder, state, parts = convolutional("running"), None, []
    for start, end in (0, 4), (4, 4), (4, 24), (24, 30):
        encoded, state = encoder.step(Rows(FRAMES[0][start:end], np.array([end - start])), state)
        parts.append(encoded.steps.data)
    torch.testing.assert_close(torch.cat(parts), encoder(FRAMES).steps.data[:8], **CLOSE)


def test_centring_takes_out_the_microphone():
    frames = np.random.default_rng(0).normal(-5, 1, (4000, 40)).astype(np.float32)
    other = frames + np.linspace(-1, 3, 40, dtype=np.float32)

    def change(encoder):
        first, second = (encoder(Rows(each, np.array([4000]))).steps.data for each in (frames, other))
        return (first - second).abs().mean()

    assert change(convolutional("whole")) < 0.05 * change(convolutional("none"))
