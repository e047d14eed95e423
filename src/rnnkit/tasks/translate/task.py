"""The `Task` class of `translate`, and its results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from rnnkit.batch import Batch, Rows, lengths_of
from rnnkit.inputs.audio.features import AudioPreprocessor
from rnnkit.inputs.base import Preprocessor, Tokenized
from rnnkit.inputs.fitting import fit_vocabulary
from rnnkit.inputs.text.reversible import ReversibleTokenizer, joined
from rnnkit.inputs.text.tokens import RESERVED, Tokenizer, compose
from rnnkit.inputs.text.vocabulary import END
from rnnkit.io.examples import Dataset, Text
from rnnkit.options import Unit
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.display import Block, Excerpt, TextDiff
from rnnkit.tasks.metrics.texts import bleu_tokenizer, translation_scores
from rnnkit.tasks.translate import TranslateDecoding, TranslateOptions
from rnnkit.tasks.translate.defaults import translation_defaults
from rnnkit.tasks.translate.reader import TRANSLATED, Pair, read_pairs
from rnnkit.tasks.translate.target import TargetVocabulary

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

# Short targets from a small vocabulary, such as a word's phonemes, are judged by exact match.
_EXACT_MATCH_LENGTH = 20
_EXACT_MATCH_VOCABULARY = 500


@dataclass(slots=True)
class Alternative:
    """A translation that beam search ranked below the best one."""

    text: str
    log_prob: float
    """The log probability in nats, including the end symbol."""
    truncated: bool = False
    """Whether the search stopped at the length limit, so that the end of the text is probably missing."""


@dataclass(slots=True)
class Translation:
    """The result of `translate` for one input."""

    text: str
    """The best translation. It is empty for an empty input."""
    log_prob: float
    """The log probability in nats, including the end symbol, without the length penalty."""
    alternatives: list[Alternative]
    """Up to `n_best - 1` other distinct translations, best first."""
    truncated: bool = False
    """Whether the search stopped at the length limit, so that the end of the text is probably missing."""


class Translate(Task[Pair, Translation, TranslateOptions, TranslateDecoding]):
    """Sequence-to-sequence learning with an encoder-decoder, from text or audio to text."""

    target: TargetVocabulary

    name = "translate"
    input_schema = TRANSLATED
    options_class = TranslateOptions
    decoding_class = TranslateDecoding
    read = staticmethod(read_pairs)
    defaults = staticmethod(translation_defaults)

    @property
    def metric(self) -> str:
        if self.target.symbols.tokenizer.unit == "subword":
            return "bleu"
        counts, tokens = self.target.counts, self.target.symbols.vocabulary.tokens[len(RESERVED) :]
        short = counts.sum() <= (_EXACT_MATCH_LENGTH + 1) * counts[END]
        # In a script without spaces, that many characters can be a whole sentence, which seldom matches exactly.
        alphabetic = len(tokens) <= _EXACT_MATCH_VOCABULARY and bleu_tokenizer(tokens) == "13a"
        return "exact_match" if short and alphabetic else "chrf"

    @classmethod
    def fit_preprocessor(cls, data: Dataset[Any], inputs: Sequence[Any], overrides: dict[str, Any]) -> Preprocessor:
        if data.kind == "audio":
            return AudioPreprocessor(AudioPreprocessor.fit(inputs).rate, convolutional=True)
        return super().fit_preprocessor(data, inputs, overrides)

    @classmethod
    def fit_tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        return ReversibleTokenizer.learn(texts, unit, subword_factor=8)

    @classmethod
    def fit(cls, data: Dataset[Pair], tokenized: Tokenized, options: TranslateOptions, initial: Self | None) -> Self:
        texts = [text for example in data.examples for text in example.targets]
        known = initial.target if initial else None
        tokenizer = (
            known.symbols.tokenizer.extended(texts) if known else ReversibleTokenizer.learn(texts, options.target_unit)
        )
        steps = lengths_of(tokenized.sequences).repeat([len(example.targets) for example in data.examples])
        target = TargetVocabulary.fit(tokenizer, tokenizer.split_all(texts), steps, options, known)
        return cls(fit_vocabulary(tokenized, options, initial), target)

    def targets(self, examples: Sequence[Pair], tokenized: Tokenized) -> dict[str, Rows]:
        return {"references": self.target.references([example.targets for example in examples])}

    def predict_exported(self, graph: OnnxBackend, batch: Batch, decoding: TranslateDecoding) -> Outputs:
        return self.target.search_exported(graph, batch, decoding)

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Translation]:
        results = []
        limits = self.target.length_limits(lengths_of(tokenized.sequences)).tolist()
        for steps, limit, hypotheses in zip(tokenized.sequences, limits, self.target.texts(outputs), strict=True):
            distinct: dict[str, Alternative] = {}  # different sequences of subwords can spell the same text
            for text, log_prob, length in hypotheses if len(steps) else ():
                distinct.setdefault(text, Alternative(text, log_prob, length >= limit))
            best, *others = distinct.values() or [Alternative("", 0.0)]
            results.append(Translation(best.text, best.log_prob, others, best.truncated))
        return results

    def scores(self, examples: Sequence[Pair], results: Sequence[Translation], interval: bool = True) -> Scores:
        references = [example.targets for example in examples]
        return translation_scores(references, [result.text for result in results], self.metric, interval)

    def describe(self) -> dict[str, Any]:
        symbols, longest = self.target.symbols, self.target.longest
        return {"target": f"{len(symbols.vocabulary):,} {symbols.tokenizer.unit}s, up to {longest:,} per item"}

    def head(
        self, size: int, options: TranslateOptions, encoder: Encoder, cell: CellFactory
    ) -> Head[TranslateDecoding]:
        from rnnkit.tasks.translate.head import DecoderHead, SpeechDecoderHead

        head_class = DecoderHead if self.features.preprocessor.kind == "text" else SpeechDecoderHead
        return head_class(self.target, options, size, cell, options.attention)

    def cells(self, input: Any, result: Translation) -> dict[str, Any]:
        return {"prediction": result.text, "confidence": float(f"{math.exp(result.log_prob):.4g}")}

    def printed(self, result: Translation) -> list[str]:
        return [result.text, *(other.text for other in result.alternatives)]

    def cost(self, example: Pair, result: Translation) -> tuple[float, str]:
        from sacrebleu import CHRF

        text, references = compose(result.text), [compose(joined(each)) for each in example.targets]
        chrf = 100 if text in references else CHRF(whitespace=True).sentence_score(text, references).score
        return 100 - chrf, "100 − chrF"

    def display(self, example: Pair, result: Translation) -> list[Block]:
        return [Excerpt(example.source, "source"), TextDiff(example.targets, result.text, "reference", "output")]
