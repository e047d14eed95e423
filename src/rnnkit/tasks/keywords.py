"""keywords: the key phrases of a document, best first. Every run of a few tokens is scored as a candidate."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rnnkit.data.examples import Dataset, Keyworded, Text
from rnnkit.data.readers import read_keyworded
from rnnkit.errors import DataError, OptionError
from rnnkit.features.batch import Rows, lengths_of
from rnnkit.features.tokens import Tokenizer, choose_unit, locate
from rnnkit.options import Options, Unit
from rnnkit.tasks.base import Outputs, Scores, Split, Task, schedule
from rnnkit.tasks.hashed import fit_features
from rnnkit.tasks.metrics import keyword_scores, phrase_key

_WIDEST = 16
_THRESHOLDS = np.arange(0.05, 0.9, 0.01).round(2)


@dataclass(slots=True)
class Keyphrases:
    keywords: list[str]
    """As written in the text, best first."""
    confidences: list[float]


@dataclass
class Keywords(Task[Keyworded, Keyphrases]):
    width: int
    """The most tokens in a candidate."""
    threshold: float = 0.3

    name = "keywords"
    headline = "f1"
    read = staticmethod(read_keyworded)

    @staticmethod
    def input_of(example: Keyworded) -> Text:
        return example.text

    @classmethod
    def tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        if unit == "subword":
            raise OptionError("--unit subword does not fit keywords, which are made of whole words or characters")
        return Tokenizer.fit(texts, unit or choose_unit(texts), aligned=True)

    @staticmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        return {
            **schedule(split, batch_tokens=768, steps=1500, epochs=(4, 40), batch_items=2),
            "hidden": 96,
            "embedding": 96,
            "dropout": 0.5,
            "learning_rate": 0.002,
            "vocabulary": 28_000,
        }

    @classmethod
    def fit(cls, data: Dataset[Keyworded], split: Split, options: Options, earlier: Self | None) -> Self:
        found = [_occurrences(*pair, split.tokenizer) for pair in zip(split.steps, data.examples, strict=True)]
        sizes = [size for occurrences in found for _, size in occurrences]
        if not sizes:
            raise DataError(f"{data.name}: no keyword occurs in its text; expected keywords taken from the text")
        width = min(int(np.quantile(sizes, 0.99, method="higher")), _WIDEST)
        return cls(fit_features(split, options, earlier), max(width, earlier.width if earlier else 1))

    def targets(self, examples: Sequence[Keyworded], split: Split) -> dict[str, Rows]:
        """Each occurrence of a keyword, numbered within its item as first token x width + tokens - 1."""
        found = [_occurrences(*pair, split.tokenizer) for pair in zip(split.steps, examples, strict=True)]
        rows = [[first * self.width + size - 1 for first, size in spans if size <= self.width] for spans in found]
        return {"spans": Rows.of(rows)}

    def results(self, split: Split, outputs: Outputs) -> list[Keyphrases]:
        return self._above(self.threshold, split, outputs)

    def _above(self, threshold: float, split: Split, outputs: Outputs) -> list[Keyphrases]:
        """The candidates that reach the threshold and overlap no better one, each phrase once."""
        firsts, extra = np.nonzero(outputs["spans"] >= threshold)
        confidences = outputs["spans"][firsts, extra]
        order = np.argsort(-confidences, kind="stable")
        firsts, lasts = firsts[order], (firsts + extra)[order]
        items = lengths_of(split.steps).cumsum().searchsorted(firsts, side="right")
        starts, ends = locate(split.inputs, split.steps)
        texts = [text if isinstance(text, str) else " ".join(text) for text in split.inputs]
        results = [Keyphrases([], []) for _ in texts]
        taken, seen = bytearray(len(starts)), set()
        columns = items, firsts, lasts + 1, starts[firsts], ends[lasts], confidences[order]
        for item, first, after, start, end, confidence in zip(*(column.tolist() for column in columns), strict=True):
            if any(taken[first:after]):
                continue
            taken[first:after] = b"\1" * (after - first)
            phrase = " ".join(texts[item][start:end].split())
            if (key := (item, phrase_key(phrase))) not in seen:
                seen.add(key)
                results[item].keywords.append(phrase)
                results[item].confidences.append(confidence)
        return results

    def tune(self, examples: Sequence[Keyworded], split: Split, outputs: Outputs) -> None:
        """Choose the threshold with the best F1."""
        confidences, hits, wanted = [], [], 0
        for example, result in zip(examples, self._above(_THRESHOLDS[0], split, outputs), strict=True):
            gold = set(map(phrase_key, example.keywords))
            wanted += len(gold)
            confidences += result.confidences
            hits += [phrase_key(phrase) in gold for phrase in result.keywords]
        chosen = np.array(confidences) >= _THRESHOLDS[:, None]
        f1 = 2 * (chosen & np.array(hits, bool)).sum(axis=1) / np.maximum(chosen.sum(axis=1) + wanted, 1)
        best = _THRESHOLDS[f1 == f1.max()]
        self.threshold = float(best[len(best) // 2])

    def scores(self, examples: Sequence[Keyworded], results: Sequence[Keyphrases], interval: bool = True) -> Scores:
        gold = [example.keywords for example in examples]
        return keyword_scores(gold, [result.keywords for result in results], interval=interval)

    def describe(self) -> dict[str, Any]:
        return {"most tokens in a keyword": self.width}


def _occurrences(tokens: list[str], example: Keyworded, tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """The first token and the number of tokens of each place where one of the keywords occurs."""
    phrases = defaultdict(set)
    for keyword in example.keywords:
        if words := tuple(map(phrase_key, tokenizer.split(keyword))):
            phrases[words[0]].add(words)
    keys = tuple(map(phrase_key, tokens))
    return sorted(
        (first, len(words))
        for first, key in enumerate(keys)
        for words in phrases.get(key, ())
        if keys[first : first + len(words)] == words
    )
