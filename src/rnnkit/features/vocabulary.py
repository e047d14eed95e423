"""A closed list of tokens, for models that must also produce them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, repeat
from typing import Self

import numpy as np

from rnnkit.features.base import Features
from rnnkit.features.batch import Rows, State, lengths_of
from rnnkit.features.tokens import Tokenizer, compose, continues_word

END = 0
UNKNOWN = 1
RESERVED = ("</s>", "<unk>")
"""How the end and unknown symbols are written. Text that already marks rare words as <unk> means the same."""


class Vocabulary:
    """Numbers for the end symbol, the unknown symbol and the most frequent tokens, in that order."""

    def __init__(self, tokens: Sequence[str] = RESERVED) -> None:
        self.tokens = list(tokens)
        self._numbers = {token: number for number, token in enumerate(self.tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def extended(self, texts: Iterable[Iterable[str]], size: int, inventory: Iterable[str] = ()) -> Self:
        """With the `size` most frequent new tokens, and the characters that spell words. Old ones keep their numbers.

        A string that occurs only once could be a password or a key, so it is left out unless it is a single character
        or in the tokenizer's `inventory`. Ties are in alphabetical order, since the order of occurrence would spell it.
        """
        counts = Counter(map(compose, chain.from_iterable(texts)))
        safe = {token for token, count in counts.items() if count > 1 or len(token) == 1}.union(inventory)
        new = sorted(safe - self._numbers.keys(), key=lambda token: (-counts[token], token))
        words = list(filterfalse(continues_word, new))
        return type(self)([*self.tokens, *words[:size], *filter(continues_word, new)])

    def numbers(self, tokens: Iterable[str]) -> Iterator[int]:
        return map(self._numbers.get, map(compose, tokens), repeat(UNKNOWN))

    def encode(self, texts: Sequence[Sequence[str]]) -> Rows:
        """The numbers of each text's tokens, followed by the end symbol."""
        numbers, lengths = self.numbers(chain.from_iterable(texts)), lengths_of(texts)
        return Rows(np.insert(np.fromiter(numbers, np.int64), lengths.cumsum(), END), lengths + 1)

    def decode(self, numbers: Iterable[int]) -> list[str]:
        return [self.tokens[number] for number in numbers]


@dataclass(frozen=True)
class SymbolFeatures(Features):
    """Text as the numbers of its tokens."""

    tokenizer: Tokenizer
    vocabulary: Vocabulary

    @property
    def splitter(self) -> Tokenizer:
        return self.tokenizer

    def encode(self, texts: Sequence[list[str]]) -> Rows:
        return self.vocabulary.encode(texts)

    def state(self) -> State:
        return {"tokenizer": self.tokenizer.pack(), "vocabulary": self.vocabulary.tokens}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(Tokenizer.unpack(state["tokenizer"]), Vocabulary(state["vocabulary"]))
