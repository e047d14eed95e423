"""classify: a label, or several, for a whole item."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self

import numpy as np

from rnnkit.data.examples import Dataset, Input, Labelled
from rnnkit.data.labels import require_classes, unseen_labels
from rnnkit.data.readers import read_labelled
from rnnkit.features.batch import Array, Rows
from rnnkit.options import Options
from rnnkit.tasks.base import Outputs, Scores, Split, Task, listed, numbering, with_new
from rnnkit.tasks.hashed import fit_features
from rnnkit.tasks.items import best_blend, blend, item_defaults, ranked, sigmoid, softmax
from rnnkit.tasks.metrics import class_scores, multilabel_scores

_SCALES = (0.6, 0.8, 1.0, 1.25, 1.6)


class _Unranked:
    """Fills in `probabilities` at its first use. With thousands of labels that costs far more than the network."""

    __slots__ = ("_unranked",)
    _unranked: tuple[Array, Array]  # the labels, and their probabilities

    def __getattr__(self, name: str) -> Any:
        if name != "probabilities":
            return super().__getattribute__(name)
        setattr(self, name, probabilities := self._ranked())
        return probabilities

    def _ranked(self, count: int | None = None) -> dict[str, float]:
        names, row = self._unranked
        return ranked(names, row[None], count)[0]


@dataclass(slots=True)
class Classification(_Unranked):
    label: str
    """The most probable label."""
    labels: list[str]
    """Every label that applies. That is `label` alone, unless the model learned several labels an item."""
    probabilities: dict[str, float]
    """Most probable first."""

    @classmethod
    def unranked(cls, label: str, labels: list[str], names: Array, probabilities: Array) -> Self:
        result = cls.__new__(cls)
        result.label, result.labels = label, labels
        result._unranked = names, probabilities  # type: ignore[misc]  # mypy overlooks an inherited slot
        return result

    def top(self, count: int) -> "Classification":
        """The same result with only the `count` highest probabilities."""
        highest = self._ranked(count) if hasattr(self, "_unranked") else dict(islice(self.probabilities.items(), count))
        return Classification(self.label, self.labels, highest)


@dataclass
class Classify(Task[Labelled, Classification]):
    labels: list[str]
    class_weights: list[float]
    several: bool
    """Whether an item may have any number of labels, each with a probability of its own."""
    threshold: float = 0.5
    blend: Sequence[float] = (0.5, 0.5)

    name = "classify"
    headline = "accuracy"
    read = staticmethod(read_labelled)

    @staticmethod
    def input_of(example: Labelled) -> Input:
        return example.input

    @staticmethod
    def stratum(example: Labelled) -> Hashable:
        return example.labels[:1]

    @staticmethod
    def classes(examples: Sequence[Labelled]) -> list[set[Hashable]]:
        return [set(example.labels) for example in examples]

    @staticmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        return item_defaults(split, given)

    @classmethod
    def fit(cls, data: Dataset[Labelled], split: Split, options: Options, earlier: Self | None) -> Self:
        counts = Counter(label for example in data.examples for label in example.labels)
        labels = with_new(earlier.labels if earlier else [], counts)
        require_classes(chain(counts.elements(), earlier.labels if earlier else []), data.name)
        several = any(len(example.labels) != 1 for example in data.examples) or bool(earlier and earlier.several)
        even = counts.total() / max(len(counts), 1)
        weights = [even / counts[label] if options.balance and counts[label] else 1.0 for label in labels]
        features = fit_features(split, options, earlier, len(labels), groups=list(map(cls.stratum, data.examples)))
        return cls(features, labels, weights, several)

    def targets(self, examples: Sequence[Labelled], split: Split) -> dict[str, Rows]:
        numbers = numbering(self.labels)
        return {"labels": Rows.of([[numbers[label] for label in item.labels if label in numbers] for item in examples])}

    def tune(self, examples: Sequence[Labelled], split: Split, outputs: Outputs) -> None:
        gold = self.targets(examples, split)["labels"]
        truth = np.zeros(outputs["scores"].shape, bool)
        truth[gold.owners(), gold.values] = True

        def loss(scores: Array) -> float:
            weights = np.array(self.class_weights)
            if self.several:
                return float(np.where(truth, weights * np.logaddexp(0, -scores), np.logaddexp(0, scores)).sum())
            return float(-np.log(softmax(scores)[gold.owners(), gold.values] + 1e-30) @ weights[gold.values])

        self.blend = best_blend(outputs, loss, _SCALES)
        if self.several:
            probabilities = self._probabilities(outputs)

            def f1(threshold: float) -> float:
                chosen = probabilities >= threshold
                return float(2 * (chosen & truth).sum() / max(chosen.sum() + truth.sum(), 1))

            self.threshold = max((0.5, 0.45, 0.4, 0.6, 0.35, 0.3, 0.7, 0.25, 0.2, 0.8, 0.15, 0.1), key=f1)

    def _probabilities(self, outputs: Outputs) -> Array:
        return (sigmoid if self.several else softmax)(blend(outputs, self.blend))

    def results(self, split: Split, outputs: Outputs) -> list[Classification]:
        results, names, probabilities = [], np.array(self.labels, object), self._probabilities(outputs)
        for best, row in zip(names[probabilities.argmax(axis=1)].tolist(), probabilities, strict=True):
            labels = [best]
            if self.several:
                chosen = row >= self.threshold
                labels = list(ranked(names[chosen], row[None, chosen])[0])
            results.append(Classification.unranked(best, labels, names, row))
        return results

    def scores(self, examples: Sequence[Labelled], results: Sequence[Classification], interval: bool = True) -> Scores:
        if self.several or any(len(example.labels) != 1 for example in examples):
            gold = [example.labels for example in examples]
            return multilabel_scores(gold, [result.labels for result in results], interval=interval)
        labels = [example.labels[0] for example in examples]
        return class_scores(labels, [result.label for result in results], interval=interval)

    def unseen(self, examples: Sequence[Labelled]) -> list[str]:
        return unseen_labels(self.labels, (label for example in examples for label in example.labels))

    def describe(self) -> dict[str, Any]:
        return {"labels, any number an item" if self.several else "labels": listed(self.labels)}
