"""Scores of classifiers. Macro averages are over the labels that were wanted or predicted."""

from collections.abc import Collection, Sequence
from typing import Any

from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.metrics.tally import Tally, fraction


def class_scores(gold: Sequence[str], predicted: Sequence[str], *, interval: bool = True) -> dict[str, Any]:
    """Scores with one label an item. `confusion["counts"]` is indexed [gold][predicted]."""
    scores = multilabel_scores([[label] for label in gold], [[label] for label in predicted], interval=interval)
    del scores["micro_f1"]  # it equals the accuracy
    labels = list(scores["per_label"])
    numbers, counts = {label: at for at, label in enumerate(labels)}, [[0] * len(labels) for _ in labels]
    for wanted, given in zip(gold, predicted, strict=True):
        counts[numbers[wanted]][numbers[given]] += 1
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
