"""The `Task` class of `transcribe`, and its results."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

import numpy as np
from msgspec import Meta
from msgspec import field as default
from msgspec.structs import replace

from rnnkit import limits
from rnnkit.batch import Array, Batch, Rows, cut
from rnnkit.errors import OptionError, require
from rnnkit.inputs.audio.features import FRAMES_PER_SECOND, FRAMES_PER_STEP, AudioPreprocessor
from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.frames import MediaPreprocessor
from rnnkit.inputs.media import MediaFeatures
from rnnkit.io.examples import Dataset, Segment, show
from rnnkit.options import Options
from rnnkit.storage.schema import Count, Positive, expect
from rnnkit.tasks.backend import Backend, Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.defaults import OptionValues, schedule
from rnnkit.tasks.display import Block, Excerpt, TextDiff
from rnnkit.tasks.labels import expect_distinct, listed, with_new
from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.transcribe import TranscribeDecoding
from rnnkit.tasks.transcribe.language_model import LanguageModelScorer, WordLanguageModel
from rnnkit.tasks.transcribe.reader import Utterance, read_utterances
from rnnkit.tasks.transcribe.search import BLANK, Frame, Hypothesis, PrefixBeamSearch, ShallowFusion, prune_symbols
from rnnkit.tasks.transcribe.spelling import CHARACTER_SLOTS, Spelling
from rnnkit.tasks.transcribe.subwords import frequent_subwords

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

TOP_SYMBOLS = 12
"""The beam search considers at most this many symbols from each CTC output distribution."""

_STEPS_PER_SECOND = FRAMES_PER_SECOND / FRAMES_PER_STEP
_SECONDS_PER_CHARACTER = 0.08  # within a subword, which the network gives at one moment
_DEFAULT_BEAM = 8
_WORD_LM_WEIGHTS = 0.25, 0.5, 0.1, 1.0, 0.0, 1.5  # `tune` takes the first within one word error of the best
_NEURAL_LM_WEIGHT = 0.5  # for a language model given with --lm
_MAX_TUNING_SECONDS = 600
_BONUS_TEXTS = 200


@dataclass(slots=True)
class Word:
    """A word of a transcript, with its approximate times."""

    text: str
    start: float
    """When its first character was emitted, in seconds."""
    end: float
    """When its last character ended, in seconds."""


@dataclass(slots=True)
class Transcript:
    """The result of `transcribe` for one recording."""

    text: str
    words: list[Word]
    confidence: float = field(default=1.0, compare=False)  # its last digits depend on the batch
    """The probability of the text by the sound alone, over the alignments that the search kept."""


class Transcribe(Task[Utterance, Transcript, Options, TranscribeDecoding]):
    """Speech recognition: CTC over characters and subwords, decoded by beam search with a language model."""

    features: MediaFeatures
    alphabet: list[str]
    """The blank, then the characters of the training transcripts."""
    counts: list[tuple[str, Positive]]
    """The words that recurred in the transcripts, and how often each occurred."""
    singletons: Count
    """The number of words that occurred only once. They could be private, so the model does not store them."""
    lm_weight: Annotated[float, Meta(ge=0, le=100)] = _WORD_LM_WEIGHTS[0]
    """The weight in beam search (shallow fusion) of the language model of the training transcripts."""
    insertion_bonus: Annotated[float, Meta(ge=-1000, le=1000)] = 1.0
    """Score added per symbol in beam search, to offset the language model's mean cost per symbol."""
    pairs: list[tuple[str, Positive]] = default(default_factory=list)
    """The pairs of neighbouring words that recurred, with a space between the two, and how often each occurred."""
    subwords: list[str] = default(default_factory=list)
    """The frequent subwords of the transcripts. If there are any, the network learns to write in those as well."""
    by_characters: bool | None = True
    """Whether transcripts are decoded from the characters or the subwords. None, until tuned, means the subwords."""

    name = "transcribe"
    metric = "cer"
    lower_is_better = True
    tunes_each_epoch = False
    label_noun = "characters"
    options_class = Options
    decoding_class = TranscribeDecoding
    read = staticmethod(read_utterances)

    def __post_init__(self) -> None:
        expect_distinct(self.alphabet, 1, limits.LABELS)
        expect(self.alphabet[0] == BLANK and all(len(each) == 1 for each in self.alphabet[1:]), "single characters")
        expect_distinct(self.subwords, 0, limits.LABELS)
        expect(all(len(each) > 1 for each in self.subwords), "subwords of several characters")
        expect(isinstance(self.features.preprocessor, AudioPreprocessor), "features of audio")

    @property
    def preprocessor(self) -> AudioPreprocessor:
        return cast(AudioPreprocessor, self.features.preprocessor)

    @cached_property
    def spellings(self) -> list[Spelling]:
        return [Spelling(self.alphabet), *([Spelling(self.alphabet, self.subwords)] if self.subwords else [])]

    @property
    def spelling(self) -> Spelling:
        """The spelling that is decoded."""
        return self.spellings[0 if self.by_characters else -1]

    @property
    def candidates(self) -> dict[str, Spelling]:
        """The spellings among which `tune` chooses, by the prefix of their outputs' names."""
        return {"": self.spelling} | ({"other_": self.spellings[0]} if self.by_characters is None else {})

    @classmethod
    def fit_preprocessor(
        cls, data: Dataset[Utterance], inputs: Sequence[Any], overrides: OptionValues
    ) -> AudioPreprocessor:
        streams = overrides.get("bidirectional") is False or overrides.get("layers") == 0
        return replace(AudioPreprocessor.fit(inputs), convolutional=True, centring="running" if streams else "whole")

    @staticmethod
    def classes(example: Utterance) -> set[Hashable]:
        return set(example.text)

    @staticmethod
    def skip_reason(example: Utterance, steps: Array) -> str | None:
        text, slots = example.text, math.ceil(len(steps) / FRAMES_PER_STEP) * CHARACTER_SLOTS
        audio = example.audio if isinstance(example.audio, Path | Segment) else "audio"
        name = f"{audio}: {len(steps) / FRAMES_PER_SECOND} s"
        if slots < len(text) + sum(first == second for first, second in pairwise(text)):
            return f"{name} is too short for {show(text)}"
        if slots * len(text) > limits.ALIGNMENT_CELLS:  # the loss keeps 16 bytes per cell
            return f"{name} with {len(text):,} characters is too long to align; cut it into sentences"
        return None

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        hours = tokenized.size / FRAMES_PER_SECOND / 3600
        width = 32 * round(min(max(4 * (hours / 0.5) ** 0.33, 3), 12))
        return {
            "unit": "subword",
            "cell": "gru",  # it escapes the early all-blank plateau sooner than an LSTM
            "embedding": overrides.get("hidden", width),
            "hidden": width if overrides.get("bidirectional", True) else 3 * width // 2,
            "layers": 1,
            "precision": "bfloat16",
            "learning_rate": 0.006,
            "weight_decay": 0.1,
            "dropout": 0.1,
            "clip": 1.0,
            "keep": "last",  # error rates are too noisy to pick an epoch or to stop by
        } | schedule(tokenized, batch_tokens=1200, updates=1200, epochs=(8, 100), batch_items=8)

    @classmethod
    def fit(cls, data: Dataset[Utterance], tokenized: Tokenized, options: Options, initial: Self | None) -> Self:
        if options.unit == "word":
            raise OptionError("transcribe must be able to spell any word, so --unit must be subword or char")
        texts = [example.text for example in data.examples]
        counts = Counter(" ".join(texts).split()) + Counter(dict(initial.counts if initial else ()))
        pairs = Counter(" ".join(pair) for text in texts for pair in pairwise(text.split()))
        pairs.update(dict(initial.pairs if initial else ()))
        assert isinstance(tokenized.preprocessor, MediaPreprocessor)
        features = initial.features if initial else MediaFeatures.fit(tokenized.preprocessor, tokenized.sequences)
        learned = frequent_subwords(texts) if options.unit == "subword" and not initial else []
        subwords = initial.subwords if initial else learned
        alphabet = with_new(initial.alphabet if initial else [BLANK], "".join([*texts, *subwords]))
        singletons = list(counts.values()).count(1) + (initial.singletons if initial else 0)
        task = cls(features, alphabet, _recurring(counts), singletons, pairs=_recurring(pairs), subwords=subwords)
        if subwords:
            task.by_characters = initial.by_characters if initial else None
        task._set_insertion_bonus(texts[:_BONUS_TEXTS])
        return task

    @cached_property
    def words(self) -> WordLanguageModel:
        return WordLanguageModel(dict(self.counts), len(self.alphabet), self.singletons, dict(self.pairs))

    def targets(self, examples: Sequence[Utterance], tokenized: Tokenized) -> dict[str, Rows]:
        return {each.name: each.encode([example.text for example in examples]) for each in self.spellings}

    def search(self, decoding: TranscribeDecoding, scorer: LanguageModelScorer | None = None) -> PrefixBeamSearch:
        """Create a CTC beam search for one recording. `scorer`, if given, replaces the transcripts' language model."""
        weight = decoding.lm_weight
        if weight is None:
            weight = self.lm_weight if scorer is None else _NEURAL_LM_WEIGHT
        beam = decoding.beam or _DEFAULT_BEAM
        fusion = ShallowFusion(scorer or self.words, weight, self.insertion_bonus, self.spelling.prefix)
        return PrefixBeamSearch(beam, fusion if weight and beam > 1 else None, self.spelling.slots_per_second)

    def prune_symbols(self, outputs: Outputs, decoding: TranscribeDecoding) -> list[Frame]:
        beam = decoding.beam or _DEFAULT_BEAM
        return prune_symbols(self.spelling.symbols, outputs["choices"], outputs["log_probs"], beam)

    def scorer(self, decoding: TranscribeDecoding) -> LanguageModelScorer | None:
        """Wrap the user's language model, `decoding.lm`, for use in beam search. None if there is none."""
        lm = decoding.lm
        return None if lm is None else LanguageModelScorer(lm.task, lm.backend, self.words, len(self.alphabet))

    def predict_exported(self, graph: OnnxBackend, batch: Batch, decoding: TranscribeDecoding) -> Outputs:
        outputs = graph.outputs(batch)
        return self.decode(outputs | top_symbols(outputs["log_probs"]), decoding)

    def decode(self, outputs: Outputs, decoding: TranscribeDecoding) -> Outputs:
        """Decode each recording's top CTC symbols by beam search, into character codes and their emission frames."""
        recordings, scorer = cut(self.prune_symbols(outputs, decoding), outputs["slots"]), self.scorer(decoding)
        bests = map(sum, cut(outputs["log_probs"][:, 0].tolist(), outputs["slots"]))
        found = [self.search(decoding, scorer).feed(*each).best() for each in zip(recordings, bests, strict=True)]
        emitted_at = Rows.of([hypothesis.frames for hypothesis in found])
        symbols = Rows.of([list(map(ord, hypothesis.text)) for hypothesis in found])
        log_probs = np.array([hypothesis.log_prob for hypothesis in found], np.float32)
        return {
            "characters": symbols.values,
            "heard": emitted_at.values,
            "lengths": emitted_at.lengths,
            "text_log_probs": log_probs,
        }

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Transcript]:
        texts, emitted_at = (cut(outputs[name].tolist(), outputs["lengths"]) for name in ("characters", "heard"))
        spelled = ("".join(map(chr, text)) for text in texts)
        found = map(Hypothesis, spelled, emitted_at, outputs["text_log_probs"].tolist(), strict=True)
        return list(map(self.transcript, found, map(len, tokenized.sequences), strict=True))

    def transcript(self, hypothesis: Hypothesis, frames: int) -> Transcript:
        """Split a hypothesis into timed words. `frames` is the length of the recording in audio frames."""
        slots, delay = list(accumulate(hypothesis.frames, max)), self.preprocessor.delay
        spelling, in_subwords = self.spelling, self.spelling.name == "subwords"
        duration = max(frames - delay * FRAMES_PER_STEP, 0) / FRAMES_PER_SECOND

        def seconds(slot: int, more: float) -> float:
            return min(max(slot / spelling.slots_per_second - delay / _STEPS_PER_SECOND + more, 0.0), duration)

        words: list[Word] = []
        for found in re.finditer("[^ ]+", hypothesis.text):
            own = slots[found.start() : found.end()]
            ends = (own[0], own[-1]) if in_subwords else ()
            before, after = [(own.count(slot) - 1) * _SECONDS_PER_CHARACTER / 2 for slot in ends] or (0, 0)
            word = Word(found[0], seconds(own[0], -before), seconds(own[-1] + 1, after))
            if in_subwords and words and word.start < words[-1].end:
                middle = (word.start + words[-1].end) / 2
                word.start = words[-1].end = min(max(middle, words[-1].start), word.end)
            words.append(word)
        return Transcript(" ".join([word.text for word in words]), words, math.exp(min(hypothesis.log_prob, 0)))

    def tune(self, examples: Sequence[Utterance], tokenized: Tokenized, outputs: Outputs) -> None:
        """Choose the spelling and the language model's weight. Characters win a tie, since they can write any word."""
        count = int(outputs["slots"].cumsum().searchsorted(_MAX_TUNING_SECONDS * self.spelling.slots_per_second)) + 1
        gold, errors = [example.text for example in examples[:count]], {}
        for prefix, spelling in reversed(self.candidates.items()):
            self.by_characters, slots = spelling.name == "characters", outputs[f"{prefix}slots"][:count]
            self._set_insertion_bonus(gold)
            first = {name: outputs[prefix + name][: slots.sum()] for name in ("choices", "log_probs")}
            recordings = cut(self.prune_symbols(first, TranscribeDecoding()), slots)
            for weight in _WORD_LM_WEIGHTS:
                found = (self.search(TranscribeDecoding(lm_weight=weight)).feed(each).best() for each in recordings)
                scores = edit_scores(gold, [" ".join(each.text.split()) for each in found], interval=False)
                errors[self.by_characters, weight] = scores["wer"] + scores["cer"]
        threshold = min(errors.values()) + 1 / len(" ".join(gold).split())
        self.by_characters, self.lm_weight = next(setting for setting, error in errors.items() if error <= threshold)
        self._set_insertion_bonus(gold)

    def _set_insertion_bonus(self, texts: Sequence[str]) -> None:
        symbols = len(self.spelling.encode(texts).values) + len(texts) * (not self.spelling.prefix)
        self.insertion_bonus = sum(map(self.words.cost, texts)) / max(symbols, 1)

    def scores(self, examples: Sequence[Utterance], results: Sequence[Transcript], interval: bool = True) -> Scores:
        gold, predicted = [example.text for example in examples], [result.text for result in results]
        return edit_scores(gold, predicted, interval=interval)

    def unseen(self, examples: Sequence[Utterance]) -> list[str]:
        return sorted({each for example in examples for each in example.text} - set(self.alphabet))

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "characters": listed(self.alphabet[1:]),
            "subwords": len(self.subwords),
            "words": len(self.counts),
        }
        return facts if self.by_characters is None else facts | {"decoded from": self.spelling.name}

    def head(self, size: int, options: Options, encoder: Encoder, cell: CellFactory) -> Head[TranscribeDecoding]:
        from rnnkit.tasks.transcribe.head import CTCHead

        return CTCHead(self, size, encoder.output_size if self.preprocessor.convolutional else 0)

    def listener(self, backend: Backend, decoding: TranscribeDecoding) -> Any:
        from rnnkit.tasks.transcribe.streaming import StreamingTranscriber

        return StreamingTranscriber(self, backend, decoding)

    def cells(self, input: Any, result: Transcript) -> dict[str, Any]:
        return {"prediction": result.text, "confidence": float(f"{result.confidence:.4g}")}

    def printed(self, result: Transcript) -> list[str]:
        return [result.text]

    def cost(self, example: Utterance, result: Transcript) -> tuple[float, str]:
        return sum(true != predicted for true, predicted in self.confusions(example, result)), "word errors"

    def confusions(self, example: Utterance, result: Transcript) -> Iterator[tuple[str, str]]:
        words = require("jiwer", "audio").process_words(example.text, result.text)
        for chunk in words.alignments[0]:
            reference = words.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
            hypothesis = words.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
            yield from zip_longest(reference, hypothesis, fillvalue="")

    def display(self, example: Utterance, result: Transcript) -> list[Block]:
        return [Excerpt(example.audio, "source"), TextDiff([example.text], result.text, "said", "heard")]


def _recurring(counts: Counter[str]) -> list[tuple[str, int]]:
    return sorted(each for each in counts.items() if each[1] > 1)


def top_symbols(log_probs: Array) -> Outputs:
    """Keep the `TOP_SYMBOLS` most probable symbols of each CTC distribution, as `choices` and their `log_probs`."""
    choices = np.argsort(-log_probs, axis=1)[:, :TOP_SYMBOLS]
    return {"choices": choices, "log_probs": np.take_along_axis(log_probs, choices, 1)}


def edit_scores(gold: Sequence[str], predicted: Sequence[str], *, interval: bool = True) -> dict[str, Any]:
    """Compute word and character error rates. Case and punctuation matter, and a space counts as a character."""
    jiwer = require("jiwer", "audio")
    words, characters = jiwer.process_words(list(gold), list(predicted)), jiwer.cer(list(gold), list(predicted))
    errors, sizes = list(map(_edits, words.alignments)), list(map(len, words.references))
    return {
        "wer": float(words.wer),
        "cer": float(characters),
        "items": len(gold),
        "words": sum(sizes),
        "interval": confidence_interval("wer", [errors, sizes], np.divide) if interval else None,
    }


def _edits(alignment: Sequence[Any]) -> int:
    wrong = (chunk for chunk in alignment if chunk.type != "equal")
    return sum(max(each.ref_end_idx - each.ref_start_idx, each.hyp_end_idx - each.hyp_start_idx) for each in wrong)
