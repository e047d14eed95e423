"""Where a model is wrong: which labels it confuses, and its worst examples."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rnnkit.tasks.classify import Classification
from rnnkit.tasks.keywords import Keyphrases
from rnnkit.tasks.lm import Likelihood
from rnnkit.tasks.metrics import phrase_key
from rnnkit.tasks.regress import Regression
from rnnkit.tasks.tag import Tagging

_WORST = 20


@dataclass(frozen=True)
class Mistake:
    """`cost` is in the unit that `measure` names; `index` counts the data's examples from 0."""

    index: int
    example: Any
    result: Any
    cost: float
    measure: str


class _Cost(NamedTuple):
    size: float
    measure: str


def _cost(example: Any, result: Any) -> _Cost:
    """How wrong a result is; 0 if it is right."""
    match result:
        case Tagging(tags=tags, label=label):
            wrong = sum(wanted != given for wanted, given in zip(example.tags, tags, strict=True))
            return _Cost(wrong + (None not in (example.label, label) and example.label != label), "wrong tags")
        case Classification(labels=labels, probabilities=probabilities):
            wanted = set(example.labels)
            gaps = (abs((label in wanted) - probabilities.get(label, 0)) for label in wanted ^ set(labels))
            return _Cost(sum(gaps), "misplaced probability")
        case Regression(value=value):
            return _Cost(abs(value - example.value), "absolute error")
        case Keyphrases(keywords=keywords):
            differing = set(map(phrase_key, keywords)) ^ set(map(phrase_key, example.keywords))
            return _Cost(len(differing), "missed and extra")
        case Likelihood(log_prob=log_prob, length=length):
            return _Cost(-log_prob / max(length, 1), "nats a token")
    raise TypeError(f"no cost is defined for a {type(result).__name__}")


def worst(examples: Sequence[Any], results: Sequence[Any]) -> list[Mistake]:
    """The costliest mistakes, worst first."""
    costs = list(map(_cost, examples, results))
    indices = heapq.nlargest(_WORST, range(len(costs)), key=costs.__getitem__)
    return [Mistake(at, examples[at], results[at], *costs[at]) for at in indices if costs[at].size > 0]


def _pairs(example: Any, result: Any) -> Iterator[tuple[str, str]]:
    if isinstance(result, Tagging):
        yield from zip(example.tags, result.tags, strict=True)
    elif isinstance(result, Classification):
        right = set(example.labels) & set(result.labels)
        yield from ((label, label) for label in right)
        missed, extra = ([label for label in side if label not in right] for side in (example.labels, result.labels))
        if missed or extra:
            yield from ((wanted, given) for wanted in missed or [""] for given in extra or [""])


def confusions(examples: Sequence[Any], results: Sequence[Any]) -> Counter[tuple[str, str]]:
    """How often each true tag or label got each prediction; empty for a task that has neither.

    With several labels an item, each missed label pairs with each extra one, or with "" where there is none.
    """
    return Counter(pair for both in zip(examples, results, strict=True) for pair in _pairs(*both))
