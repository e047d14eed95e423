"""Classification metrics. Macro averages are over the labels that occur in the gold data or in the predictions."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.metrics.tally import Tally, fraction

_MAX_MATRIX_LABELS = 1000  # the confusion matrix has a cell for each pair


def most_confused(confusions: Counter[tuple[str, str]], count: int) -> list[str]:
    """Up to `count` labels, sorted: first both labels of each of the largest confusions, then those without errors."""
    pairs = sorted(confusions, key=lambda pair: (pair[0] == pair[1], -confusions[pair], pair))
    return sorted(list(dict.fromkeys(label for pair in pairs for label in pair))[:count])


def class_scores(gold: Sequence[str], predicted: Sequence[str], *, interval: bool = True) -> dict[str, Any]:
    """Single-label metrics. `confusion["counts"]` is indexed [gold][predicted], for the most confused labels."""
    scores = multilabel_scores([[label] for label in gold], [[label] for label in predicted], interval=interval)
    del scores["micro_f1"]  # it equals the accuracy
    confusions = Counter(zip(gold, predicted, strict=True))
    labels = most_confused(confusions, _MAX_MATRIX_LABELS)
    numbers, counts = {label: at for at, label in enumerate(labels)}, [[0] * len(labels) for _ in labels]
    for (label, guess), count in confusions.items():
        if label in numbers and guess in numbers:
            counts[numbers[label]][numbers[guess]] = count
    return scores | {"confusion": {"labels": labels, "counts": counts}}


def multilabel_scores(
    gold: Sequence[Collection[str]], predicted: Sequence[Collection[str]], *, interval: bool = True
) -> dict[str, Any]:
    """Multi-label metrics. `accuracy` is subset accuracy: an item is correct only if its whole set of labels is."""
    gold_sets, predicted_sets = [set(labels) for labels in gold], [set(labels) for labels in predicted]
    tally = Tally(gold_sets, predicted_sets)
    per_label = tally.per_label(str)
    correct = [one == other for one, other in zip(gold_sets, predicted_sets, strict=True)]
    return {
        "accuracy": fraction(sum(correct), len(correct)),
        "macro_f1": fraction(sum(scores["f1"] for scores in per_label.values()), len(per_label)),
        "micro_f1": tally.micro()["f1"],
        "items": len(correct),
        "interval": confidence_interval("accuracy", [correct], lambda mean: mean) if interval else None,
        "per_label": per_label,
    }
