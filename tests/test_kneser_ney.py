import runpy
from pathlib import Path

import numpy as np
import pytest

probabilities = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/studies/kneser_ney.py"))["probabilities"]


def test_the_baseline_is_a_distribution_at_each_order_and_uses_its_history():
    """Every value is tried after one context. Each value of the synthetic text mostly repeats the one two before."""
    random, text = np.random.default_rng(0), [0, 1, 2]
    for _ in range(400):
        text.append(text[-2] if random.random() < 0.8 else random.integers(4))
    grams = np.array([*(text[at : at + 4] for at in range(400)), *([0, 2, 1, value] for value in range(5))])
    orders = [each[400:] for each in probabilities(grams[:, 3], 5, grams.T[2::-1], np.arange(405) < 400)]
    assert [each.sum() for each in orders] == pytest.approx([1] * 4)
    assert min(each[4] for each in orders) > 0
    assert orders[1][2] < 0.5 < orders[2][2]
