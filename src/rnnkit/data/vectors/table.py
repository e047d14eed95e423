"""A table of pretrained vectors, and the two ways in which a word finds its rows."""

import json
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import require


class Vectors(ABC):
    """Vectors for any word, whole in themselves: `pack` gives all that a saved model needs."""

    def __init__(self, table: NDArray[np.float16]) -> None:
        self.table = table

    @property
    def size(self) -> int:
        return int(self.table.shape[1])

    def embed(self, words: Sequence[str]) -> NDArray[np.float32]:
        """(words, size): the mean of each word's rows, or zeros if it has none."""
        rows = self._rows(words)
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        pieces = self.table[np.fromiter(chain.from_iterable(rows), np.int64)].astype(np.float32)
        found = lengths > 0
        means = np.zeros((len(words), self.size), np.float32)
        means[found] = np.add.reduceat(pieces, (lengths.cumsum() - lengths)[found]) / lengths[found, None]
        return means

    @abstractmethod
    def pack(self) -> dict[str, NDArray[Any]]:
        """Arrays for the model file."""

    @staticmethod
    def unpack(arrays: Mapping[str, NDArray[Any]]) -> "Vectors":
        if "tokenizer" in arrays:
            return PieceVectors(arrays["table"], arrays["tokenizer"].tobytes().decode())
        return WordVectors(arrays["table"], json.loads(arrays["words"].tobytes()))

    @abstractmethod
    def _rows(self, words: Sequence[str]) -> list[list[int]]:
        """The rows of the table that make up each word."""


class WordVectors(Vectors):
    """A row for each listed word. A word is looked up as written, and then whatever its case."""

    def __init__(self, table: NDArray[np.float16], words: list[str]) -> None:
        super().__init__(table)
        self._words = words
        last_first = list(enumerate(words))[::-1]  # so that the earliest, commonest spelling wins
        self._exact = {word: [row] for row, word in last_first}
        self._folded = {fold(word): [row] for row, word in last_first}

    def pack(self) -> dict[str, NDArray[Any]]:
        return {"table": self.table, "words": _bytes_of(json.dumps(self._words, ensure_ascii=False))}

    def _rows(self, words: Sequence[str]) -> list[list[int]]:
        return [self._exact.get(word) or self._folded.get(fold(word), []) for word in words]


class PieceVectors(Vectors):
    """A row for each piece of a Hugging Face tokenizer, given as the text of its `tokenizer.json`."""

    def __init__(self, table: NDArray[np.float16], tokenizer: str) -> None:
        super().__init__(table)
        self._definition = tokenizer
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

    def pack(self) -> dict[str, NDArray[Any]]:
        return {"table": self.table, "tokenizer": _bytes_of(self._definition)}

    def _rows(self, words: Sequence[str]) -> list[list[int]]:
        encode, count = self._tokenizer.encode, len(self.table)
        encodings = (encode(self._prefix + word, add_special_tokens=False) for word in words)
        return [[row for row in encoding.ids if row < count] for encoding in encodings]


def fold(word: str) -> str:
    return unicodedata.normalize("NFC", word).lower()


def standardise(table: NDArray[np.float32]) -> NDArray[np.float16]:
    """Centre a table and give it unit variance overall, so that one set of defaults suits every source."""
    table = np.ldexp(table, -np.frexp(np.abs(table).max())[1])  # exact, and no square then overflows or vanishes
    centred = table - table.mean(axis=0)
    return (centred / (centred.std() or 1)).astype(np.float16)


def _bytes_of(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(text.encode(), np.uint8)
