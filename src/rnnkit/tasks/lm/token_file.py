"""Tokenises a corpus into a temporary file of token ids, and reads batches from it through a memory map."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from rnnkit.batch import Array, Batch, Rows, concatenated_ranges
from rnnkit.inputs.text.subwords import SPACE_MARK
from rnnkit.inputs.text.tokens import compose
from rnnkit.inputs.text.vocabulary import END, UNKNOWN, VocabularyFeatures
from rnnkit.tasks.lm.streams import LazyGroups, Stream, at_positions

_CODE_POINTS = 0x110000
_MAX_CACHED_WORDS = 1_000_000  # words, at about 150 bytes each
_LINE_FEED = "\0"  # a placeholder that survives splitting at white space; the readers refuse text with NUL
_LINE_START = re.compile("^(?=.)", re.MULTILINE)
_SPACED_WORD = re.compile(f"{_LINE_FEED}| +[^ {_LINE_FEED}]*")


def _id_dtype(features: VocabularyFeatures) -> np.dtype[np.unsignedinteger]:
    return np.min_scalar_type(len(features.vocabulary) - 1)


def _block_encoder(features: VocabularyFeatures) -> Callable[[str], Array]:
    """Create a function from text to token ids that agrees with `features`, but makes no Python call per token.

    Each line feed becomes the end symbol.
    """
    if features.tokenizer.unit != "char":
        return _CachedWordEncoder(features)
    table = np.full(_CODE_POINTS, UNKNOWN, _id_dtype(features))
    for number, token in enumerate(features.vocabulary.tokens):
        if len(token) == 1:
            table[ord(token)] = number
    table[ord("\n")] = END
    return lambda text: table.take(np.frombuffer(compose(text).encode("utf-32-le", "surrogatepass"), np.uint32))


class _CachedWordEncoder(dict[str, bytes]):
    """Converts text to token ids, and caches the ids of each space-separated word."""

    def __init__(self, features: VocabularyFeatures) -> None:
        self._features = features
        self._type = _id_dtype(features)

    def __missing__(self, word: str) -> bytes:
        tokenizer, vocabulary = self._features.tokenizer, self._features.vocabulary
        # The tokenizer puts a space before a text of subwords, and drops one after it.
        tokens = tokenizer.split(word) if tokenizer.unit == "word" else tokenizer.split(f"{word[1:]} ") or [SPACE_MARK]
        numbers = [END] if word == _LINE_FEED else vocabulary.numbers(tokens)
        self[word] = found = np.fromiter(numbers, self._type).tobytes()
        return found

    def __call__(self, text: str) -> Array:
        if len(self) > _MAX_CACHED_WORDS:
            self.clear()
        if self._features.tokenizer.unit == "word":
            words = text.replace("\n", f" {_LINE_FEED} ").split()
        else:  # subwords keep the spaces before each word, and read one more at the start of a line
            words = _SPACED_WORD.findall(_LINE_START.sub(" ", text.removesuffix(" ")).replace("\n", _LINE_FEED))
        return np.frombuffer(b"".join(map(self.__getitem__, words)), self._type)


def mapped_tokens(
    folder: Path, blocks: Iterable[str], features: VocabularyFeatures, window: int
) -> tuple[Batch, Array]:
    """Tokenise a corpus onto the disk. Returns a memory-mapped batch to train on, and how often each token occurs.

    The files in `folder` have no name, so no other program can find them, and the system frees them when the batch is
    dropped or the process ends in any way.
    """
    dtype, counts = _id_dtype(features), np.zeros(len(features.vocabulary), np.int64)
    with TemporaryFile(dir=folder) as token_file, TemporaryFile(dir=folder) as end_file:
        for numbers in chain([np.array([END], dtype)], map(_block_encoder(features), blocks)):
            token_file.write(numbers.data)
            if not features.tokenizer.lines:
                end_file.write((np.flatnonzero(numbers == END).astype(np.int64) + counts.sum()).data)
            counts += np.bincount(numbers, minlength=len(counts))
        token_file.flush()
        end_file.flush()
        tokens = np.asarray(np.memmap(token_file, dtype, "r"))
        ends = None if features.tokenizer.lines else np.asarray(np.memmap(end_file, np.int64, "r"))
    counts[END] -= 1  # the first token is an input, but not a target
    size = np.array([len(tokens) - 1])
    inputs, targets = Rows(tokens[:-1], size), {"next": Rows(tokens[1:], size)}
    return Stream(inputs, targets, window) if ends is None else _MappedItems(inputs, targets, ends), counts


@dataclass
class _MappedItems(Batch):
    """A training set of texts in one memory-mapped token array, delimited by the end symbols at `ends`."""

    inputs: Rows
    ends: Array
    """The position of each end symbol."""

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> Sequence[Array]:
        """Group the texts into minibatches, shuffled by a random coprime stride so that no permutation is stored."""
        count = len(self.ends) - 1
        size = max(round(tokens * count / len(self.inputs.values)), 1)
        first, stride = (0, 1) if random is None else random.integers(count // 4, count // 2 + 1, 2).tolist()
        while math.gcd(stride, count) != 1:
            stride += 1

        def group(number: int) -> Array:
            start = (first + number * size * stride) % count
            return (start + np.arange(min(size, count - number * size)) * stride) % count

        return LazyGroups(-(-count // size), group)

    def take(self, items: Array) -> Batch:
        starts = self.ends[items]
        lengths = self.ends[items + 1] - starts
        return at_positions(self, concatenated_ranges(starts, lengths), lengths)
