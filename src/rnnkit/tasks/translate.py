"""translate: text for an input that it is not aligned with, such as a sentence in English or a word's sounds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rnnkit.data.examples import Dataset, FilePath, Input, ReadOptions, Text
from rnnkit.data.inputs import read_inputs
from rnnkit.data.pairs import TRANSLATED, Pair, read_pairs
from rnnkit.features.batch import Rows, lengths_of
from rnnkit.features.reversible import ReversibleTokenizer
from rnnkit.features.tokens import Tokenizer
from rnnkit.features.vocabulary import END, RESERVED
from rnnkit.options import Options, Unit
from rnnkit.tasks.base import Outputs, Scores, Split, Task
from rnnkit.tasks.decoder_defaults import translation_defaults
from rnnkit.tasks.generated import Target, source_features
from rnnkit.tasks.metrics.texts import bleu_tokenizer, translation_scores

# A target of so few tokens from so small an alphabet, such as a word's phonemes, is right or wrong as a whole.
_SHORT, _SMALL_ALPHABET = 20, 500


@dataclass(slots=True)
class Alternative:
    text: str
    log_prob: float
    truncated: bool = False


@dataclass(slots=True)
class Translation:
    text: str
    log_prob: float
    """In nats, the end symbol included."""
    alternatives: list[Alternative]
    """With `n_best`, the other translations, best first."""
    truncated: bool = False
    """Whether the search stopped it at the length limit, so that its end is probably missing."""


@dataclass
class Translate(Task[Pair, Translation]):
    target: Target

    name = "translate"
    read = staticmethod(read_pairs)
    defaults = staticmethod(translation_defaults)

    @property
    def headline(self) -> str:
        if self.target.symbols.tokenizer.unit == "subword":
            return "bleu"
        counts, tokens = self.target.counts, self.target.symbols.vocabulary.tokens[len(RESERVED) :]
        short = counts.sum() <= (_SHORT + 1) * counts[END]
        # In a script without spaces, as few characters are a whole sentence, which seldom matches exactly.
        alphabetic = len(tokens) <= _SMALL_ALPHABET and bleu_tokenizer(tokens) == "13a"
        return "exact_match" if short and alphabetic else "chrf"

    @staticmethod
    def input_of(example: Pair) -> Input:
        return example.source

    @classmethod
    def tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        return ReversibleTokenizer.learn(texts, unit, richness=8)

    @classmethod
    def fit(cls, data: Dataset[Pair], split: Split, options: Options, earlier: Self | None) -> Self:
        texts = [text for example in data.examples for text in example.targets]
        known = earlier.target if earlier else None
        tokenizer = (
            known.symbols.tokenizer.extended(texts) if known else ReversibleTokenizer.learn(texts, options.target_unit)
        )
        steps = lengths_of(split.steps).repeat([len(example.targets) for example in data.examples])
        target = Target.fit(tokenizer, tokenizer.split_all(texts), steps, options, known)
        return cls(source_features(split, options, earlier.features if earlier else None), target)

    def read_inputs(self, paths: Sequence[FilePath], options: ReadOptions) -> Iterator[list[Any]]:
        return read_inputs(paths, options, TRANSLATED)

    def targets(self, examples: Sequence[Pair], split: Split) -> dict[str, Rows]:
        return {"references": self.target.references([example.targets for example in examples])}

    def results(self, split: Split, outputs: Outputs) -> list[Translation]:
        results = []
        limits = self.target.limits(lengths_of(split.steps)).tolist()
        for steps, limit, hypotheses in zip(split.steps, limits, self.target.texts(outputs), strict=True):
            distinct: dict[str, Alternative] = {}  # two runs of subwords can spell one text
            for text, log_prob, length in hypotheses if len(steps) else ():
                distinct.setdefault(text, Alternative(text, log_prob, length >= limit))
            best, *others = distinct.values() or [Alternative("", 0.0)]
            results.append(Translation(best.text, best.log_prob, others, best.truncated))
        return results

    def scores(self, examples: Sequence[Pair], results: Sequence[Translation], interval: bool = True) -> Scores:
        references = [example.targets for example in examples]
        return translation_scores(references, [result.text for result in results], self.headline, interval)

    def describe(self) -> dict[str, Any]:
        symbols = self.target.symbols
        return {
            "target": f"{len(symbols.vocabulary):,} {symbols.tokenizer.unit}s, up to {self.target.longest:,} an item"
        }
