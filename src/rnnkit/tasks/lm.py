"""lm: a language model, which scores text and samples new text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rnnkit.data.examples import Dataset, Text
from rnnkit.data.readers import read_items
from rnnkit.errors import OptionError
from rnnkit.features.batch import Rows, lengths_of, starts_of
from rnnkit.features.vocabulary import SymbolFeatures, Vocabulary
from rnnkit.options import Options
from rnnkit.tasks.base import Outputs, Scores, Split, Task, schedule
from rnnkit.tasks.metrics import language_scores


@dataclass(slots=True)
class Likelihood:
    log_prob: float
    """In nats, the end symbol included."""
    length: int
    """The number of tokens scored, the end symbol included."""


@dataclass
class LanguageModel(Task[Text, Likelihood]):
    features: SymbolFeatures

    name = "lm"
    headline = "nll"
    lower_is_better = True
    read = staticmethod(read_items)

    @staticmethod
    def input_of(example: Text) -> Text:
        return example

    @staticmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        return {
            **schedule(split, batch_tokens=384, steps=1500, epochs=(3, 60), batch_items=4),
            "bidirectional": False,
            "hidden": 128 if split.size < 200_000 else 256,
            "dropout": 0.2,
            "learning_rate": 0.008,
            "vocabulary": 10_000,
        }

    @classmethod
    def fit(cls, data: Dataset[Text], split: Split, options: Options, earlier: Self | None) -> Self:
        if options.bidirectional:
            raise OptionError("a language model cannot be --bidirectional: it would see the token that it predicts")
        vocabulary = earlier.features.vocabulary if earlier else Vocabulary()
        return cls(SymbolFeatures(split.tokenizer, vocabulary.extended(split.tokens, options.vocabulary)))

    def targets(self, examples: Sequence[Text], split: Split) -> dict[str, Rows]:
        return {}  # the inputs are the targets

    def results(self, split: Split, outputs: Outputs) -> list[Likelihood]:
        lengths = lengths_of(split.tokens) + 1
        totals = np.add.reduceat(outputs["log_probs"], starts_of(lengths), dtype=np.float64)
        return list(map(Likelihood, totals.tolist(), lengths.tolist()))

    def scores(self, examples: Sequence[Text], results: Sequence[Likelihood], interval: bool = True) -> Scores:
        log_probs = [result.log_prob for result in results]
        return language_scores(log_probs, [result.length for result in results], interval=interval)

    def describe(self) -> dict[str, Any]:
        return {"vocabulary": len(self.features.vocabulary)}
