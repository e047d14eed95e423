"""Helpers for class labels: assigning their ids, and turning logits into ranked probabilities."""

from collections.abc import Iterable, Sequence

import numpy as np

from rnnkit.batch import Array
from rnnkit.io.examples import show_all
from rnnkit.storage.schema import expect


def with_new(known: Sequence[str], found: Iterable[str]) -> list[str]:
    """Return `known` followed by the other labels of `found`, sorted, so that existing labels keep their ids."""
    return [*known, *sorted(set(found) - set(known))]


def numbering(labels: Sequence[str]) -> dict[str, int]:
    return {label: number for number, label in enumerate(labels)}


def listed(labels: Sequence[str]) -> str:
    """Format labels for a message, as their count followed by the first few."""
    return f"{len(labels):,} ({show_all(labels, 8)})"


def expect_distinct(labels: Sequence[str], least: int, most: int) -> None:
    expect(least <= len(labels) == len(set(labels)) <= most, f"{least} to {most} distinct labels")


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(axis=1, keepdims=True)


def sigmoid(scores: Array) -> Array:
    return np.exp(-np.logaddexp(0, -scores, dtype=np.float64))


def ranked(labels: Sequence[str] | Array, probabilities: Array, count: int | None = None) -> list[dict[str, float]]:
    """Return a {label: probability} dict per row of `probabilities`, most probable first, cut to `count` entries."""
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :count]
    names = np.asarray(labels, object)[order].tolist()
    values = probabilities[np.arange(len(order))[:, None], order].tolist()
    return list(map(dict, map(zip, names, values, strict=True)))
