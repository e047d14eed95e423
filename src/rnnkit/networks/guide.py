"""A language model as the guide of a search for a transcript."""

from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from rnnkit.features.batch import Array, Rows
from rnnkit.features.vocabulary import END, UNKNOWN
from rnnkit.networks.heads.next_token import NextTokenHead
from rnnkit.networks.network import Network
from rnnkit.options import Decoding
from rnnkit.tasks.ctc.words import Words
from rnnkit.tasks.lm import LanguageModel
from rnnkit.tasks.transcribe import Transcribe


class _Reader:
    """A language model's network, a token at a time."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._stack = None if network.stack is None else network.stack.freeze()

    @torch.inference_mode()
    def __call__(self, token: int, state: Any) -> tuple[Any, Array]:
        """The next state, and the log probability of each token after this one."""
        network = self._network
        assert isinstance(network.head, NextTokenHead)
        encoded = network.encoder(Rows.singles(np.array([token])))
        steps, state = (encoded.steps, None) if self._stack is None else self._stack(encoded.steps, state)
        return state, network.head.logits(network.finish(steps, encoded).states.data)[0].log_softmax(0).cpu().numpy()


class _History:
    """Some tokens. The network reads the last only once a next one is asked about, which for most is never."""

    def __init__(self, reader: _Reader, token: int, state: Any) -> None:
        self._reader, self._token, self._state = reader, token, state

    @cached_property
    def _read(self) -> tuple[Any, Array]:
        return self._reader(self._token, self._state)

    def then(self, token: int) -> tuple["_History", float]:
        state, log_probs = self._read
        return _History(self._reader, token, state), float(log_probs[token])


class _State(NamedTuple):
    history: _History
    letters: str
    """Of the word that the language model has yet to read."""
    word: Any
    advanced: float
    """The score that those letters were given in the meantime."""


class LanguageGuide:
    """A model of characters scores each symbol. Any other scores a word once it has ended.

    Until then a list of words stands in for it, and also prices the spelling of a word that it takes for <unk>.
    """

    def __init__(self, task: LanguageModel, network: Network, transcriber: Transcribe) -> None:
        self._tokenizer, self._vocabulary = task.features.tokenizer, task.features.vocabulary
        self._words = transcriber.words
        if self._tokenizer.unit == "word":
            counts = list(zip(self._vocabulary.tokens, task.counts.tolist(), strict=True))
            self._words = Words(dict(counts[UNKNOWN + 1 :]), len(transcriber.alphabet))
        self.start = _State(_History(_Reader(network), END, None), "", self._words.start, 0.0)

    @classmethod
    def of(cls, decoding: Decoding, transcriber: Transcribe) -> Self | None:
        return None if decoding.lm is None else cls(decoding.lm.task, decoding.lm.network, transcriber)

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
