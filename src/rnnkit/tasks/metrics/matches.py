"""Scores of things found in a text, which count only when they match exactly: spans and keyphrases."""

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
    """conlleval's scores: a span is right when its ends and its label are. `accuracy` is over tokens.

    Plain tags are spans of one token, so their F1 equals their accuracy.
    """
    tally = Tally((set(scheme.spans(tags)) for tags in gold), (set(scheme.spans(tags)) for tags in predicted))
    pairs = zip(chain.from_iterable(gold), chain.from_iterable(predicted), strict=True)
    right = sum(wanted == given for wanted, given in pairs)
    return {
        **tally.micro(),
        "accuracy": fraction(right, sum(map(len, gold))),
        "items": len(gold),
        "interval": tally.f1_interval() if interval else None,
        "per_label": tally.per_label(operator.attrgetter("label")),
    }


def keyword_scores(
    gold: Sequence[Iterable[str]], predicted: Sequence[Iterable[str]], *, interval: bool = True
) -> dict[str, Any]:
    """Exact-match scores over all documents' phrases. A gold phrase counts even if its text lacks it."""
    tally = Tally(*([set(map(phrase_key, phrases)) for phrases in side] for side in (gold, predicted)))
    return {**tally.micro(), "items": len(gold), "interval": tally.f1_interval() if interval else None}


def phrase_key(phrase: str) -> str:
    """What two phrases share when they match: all but case, spacing and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", phrase.casefold()).split())
