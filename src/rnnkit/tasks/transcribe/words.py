"""A guide for the search from a list of words: it favours them, and can still spell any other."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

_MOST_REMEMBERED = 200_000
_CONTEXT = 2  # characters


class _Word(NamedTuple):
    """A word that has been begun."""

    letters: str
    """All of them while some known word starts so, and after that only the last few."""
    strangeness: float
    """The probability that it will not be a known word."""


class WordLanguageModel:
    """P(word) = (1 - e) x its share of the counts + e x the probability of its spelling.

    e is the share of words seen only once, which is the Good-Turing estimate of how many will be new; `unlisted` is
    the number of them that `counts` leaves out. Spelling is a character trigram model of the distinct words, with
    Witten-Bell smoothing down to `symbols` equal choices.
    A character's score is how much it narrows the words that are possible, so a misspelling costs at once.
    """

    def __init__(self, counts: Mapping[str, int], symbols: int, unlisted: int = 0) -> None:
        self._words = sorted(f"{word} " for word in counts)
        self._before = list(accumulate((counts[word[:-1]] for word in self._words), initial=0))
        self._symbols = symbols
        once = unlisted + sum(count == 1 for count in counts.values())
        self.start = _Word("", (once + 1) / (self._before[-1] + unlisted + 2) if counts else 1.0)

        text = " " * _CONTEXT + (" " * (_CONTEXT - 1)).join(self._words)
        self._followers: dict[str, Counter[str]] = {}
        for (*context, symbol), count in Counter(zip(*(text[at:] for at in range(_CONTEXT + 1)), strict=False)).items():
            if (context[-1], symbol) != (" ", " "):
                for at in range(_CONTEXT + 1):
                    self._followers.setdefault("".join(context[at:]), Counter())[symbol] += count
        self._remembered: dict[tuple[_Word, str], tuple[_Word, float]] = {}

    def after(self, state: _Word, symbol: str) -> tuple[_Word, float]:
        if (found := self._remembered.get((state, symbol))) is None:
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.clear()
            found = self._remembered[state, symbol] = self._after(state, symbol)
        return found

    def ending(self, state: _Word) -> float:
        return self.after(state, " ")[1] if state.letters else 0.0

    def cost(self, text: str) -> float:
        """The negative log probability of a text."""
        state, total = self.start, 0.0
        for symbol in text:
            state, score = self.after(state, symbol)
            total -= score
        return total - self.ending(state)

    def _after(self, state: _Word, symbol: str) -> tuple[_Word, float]:
        letters, strangeness = state
        strange = strangeness * self._spelling(letters.rjust(_CONTEXT)[-_CONTEXT:], symbol)
        known = (1 - strangeness) * self._count(letters + symbol) / self._count(letters) if strangeness < 1 else 0.0
        if symbol == " ":
            return self.start, math.log(known + strange)
        letters += symbol
        # However long a known word is, the chance that it goes on otherwise stays above 0.
        strangeness = max(strange / (known + strange), 1e-30)
        return _Word(letters if strangeness < 1 else letters[-_CONTEXT:], strangeness), math.log(known + strange)

    def _count(self, opening: str) -> int:
        """Of the words that open so."""
        first, end = bisect_left(self._words, opening), bisect_left(self._words, opening + "\U0010ffff")
        return self._before[end] - self._before[first]

    def _spelling(self, context: str, symbol: str) -> float:
        shorter = self._spelling(context[1:], symbol) if context else 1 / self._symbols
        if not (followers := self._followers.get(context)):
            return shorter
        return (followers[symbol] + len(followers) * shorter) / (followers.total() + len(followers))
