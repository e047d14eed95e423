"""Scores of classifiers. Macro averages are over the labels that were wanted or predicted."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.metrics.tally import Tally, fraction

_MOST_IN_MATRIX = 1000  # labels; the matrix has a cell for each pair


def most_confused(confusions: Counter[tuple[str, str]], count: int) -> list[str]:
    """Up to `count` labels, sorted: first both labels of each of the largest confusions, then those without errors."""
    pairs = sorted(confusions, key=lambda pair: (pair[0] == pair[1], -confusions[pair], pair))
    return sorted(list(dict.fromkeys(label for pair in pairs for label in pair))[:count])


def class_scores(gold: Sequence[str], predicted: Sequence[str], *, interval: bool = True) -> dict[str, Any]:
    """Scores with one label an item. `confusion["counts"]` is indexed [gold][predicted], for the most confused."""
    scores = multilabel_scores([[label] for label in gold], [[label] for label in predicted], interval=interval)
    del scores["micro_f1"]  # it equals the accuracy
    confusions = Counter(zip(gold, predicted, strict=True))
    labels = most_confused(confusions, _MOST_IN_MATRIX)
    numbers, counts = {label: at for at, label in enumerate(labels)}, [[0] * len(labels) for _ in labels]
    for (wanted, given), count in confusions.items():
        if wanted in numbers and given in numbers:
            counts[numbers[wanted]][numbers[given]] = count
    return scores | {"confusion": {"labels": labels, "counts": counts}}


def multilabel_scores(
    gold: Sequence[Collection[str]], predicted: Sequence[Collection[str]], *, interval: bool = True
) -> dict[str, Any]:
    """Scores with any number of labels an item. `accuracy` counts the items whose whole set is right."""
    wanted, given = [set(labels) for labels in gold], [set(labels) for labels in predicted]
    tally = Tally(wanted, given)
    per_label = tally.per_label(str)
    right = [one == other for one, other in zip(wanted, given, strict=True)]
    return {
        "accuracy": fraction(sum(right), len(right)),
        "macro_f1": fraction(sum(scores["f1"] for scores in per_label.values()), len(per_label)),
        "micro_f1": tally.micro()["f1"],
        "items": len(right),
        "interval": confidence_interval("accuracy", [right], lambda mean: mean) if interval else None,
        "per_label": per_label,
    }
