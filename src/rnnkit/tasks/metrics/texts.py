"""Metrics that compare generated text with references."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import regex

from rnnkit.inputs.text.tokens import compose
from rnnkit.tasks.metrics.bootstrap import Floats, confidence_interval

_HAN = regex.compile(r"\p{Han}")
# Line_Break=SA is Unicode's class for Thai, Lao, Khmer, Burmese and their relatives.
_OTHER_UNSPACED = regex.compile(r"[\p{Line_Break=SA}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Javanese}\p{Balinese}\p{Yi}]")


def bleu_tokenizer(texts: Sequence[str]) -> str:
    """Choose sacreBLEU's tokenizer: "zh" for Chinese, "char" for other scripts without spaces, or else "13a"."""
    text = "".join(texts)
    han, others = len(_HAN.findall(text)), len(_OTHER_UNSPACED.findall(text))
    if han + others <= 0.3 * len(text):
        return "13a"
    return "zh" if others < 0.05 * han else "char"


def translation_scores(
    references: Sequence[Sequence[str]], texts: Sequence[str], headline: str = "bleu", interval: bool = True
) -> dict[str, Any]:
    """sacreBLEU's cased BLEU and chrF, from 0 to 100, and the fraction of texts that equal one of their references.

    White space is normalised first. Without `interval`, BLEU and chrF are computed only if they are the `headline`.
    """
    from sacrebleu import BLEU, CHRF

    texts, references = list(map(_normalised, texts)), [list(map(_normalised, own)) for own in references]
    streams = list(zip_longest(*references))  # sacreBLEU's layout: all first references, then all second ones
    bleu = BLEU(tokenize=bleu_tokenizer(streams[0]), force=True)
    # Where no reference has a 4-gram, BLEU would be 0 for any text.
    bleu.effective_order = all(len(bleu.tokenizer(text).split()) < bleu.max_ngram_order for text in chain(*references))
    hits = [text in own for text, own in zip(texts, references, strict=True)]
    scores: dict[str, Any] = {}
    bootstrap_inputs: dict[str, Any] = {"exact_match": ([hits], lambda mean: mean)}
    for name, metric in ("bleu", bleu), ("chrf", CHRF()):
        if interval or name == headline:
            counts = np.array(metric._extract_corpus_statistics(texts, streams))
            scores[name] = metric._compute_score_from_stats(counts.sum(0).tolist()).score
            bootstrap_inputs[name] = counts.T, partial(_corpus_scores, metric, len(texts))
    scores["exact_match"] = float(np.mean(hits))
    if interval:
        scores["interval"] = confidence_interval(headline, *bootstrap_inputs[headline])
    return scores


def _corpus_scores(metric: Any, items: int, *means: Floats) -> Floats:
    """A sacreBLEU metric's score for each bootstrap resample, from the means of its n-gram statistics."""
    return np.array([metric._compute_score_from_stats(list(each * items)).score for each in np.array(means).T])


def _normalised(text: str) -> str:
    return " ".join(compose(text).split())


def common_length(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the longest common subsequence, by the bit-parallel method: a row of the table is one integer."""
    masks: dict[str, int] = {}
    for position, token in enumerate(first):
        masks[token] = masks.get(token, 0) | 1 << position
    row = all_ones = (1 << len(first)) - 1
    for token in second:
        matched = row & masks.get(token, 0)
        row = (row + matched | row - matched) & all_ones
    return len(first) - row.bit_count()
