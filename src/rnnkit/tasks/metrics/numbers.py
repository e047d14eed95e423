"""Scores of predicted numbers and of language models."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnkit.tasks.metrics.bootstrap import Floats, confidence_interval
from rnnkit.tasks.metrics.tally import fraction

_LARGEST_EXPONENT = 700  # beyond it, exp overflows, and JSON has no infinity


def regression_scores(gold: ArrayLike, predicted: ArrayLike, *, interval: bool = True) -> dict[str, Any]:
    """Errors in the target's units, and R². Where the gold values are all equal, R² is 1 if exact, else 0."""
    wanted = np.asarray(gold, dtype=np.float64)
    errors = np.asarray(predicted, dtype=np.float64).reshape(wanted.shape) - wanted
    squared = float(np.mean(errors**2))
    return {
        "rmse": math.sqrt(squared),
        "mae": float(np.mean(np.abs(errors))),
        "r2": 1 - squared / float(wanted.var()) if np.ptp(wanted) else float(squared == 0),
        "items": len(wanted),
        "interval": confidence_interval("rmse", [errors**2], np.sqrt) if interval else None,
    }


def language_scores(log_probs: ArrayLike, token_counts: ArrayLike, *, interval: bool = True) -> dict[str, Any]:
    """Scores from each item's log probability in nats and its number of predicted tokens.

    The items of a running text are stretches of it; a single stretch gives no interval.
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
