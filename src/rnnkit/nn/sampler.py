"""Samples token sequences from a recurrent language model, with the whole generation loop in machine code."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnkit.decoding import NOT_FINITE, SamplingRule
from rnnkit.errors import OptionError
from rnnkit.kernels import sampling
from rnnkit.kernels.calls import as_buffer, launch_parallel
from rnnkit.kernels.kernel import Argument, Kernel
from rnnkit.kernels.launch import threads
from rnnkit.kernels.memory import empty
from rnnkit.nn.frozen import FrozenRecurrent

_ROWS = 64  # sequences that are drawn together
_STEPS = 1024  # tokens generated between returns to Python, where an interrupt is noticed


def _run(kernel: Kernel, *arguments: Argument) -> None:
    failed = np.zeros(1, np.int64)
    launch_parallel(kernel, 1, *arguments, failed)
    if failed[0]:
        raise OptionError(NOT_FINITE)


def choose(logits: Tensor, choice: SamplingRule, random: np.random.Generator) -> np.ndarray:
    """Sample one token from each row of `logits` (rows, classes), by the temperature, top-k and top-p in `choice`."""
    if logits.ndim != 2 or not logits.numel():
        raise OptionError(f"expected logits of shape (rows, classes), got {tuple(logits.shape)}")
    (rows, classes), logits = logits.shape, as_buffer(logits)
    tokens, uniforms = np.empty(rows, np.int64), random.random(rows, np.float32)
    _run(sampling.choose(), logits, classes, empty(1, classes), tokens, uniforms, rows, *choice.rule(classes))
    return tokens


class Sampler:
    """Samples token sequences from an embedding `table` and frozen `layers`, the last of which outputs logits."""

    def __init__(self, table: Tensor, layers: Sequence[FrozenRecurrent]) -> None:
        self._table, self._layers = as_buffer(table).detach().clone(), tuple(layers)
        self._idle: dict[tuple[int, int], _Steps] = {}  # by rows and threads; whoever uses one takes it out
        given, taken = [layer.output_size for layer in layers], [layer.input_size for layer in layers]
        if not layers or self._table.shape != (given[-1], taken[0]) or given[:-1] != taken[1:]:
            raise OptionError(f"layers from {taken} to {given} features do not fit a table of {tuple(table.shape)}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the embeddings and layers only, since the cached kernel calls hold raw memory addresses."""
        return type(self), (self._table, self._layers)

    @torch.inference_mode()
    def __call__(
        self, count: int, prefix: Sequence[int], length: int, choice: SamplingRule, random: np.random.Generator
    ) -> list[list[int]]:
        """Sample `count` continuations of the non-empty token list `prefix`, each of up to `length` tokens."""
        named = [*prefix, *(token for token in (choice.barred, choice.end) if token is not None)]
        if not prefix or not all(0 <= token < len(self._table) for token in named):
            raise OptionError(f"expected a prefix of at least one token, and tokens from 0 to {len(self._table) - 1}")
        sizes = [min(_ROWS, count - first) for first in range(0, count, _ROWS)]
        return [row for rows in sizes for row in self._draw(rows, prefix, length, choice, random)]

    def _draw(
        self, rows: int, prefix: Sequence[int], length: int, choice: SamplingRule, random: np.random.Generator
    ) -> list[list[int]]:
        (classes, width), key = self._table.shape, (rows, threads())
        steps = self._idle.pop(key, None) or _Steps(self._layers, rows, width, classes)
        steps.reset()
        buffers = steps.calls, self._table, width, steps.values[0], steps.values[-1], classes, empty(1, classes)
        rule = *choice.rule(classes), -1 if choice.end is None else choice.end

        total, last = len(prefix) - 1 + length, np.full(rows, prefix[0])
        drawn = [np.empty((0, rows), np.int64)]
        for first in range(0, total, steps.at_once):
            size = min(steps.at_once, total - first)
            tokens = np.full((size + 1, rows), -1, np.int64)
            forced = prefix[first + 1 : first + 1 + size]
            tokens[0], tokens[1 : 1 + len(forced)] = last, np.reshape(forced, (-1, 1))
            steps.run_if_not_compiled(self._table, last)
            uniforms = random.random((size, rows), np.float32)
            _run(sampling.generate(), *buffers, tokens, uniforms, rows, size, *rule)
            drawn.append(tokens[1:])
            if (last := tokens[-1]).max() < 0:
                break
        self._idle = {key: steps}
        return [row[row >= 0].tolist() for row in np.concatenate(drawn)[len(prefix) - 1 :].T]


class _Steps:
    """The buffers, states and kernel calls that advance all of a sampler's layers by one token, embedding to logits."""

    def __init__(self, layers: Sequence[FrozenRecurrent], rows: int, width: int, classes: int) -> None:
        self._layers = layers
        self._states: list[Any] = []
        self.values = [empty(rows, width)]
        self._steps = []
        for layer in layers:
            if step := layer.stepper(self.values[-1]):
                self._steps.append(step)
            self.values.append(step.output if step else empty(rows, layer.output_size))
        if (given := self.values[-1].shape[1]) != classes:
            raise OptionError(f"the last layer gives {given} scores for a table of {classes} tokens")
        self._compiled = len(self._steps) == len(layers)
        self.at_once = _STEPS if self._compiled else 1
        self.calls = np.array([*chain.from_iterable(step.call for step in self._steps if self._compiled), 0], np.int64)

    def reset(self) -> None:
        self._states = [None] * len(self._layers)
        for step in self._steps:
            for state in step.states:
                state.zero_()

    def run_if_not_compiled(self, table: Tensor, tokens: np.ndarray) -> None:
        if not self._compiled:
            x = table[torch.from_numpy(tokens)]
            for index, layer in enumerate(self._layers):
                x, self._states[index] = layer(x.unsqueeze(int(layer.batch_first)), self._states[index])
                x = x.squeeze(int(layer.batch_first))
            self.values[-1].copy_(x)
