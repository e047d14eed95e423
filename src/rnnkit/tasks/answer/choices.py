"""Multiple choice: a linear model of the choices, its ensemble with the network, and how many choices to select."""

from collections.abc import Sequence

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.tasks.answer.overlap import NUM_OVERLAP_FEATURES, OverlapFeatures

MAX_FIT_QUESTIONS = 10_000
"""The linear model is fitted to at most this many questions. It has too few weights to gain from more."""

_L2_PENALTY = 7.0  # on the weights of the scaled features
_EMBEDDING_SCALE = 2.5  # a choice's embedding is multiplied by this, where the other features are standardised
_NEWTON_STEPS = 6


def fit_weights(overlaps: Sequence[OverlapFeatures], correct: Rows) -> Array:
    """Fit an L2-regularised logistic regression, with a softmax over each question's choices, by Newton's method.

    `correct` has the indices of each question's correct choices.
    """
    features = Rows(
        np.concatenate([each.values - each.values.mean(0) for each in overlaps]),
        np.array([len(each.values) for each in overlaps]),
    )
    scales = np.full(features.values.shape[1], _EMBEDDING_SCALE)
    scales[:NUM_OVERLAP_FEATURES] = 1 / np.maximum(features.values[:, :NUM_OVERLAP_FEATURES].std(0), 1e-3)
    x, targets = features.values * scales, _target_distribution(features, correct)
    weights = np.zeros(len(scales))
    for _ in range(_NEWTON_STEPS):
        probs = _row_softmax(Rows(x @ weights, features.lengths))
        means = np.add.reduceat(x * probs[:, None], features.starts)
        gradient = (probs - targets) @ x + _L2_PENALTY * weights
        hessian = (x.T * probs) @ x - means.T @ means + _L2_PENALTY * np.eye(len(weights))
        weights -= np.linalg.solve(hessian, gradient)
    return (weights * scales).astype(np.float32)


def best_network_weight(network: Sequence[Array], linear: Sequence[Array], correct: Rows) -> float:
    """Choose the network's weight in the ensemble, of 0, 0.1, ... 1, that has the lowest cross-entropy.

    `network` and `linear` have each model's logits for the choices of each question.
    """
    network_logits = Rows(np.concatenate(network), np.array(list(map(len, network))))
    linear_logits = np.concatenate(linear)
    targets = _target_distribution(network_logits, correct)

    def loss(weight: float) -> float:
        logits = weight * network_logits.values + (1 - weight) * linear_logits
        return float(-np.log(_row_softmax(Rows(logits, network_logits.lengths)) + 1e-30) @ targets)

    return min((tenths / 10 for tenths in range(11)), key=loss)


def select_choices(probabilities: dict[str, float], count_logits: Array) -> list[str]:
    """Select the top k of the choices, which come most probable first.

    Each k scores the network's logit for k choices being correct, minus twice the KL divergence from the uniform
    distribution over the top k to `probabilities`. That uniform distribution is the target in training.
    """
    log_probs = np.log(np.fromiter(probabilities.values(), float)[: len(count_logits)] + 1e-30)
    k = np.arange(1, len(log_probs) + 1)
    scores = count_logits[: len(k)] + 2 * (log_probs.cumsum() / k + np.log(k))
    return list(probabilities)[: scores.argmax() + 1]


def _target_distribution(choices: Rows, correct: Rows) -> Array:
    """A probability for each choice, which is uniform over the correct choices of its question."""
    targets, row_ids = np.zeros(len(choices.values)), correct.row_ids()
    targets[choices.starts[row_ids] + correct.values] = 1 / correct.lengths[row_ids]
    return targets


def _row_softmax(logits: Rows) -> Array:
    exps = np.exp(logits.values - np.maximum.reduceat(logits.values, logits.starts).repeat(logits.lengths))
    return exps / np.add.reduceat(exps, logits.starts).repeat(logits.lengths)
