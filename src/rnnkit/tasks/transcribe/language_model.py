"""Shallow fusion: an rnnkit language model scores the hypotheses of the search for a transcript."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.inputs.text.vocabulary import END, UNKNOWN
from rnnkit.tasks.backend import Backend, RecurrentState
from rnnkit.tasks.transcribe.words import WordLanguageModel

if TYPE_CHECKING:
    from rnnkit.tasks.lm.task import LanguageModel


class _History:
    """A sequence of tokens. The network reads the last one only when a next one is scored, which for most is never."""

    def __init__(self, backend: Backend, token: int, state: RecurrentState | None) -> None:
        self._backend, self._token, self._state = backend, token, state

    @cached_property
    def _read(self) -> tuple[RecurrentState, Array]:
        output, state = self._backend.step(Rows.singles(np.array([self._token])), self._state)
        return state, output("log_probs")[0]

    def then(self, token: int) -> tuple[_History, float]:
        state, log_probs = self._read
        return _History(self._backend, token, state), float(log_probs[token])


class _State(NamedTuple):
    history: _History
    letters: str
    """Of the word that the language model has yet to read."""
    word: Any
    advanced: float
    """The score that those letters were given in the meantime."""


class LanguageModelScorer:
    """A model of characters scores each symbol. Any other scores a word once it has ended.

    Until then the model of `words` stands in for it, and also scores the spelling of a word that it reads as <unk>.
    """

    def __init__(self, task: LanguageModel, backend: Backend, words: WordLanguageModel, alphabet_size: int) -> None:
        self._tokenizer, self._vocabulary = task.features.tokenizer, task.features.vocabulary
        self._words = words
        if self._tokenizer.unit == "word":
            counts = list(zip(self._vocabulary.tokens, task.counts.tolist(), strict=True))
            self._words = WordLanguageModel(dict(counts[UNKNOWN + 1 :]), alphabet_size)
        self.start = _State(_History(backend, END, None), "", self._words.start, 0.0)

    def after(self, state: _State, symbol: str) -> tuple[_State, float]:
        if self._tokenizer.unit == "char":
            history, score = state.history.then(*self._vocabulary.numbers(symbol))
            return state._replace(history=history), score
        if symbol == " " and state.letters:
            history, score = self._word_ended(state)
            return self.start._replace(history=history), score
        word, score = self._words.after(state.word, symbol)
        if symbol == " ":
            return state, score
        return _State(state.history, state.letters + symbol, word, state.advanced + score), score

    def ending(self, state: _State) -> float:
        history, score = self._word_ended(state)
        return score + history.then(END)[1]

    def _word_ended(self, state: _State) -> tuple[_History, float]:
        numbers = list(self._vocabulary.numbers(self._tokenizer.split(state.letters)))
        history, total = state.history, self._words.ending(state.word) if UNKNOWN in numbers else -state.advanced
        for number in numbers:
            history, score = history.then(number)
            total += score
        return history, total
