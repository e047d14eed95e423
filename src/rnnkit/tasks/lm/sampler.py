"""Samples new text from a language model."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rnnkit.batch import Rows
from rnnkit.decoding import SamplingRule
from rnnkit.errors import OptionError
from rnnkit.inputs.text.vocabulary import END, UNKNOWN
from rnnkit.options import Sampling
from rnnkit.tasks.backend import Backend, select_rows

if TYPE_CHECKING:
    from rnnkit.tasks.lm.task import LanguageModel

_SAMPLES_AT_ONCE = 64
_PATIENCE = 2000  # `only_new` gives up after this many consecutive samples that are not new


class TextSampler:
    """Generates text from a language model, with a compiled loop under PyTorch, or token by token under ONNX."""

    def __init__(self, task: LanguageModel, backend: Backend) -> None:
        self._task, self._backend = task, backend
        self._draw: Callable[..., list[list[int]]] = self._draw_stepwise
        if backend.network is not None:
            from rnnkit.tasks.lm.head import compiled_sampler

            self._draw = compiled_sampler(backend.network, backend.precision)

    def __call__(self, options: Sampling) -> list[str]:
        task, random = self._task, np.random.default_rng(options.seed)
        if options.only_new and task.stream:
            raise OptionError("--only-new is for a model of items, but this one learned a running text (--stream)")
        prefix_tokens = task.features.tokenizer.split(options.prefix)
        numbers = [END, *task.features.vocabulary.numbers(prefix_tokens)]
        barred, end = None if options.unknown else UNKNOWN, None if task.stream else END
        rule = SamplingRule(options.temperature, options.top_k, options.top_p, barred, end)

        def draw(count: int) -> list[str]:
            rows = self._draw(count, numbers, options.length, rule, random)
            return [task.continued(options.prefix, prefix_tokens, row) for row in rows]

        if not options.only_new:
            return draw(options.n)
        found: dict[str, None] = {}
        failed_draws = 0
        while len(found) < options.n:
            if failed_draws >= _PATIENCE:
                raise OptionError(
                    f"the model gave only {len(found)} new items of the {options.n} asked for, then none in "
                    f"{failed_draws:,} tries; raise --temperature, or ask for fewer"
                )
            before, count = len(found), max(options.n - len(found), failed_draws, 8)
            found |= dict.fromkeys(task.new_among(draw(count)))
            failed_draws = failed_draws + count if len(found) == before else 0
        return list(found)[: options.n]

    def _draw_stepwise(
        self, count: int, prefix: Sequence[int], length: int, rule: SamplingRule, random: np.random.Generator
    ) -> list[list[int]]:
        """Sample `count` continuations of `prefix` on any back end, each of up to `length` tokens."""
        output, start = self._backend.step(Rows.of([prefix]))
        first = output("log_probs")[-1:]
        samples: list[list[int]] = [[] for _ in range(count)]
        for rows in np.split(np.arange(count), range(_SAMPLES_AT_ONCE, count, _SAMPLES_AT_ONCE)):
            log_probs, state = first.repeat(len(rows), 0), select_rows(start, np.zeros_like(rows))
            for _ in range(length):
                tokens = self._backend.choose(log_probs, rule, random)
                if not len(unfinished := np.flatnonzero(tokens != rule.end)):
                    break
                rows, tokens = rows[unfinished], tokens[unfinished]
                for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
                    samples[row].append(token)
                output, state = self._backend.step(Rows.singles(tokens), select_rows(state, unfinished))
                log_probs = output("log_probs")
        return samples
