"""What the tasks with one answer an item share: their defaults, and the blend of network and linear model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnkit.features.batch import Array
from rnnkit.tasks.base import Outputs, Split, schedule
from rnnkit.tasks.hashed import batch_items
from rnnkit.tasks.media_defaults import media_defaults


def item_defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
    if split.splitter.kind != "text":
        return media_defaults(split)
    return {
        **schedule(split, batch_tokens=640, steps=1600, epochs=(4, 40), batch_items=batch_items(split, 16)),
        "cell": "gru",
        "hidden": 48,
        "embedding": 48,
        "embedding_rate": 0.6 if given.get("vectors") else 1.0 if split.splitter.unit == "char" else 3.0,
        "weight_decay": 0.1,
        "dropout": 0.4,
        "vocabulary": 20_000,
    }


def blend(outputs: Outputs, weights: Sequence[float]) -> Array:
    """The scores (items, outputs) of the network and of the linear model, each times its weight."""
    if "direct" not in outputs:
        return outputs["scores"] * sum(weights)
    return outputs["scores"] * weights[0] + outputs["direct"] * weights[1]


def best_blend(outputs: Outputs, loss: Callable[[Array], float], scales: Sequence[float] = (1.0,)) -> list[float]:
    """The weights with the lowest validation loss. Where word order matters, the linear model's falls to 0."""

    def cost(weights: list[float]) -> float:
        return loss(blend(outputs, weights))

    shares = np.linspace(0, 1, 11).tolist() if "direct" in outputs else [0.0]
    return min(([scale * (1 - share), scale * share] for scale in scales for share in shares), key=cost)


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(axis=1, keepdims=True)


def sigmoid(scores: Array) -> Array:
    return np.exp(-np.logaddexp(0, -scores, dtype=np.float64))


def ranked(labels: Sequence[str] | Array, probabilities: Array, count: int | None = None) -> list[dict[str, float]]:
    """For each item, label to probability, most probable first: all, or the first `count`."""
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :count]
    names = np.asarray(labels, object)[order].tolist()
    values = probabilities[np.arange(len(order))[:, None], order].tolist()
    return list(map(dict, map(zip, names, values)))
