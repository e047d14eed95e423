"""Adapts an rnnkit language model to the beam search's `Scorer` protocol, for shallow fusion."""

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
    """A token sequence with its recurrent state. The network runs lazily, since most histories are never extended."""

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
    """The state of the `WordLanguageModel`."""
    provisional_score: float
    """The score that the `WordLanguageModel` has given those letters."""


class LanguageModelScorer:
    """Scores each symbol with a character model, or each finished word with a word or subword model.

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
