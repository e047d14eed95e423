"""transcribe: the text of a recording, with the time of each word."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

from rnnkit import limits
from rnnkit.data.examples import Dataset, show
from rnnkit.data.transcripts import Utterance, read_utterances
from rnnkit.errors import OptionError
from rnnkit.features.audio import FRAMES_A_SECOND, FRAMES_A_STEP
from rnnkit.features.batch import Array, Rows, cut, lengths_of
from rnnkit.features.frames import FrameFeatures, Framer
from rnnkit.options import Decoding, Options
from rnnkit.tasks.base import Outputs, Scores, Split, Task, listed, numbering, schedule, with_new
from rnnkit.tasks.ctc.search import BLANK, Frame, Guide, Help, Search, Spelled, shortlists
from rnnkit.tasks.ctc.words import Words
from rnnkit.tasks.metrics.edits import edit_scores

SLOTS = 2
"""A step of the network has room for so many symbols."""
CHOICES = 12
"""The search sees so many of the likeliest symbols of each slot."""

_SLOTS_A_SECOND = SLOTS * FRAMES_A_SECOND / FRAMES_A_STEP
_BEAM = 8
_WEIGHTS = 0.5, 0.25, 1.0, 0.0, 1.5  # of the training words: the first that is within one word of the best
_LM_WEIGHT = 0.5
_SLOTS_TO_TUNE = 30_000


@dataclass(slots=True)
class Word:
    text: str
    start: float
    end: float
    """In seconds: from where the first character was heard to where the last was."""


@dataclass(slots=True)
class Transcript:
    text: str
    words: list[Word]

    @classmethod
    def of(cls, spelled: Spelled, frames: int) -> Self:
        """For a recording of so many frames."""
        slots, duration = list(accumulate(spelled.frames, max)), frames / FRAMES_A_SECOND

        def seconds(slot: int) -> float:
            return min(slot / _SLOTS_A_SECOND, duration)

        found = re.finditer("[^ ]+", spelled.text)
        words = [Word(each[0], seconds(slots[each.start()]), seconds(slots[each.end() - 1] + 1)) for each in found]
        return cls(" ".join([word.text for word in words]), words)


@dataclass
class Transcribe(Task[Utterance, Transcript]):
    features: FrameFeatures
    alphabet: list[str]
    """The blank, then the characters of the transcripts."""
    counts: list[tuple[str, int]]
    """The words that recurred in the transcripts, and how often each occurred."""
    singletons: int
    """The number of words that occurred only once. They could be secrets, so they are not kept."""
    weight: float = _WEIGHTS[0]
    """Of those words in the search."""
    refund: float = 1.0

    name = "transcribe"
    headline = "cer"
    lower_is_better = True
    tunes_each_epoch = False
    read = staticmethod(read_utterances)

    @staticmethod
    def input_of(example: Utterance) -> Any:
        return example.audio

    @staticmethod
    def classes(examples: Sequence[Utterance]) -> list[set[Hashable]]:
        return [set(example.text) for example in examples]

    @staticmethod
    def unfit(example: Utterance, steps: Array) -> str | None:
        text, slots = example.text, math.ceil(len(steps) / FRAMES_A_STEP) * SLOTS
        name = f"{example.audio if isinstance(example.audio, Path) else 'audio'}: {len(steps) / FRAMES_A_SECOND} s"
        if slots < len(text) + sum(first == second for first, second in pairwise(text)):
            return f"{name} is too short for {show(text)}"
        if slots * len(text) > limits.ALIGNMENT_CELLS:  # the loss keeps 16 bytes for each
            return f"{name} with {len(text):,} characters is too long to align; cut it into sentences"
        return None

    @staticmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        hours = split.size / FRAMES_A_SECOND / 3600
        hidden = given.get("hidden", 128 if hours < 0.75 else 192 if hours < 10 else 256)
        return {
            "cell": "gru",  # it leaves the early plateau of blanks sooner than an LSTM
            "embedding": hidden,
            "hidden": hidden,
            "layers": 2,
            "precision": "bfloat16",
            "learning_rate": 0.005,
            "weight_decay": 0.1,
            "dropout": 0.1,
            "clip": 1.0,
        } | schedule(split, batch_tokens=1200, steps=3000, epochs=(25 if hours < 10 else 12, 150), batch_items=4)

    @classmethod
    def fit(cls, data: Dataset[Utterance], split: Split, options: Options, earlier: Self | None) -> Self:
        if options.unit not in (None, "char"):
            raise OptionError(f"transcribe spells in characters, so --unit cannot be {options.unit}")
        texts = [example.text for example in data.examples]
        counts = Counter(" ".join(texts).split()) + Counter(dict(earlier.counts if earlier else ()))
        assert isinstance(split.splitter, Framer)
        features = earlier.features if earlier else FrameFeatures.fit(split.splitter, split.steps)
        alphabet = with_new(earlier.alphabet if earlier else [BLANK], "".join(texts))
        recurring = sorted(each for each in counts.items() if each[1] > 1)
        return cls(features, alphabet, recurring, len(counts) - len(recurring) + (earlier.singletons if earlier else 0))

    @cached_property
    def words(self) -> Words:
        return Words(dict(self.counts), len(self.alphabet), self.singletons)

    def targets(self, examples: Sequence[Utterance], split: Split) -> dict[str, Rows]:
        numbers = numbering(self.alphabet)
        return {"text": Rows.of([[numbers[each] for each in item.text if each in numbers] for item in examples])}

    def search(self, decoding: Decoding, guide: Guide | None = None) -> Search:
        """A new search. `guide` takes the place of the training words."""
        weight = decoding.lm_weight
        if weight is None:
            weight = self.weight if guide is None else _LM_WEIGHT
        beam = decoding.beam or _BEAM
        return Search(beam, Help(guide or self.words, weight, self.refund) if weight and beam > 1 else None)

    def shortlists(self, outputs: Outputs, decoding: Decoding) -> list[Frame]:
        return shortlists(self.alphabet, outputs["choices"], outputs["log_probs"], decoding.beam or _BEAM)

    def decode(self, outputs: Outputs, decoding: Decoding, guide: Guide | None = None) -> Outputs:
        """What `results` needs, from the `choices` of each slot, their `log_probs`, and each recording's `slots`."""
        recordings = cut(self.shortlists(outputs, decoding), outputs["slots"])
        found = [self._spelled(frames, decoding, guide) for frames in recordings]
        heard = Rows.of([spelled.frames for spelled in found])
        symbols = Rows.of([list(map(ord, spelled.text)) for spelled in found])
        return {"characters": symbols.values, "heard": heard.values, "lengths": heard.lengths}

    def _spelled(self, frames: list[Frame], decoding: Decoding, guide: Guide | None = None) -> Spelled:
        search = self.search(decoding, guide)
        search.feed(frames)
        return search.best()

    def results(self, split: Split, outputs: Outputs) -> list[Transcript]:
        texts, heard = (cut(outputs[name].tolist(), outputs["lengths"]) for name in ("characters", "heard"))
        found = (Spelled("".join(map(chr, text)), slots) for text, slots in zip(texts, heard, strict=True))
        return list(map(Transcript.of, found, map(len, split.steps)))

    def tune(self, examples: Sequence[Utterance], split: Split, outputs: Outputs) -> None:
        count = int(outputs["slots"].cumsum().searchsorted(_SLOTS_TO_TUNE)) + 1
        slots, gold = outputs["slots"][:count], [example.text for example in examples[:count]]
        first = {name: outputs[name][: slots.sum()] for name in ("choices", "log_probs")}
        recordings = cut(self.shortlists(first, Decoding()), slots)
        self.refund = sum(map(self.words.cost, gold)) / int(lengths_of(gold).sum() + len(gold))

        def error(weight: float) -> float:
            found = (self._spelled(frames, Decoding(lm_weight=weight)).text for frames in recordings)
            scores = edit_scores(gold, [" ".join(text.split()) for text in found], interval=False)
            return float(scores["wer"] + scores["cer"])

        errors, one_word = list(map(error, _WEIGHTS)), 1 / len(" ".join(gold).split())
        self.weight = next(each for each, own in zip(_WEIGHTS, errors, strict=True) if own <= min(errors) + one_word)

    def scores(self, examples: Sequence[Utterance], results: Sequence[Transcript], interval: bool = True) -> Scores:
        return edit_scores(
            [example.text for example in examples], [result.text for result in results], interval=interval
        )

    def unseen(self, examples: Sequence[Utterance]) -> list[str]:
        return sorted({each for example in examples for each in example.text} - set(self.alphabet))

    def describe(self) -> dict[str, Any]:
        return {"characters": listed(self.alphabet[1:]), "words": len(self.counts)}
