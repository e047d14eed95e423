"""Language models for CTC beam search: a unigram model of the transcripts, and an adapter for an `lm` model."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.inputs.text.vocabulary import END, UNKNOWN
from rnnkit.tasks.backend import Backend, RecurrentState

if TYPE_CHECKING:
    from rnnkit.tasks.lm.task import LanguageModel

_MAX_CACHE_ENTRIES = 200_000
_HISTORY = 2  # characters of context in the spelling model


class _PartialWord(NamedTuple):
    """The state of `WordLanguageModel` in the middle of a word: the letters so far, and how likely it is unknown."""

    letters: str
    """The word's letters so far. Once no known word can match, only the last `_HISTORY` are kept."""
    oov_prob: float
    """The probability that the word being spelled is out of vocabulary, given its letters so far."""


class WordLanguageModel:
    """An open-vocabulary unigram model: P(word) = (1 - e) * its relative frequency + e * P(its spelling).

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
        oov_rate = (singletons + 1) / (self._cumulative_counts[-1] + unlisted + 2) if counts else 1.0
        self.start = _PartialWord("", oov_rate)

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


class _History:
    """A token prefix with the language model's recurrent state, computed lazily as most are never extended."""

    def __init__(self, backend: Backend, token: int, state: RecurrentState | None) -> None:
        self._backend, self._token, self._state = backend, token, state

    @cached_property
    def _next(self) -> tuple[RecurrentState, Array]:
        output, state = self._backend.step(Rows.singles(np.array([self._token])), self._state)
        return state, output("log_probs")[0]

    def append(self, token: int) -> tuple[_History, float]:
        """Return the extended history, and the log probability of the token."""
        state, log_probs = self._next
        return _History(self._backend, token, state), float(log_probs[token])


class _State(NamedTuple):
    history: _History
    letters: str
    """The letters of the unfinished word, which the network has not yet read."""
    word: Any
    """The state of the unigram `WordLanguageModel`, which scores the unfinished word's letters."""
    provisional_score: float
    """The unigram model's log probability of the unfinished word, which the network's score replaces at its end."""


class LanguageModelScorer:
    """Adapts a trained `lm` model to score CTC beam search hypotheses, per character or per finished word.

    A `WordLanguageModel` scores an unfinished word provisionally, and also the spelling of a word that is <unk>.
    """

    def __init__(self, task: LanguageModel, backend: Backend, words: WordLanguageModel, alphabet_size: int) -> None:
        self._tokenizer, self._vocabulary = task.features.tokenizer, task.features.vocabulary
        self._words = words
        if self._tokenizer.unit == "word":
            counts = list(zip(self._vocabulary.tokens, task.counts.tolist(), strict=True))
            self._words = WordLanguageModel(dict(counts[UNKNOWN + 1 :]), alphabet_size)
        self.start = _State(_History(backend, END, None), "", self._words.start, 0.0)

    def advance(self, state: _State, symbol: str) -> tuple[_State, float]:
        if self._tokenizer.unit == "char":
            history, score = state.history.append(*self._vocabulary.numbers(symbol))
            return state._replace(history=history), score
        if symbol == " " and state.letters:
            history, score = self._finish_word(state)
            return self.start._replace(history=history), score
        word, score = self._words.advance(state.word, symbol)
        if symbol == " ":
            return state, score
        return _State(state.history, state.letters + symbol, word, state.provisional_score + score), score

    def end_score(self, state: _State) -> float:
        history, score = self._finish_word(state)
        return score + history.append(END)[1]

    def _finish_word(self, state: _State) -> tuple[_History, float]:
        tokens = list(self._vocabulary.numbers(self._tokenizer.split(state.letters)))
        history = state.history
        # An unknown word keeps the score of its spelling. For any other, the network's score replaces it.
        total = self._words.end_score(state.word) if UNKNOWN in tokens else -state.provisional_score
        for token in tokens:
            history, score = history.append(token)
            total += score
        return history, total
