"""Precision, recall and F1 from counts of things that were right, predicted and wanted."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np

from rnnkit.tasks.metrics.bootstrap import Floats, confidence_interval


class Tally[T: Hashable]:
    """Compares each item's set of gold things (spans, labels, phrases) with its predicted set."""

    def __init__(self, gold: Iterable[AbstractSet[T]], predicted: Iterable[AbstractSet[T]]) -> None:
        self._sets = [(wanted & given, given, wanted) for wanted, given in zip(gold, predicted, strict=True)]
        self._counts = np.array([[len(part) for part in parts] for parts in self._sets]).reshape(-1, 3)

    def micro(self) -> dict[str, float]:
        """F1, precision and recall over all things of all items."""
        return _scores(*self._counts.sum(axis=0).tolist())

    def per_label(self, label_of: Callable[[T], str]) -> dict[str, dict[str, float]]:
        """The scores and the gold count (`support`) of each label that was wanted or predicted."""
        right, given, wanted = (
            Counter(label_of(thing) for parts in self._sets for thing in parts[column]) for column in range(3)
        )
        return {
            label: _scores(right[label], given[label], wanted[label]) | {"support": wanted[label]}
            for label in sorted(given | wanted)
        }

    def f1_interval(self) -> dict[str, Any] | None:
        def f1(right: Floats, given: Floats, wanted: Floats) -> Floats:
            return np.minimum(2 * right / np.maximum(given + wanted, 1e-12), 1.0)

        return confidence_interval("f1", self._counts.T, f1)


def fraction(part: float, whole: float) -> float:
    """`part / whole`, or 0 when there is no whole."""
    return part / whole if whole else 0.0


def _scores(right: int, given: int, wanted: int) -> dict[str, float]:
    return {
        "f1": fraction(2 * right, given + wanted),
        "precision": fraction(right, given),
        "recall": fraction(right, wanted),
    }
