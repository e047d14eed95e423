import numpy as np
import torch

from rnnkit.batch import Rows
from rnnkit.tasks.answer import choices
from rnnkit.tasks.answer.overlap import MEASURES, Overlaps


def test_the_linear_model_is_at_the_minimum_of_its_penalised_loss():
    random = np.random.default_rng(0)
    measures = [random.normal(size=(2 + item % 3, MEASURES)) * np.arange(1, MEASURES + 1) for item in range(60)]
    right = [np.argsort(-own[:, 0])[: 1 + item % 2].tolist() for item, own in enumerate(measures)]
    fitted = choices.fit_weights([Overlaps(own, np.zeros(0)) for own in measures], Rows.of(right))

    spread = torch.tensor(np.concatenate([own - own.mean(0) for own in measures]).std(0))
    weights = torch.tensor(fitted, dtype=torch.float64, requires_grad=True)
    pairs = zip(measures, right, strict=True)
    loss = sum(-(torch.tensor(own) @ weights).log_softmax(0)[wanted].mean() for own, wanted in pairs)
    (loss + choices._PRIOR / 2 * (weights * spread).square().sum()).backward()
    assert weights.grad.abs().max() < 1e-3 < fitted[0]


def test_the_blend_goes_to_the_model_that_is_right():
    good, bad, right = [np.array([3.0, 0, 0])] * 2, [np.array([0.0, 3, 0])] * 2, Rows.of([[0], [0]])
    assert (choices.best_share(good, bad, right), choices.best_share(bad, good, right)) == (1, 0)


def test_as_many_are_picked_as_share_the_probability_unless_the_count_says_otherwise():
    even, vague = {"a": 0.49, "b": 0.49, "c": 0.02}, {"a": 0.4, "b": 0.35, "c": 0.25}
    assert choices.picked(even, np.zeros(5)) == ["a", "b"]
    assert choices.picked({"a": 0.98, "b": 0.01, "c": 0.01}, np.zeros(3)) == ["a"]
    assert choices.picked(vague, np.array([3.0, 0, -3])) == ["a"]
    assert choices.picked(vague, np.array([0.0, 3, 0])) == ["a", "b"]
