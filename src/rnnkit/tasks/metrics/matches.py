"""Exact-match metrics for spans and key phrases."""

import operator
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from rnnkit.io.schemes import Scheme
from rnnkit.tasks.metrics.tally import Tally, fraction


def tag_scores(
    gold: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]], scheme: Scheme, *, interval: bool = True
) -> dict[str, Any]:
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
        "per_label": tally.per_label(operator.attrgetter("label")),
    }


def keyword_scores(
    gold: Sequence[Iterable[str]], predicted: Sequence[Iterable[str]], *, interval: bool = True
) -> dict[str, Any]:
    """Micro-averaged exact-match metrics. A gold phrase counts even if it does not occur in its document."""
    tally = Tally(*([set(map(phrase_key, phrases)) for phrases in side] for side in (gold, predicted)))
    return {**tally.micro(), "items": len(gold), "interval": tally.f1_interval() if interval else None}


def phrase_key(phrase: str) -> str:
    """Normalise a phrase's case, spacing and Unicode composition, for matching."""
    return " ".join(unicodedata.normalize("NFC", phrase.casefold()).split())
