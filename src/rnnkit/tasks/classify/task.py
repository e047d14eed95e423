"""The `Task` class of `classify`, and its results."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rnnkit import limits
from rnnkit.batch import Array, Rows
from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.fitting import fit_features
from rnnkit.io.examples import Dataset, Labelled, LabelType
from rnnkit.io.labels import require_classes, unseen_labels
from rnnkit.io.readers import read_labelled
from rnnkit.options import TopDecoding
from rnnkit.storage.schema import expect
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.classify import ClassifyOptions
from rnnkit.tasks.classify.blending import Blend, best_blend, blend, linear_part
from rnnkit.tasks.defaults import OptionValues, item_defaults
from rnnkit.tasks.display import Block, Excerpt, LabelDiff
from rnnkit.tasks.labels import (
    as_given,
    common_type,
    empty_inputs,
    expect_distinct,
    listed,
    numbering,
    ranked,
    sigmoid,
    softmax,
    with_new,
)
from rnnkit.tasks.metrics import class_scores, f1_by_threshold, multilabel_scores

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_LOGIT_SCALES = (0.5, 0.65, 0.8, 1.0, 1.25, 1.6, 2.0, 2.6)  # inverse temperatures to try in calibration
_THRESHOLDS = (0.5, 0.45, 0.4, 0.6, 0.35, 0.3, 0.7, 0.25, 0.2, 0.8, 0.15, 0.1)  # a tie goes to the first


class _LazyProbabilities:
    """Mixin that builds the sorted `probabilities` dict on first access, as that is slow with thousands of labels."""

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
class Classification(_LazyProbabilities):
    """The result of `classify` for one input."""

    label: Any
    """The most probable label: a string, or an integer or boolean if it was given as one. None for an empty input."""
    labels: list[Any]
    """The predicted labels, most probable first.

    For a single-label model, that is `[label]`. For a multi-label model, it is every label whose probability reaches
    the model's threshold, and may be empty.
    """
    probabilities: dict[Any, float]
    """The probability of each label, highest first. A multi-label model's probabilities need not sum to 1."""

    @classmethod
    def unranked(cls, label: str, labels: list[str], names: Array, probabilities: Array) -> Self:
        """Create a `Classification` whose `probabilities` dict is built and sorted only on first access."""
        result = cls.__new__(cls)
        result.label, result.labels = label, labels
        result._unranked = names, probabilities  # type: ignore[misc]  # mypy overlooks an inherited slot
        return result

    def top(self, count: int) -> Classification:
        """The same result with only the `count` highest probabilities."""
        highest = self._ranked(count) if hasattr(self, "_unranked") else dict(islice(self.probabilities.items(), count))
        return Classification(self.label, self.labels, highest)


class Classify(Task[Labelled, Classification, ClassifyOptions]):
    """Single-label or multi-label classification, by an ensemble of the network and, if present, a linear model."""

    labels: list[str]
    class_weights: list[float]
    """The weight of each label in the loss. All are 1 unless the model was trained with `balance`."""
    multi_label: bool
    """Whether an item may have any number of labels, each with an independent probability."""
    threshold: float = 0.5
    """The minimum probability for a multi-label model to predict a label."""
    blend: Blend = (0.5, 0.5)
    label_type: LabelType = "str"

    name = "classify"
    metric = "accuracy"
    options_class = ClassifyOptions
    decoding_class = TopDecoding
    read = staticmethod(read_labelled)

    def __post_init__(self) -> None:
        expect_distinct(self.labels, 2, limits.LABELS)
        expect(len(self.class_weights) == len(self.labels), "a weight for each label")
        as_given(self.labels, self.label_type)  # raises if they are not of that type

    @property
    def linear_outputs(self) -> int:
        return len(self.labels)

    @staticmethod
    def stratum(example: Labelled) -> Hashable:
        return example.labels[:1]

    @staticmethod
    def classes(example: Labelled) -> set[Hashable]:
        return set(example.labels)

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        # Beside a solved linear model, accuracy differs between epochs by a few items. Its maximum is then noise, and
        # can fall on an epoch at which the network has learned nothing yet.
        blended = (
            tokenized.preprocessor.kind == "text" and overrides.get("direct", True) and "patience" not in overrides
        )
        return item_defaults(tokenized, overrides) | ({"keep": "last"} if blended else {})

    @classmethod
    def fit(cls, data: Dataset[Labelled], tokenized: Tokenized, options: ClassifyOptions, initial: Self | None) -> Self:
        counts = Counter(label for example in data.examples for label in example.labels)
        labels = with_new(initial.labels if initial else [], counts)
        require_classes(chain(counts.elements(), initial.labels if initial else []), data.name)
        multi_label = _is_multi_label(data.examples) or bool(initial and initial.multi_label)
        mean_count = counts.total() / max(len(counts), 1)
        weights = [mean_count / counts[label] if options.balance and counts[label] else 1.0 for label in labels]
        features = fit_features(tokenized, options, initial, len(labels), groups=list(map(cls.stratum, data.examples)))
        label_type = common_type(data.label_type, initial.label_type if initial else None)
        return cls(features, labels, weights, multi_label, label_type=label_type)

    def targets(self, examples: Sequence[Labelled], tokenized: Tokenized) -> dict[str, Rows]:
        numbers = numbering(self.labels)
        return {"labels": Rows.of([[numbers[label] for label in item.labels if label in numbers] for item in examples])}

    def tune(self, examples: Sequence[Labelled], tokenized: Tokenized, outputs: Outputs) -> None:
        """Choose the ensemble weights by log loss, and then the multi-label threshold by micro-averaged F1."""
        gold = self.targets(examples, tokenized)["labels"]
        truth = np.zeros(outputs["scores"].shape, bool)
        truth[gold.row_ids(), gold.values] = True

        def loss(scores: Array) -> float:
            weights = np.array(self.class_weights)
            if self.multi_label:
                return float(np.where(truth, weights * np.logaddexp(0, -scores), np.logaddexp(0, scores)).sum())
            return float(-np.log(softmax(scores)[gold.row_ids(), gold.values] + 1e-30) @ weights[gold.values])

        self.blend = best_blend(outputs, loss, _LOGIT_SCALES)
        if self.multi_label:
            f1 = f1_by_threshold(self._probabilities(outputs), truth, int(truth.sum()), _THRESHOLDS)
            self.threshold = _THRESHOLDS[f1.argmax()]

    def without_network(self) -> Self | None:
        return linear_part(self, self.blend)

    def _probabilities(self, outputs: Outputs) -> Array:
        return (sigmoid if self.multi_label else softmax)(blend(outputs, self.blend))

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Classification]:
        results, names, probabilities = [], np.array(self.labels, object), self._probabilities(outputs)
        for best, row in zip(names[probabilities.argmax(axis=1)].tolist(), probabilities, strict=True):
            labels = [best]
            if self.multi_label:
                chosen = row >= self.threshold
                labels = list(ranked(names[chosen], row[None, chosen])[0])
            results.append(Classification.unranked(best, labels, names, row))
        return results

    def reading(self) -> dict[str, Any]:
        return super().reading() | {"labels": self.labels}

    def returned(self, inputs: Sequence[Any], results: list[Classification]) -> list[Classification]:
        if self.label_type != "str":
            given = as_given(self.labels, self.label_type)
            names = np.array(list(given.values()), object)
            for index, each in enumerate(results):
                labels = [given[label] for label in each.labels]
                results[index] = Classification.unranked(given[each.label], labels, names, each._unranked[1])
        for index in empty_inputs(inputs):
            results[index] = Classification(None, [], {})
        return results

    def cells(self, input: Any, result: Classification) -> dict[str, Any]:
        best = result.top(max(len(result.labels), 1)).probabilities
        if self.multi_label:
            return {"prediction": result.labels, "confidence": [round(best[label], 4) for label in result.labels]}
        return {"prediction": result.label, "confidence": round(best[result.label], 4) if best else None}

    def baseline(self, examples: Sequence[Labelled]) -> Scores:
        counts = Counter(frozenset(example.labels) for example in examples)
        return {"majority_accuracy": max(counts.values()) / len(examples)} if examples else {}

    def scores(self, examples: Sequence[Labelled], results: Sequence[Classification], interval: bool = True) -> Scores:
        if self.multi_label or _is_multi_label(examples):
            gold = [example.labels for example in examples]
            return multilabel_scores(gold, [result.labels for result in results], interval=interval)
        labels = [example.labels[0] for example in examples]
        return class_scores(labels, [result.label for result in results], interval=interval)

    def unseen(self, examples: Sequence[Labelled]) -> list[str]:
        return unseen_labels(self.labels, (label for example in examples for label in example.labels))

    def describe(self) -> dict[str, Any]:
        return {"labels, any number per item" if self.multi_label else "labels": listed(self.labels)}

    def head(self, size: int, options: ClassifyOptions, encoder: Encoder, cell: CellFactory) -> Head:
        from rnnkit.tasks.classify.head import LabelHead

        return LabelHead(size, self.class_weights, self.multi_label, encoder)

    def printed(self, result: Classification) -> list[str]:
        return list(map(str, result.labels))

    def cost(self, example: Labelled, result: Classification) -> tuple[float, str]:
        true = set(example.labels)
        errors = (abs((label in true) - result.probabilities.get(label, 0)) for label in true ^ set(result.labels))
        return sum(errors), "misplaced probability"

    def confusions(self, example: Labelled, result: Classification) -> Iterator[tuple[str, str]]:
        """Yield (true, predicted) pairs for the confusion matrix. Each missed label is paired with each extra one."""
        right = set(example.labels) & set(result.labels)
        yield from ((label, label) for label in right)
        missed, extra = ([label for label in side if label not in right] for side in (example.labels, result.labels))
        if missed or extra:
            yield from product(missed or [""], extra or [""])

    def display(self, example: Labelled, result: Classification) -> list[Block]:
        return [Excerpt(example.input), LabelDiff(example.labels, result.labels)]


def _is_multi_label(examples: Sequence[Labelled]) -> bool:
    return any(len(example.labels) != 1 for example in examples)
