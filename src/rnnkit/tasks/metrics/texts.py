"""How near written texts are to their references."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from rnnkit.inputs.text.tokens import compose
from rnnkit.tasks.metrics.bootstrap import Floats, confidence_interval

_HAN = regex.compile(r"\p{Han}")
# Line_Break=SA is Unicode's class for Thai, Lao, Khmer, Burmese and their relatives.
_OTHER_UNSPACED = regex.compile(r"[\p{Line_Break=SA}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Javanese}\p{Balinese}\p{Yi}]")


def bleu_tokenizer(texts: Sequence[str]) -> str:
    """sacreBLEU's name for the tokenizer that suits the texts' script. Its Chinese one splits no other script."""
    text = "".join(texts)
    han, others = len(_HAN.findall(text)), len(_OTHER_UNSPACED.findall(text))
    if han + others <= 0.3 * len(text):
        return "13a"
    return "zh" if others < 0.05 * han else "char"


def translation_scores(
    references: Sequence[Sequence[str]], texts: Sequence[str], headline: str = "bleu", interval: bool = True
) -> dict[str, Any]:
    """sacreBLEU's cased BLEU and chrF, from 0 to 100, and the share of texts that equal one of their references.

    Any run of white space equals any other. Without `interval`, only the headline metric is computed.
    """
    from sacrebleu import BLEU, CHRF

    texts, references = list(map(_plain, texts)), [list(map(_plain, own)) for own in references]
    hits = [text in own for text, own in zip(texts, references, strict=True)]
    scores: dict[str, Any] = {}
    spans: dict[str, Any] = {"exact_match": ([hits], lambda mean: mean)}
    streams: Any = [
        [own[at] if at < len(own) else None for own in references] for at in range(max(map(len, references)))
    ]
    bleu = BLEU(tokenize=bleu_tokenizer([own[0] for own in references]), force=True)
    # Where no reference has a 4-gram, BLEU would be 0 for any text.
    bleu.effective_order = all(
        len(bleu.tokenizer(text).split()) < bleu.max_ngram_order for own in references for text in own
    )
    for name, metric in ("bleu", bleu), ("chrf", CHRF()):
        if interval or name == headline:
            counts = np.array(metric._extract_corpus_statistics(texts, streams))

            def of_means(*means: Floats, metric: Any = metric) -> Floats:
                return np.array(
                    [metric._compute_score_from_stats(list(each * len(texts))).score for each in np.array(means).T]
                )

            scores[name], spans[name] = (
                metric._compute_score_from_stats(counts.sum(0).tolist()).score,
                (counts.T, of_means),
            )
    scores["exact_match"] = float(np.mean(hits))
    return scores | {"interval": confidence_interval(headline, *spans[headline])} if interval else scores


def _plain(text: str) -> str:
    return " ".join(compose(text).split())


def common_length(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the longest common subsequence. A row of the usual table is held in the bits of one integer."""
    places: dict[str, int] = {}
    for place, token in enumerate(first):
        places[token] = places.get(token, 0) | 1 << place
    row = everything = (1 << len(first)) - 1
    for token in second:
        matched = row & places.get(token, 0)
        row = (row + matched | row - matched) & everything
    return len(first) - row.bit_count()
