"""Precision, recall and F1 over sets of spans, labels or phrases."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np

from rnnkit.tasks.metrics.bootstrap import Floats, confidence_interval


class Tally[T: Hashable]:
    """Compares each item's gold set with its predicted set."""

    def __init__(self, gold: Iterable[AbstractSet[T]], predicted: Iterable[AbstractSet[T]]) -> None:
        self._sets = [(true & found, found, true) for true, found in zip(gold, predicted, strict=True)]
        self._counts = np.array([[len(part) for part in parts] for parts in self._sets]).reshape(-1, 3)

    def micro(self) -> dict[str, float]:
        """Micro-averaged F1, precision and recall."""
        return _scores(*self._counts.sum(axis=0).tolist())

    def per_label(self, label_of: Callable[[T], str]) -> dict[str, dict[str, float]]:
        """F1, precision, recall and the gold count (`support`) of each label that is gold or predicted."""
        correct, predicted, gold = (
            Counter(label_of(element) for parts in self._sets for element in parts[column]) for column in range(3)
        )
        return {
            label: _scores(correct[label], predicted[label], gold[label]) | {"support": gold[label]}
            for label in sorted(predicted | gold)
        }

    def f1_interval(self) -> dict[str, Any] | None:
        def f1(correct: Floats, predicted: Floats, gold: Floats) -> Floats:
            return np.minimum(2 * correct / np.maximum(predicted + gold, 1e-12), 1.0)

        return confidence_interval("f1", self._counts.T, f1)


def fraction(part: float, whole: float) -> float:
    """`part / whole`, or 0 if `whole` is 0."""
    return part / whole if whole else 0.0


def _scores(correct: int, predicted: int, gold: int) -> dict[str, float]:
    return {
        "f1": fraction(2 * correct, predicted + gold),
        "precision": fraction(correct, predicted),
        "recall": fraction(correct, gold),
    }
