"""Tables of pretrained vectors, looked up by whole word or by subword piece."""

import json
import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from rnnkit.batch import Array
from rnnkit.errors import require
from rnnkit.storage.int8 import stored_as_int8
from rnnkit.storage.schema import Saved, State, expect


class Vectors(Saved):
    """Base class of pretrained embedding tables. A word gets the mean of its rows, or zeros if it has none."""

    table: Array

    def __post_init__(self) -> None:
        expect(self.table.ndim == 2 and self.table.size, "a matrix of vectors")

    def int8_fields(self) -> State:
        return {"table": stored_as_int8(self.table)}

    @property
    def size(self) -> int:
        return int(self.table.shape[1])

    def embed(self, words: Sequence[str]) -> NDArray[np.float32]:
        """Embed words as (words, size): the mean of each word's table rows, or zeros if it has none."""
        rows = self._rows(words)
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        pieces = self.table[np.fromiter(chain.from_iterable(rows), np.int64)].astype(np.float32)
        found = lengths > 0
        means = np.zeros((len(words), self.size), np.float32)
        means[found] = np.add.reduceat(pieces, (lengths.cumsum() - lengths)[found]) / lengths[found, None]
        return means

    @abstractmethod
    def _rows(self, words: Sequence[str]) -> list[list[int]]:
        """Return each word's indices in the embedding table: one per word or subword, and none if it is unknown."""


class WordVectors(Vectors, tag="words"):
    """Pretrained vectors with one row per word. A word is looked up as written, and then ignoring case."""

    words: list[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        expect(len(self.words) == len(self.table), "a vector for each word")

    @cached_property
    def _lookups(self) -> list[dict[str, list[int]]]:
        last_first = list(enumerate(self.words))[::-1]  # so that the earliest, commonest spelling wins
        return [{spell(word): [row] for row, word in last_first} for spell in (str, fold)]

    def _rows(self, words: Sequence[str]) -> list[list[int]]:
        exact, folded = self._lookups
        return [exact.get(word) or folded.get(fold(word), []) for word in words]


class PieceVectors(Vectors, tag="pieces"):
    """Pretrained vectors with one row per subword piece of a Hugging Face tokenizer."""

    tokenizer: Array
    """The bytes of the model's `tokenizer.json`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        tokenizer = self.tokenizer.tobytes().decode()
        unpadded = json.dumps({**json.loads(tokenizer), "padding": None, "truncation": None})
        tokenizers = require("tokenizers", "vectors")
        try:
            loaded = tokenizers.Tokenizer.from_str(unpadded)
        except Exception as error:  # before version 1, its errors have no class of their own
            raise ValueError(f"the tokenizer cannot be read: {error}") from error
        # From version 1 a tokenizer is compiled before use. transformers still needs the earlier versions.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        # Byte-level tokenizers (GPT-2's, RoBERTa's) make the space before a word part of its first piece.
        self._prefix = " " if '"ByteLevel"' in tokenizer else ""

    def _rows(self, words: Sequence[str]) -> list[list[int]]:
        encode, count = self._tokenizer.encode, len(self.table)
        encodings = (encode(self._prefix + word, add_special_tokens=False) for word in words)
        return [[row for row in encoding.ids if row < count] for encoding in encodings]


def fold(word: str) -> str:
    return unicodedata.normalize("NFC", word).lower()


def standardise(table: NDArray[np.float32]) -> NDArray[np.float16]:
    """Centre an embedding table and scale it to unit variance, so that the same hyperparameters suit any source."""
    table = np.ldexp(table, -np.frexp(np.abs(table).max())[1])  # exact, and no square then overflows or vanishes
    centred = table - table.mean(axis=0)
    return (centred / (centred.std() or 1)).astype(np.float16)
