"""The scores of each task, as dicts ready for JSON, with a confidence interval for the headline metric."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from rnnkit.batch import Array
from rnnkit.io.schemes import Scheme
from rnnkit.tasks.base import Scores
from rnnkit.tasks.metrics.bootstrap import Floats, confidence_interval
from rnnkit.tasks.metrics.confusion import confusion_matrix

_LARGEST_EXPONENT = 700  # beyond it, exp overflows, and JSON has no infinity
_LARGEST_ROOT = 1e150  # likewise for a square


class Tally[T: Hashable]:
    """Precision, recall and F1, from each item's gold and predicted set of spans, labels or phrases."""

    def __init__(self, gold: Iterable[set[T]], predicted: Iterable[set[T]]) -> None:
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

    def f1_interval(self) -> Scores | None:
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


def f1_by_threshold(probabilities: Array, is_gold: Array, gold_count: int, thresholds: Iterable[float]) -> Floats:
    """The micro-averaged F1 of predicting the candidates whose probability reaches each threshold."""
    masks = (probabilities >= threshold for threshold in thresholds)
    return np.array([fraction(2 * int((each & is_gold).sum()), int(each.sum()) + gold_count) for each in masks])


def class_scores(gold: Sequence[str], predicted: Sequence[str], *, interval: bool = True) -> Scores:
    """Single-label metrics, with a confusion matrix."""
    scores = multilabel_scores([[label] for label in gold], [[label] for label in predicted], interval=interval)
    del scores["micro_f1"]  # it equals the accuracy
    return scores | {"confusion": confusion_matrix(Counter(zip(gold, predicted, strict=True)))}


def multilabel_scores(
    gold: Sequence[Collection[str]], predicted: Sequence[Collection[str]], *, interval: bool = True
) -> Scores:
    """Compute multi-label metrics: subset accuracy, micro F1, and macro F1 over all gold or predicted labels."""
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


def tag_scores(
    gold: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]], scheme: Scheme, *, interval: bool = True
) -> Scores:
    """The metrics of conlleval: a span is correct if its boundaries and its label are. `accuracy` is over tokens.

    Plain tags are spans of one token, so their F1 equals their accuracy.
    """
    tally = Tally((set(scheme.spans(tags)) for tags in gold), (set(scheme.spans(tags)) for tags in predicted))
    pairs = zip(chain.from_iterable(gold), chain.from_iterable(predicted), strict=True)
    correct = sum(tag == guess for tag, guess in pairs)
    return {
        **tally.micro(),
        "accuracy": fraction(correct, sum(map(len, gold))),
        "items": len(gold),
        "interval": tally.f1_interval() if interval else None,
        "per_label": tally.per_label(lambda span: span.label),
    }


def keyword_scores(
    gold: Sequence[Iterable[str]], predicted: Sequence[Iterable[str]], *, interval: bool = True
) -> Scores:
    """Micro-averaged exact-match metrics. A gold phrase counts even if it does not occur in its document."""
    tally = Tally(*([set(map(phrase_key, phrases)) for phrases in side] for side in (gold, predicted)))
    return {**tally.micro(), "items": len(gold), "interval": tally.f1_interval() if interval else None}


def phrase_key(phrase: str) -> str:
    """Normalise a phrase's case, spacing and Unicode composition, for matching."""
    return " ".join(unicodedata.normalize("NFC", phrase.casefold()).split())


def magnitude(values: Floats) -> float:
    """A power of two near the largest absolute value. Dividing by it keeps squares from overflow and underflow."""
    return math.ldexp(0.5, math.frexp(np.abs(values).max())[1])


def regression_scores(gold: ArrayLike, predicted: ArrayLike, *, interval: bool = True) -> Scores:
    """RMSE and MAE in the target's units, and R². If the gold values are all equal, R² is 1 if exact, else 0."""
    labels = np.asarray(gold, dtype=np.float64)
    errors = np.asarray(predicted, dtype=np.float64).reshape(labels.shape) - labels
    scale, label_scale = magnitude(errors), magnitude(labels)
    squares = (errors / scale) ** 2
    rmse, deviation = scale * math.sqrt(squares.mean()), label_scale * float((labels / label_scale).std())
    return {
        "rmse": rmse,
        "mae": scale * float(np.abs(errors / scale).mean()),
        "r2": 1 - min(rmse / deviation, _LARGEST_ROOT) ** 2 if deviation and np.ptp(labels) else float(rmse == 0),
        "items": len(labels),
        "interval": confidence_interval("rmse", [squares], lambda mean: scale * np.sqrt(mean)) if interval else None,
    }


def language_scores(log_probs: ArrayLike, token_counts: ArrayLike, *, interval: bool = True) -> Scores:
    """Per-token metrics, from each item's log probability in nats and its number of predicted tokens.

    The items of a running text are its passages; a single passage gives no interval.
    """

    def perplexity(loss: Floats, count: Floats) -> Floats:
        return np.exp(np.minimum(loss / np.maximum(count, 1e-12), _LARGEST_EXPONENT))

    losses, counts = -np.asarray(log_probs, dtype=np.float64), np.asarray(token_counts, dtype=np.float64)
    nll = fraction(float(losses.sum()), float(counts.sum()))
    return {
        "nll": nll,
        "bits_per_token": nll / math.log(2),
        "perplexity": math.exp(min(nll, _LARGEST_EXPONENT)),
        "items": len(losses),
        "tokens": int(counts.sum()),
        "interval": confidence_interval("perplexity", [losses, counts], perplexity) if interval else None,
    }
