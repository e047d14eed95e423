"""A closed vocabulary, for models that generate tokens as well as read them."""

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
    """Maps tokens to ids: the end symbol, the unknown symbol, and then the most frequent tokens."""

    tokens: Annotated[list[str], Meta(min_length=2)] = field(default_factory=lambda: list(RESERVED))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def extended(self, texts: Iterable[Iterable[str]], size: int, inventory: Iterable[str] = ()) -> Self:
        """Return a copy with the `size` most frequent new tokens added, and the characters that spell rare words.

        Existing tokens keep their ids. A string that occurs only once could be a password or a key, so it is left out
        unless it is a single character or in the tokenizer's `inventory`. Ties are broken alphabetically, since the
        order of occurrence could reveal such a string.
        """
        counts = Counter(map(compose, chain.from_iterable(texts)))
        safe = {token for token, count in counts.items() if count > 1 or len(token) == 1}.union(inventory)
        new = sorted(safe - self._numbers.keys(), key=lambda token: (-counts[token], token))
        words = list(filterfalse(continues_word, new))
        return type(self)([*self.tokens, *words[:size], *filter(continues_word, new)])

    def numbers(self, tokens: Iterable[str]) -> Iterator[int]:
        return map(self._numbers.get, map(compose, tokens), repeat(UNKNOWN))

    def encode(self, texts: Sequence[Sequence[str]]) -> Rows:
        """Convert each text's tokens to ids, and append the end symbol."""
        numbers, lengths = self.numbers(chain.from_iterable(texts)), lengths_of(texts)
        return Rows(np.insert(np.fromiter(numbers, np.int64), lengths.cumsum(), END), lengths + 1)

    def decode(self, numbers: Iterable[int]) -> list[str]:
        return [self.tokens[number] for number in numbers]


class VocabularyFeatures(Features, tag="vocabulary"):
    """Represents text as token ids in a closed vocabulary."""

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
