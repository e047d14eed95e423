import numpy as np
import torch

from rnnkit.batch import Rows
from rnnkit.tasks.answer import choices
from rnnkit.tasks.answer.choices import NUM_OVERLAP_FEATURES, OverlapFeatures


def test_the_linear_model_is_at_the_minimum_of_its_penalised_loss():
    random = np.random.default_rng(0)
    features = [
        random.normal(size=(2 + item % 3, NUM_OVERLAP_FEATURES)) * np.arange(1, NUM_OVERLAP_FEATURES + 1)
        for item in range(60)
    ]
    correct = [np.argsort(-values[:, 0])[: 1 + item % 2].tolist() for item, values in enumerate(features)]
    fitted = choices.fit_weights([OverlapFeatures(values, np.zeros(0)) for values in features], Rows.of(correct))

    std = torch.tensor(np.concatenate([values - values.mean(0) for values in features]).std(0))
    weights = torch.tensor(fitted, dtype=torch.float64, requires_grad=True)
    pairs = zip(features, correct, strict=True)
    loss = sum(-(torch.tensor(values) @ weights).log_softmax(0)[indices].mean() for values, indices in pairs)
    (loss + choices._L2_PENALTY / 2 * (weights * std).square().sum()).backward()
    assert weights.grad.abs().max() < 1e-3 < fitted[0]


def test_the_ensemble_weight_goes_to_the_correct_model():
    good, bad, correct = [np.array([3.0, 0, 0])] * 2, [np.array([0.0, 3, 0])] * 2, Rows.of([[0], [0]])
    assert (choices.best_network_weight(good, bad, correct), choices.best_network_weight(bad, good, correct)) == (1, 0)


def test_as_many_are_picked_as_share_the_probability_unless_the_count_says_otherwise():
    even, vague = {"a": 0.49, "b": 0.49, "c": 0.02}, {"a": 0.4, "b": 0.35, "c": 0.25}
    assert choices.select_choices(even, np.zeros(5)) == ["a", "b"]
    assert choices.select_choices({"a": 0.98, "b": 0.01, "c": 0.01}, np.zeros(3)) == ["a"]
    assert choices.select_choices(vague, np.array([3.0, 0, -3])) == ["a"]
    assert choices.select_choices(vague, np.array([0.0, 3, 0])) == ["a", "b"]
