"""Metrics for regression and for language models."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnkit.tasks.metrics.bootstrap import Floats, confidence_interval
from rnnkit.tasks.metrics.tally import fraction

_LARGEST_EXPONENT = 700  # beyond it, exp overflows, and JSON has no infinity
_LARGEST_ROOT = 1e150  # likewise for a square


def magnitude(values: Floats) -> float:
    """A power of two near the largest absolute value. Dividing by it keeps squares from overflow and underflow."""
    return math.ldexp(0.5, math.frexp(np.abs(values).max())[1])


def regression_scores(gold: ArrayLike, predicted: ArrayLike, *, interval: bool = True) -> dict[str, Any]:
    """RMSE and MAE in the target's units, and R². If the gold values are all equal, R² is 1 if exact, else 0."""
    labels = np.asarray(gold, dtype=np.float64)
    errors = np.asarray(predicted, dtype=np.float64).reshape(labels.shape) - labels
    scale, label_scale = magnitude(errors), magnitude(labels)
    squares = (errors / scale) ** 2
    rmse, deviation = scale * math.sqrt(squares.mean()), label_scale * float((labels / label_scale).std())
    return {
        "rmse": rmse,
        "mae": scale * float(np.abs(errors / scale).mean()),
        "r2": 1 - min(rmse / deviation, _LARGEST_ROOT) ** 2 if deviation and np.ptp(labels) else float(rmse == 0),
        "items": len(labels),
        "interval": confidence_interval("rmse", [squares], lambda mean: scale * np.sqrt(mean)) if interval else None,
    }


def language_scores(log_probs: ArrayLike, token_counts: ArrayLike, *, interval: bool = True) -> dict[str, Any]:
    """Per-token metrics, from each item's log probability in nats and its number of predicted tokens.

    The items of a running text are its passages; a single passage gives no interval.
    """

    def perplexity(loss: Floats, count: Floats) -> Floats:
        return np.exp(np.minimum(loss / np.maximum(count, 1e-12), _LARGEST_EXPONENT))

    losses, counts = -np.asarray(log_probs, dtype=np.float64), np.asarray(token_counts, dtype=np.float64)
    nll = fraction(float(losses.sum()), float(counts.sum()))
    return {
        "nll": nll,
        "bits_per_token": nll / math.log(2),
        "perplexity": math.exp(min(nll, _LARGEST_EXPONENT)),
        "items": len(losses),
        "tokens": int(counts.sum()),
        "interval": confidence_interval("perplexity", [losses, counts], perplexity) if interval else None,
    }
