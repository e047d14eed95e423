"""The confusion matrix of classes."""

from collections import Counter
from typing import Any

_MAX_MATRIX_LABELS = 1000  # the confusion matrix has a cell for each pair


def most_confused(confusions: Counter[tuple[str, str]], count: int) -> list[str]:
    """Choose up to `count` labels for a confusion matrix, preferring those in the most frequent errors. Sorted."""
    pairs = sorted(confusions, key=lambda pair: (pair[0] == pair[1], -confusions[pair], pair))
    return sorted(list(dict.fromkeys(label for pair in pairs for label in pair))[:count])


def confusion_matrix(confusions: Counter[tuple[str, str]]) -> dict[str, Any]:
    """Build a confusion matrix, {"labels", "counts"[gold][predicted]}, keeping the most confused labels if many."""
    labels = most_confused(confusions, _MAX_MATRIX_LABELS)
    numbers, counts = {label: at for at, label in enumerate(labels)}, [[0] * len(labels) for _ in labels]
    for (label, guess), count in confusions.items():
        if label in numbers and guess in numbers:
            counts[numbers[label]][numbers[guess]] = count
    return {"labels": labels, "counts": counts}
