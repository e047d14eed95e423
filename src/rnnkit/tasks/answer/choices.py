"""Picking among choices: a linear model beside the network, their blend, and how many to pick."""

from collections.abc import Sequence

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.tasks.answer.overlap import MEASURES, Overlaps

MOST_FITTED = 10_000
"""Questions. The linear model has too few weights to gain from more."""

_PRIOR = 7.0  # the precision of each weight, for a measure of unit spread
_TOPIC_SCALE = 2.5
_NEWTON_STEPS = 6


def fit_weights(overlaps: Sequence[Overlaps], right: Rows) -> Array:
    """Ridge logistic regression over each question's choices, by Newton's method. `right` has their numbers."""
    rows = Rows(
        np.concatenate([each.measures - each.measures.mean(0) for each in overlaps]),
        np.array([len(each.measures) for each in overlaps]),
    )
    scales = np.full(rows.values.shape[1], _TOPIC_SCALE)
    scales[:MEASURES] = 1 / np.maximum(rows.values[:, :MEASURES].std(0), 1e-3)
    x, wanted, weights = rows.values * scales, _wanted(rows, right), np.zeros(len(scales))
    for _ in range(_NEWTON_STEPS):
        shares = _softmax(Rows(x @ weights, rows.lengths))
        means = np.add.reduceat(x * shares[:, None], rows.starts)
        curvature = (x.T * shares) @ x - means.T @ means + _PRIOR * np.eye(len(weights))
        weights -= np.linalg.solve(curvature, (shares - wanted) @ x + _PRIOR * weights)
    return (weights * scales).astype(np.float32)


def best_share(network: Sequence[Array], linear: Sequence[Array], right: Rows) -> float:
    """The network's share of the blend with the lowest validation loss."""
    rows, others = Rows(np.concatenate(network), np.array(list(map(len, network)))), np.concatenate(linear)
    wanted = _wanted(rows, right)

    def loss(share: float) -> float:
        shares = _softmax(Rows(share * rows.values + (1 - share) * others, rows.lengths))
        return float(-np.log(shares + 1e-30) @ wanted)

    return min((tenths / 10 for tenths in range(11)), key=loss)


def picked(probabilities: dict[str, float], counts: Array) -> list[str]:
    """The best few choices. `counts` are the network's scores for 1, 2, ... of them being right.

    Training spreads the probability evenly over the right choices, so a number gains if as many share it evenly.
    """
    logs = np.log(np.fromiter(probabilities.values(), float)[: len(counts)] + 1e-30)
    sizes = np.arange(1, len(logs) + 1)
    merits = counts[: len(logs)] + 2 * (logs.cumsum() / sizes + np.log(sizes))
    return list(probabilities)[: merits.argmax() + 1]


def _wanted(rows: Rows, right: Rows) -> Array:
    wanted, row_ids = np.zeros(len(rows.values)), right.row_ids()
    wanted[rows.starts[row_ids] + right.values] = 1 / right.lengths[row_ids]
    return wanted


def _softmax(scores: Rows) -> Array:
    """Within each row."""
    powers = np.exp(scores.values - np.maximum.reduceat(scores.values, scores.starts).repeat(scores.lengths))
    return powers / np.add.reduceat(powers, scores.starts).repeat(scores.lengths)
