import math

import pytest

import rnnkit

ITEMS = ["abc", "abd", "ba"]


@pytest.fixture(scope="module")
def model():
    return rnnkit.train("lm", ITEMS * 100, hidden=24, epochs=15, quiet=True, threads=1)


def test_learns_the_distribution_of_items(model):
    assert [math.exp(result.log_prob) for result in model.predict(ITEMS)] == pytest.approx([1 / 3] * 3, abs=0.08)
    assert model.evaluate(ITEMS)["nll"] == pytest.approx(3 * math.log(3) / 11, abs=0.03)


def test_a_batch_equals_its_members(model):
    inputs = ["abc", "", "xyz", "ba"]
    alone = [model.predict(text).log_prob for text in inputs]
    assert [result.log_prob for result in model.predict(inputs)] == pytest.approx(alone, abs=1e-4)


def test_samples(model):
    assert set(model.sample(50, temperature=0.5, seed=1)) == set(ITEMS)
    assert model.sample(20, seed=2) == model.sample(20, seed=2)
    assert model.sample(2, prefix="b", temperature=0) == ["ba", "ba"]
    assert all(len(text) <= 2 and set(text) <= set("abcd") for text in model.sample(200, length=2, temperature=50))
