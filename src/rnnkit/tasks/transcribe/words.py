"""An open-vocabulary unigram language model, which biases the beam search towards the words of training."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

_MAX_CACHE_ENTRIES = 200_000
_HISTORY = 2  # characters of context in the spelling model


class _PartialWord(NamedTuple):
    """The scorer's state: the word that is being spelled."""

    letters: str
    """Its letters so far while it may be a known word, and after that only the last `_HISTORY`."""
    oov_prob: float
    """The probability that the word is out of vocabulary, given those letters."""


class WordLanguageModel:
    """P(word) = (1 - e) * its relative frequency + e * the probability of its spelling.

    e is the Good-Turing estimate of the out-of-vocabulary rate: the fraction of words seen only once. `unlisted` is
    the number of such words that `counts` omits. Spelling is a character trigram model of the distinct words, with
    Witten-Bell smoothing down to a uniform distribution over the alphabet.

    Each character is scored given the word's earlier ones, so a misspelling is penalised before the word ends.
    """

    def __init__(self, counts: Mapping[str, int], alphabet_size: int, unlisted: int = 0) -> None:
        self._words = sorted(f"{word} " for word in counts)
        self._cumulative_counts = list(accumulate((counts[word[:-1]] for word in self._words), initial=0))
        self._alphabet_size = alphabet_size
        singletons = unlisted + sum(count == 1 for count in counts.values())
        self.start = _PartialWord(
            "", (singletons + 1) / (self._cumulative_counts[-1] + unlisted + 2) if counts else 1.0
        )

        text = " " * _HISTORY + (" " * (_HISTORY - 1)).join(self._words)
        self._followers: dict[str, Counter[str]] = {}
        trigrams = Counter(zip(*(text[i:] for i in range(_HISTORY + 1)), strict=False))
        for (*context, symbol), count in trigrams.items():
            if (context[-1], symbol) != (" ", " "):
                for i in range(_HISTORY + 1):
                    self._followers.setdefault("".join(context[i:]), Counter())[symbol] += count
        self._cache: dict[tuple[_PartialWord, str], tuple[_PartialWord, float]] = {}

    def advance(self, state: _PartialWord, symbol: str) -> tuple[_PartialWord, float]:
        if (found := self._cache.get((state, symbol))) is None:
            if len(self._cache) > _MAX_CACHE_ENTRIES:
                self._cache.clear()
            found = self._cache[state, symbol] = self._advance(state, symbol)
        return found

    def end_score(self, state: _PartialWord) -> float:
        return self.advance(state, " ")[1] if state.letters else 0.0

    def cost(self, text: str) -> float:
        """The negative log probability of a text."""
        state, total = self.start, 0.0
        for symbol in text:
            state, score = self.advance(state, symbol)
            total -= score
        return total - self.end_score(state)

    def _advance(self, state: _PartialWord, symbol: str) -> tuple[_PartialWord, float]:
        letters, oov_prob = state
        unknown = oov_prob * self._character_prob(letters.rjust(_HISTORY)[-_HISTORY:], symbol)
        known = 0.0
        if oov_prob < 1:
            known = (1 - oov_prob) * self._prefix_count(letters + symbol) / self._prefix_count(letters)
        if symbol == " ":
            return self.start, math.log(known + unknown)
        letters += symbol
        # The floor keeps other continuations possible, however long a known word is.
        oov_prob = max(unknown / (known + unknown), 1e-30)
        return _PartialWord(letters if oov_prob < 1 else letters[-_HISTORY:], oov_prob), math.log(known + unknown)

    def _prefix_count(self, prefix: str) -> int:
        """The total count of the known words that start with `prefix`."""
        first, end = bisect_left(self._words, prefix), bisect_left(self._words, prefix + "\U0010ffff")
        return self._cumulative_counts[end] - self._cumulative_counts[first]

    def _character_prob(self, context: str, symbol: str) -> float:
        backoff = self._character_prob(context[1:], symbol) if context else 1 / self._alphabet_size
        if not (followers := self._followers.get(context)):
            return backoff
        return (followers[symbol] + len(followers) * backoff) / (followers.total() + len(followers))
