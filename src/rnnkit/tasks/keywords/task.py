"""The `Task` class of `keywords`, and its results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from msgspec import Meta

from rnnkit.batch import Rows, lengths_of
from rnnkit.errors import DataError, OptionError
from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.fitting import fit_features
from rnnkit.inputs.text.tokens import Tokenizer, choose_unit, locate
from rnnkit.io.examples import Dataset, Keyworded, Text
from rnnkit.io.readers import read_keyworded
from rnnkit.options import FeatureOptions, Unit
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.defaults import OptionValues, schedule, widths
from rnnkit.tasks.display import Block, Excerpt, LabelDiff
from rnnkit.tasks.metrics import f1_by_threshold, keyword_scores, phrase_key

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_MAX_WIDTH = 16
_THRESHOLDS = np.arange(0.05, 0.9, 0.01).round(2)


@dataclass(slots=True)
class Keyphrases:
    """The result of `keywords` for one document."""

    keywords: list[str]
    """The distinct key phrases, best first, as written in the text but with single spaces."""
    confidences: list[float]
    """The probability of each phrase in `keywords`."""


class Keywords(Task[Keyworded, Keyphrases]):
    """Extractive key phrase detection: every span of up to `width` tokens is a candidate, and is classified."""

    width: Annotated[int, Meta(ge=1, le=_MAX_WIDTH)]
    """The maximum number of tokens in a candidate."""
    threshold: float = 0.3
    """The minimum probability for a span to be predicted as a key phrase."""

    name = "keywords"
    metric = "f1"
    read = staticmethod(read_keyworded)

    @classmethod
    def fit_tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        if unit == "subword":
            raise OptionError("--unit subword does not fit keywords, which are made of whole words or characters")
        return Tokenizer.fit(texts, unit or choose_unit(texts), aligned=True)

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        return {
            **schedule(tokenized, batch_tokens=768, updates=1500, epochs=(4, 40), batch_items=2),
            **widths(tokenized, overrides, hidden=96, embedding=96, vocabulary=28_000),
            "dropout": 0.5,
            "learning_rate": 0.002,
            "refit": True,
        }

    @classmethod
    def fit(cls, data: Dataset[Keyworded], tokenized: Tokenized, options: FeatureOptions, initial: Self | None) -> Self:
        sizes = [size for spans in _occurrences(data.examples, tokenized) for _, size in spans]
        if not sizes:
            raise DataError(f"{data.name}: no keyword occurs in its text; expected keywords taken from the text")
        width = min(int(np.quantile(sizes, 0.99, method="higher")), _MAX_WIDTH)
        return cls(fit_features(tokenized, options, initial), max(width, initial.width if initial else 1))

    def targets(self, examples: Sequence[Keyworded], tokenized: Tokenized) -> dict[str, Rows]:
        """Each occurrence of a keyword, as an index into its item's flattened (tokens, width) scores."""
        found = _occurrences(examples, tokenized)
        rows = [[first * self.width + size - 1 for first, size in spans if size <= self.width] for spans in found]
        return {"spans": Rows.of(rows)}

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Keyphrases]:
        return self._select(self.threshold, tokenized, outputs)

    def _select(self, threshold: float, tokenized: Tokenized, outputs: Outputs) -> list[Keyphrases]:
        """Non-maximum suppression: keep the candidates that reach the threshold and overlap no better one.

        A phrase that occurs several times is listed once.
        """
        firsts, extra = np.nonzero(outputs["spans"] >= threshold)
        confidences = outputs["spans"][firsts, extra]
        order = np.argsort(-confidences, kind="stable")
        firsts, lasts = firsts[order], (firsts + extra)[order]
        items = lengths_of(tokenized.sequences).cumsum().searchsorted(firsts, side="right")
        starts, ends = locate(tokenized.inputs, tokenized.sequences)
        texts = [text if isinstance(text, str) else " ".join(text) for text in tokenized.inputs]
        results = [Keyphrases([], []) for _ in texts]
        covered, seen = bytearray(len(starts)), set()
        columns = items, firsts, lasts + 1, starts[firsts], ends[lasts], confidences[order]
        for item, first, after, start, end, confidence in zip(*(column.tolist() for column in columns), strict=True):
            if any(covered[first:after]):
                continue
            covered[first:after] = b"\1" * (after - first)
            phrase = " ".join(texts[item][start:end].split())
            if (key := (item, phrase_key(phrase))) not in seen:
                seen.add(key)
                results[item].keywords.append(phrase)
                results[item].confidences.append(confidence)
        return results

    def tune(self, examples: Sequence[Keyworded], tokenized: Tokenized, outputs: Outputs) -> None:
        """Choose the threshold with the best F1."""
        confidences, hits, gold_count = [], [], 0
        for example, result in zip(examples, self._select(_THRESHOLDS[0], tokenized, outputs), strict=True):
            gold = set(map(phrase_key, example.keywords))
            gold_count += len(gold)
            confidences += result.confidences
            hits += [phrase_key(phrase) in gold for phrase in result.keywords]
        f1 = f1_by_threshold(np.array(confidences), np.array(hits, bool), gold_count, _THRESHOLDS)
        best = _THRESHOLDS[f1 == f1.max()]
        self.threshold = float(best[len(best) // 2])

    def scores(self, examples: Sequence[Keyworded], results: Sequence[Keyphrases], interval: bool = True) -> Scores:
        gold = [example.keywords for example in examples]
        return keyword_scores(gold, [result.keywords for result in results], interval=interval)

    def describe(self) -> dict[str, Any]:
        return {"most tokens in a keyword": self.width}

    def head(self, size: int, options: FeatureOptions, encoder: Encoder, cell: CellFactory) -> Head:
        from rnnkit.tasks.keywords.head import SpanHead

        skip_size = encoder.output_size if options.direct and options.layers else 0
        return SpanHead(size, skip_size, self.width)

    def cells(self, input: Any, result: Keyphrases) -> dict[str, Any]:
        return {"prediction": result.keywords, "confidence": [round(each, 4) for each in result.confidences]}

    def printed(self, result: Keyphrases) -> list[str]:
        return result.keywords

    def cost(self, example: Keyworded, result: Keyphrases) -> tuple[float, str]:
        return len(set(map(phrase_key, result.keywords)) ^ set(map(phrase_key, example.keywords))), "missed and extra"

    def display(self, example: Keyworded, result: Keyphrases) -> list[Block]:
        return [Excerpt(example.text), LabelDiff(example.keywords, result.keywords, key=phrase_key)]


def _occurrences(examples: Sequence[Keyworded], tokenized: Tokenized) -> Iterator[list[tuple[int, int]]]:
    """For each example, find every occurrence of its keywords, as (index of the first token, number of tokens)."""
    for example, tokens in zip(examples, tokenized.sequences, strict=True):
        phrases = defaultdict(set)
        for keyword in example.keywords:
            if words := tuple(map(phrase_key, tokenized.tokenizer.split(keyword))):
                phrases[words[0]].add(words)
        keys = tuple(map(phrase_key, tokens))
        candidates = ((first, words) for first, key in enumerate(keys) for words in phrases.get(key, ()))
        yield sorted((first, len(words)) for first, words in candidates if keys[first : first + len(words)] == words)
