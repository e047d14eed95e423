import numpy as np
import pytest
import torch
from toy_speech import say

from rnnkit.batch import Rows
from rnnkit.inputs.audio.encoder import AudioEncoder
from rnnkit.inputs.audio.features import AudioPreprocessor
from rnnkit.inputs.media import MediaFeatures

PREPROCESSOR = AudioPreprocessor(16_000)
FRAMES = PREPROCESSOR.split_all([say("abc"), np.zeros(0), say("d"), np.zeros(0)])


@pytest.fixture
def encoder():
    return AudioEncoder(PREPROCESSOR, MediaFeatures.fit(PREPROCESSOR, FRAMES), 16).eval()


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
