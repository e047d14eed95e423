"""The `Task` class of `transcribe`, and its results."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from msgspec import Meta

from rnnkit import limits
from rnnkit.batch import Array, Batch, Rows, cut, lengths_of
from rnnkit.errors import OptionError, require
from rnnkit.inputs.audio.features import FRAMES_PER_SECOND, FRAMES_PER_STEP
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
from rnnkit.tasks.labels import expect_distinct, listed, numbering, with_new
from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.transcribe import TranscribeDecoding
from rnnkit.tasks.transcribe.language_model import LanguageModelScorer, WordLanguageModel
from rnnkit.tasks.transcribe.reader import Utterance, read_utterances
from rnnkit.tasks.transcribe.search import BLANK, Frame, Hypothesis, PrefixBeamSearch, ShallowFusion, prune_symbols

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

SLOTS = 2
"""The number of CTC output distributions (slots) per time step of the recurrent layers."""
TOP_SYMBOLS = 12
"""The beam search considers at most this many symbols from each CTC output distribution."""

_SLOTS_PER_SECOND = SLOTS * FRAMES_PER_SECOND / FRAMES_PER_STEP
_DEFAULT_BEAM = 8
_WORD_LM_WEIGHTS = 0.5, 0.25, 1.0, 0.0, 1.5  # `tune` takes the first within one word error of the best
_NEURAL_LM_WEIGHT = 0.5  # for a language model given with --lm
_MAX_TUNING_SLOTS = 30_000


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

    @classmethod
    def of(cls, hypothesis: Hypothesis, frames: int) -> Self:
        """Split a hypothesis into timed words. `frames` is the length of the recording in audio frames."""
        slots, duration = list(accumulate(hypothesis.frames, max)), frames / FRAMES_PER_SECOND

        def seconds(slot: int) -> float:
            return min(slot / _SLOTS_PER_SECOND, duration)

        found = re.finditer("[^ ]+", hypothesis.text)
        words = [Word(each[0], seconds(slots[each.start()]), seconds(slots[each.end() - 1] + 1)) for each in found]
        return cls(" ".join([word.text for word in words]), words, math.exp(min(hypothesis.log_prob, 0)))


class Transcribe(Task[Utterance, Transcript, Options, TranscribeDecoding]):
    """Speech recognition: CTC over characters, decoded by beam search with a language model."""

    features: MediaFeatures
    alphabet: list[str]
    """The CTC output symbols: the blank, then the characters of the training transcripts."""
    counts: list[tuple[str, Positive]]
    """The words that recurred in the transcripts, and how often each occurred."""
    singletons: Count
    """The number of words that occurred only once. They could be private, so the model does not store them."""
    lm_weight: Annotated[float, Meta(ge=0, le=100)] = _WORD_LM_WEIGHTS[0]
    """The weight in beam search (shallow fusion) of the unigram language model of the training transcripts."""
    insertion_bonus: Annotated[float, Meta(ge=-1000, le=1000)] = 1.0
    """Score added per character in beam search, to offset the language model's mean cost per character."""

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

    @staticmethod
    def classes(example: Utterance) -> set[Hashable]:
        return set(example.text)

    @staticmethod
    def skip_reason(example: Utterance, steps: Array) -> str | None:
        text, slots = example.text, math.ceil(len(steps) / FRAMES_PER_STEP) * SLOTS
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
        hidden = overrides.get("hidden", 128 if hours < 0.75 else 192 if hours < 10 else 256)
        return {
            "cell": "gru",  # it escapes the early all-blank plateau sooner than an LSTM
            "embedding": hidden,
            "hidden": hidden,
            "layers": 2,
            "precision": "bfloat16",
            "learning_rate": 0.005,
            "weight_decay": 0.1,
            "dropout": 0.1,
            "clip": 1.0,
        } | schedule(tokenized, batch_tokens=1200, updates=3000, epochs=(25 if hours < 10 else 12, 150), batch_items=4)

    @classmethod
    def fit(cls, data: Dataset[Utterance], tokenized: Tokenized, options: Options, initial: Self | None) -> Self:
        if options.unit not in (None, "char"):
            raise OptionError(f"transcribe spells in characters, so --unit cannot be {options.unit}")
        texts = [example.text for example in data.examples]
        counts = Counter(" ".join(texts).split()) + Counter(dict(initial.counts if initial else ()))
        assert isinstance(tokenized.preprocessor, MediaPreprocessor)
        features = initial.features if initial else MediaFeatures.fit(tokenized.preprocessor, tokenized.sequences)
        alphabet = with_new(initial.alphabet if initial else [BLANK], "".join(texts))
        recurring = sorted(each for each in counts.items() if each[1] > 1)
        return cls(features, alphabet, recurring, len(counts) - len(recurring) + (initial.singletons if initial else 0))

    @cached_property
    def words(self) -> WordLanguageModel:
        return WordLanguageModel(dict(self.counts), len(self.alphabet), self.singletons)

    def targets(self, examples: Sequence[Utterance], tokenized: Tokenized) -> dict[str, Rows]:
        numbers = numbering(self.alphabet)
        return {"text": Rows.of([[numbers[each] for each in item.text if each in numbers] for item in examples])}

    def search(self, decoding: TranscribeDecoding, scorer: LanguageModelScorer | None = None) -> PrefixBeamSearch:
        """Create a CTC beam search for one recording. `scorer`, if given, replaces the unigram language model."""
        weight = decoding.lm_weight
        if weight is None:
            weight = self.lm_weight if scorer is None else _NEURAL_LM_WEIGHT
        beam = decoding.beam or _DEFAULT_BEAM
        fusion = ShallowFusion(scorer or self.words, weight, self.insertion_bonus) if weight and beam > 1 else None
        return PrefixBeamSearch(beam, fusion)

    def prune_symbols(self, outputs: Outputs, decoding: TranscribeDecoding) -> list[Frame]:
        return prune_symbols(self.alphabet, outputs["choices"], outputs["log_probs"], decoding.beam or _DEFAULT_BEAM)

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
        return list(map(Transcript.of, found, map(len, tokenized.sequences), strict=True))

    def tune(self, examples: Sequence[Utterance], tokenized: Tokenized, outputs: Outputs) -> None:
        count = int(outputs["slots"].cumsum().searchsorted(_MAX_TUNING_SLOTS)) + 1
        slots, gold = outputs["slots"][:count], [example.text for example in examples[:count]]
        first = {name: outputs[name][: slots.sum()] for name in ("choices", "log_probs")}
        recordings = cut(self.prune_symbols(first, TranscribeDecoding()), slots)
        self.insertion_bonus = sum(map(self.words.cost, gold)) / int(lengths_of(gold).sum() + len(gold))

        def error(weight: float) -> float:
            found = (self.search(TranscribeDecoding(lm_weight=weight)).feed(each).best().text for each in recordings)
            scores = edit_scores(gold, [" ".join(text.split()) for text in found], interval=False)
            return float(scores["wer"] + scores["cer"])

        errors = {weight: error(weight) for weight in _WORD_LM_WEIGHTS}
        threshold = min(errors.values()) + 1 / len(" ".join(gold).split())
        self.lm_weight = next(weight for weight in _WORD_LM_WEIGHTS if errors[weight] <= threshold)

    def scores(self, examples: Sequence[Utterance], results: Sequence[Transcript], interval: bool = True) -> Scores:
        gold, predicted = [example.text for example in examples], [result.text for result in results]
        return edit_scores(gold, predicted, interval=interval)

    def unseen(self, examples: Sequence[Utterance]) -> list[str]:
        return sorted({each for example in examples for each in example.text} - set(self.alphabet))

    def describe(self) -> dict[str, Any]:
        return {"characters": listed(self.alphabet[1:]), "words": len(self.counts)}

    def head(self, size: int, options: Options, encoder: Encoder, cell: CellFactory) -> Head[TranscribeDecoding]:
        from rnnkit.tasks.transcribe.head import CTCHead

        return CTCHead(self, size)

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
