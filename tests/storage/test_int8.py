import numpy as np
import pytest

from rnnkit.storage.int8 import to_int8
from rnnkit.storage.schema import from_state

RANDOM = np.random.default_rng(0)


def expanded(rounded):
    return from_state(rounded._asdict(), np.ndarray)


@pytest.mark.parametrize("shape", [(40, 33), (600, 2), (12, 5, 3, 7)])
def test_rounding_is_within_half_a_step_and_final(shape):
    array = (RANDOM.normal(size=shape).T * np.logspace(-8, 3, shape[0])).T.astype(np.float32)
    array[3] = 0
    rounded = to_int8(array)
    assert (np.abs(expanded(rounded) - array) <= rounded.scales.astype(np.float32) * 0.5001).all()
    assert rounded.codes.nbytes + rounded.scales.nbytes < array.nbytes / 3.5
    np.testing.assert_array_equal(expanded(to_int8(expanded(rounded))), expanded(rounded))


@pytest.mark.parametrize(
    "array", [np.ones(5000), np.ones((9, 9)), np.ones((50, 50), int), np.full((50, 50), 1e9), np.full((50, 50), np.nan)]
)
def test_what_would_not_gain_or_not_fit_is_left_alone(array):
    assert to_int8(array) is None
