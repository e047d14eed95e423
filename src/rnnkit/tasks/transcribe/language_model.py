"""Language models for CTC beam search: a bigram model of the transcripts, and an adapter for an `lm` model."""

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
_DISCOUNT = 0.75  # taken from the count of each pair of words


class _PartialWord(NamedTuple):
    """The state of `WordLanguageModel` in the middle of a word: the letters so far, and how likely it is unknown."""

    letters: str
    """The word's letters so far. Once no known word can match, only the last `_HISTORY` are kept."""
    oov_prob: float
    """The probability that the word being spelled is out of vocabulary, given its letters so far."""
    pair: str = ""
    """The previous word and a space, as long as a known pair of words can match."""
    pair_prob: float = 0.0
    """The probability that the word is drawn from the known pairs. `oov_prob` is given that it is not."""


class _Counts:
    """Counted strings, from which the total count of those with a given prefix can be read."""

    def __init__(self, counts: Mapping[str, float]) -> None:
        self._strings = sorted(counts)
        self._cumulative = list(accumulate(map(counts.__getitem__, self._strings), initial=0.0))

    def starting_with(self, prefix: str) -> float:
        first, end = bisect_left(self._strings, prefix), bisect_left(self._strings, prefix + "\U0010ffff")
        return self._cumulative[end] - self._cumulative[first]


class WordLanguageModel:
    """An open-vocabulary bigram model, with absolute discounting. `pairs` counts strings of two words and a space.

    What the pairs leave goes to a unigram model: P(word) = (1 - e) * its relative frequency + e * P(its spelling).

    e is the Good-Turing estimate of the out-of-vocabulary rate: the fraction of words seen only once. `unlisted` is
    the number of such words that `counts` omits. Spelling is a character trigram model of the distinct words, with
    Witten-Bell smoothing down to a uniform distribution over the alphabet.

    Each character is scored given the word's earlier ones, so a misspelling is penalised before the word ends.
    """

    def __init__(
        self, counts: Mapping[str, int], alphabet_size: int, unlisted: int = 0, pairs: Mapping[str, int] | None = None
    ) -> None:
        self._words = _Counts({f"{word} ": count for word, count in counts.items()})
        self._pairs = _Counts({f"{pair} ": count - _DISCOUNT for pair, count in (pairs or {}).items()})
        self._alphabet_size = alphabet_size
        singletons = unlisted + sum(count == 1 for count in counts.values())
        oov_rate = (singletons + 1) / (sum(counts.values()) + unlisted + 2) if counts else 1.0
        self.start = _PartialWord("", oov_rate)

        text = " " * _HISTORY + (" " * (_HISTORY - 1)).join(f"{word} " for word in counts)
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
        letters, oov_prob, pair, pair_prob = state
        longer = letters + symbol
        unknown = oov_prob * self._character_prob(letters.rjust(_HISTORY)[-_HISTORY:], symbol)
        known = paired = 0.0
        if oov_prob < 1:
            known = (1 - oov_prob) * self._words.starting_with(longer) / self._words.starting_with(letters)
        if pair_prob:
            paired = pair_prob * self._pairs.starting_with(pair + longer) / self._pairs.starting_with(pair + letters)
        prob = paired + (1 - pair_prob) * (known + unknown)
        if symbol == " ":
            return self._after(longer) if known else self.start, math.log(prob)
        # The limits keep other continuations possible, however long a known word is.
        oov_prob, pair_prob = max(unknown / (known + unknown), 1e-30), min(paired / prob, 1 - 1e-12)
        letters = longer if oov_prob < 1 or paired else longer[-_HISTORY:]
        return _PartialWord(letters, oov_prob, pair if paired else "", pair_prob), math.log(prob)

    def _after(self, word: str) -> _PartialWord:
        """The state after a known word and its space."""
        pair_prob = min(self._pairs.starting_with(word) / self._words.starting_with(word), 1 - 1e-12)
        return self.start._replace(pair=word, pair_prob=pair_prob) if pair_prob else self.start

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
    """The state of the `WordLanguageModel`, which scores the unfinished word's letters."""
    provisional_score: float
    """That model's log probability of the unfinished word, which the network's score replaces at its end."""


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
