"""A closed list of tokens, for models that must also produce them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, filterfalse, repeat
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from msgspec import Meta, field

from rnnkit.batch import Rows, lengths_of
from rnnkit.inputs.base import Features
from rnnkit.inputs.text.reversible import ReversibleTokenizer
from rnnkit.inputs.text.tokens import RESERVED, Tokenizer, compose, continues_word
from rnnkit.storage.schema import Saved

if TYPE_CHECKING:
    from rnnkit.network.base import Encoder

END = 0
UNKNOWN = 1


class Vocabulary(Saved):
    """Numbers for the end symbol, the unknown symbol and the most frequent tokens, in that order."""

    tokens: Annotated[list[str], Meta(min_length=2)] = field(default_factory=lambda: list(RESERVED))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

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


class VocabularyFeatures(Features, tag="vocabulary"):
    """Text as the numbers of its tokens."""

    tokenizer: Tokenizer | ReversibleTokenizer
    vocabulary: Vocabulary

    @property
    def preprocessor(self) -> Tokenizer:
        return self.tokenizer

    def encode(self, texts: Sequence[list[str]]) -> Rows:
        return self.vocabulary.encode(texts)

    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        from rnnkit.inputs.text.encoder import TokenEncoder

        return TokenEncoder(len(self.vocabulary), size)
