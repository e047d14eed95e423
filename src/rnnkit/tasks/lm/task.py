"""The `Task` class of `lm`, and its results."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import regex

from rnnkit.batch import Array, Batch, Rows, lengths_of
from rnnkit.errors import OptionError
from rnnkit.inputs.base import START_LABEL, Tokenized
from rnnkit.inputs.text.subwords import is_byte
from rnnkit.inputs.text.tokens import RESERVED, Tokenizer, checksum, choose_unit, compose, continues_word
from rnnkit.inputs.text.vocabulary import END, UNKNOWN, Vocabulary, VocabularyFeatures
from rnnkit.io import fasta
from rnnkit.io.examples import Dataset, ReadOptions, Source, Text, printable
from rnnkit.io.readers import read_items, read_stream
from rnnkit.options import Decoding, Unit
from rnnkit.storage.schema import Positive, expect_array
from rnnkit.tasks.backend import Backend, Outputs
from rnnkit.tasks.base import OutOfCore, Scores
from rnnkit.tasks.generative import GenerativeTask, Likelihood
from rnnkit.tasks.lm import LanguageModelOptions
from rnnkit.tasks.lm.defaults import language_defaults
from rnnkit.tasks.lm.sampler import TextSampler
from rnnkit.tasks.lm.streams import LONGEST_ITEM, LongItems, Passage, Stream, passages
from rnnkit.tasks.metrics import language_scores

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_PASSAGE_SIZES = 40, 2000  # in characters: a passage is a hundredth of the text, within these bounds
_MAX_UNKNOWN_RATE = 0.03  # above this expected rate of unknown words, the default unit is the character
_SCORES_AT_ONCE = 8_000_000
_ATTACHED_PUNCTUATION = regex.compile(r"\w[,;!?]$")


def _read_passages(source: Source, options: ReadOptions) -> Dataset[Text]:
    """Read running text as passages, which can be held out for validation and resampled for a confidence interval."""
    data = read_stream(source, options)
    size = int(np.clip(sum(map(len, data.examples)) // 100, *_PASSAGE_SIZES))
    pieces: list[Text] = [passage for text in data.examples for passage in passages(text, size)]
    return Dataset(pieces, data.name, f"{data.format}, in passages", data.notes, data.skipped)


class LanguageModel(GenerativeTask[Text, LanguageModelOptions, str]):
    """The task `lm`: next-token prediction. An end symbol delimits items; in running text, it is the line feed."""

    features: VocabularyFeatures
    window: Positive
    """The length, in tokens, of truncated backpropagation through running text."""
    counts: Array
    """How often each token occurred in training."""
    known: Array
    """Sorted checksums of the training and validation items, for `only_new`. Empty for an out-of-core corpus."""

    name = "lm"
    options_class = LanguageModelOptions
    read = staticmethod(read_items)
    defaults = staticmethod(language_defaults)

    def __post_init__(self) -> None:
        expect_array(self.counts, np.integer, len(self.features.vocabulary))
        expect_array(self.known, np.uint32, len(self.known))

    @staticmethod
    def out_of_core(
        source: Source, options: LanguageModelOptions, hold_out: bool, log: Callable[[str], None]
    ) -> OutOfCore | None:
        from rnnkit.tasks.lm.large_text import LargeText, large_path

        path = large_path(source, options.encoding, options.stream)
        return LargeText(path, options.encoding, options.stream, hold_out, log) if path else None

    @classmethod
    def reader(cls, options: LanguageModelOptions) -> Callable[[Source, ReadOptions], Dataset[Text]]:
        return _read_passages if options.stream else cls.read

    @classmethod
    def fit_tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        """Fit the tokenizer. By default it uses characters if the Good-Turing estimate of unknown words is high."""
        lines, raw = isinstance(texts[0], Passage), [text for text in texts if isinstance(text, str)]
        words = Counter(word for text in raw for word in text.split()) if unit in (None, "word") else Counter()
        open_vocabulary = sum(count == 1 for count in words.values()) > _MAX_UNKNOWN_RATE * words.total()
        unit = unit or ("char" if open_vocabulary else choose_unit(texts))
        if unit != "word":
            return Tokenizer(unit, subwords=Tokenizer.fit(texts, unit).subwords, lines=lines)
        # Text with its punctuation set apart has been tokenised already, and is split at its spaces only.
        attached = sum(count for word, count in words.items() if _ATTACHED_PUNCTUATION.search(word))
        unknown = RESERVED[UNKNOWN]
        whole = Tokenizer(unit).extended([[unknown, *(words if attached < 0.002 * words.total() else ())]]).whole
        return Tokenizer(unit, whole=whole, lines=lines, known=frozenset([unknown])).extended(texts)

    @classmethod
    def fit(
        cls, data: Dataset[Text], tokenized: Tokenized, options: LanguageModelOptions, initial: Self | None
    ) -> Self:
        if options.bidirectional:
            raise OptionError("a language model cannot be --bidirectional: it would see the token that it predicts")
        vocabulary = Vocabulary(["\n", RESERVED[UNKNOWN]] if options.stream else list(RESERVED))
        vocabulary = initial.features.vocabulary if initial else vocabulary
        # Fallback bytes join the vocabulary only if they recur in the data. Otherwise sampling would emit stray ones.
        inventory = filterfalse(is_byte, tokenized.tokenizer.inventory)
        vocabulary = vocabulary.extended(tokenized.sequences, options.vocabulary, inventory)
        zeros = np.zeros(len(vocabulary), np.int64)
        task = cls(VocabularyFeatures(tokenized.tokenizer, vocabulary), options.window, zeros, np.empty(0, np.uint32))
        task.count(np.bincount(task.targets((), tokenized)["next"].values, minlength=len(vocabulary)), initial)
        if initial:
            task.known = initial.known
        task._record_items(tokenized)
        return task

    def count(self, counts: Array, initial: Self | None) -> None:
        """Store how often each token occurred, adding the counts of the model being fine-tuned, if any."""
        self.counts = counts
        if initial:
            self.counts[: len(initial.counts)] += initial.counts

    @property
    def stream(self) -> bool:
        """Whether the model learned one running text, rather than separate items."""
        return self.features.tokenizer.lines

    def split(self, inputs: Sequence[Text], broken: dict[int, str] | None = None) -> Tokenized:
        """Strip each item's outer spaces and tabs, as the file readers do, and tokenise it."""
        stripped = [text.strip(" \t") if type(text) is str and not self.stream else text for text in inputs]
        return super().split(stripped, broken)

    def targets(self, examples: Sequence[Text], tokenized: Tokenized) -> dict[str, Rows]:
        rows = self.features.encode(tokenized.sequences)
        if isinstance(tokenized.inputs[0], Passage):
            rows = Rows(np.delete(rows.values, rows.starts + rows.lengths - 1), rows.lengths - 1)
        return {"next": rows}

    def batch(self, tokenized: Tokenized, examples: Sequence[Text] | None = None) -> Batch:
        """Build a next-token batch: the targets are the text's tokens, and the inputs are those shifted by one."""
        targets = self.targets((), tokenized)
        inputs = Rows(np.insert(targets["next"].values, 0, END)[:-1], targets["next"].lengths)
        if isinstance(tokenized.inputs[0], Passage):
            return Stream(inputs, targets, self.window)
        return (LongItems if inputs.lengths.max() > LONGEST_ITEM else Batch)(inputs, targets)

    def predict_exported(self, graph: OnnxBackend, batch: Batch, decoding: Decoding) -> Outputs:
        """Compute each token's log probability with an exported ONNX model, in windows to bound memory."""
        window = max(_SCORES_AT_ONCE // len(self.features.vocabulary), 1)

        def score(part: Batch) -> dict[str, Rows]:
            state, scores = None, []
            one_text = isinstance(part, Stream) or len(part.inputs.lengths) == 1
            for piece in Stream(cast(Rows, part.inputs), part.targets, window).parts(window) if one_text else [part]:
                output, state = graph.step(piece.inputs, state)
                scores.append(np.take_along_axis(output("log_probs"), piece.targets["next"].values[:, None], 1)[:, 0])
            return {"log_probs": Rows(np.concatenate(scores), part.inputs.lengths)}

        if isinstance(batch, Stream):
            return {"log_probs": score(batch)["log_probs"].values}
        return graph.in_groups(batch, score, window)

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Likelihood]:
        lengths = lengths_of(tokenized.sequences) + (not isinstance(tokenized.inputs[0], Passage))
        totals = np.bincount(np.arange(len(lengths)).repeat(lengths), outputs["log_probs"], len(lengths))
        if self.features.tokenizer.known:
            lengths -= [sum(map(continues_word, tokens)) for tokens in tokenized.sequences]
        return list(map(Likelihood, totals.tolist(), lengths.tolist(), strict=True))

    def scores(self, examples: Sequence[Text], results: Sequence[Likelihood], interval: bool = True) -> Scores:
        log_probs = [result.log_prob for result in results]
        return language_scores(log_probs, [result.length for result in results], interval=interval)

    def hold_out(self, tokenized: Tokenized) -> None:
        self._record_items(tokenized)  # `only_new` must not return validation items either

    def describe(self) -> dict[str, Any]:
        return {"vocabulary": len(self.features.vocabulary)}

    def continued(self, prefix: str, prefix_tokens: list[str], numbers: list[int]) -> str:
        """Detokenise the sampled token ids `numbers`, and append them to `prefix`, which stays exactly as written."""
        join = self.features.tokenizer.join
        added = join(prefix_tokens + self.features.vocabulary.decode(numbers))[len(join(prefix_tokens)) :]
        spaced = prefix.endswith(" ") and self.features.tokenizer.unit != "char"
        return prefix + (added.removeprefix(" ") if spaced else added)

    def new_among(self, items: list[str]) -> list[str]:
        """Filter sampled texts to those that are not blank or in the training or validation data, for `only_new`."""
        if not len(self.known):
            raise OptionError(
                "--only-new needs a record of the training items, and this model had too many to keep one"
            )
        checksums = np.array(list(map(_checksum, items)), np.uint32)
        known = self.known.take(self.known.searchsorted(checksums), mode="clip") == checksums
        return [item for item, old in zip(items, known, strict=True) if item.strip() and not old]

    def _record_items(self, tokenized: Tokenized) -> None:
        if not self.stream:
            items = (text if isinstance(text, str) else "".join(text) for text in tokenized.inputs)
            self.known = np.union1d(self.known, np.fromiter(map(_checksum, items), np.uint32))

    def head(self, size: int, options: LanguageModelOptions, encoder: Encoder, cell: CellFactory) -> Head:
        from rnnkit.tasks.lm.head import NextTokenHead

        return NextTokenHead(size, self.counts, encoder if options.tied else None)  # type: ignore[arg-type]

    def cost(self, example: Text, result: Likelihood) -> tuple[float, str]:
        return -result.log_prob / max(result.length, 1), "nats per token"

    def step_labels(self, tokenized: Tokenized, lengths: list[int]) -> dict[int, Iterable[str]]:
        return {0: [START_LABEL, *tokenized.sequences[0]]}

    def sampler(self, backend: Backend) -> TextSampler:
        return TextSampler(self, backend)

    def sample_lines(self, samples: Sequence[str]) -> Iterator[str]:
        """Format samples for printing: one per line or, for running text, as passages with a blank line between."""
        for line in "\n\n".join(samples).split("\n") if self.stream else samples:
            yield "\t".join(map(printable, line.split("\t")))

    def sample_files(self, samples: Sequence[str], path: Path) -> dict[Path, bytes]:
        if path.suffix.lower() not in fasta.SUFFIXES:
            return super().sample_files(samples, path)
        entries = "".join(f">sample{number}\n{text}\n" for number, text in enumerate(samples, 1))
        return {path: entries.encode(errors="backslashreplace")}


def _checksum(item: str) -> int:
    return checksum("".join(compose(item).casefold().split()))
