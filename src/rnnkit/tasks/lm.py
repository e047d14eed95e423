"""lm: a language model, which scores text and samples new text."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, Self

import numpy as np
import regex

from rnnkit.data.examples import Dataset, ReadOptions, Source, Text
from rnnkit.data.readers import read_items, read_stream
from rnnkit.errors import OptionError
from rnnkit.features.batch import Array, Batch, Rows, lengths_of
from rnnkit.features.streams import LONGEST_ITEM, LongItems, Passage, Stream, passages
from rnnkit.features.subwords import is_byte
from rnnkit.features.tokens import Tokenizer, checksum, choose_unit, compose, continues_word
from rnnkit.features.vocabulary import END, RESERVED, UNKNOWN, SymbolFeatures, Vocabulary
from rnnkit.options import Options, Unit
from rnnkit.tasks.base import Outputs, Scores, Split, Task
from rnnkit.tasks.lm_defaults import language_defaults
from rnnkit.tasks.metrics import language_scores

_PASSAGE_SIZES = 40, 2000  # characters; between these, a hundredth of the text
_MOST_UNSEEN = 0.03  # the share of new text that a model of words may be expected to have no word for
_ATTACHED = regex.compile(r"\w[,;!?]$")


@dataclass(slots=True)
class Likelihood:
    log_prob: float
    """In nats, the end symbol included."""
    length: int
    """The number of tokens scored, the end symbol included. A word that is spelled in characters counts once."""


def _read_passages(source: Source, options: ReadOptions) -> Dataset[Text]:
    """Running text as passages, which can be held out for validation and resampled for an interval."""
    data = read_stream(source, options)
    size = int(np.clip(sum(map(len, data.examples)) // 100, *_PASSAGE_SIZES))
    pieces: list[Text] = [passage for text in data.examples for passage in passages(text, size)]
    return Dataset(pieces, data.name, f"{data.format}, in passages", data.notes, data.skipped)


@dataclass
class LanguageModel(Task[Text, Likelihood]):
    """An item opens and closes with the end symbol. In running text, that symbol is the line feed."""

    features: SymbolFeatures
    window: int
    counts: Array
    """How often each token occurred in training."""
    known: Array
    """A sorted checksum of each item that the model was trained or validated on; empty after a large corpus."""

    name = "lm"
    headline = "nll"
    lower_is_better = True
    read = staticmethod(read_items)

    @classmethod
    def reader(cls, options: Options) -> Callable[[Source, ReadOptions], Dataset[Text]]:
        return _read_passages if options.stream else cls.read

    @staticmethod
    def input_of(example: Text) -> Text:
        return example

    @classmethod
    def tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        """Words if few of them occur only once, which is the Good-Turing estimate of how many will be unknown."""
        lines, raw = isinstance(texts[0], Passage), [text for text in texts if isinstance(text, str)]
        words = Counter(word for text in raw for word in text.split()) if unit in (None, "word") else Counter()
        open_vocabulary = sum(count == 1 for count in words.values()) > _MOST_UNSEEN * words.total()
        unit = unit or ("char" if open_vocabulary else choose_unit(texts))
        if unit != "word":
            return Tokenizer(unit, subwords=Tokenizer.fit(texts, unit).subwords, lines=lines)
        # Text with its punctuation set apart has been tokenised already, and is split at its spaces only.
        tokenised = sum(count for word, count in words.items() if _ATTACHED.search(word)) < 0.002 * words.total()
        whole = [RESERVED[UNKNOWN], *(words if tokenised else ())]
        spelling = Tokenizer(
            unit, whole=Tokenizer(unit).extended([whole]).whole, lines=lines, known=[RESERVED[UNKNOWN]]
        )
        return spelling.extended(texts)

    defaults = staticmethod(language_defaults)

    @classmethod
    def fit(cls, data: Dataset[Text], split: Split, options: Options, earlier: Self | None) -> Self:
        if options.bidirectional:
            raise OptionError("a language model cannot be --bidirectional: it would see the token that it predicts")
        vocabulary = Vocabulary(["\n", RESERVED[UNKNOWN]] if options.stream else RESERVED)
        vocabulary = earlier.features.vocabulary if earlier else vocabulary
        # Sampling would now and then write a byte that it never saw, so only those that recur get a number.
        inventory = filterfalse(is_byte, split.tokenizer.inventory)
        vocabulary = vocabulary.extended(split.steps, options.vocabulary, inventory)
        task = cls(SymbolFeatures(split.tokenizer, vocabulary), options.window, np.empty(0), np.empty(0, np.uint32))
        task.count(np.bincount(task.targets((), split)["next"].values, minlength=len(vocabulary)), earlier)
        if earlier:
            task.known = earlier.known
        task._remember(split)
        return task

    def count(self, counts: Array, earlier: Self | None) -> None:
        self.counts = counts
        if earlier:
            self.counts[: len(earlier.counts)] += earlier.counts

    @property
    def stream(self) -> bool:
        return self.features.tokenizer.lines

    def split(self, inputs: Sequence[Text], broken: dict[int, str] | None = None) -> Split:
        """An item loses its outer spaces, as it does when it is read from a file."""
        return super().split([text.strip(" \t") if type(text) is str and not self.stream else text for text in inputs])

    def targets(self, examples: Sequence[Text], split: Split) -> dict[str, Rows]:
        rows = self.features.encode(split.steps)
        if isinstance(split.inputs[0], Passage):
            rows = Rows(np.delete(rows.values, rows.starts + rows.lengths - 1), rows.lengths - 1)
        return {"next": rows}

    def batch(self, split: Split, examples: Sequence[Text] | None = None) -> Batch:
        """A step's input is the token before its target."""
        targets = self.targets((), split)
        batch = Batch(Rows(np.insert(targets["next"].values, 0, END)[:-1], targets["next"].lengths), targets)
        if isinstance(split.inputs[0], Passage):
            return Stream.of(batch, self.window)
        return LongItems(*batch) if batch.inputs.lengths.max() > LONGEST_ITEM else batch

    def results(self, split: Split, outputs: Outputs) -> list[Likelihood]:
        lengths = lengths_of(split.steps) + (not isinstance(split.inputs[0], Passage))
        totals = np.bincount(np.arange(len(lengths)).repeat(lengths), outputs["log_probs"], len(lengths))
        if self.features.tokenizer.known:
            lengths -= [sum(map(continues_word, tokens)) for tokens in split.steps]
        return list(map(Likelihood, totals.tolist(), lengths.tolist()))

    def scores(self, examples: Sequence[Text], results: Sequence[Likelihood], interval: bool = True) -> Scores:
        log_probs = [result.log_prob for result in results]
        return language_scores(log_probs, [result.length for result in results], interval=interval)

    def hold_out(self, split: Split) -> None:
        self._remember(split)  # an item that was held out of the user's file is not new to the user

    def describe(self) -> dict[str, Any]:
        return {"vocabulary": len(self.features.vocabulary)}

    def continued(self, prefix: str, opening: list[str], numbers: list[int]) -> str:
        """`prefix` as written, whose tokens are `opening`, followed by the tokens with these numbers."""
        join = self.features.tokenizer.join
        added = join(opening + self.features.vocabulary.decode(numbers))[len(join(opening)) :]
        spaced = prefix.endswith(" ") and self.features.tokenizer.unit != "char"
        return prefix + (added.removeprefix(" ") if spaced else added)

    def new_among(self, items: list[str]) -> list[str]:
        """Those that are neither blank nor, whatever their case and spacing, in the data."""
        if not len(self.known):
            raise OptionError(
                "--only-new needs a record of the training items, and this model had too many to keep one"
            )
        checksums = np.array(list(map(_checksum, items)), np.uint32)
        known = self.known.take(self.known.searchsorted(checksums), mode="clip") == checksums
        return [item for item, old in zip(items, known, strict=True) if item.strip() and not old]

    def _remember(self, split: Split) -> None:
        if not self.stream:
            items = (text if isinstance(text, str) else "".join(text) for text in split.inputs)
            self.known = np.union1d(self.known, np.fromiter(map(_checksum, items), np.uint32))


def _checksum(item: str) -> int:
    return checksum("".join(compose(item).casefold().split()))
