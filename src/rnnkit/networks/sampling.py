"""New text from a language model."""

import numpy as np
from torch import Tensor

from rnnkit.cells import Cell
from rnnkit.errors import OptionError
from rnnkit.features.vocabulary import END, UNKNOWN
from rnnkit.kernels.precision import Precision
from rnnkit.networks.encoders.symbols import SymbolEncoder
from rnnkit.networks.heads.next_token import NextTokenHead
from rnnkit.networks.network import Network
from rnnkit.networks.parts import Encoded
from rnnkit.nn import Ragged, Recurrent
from rnnkit.nn.sampler import Choice, Sampler
from rnnkit.options import Sampling
from rnnkit.tasks.lm import LanguageModel

_PATIENCE = 2000  # draws in a row that give nothing new, before giving up


class _Readout(Cell):
    """All that follows the stack, as a cell that ignores its state, so that the compiler makes its step too."""

    def __init__(self, network: Network, symbols: int) -> None:
        super().__init__(state_sizes=(symbols,))
        self.network = network

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        assert isinstance(self.network.head, NextTokenHead)
        steps = Ragged(x, Tensor())
        return self.network.head.logits(self.network.finish(steps, Encoded(steps)).states.data)


class Writer:
    """Samples from a snapshot of a language model's network, in the precision that it was trained for."""

    def __init__(self, task: LanguageModel, network: Network, precision: Precision) -> None:
        encoder, stack = network.encoder, network.stack
        assert isinstance(encoder, SymbolEncoder)
        size = (encoder if stack is None else stack).output_size
        readout = Recurrent(lambda _, symbols: _Readout(network, symbols), size, len(encoder.embeddings))
        layers = [layer.freeze(precision) for layer in (stack, readout) if layer is not None]
        self._task, self._sampler = task, Sampler(encoder.embeddings * encoder.gain, layers)

    def __call__(self, options: Sampling) -> list[str]:
        task, random = self._task, np.random.default_rng(options.seed)
        if options.only_new and task.stream:
            raise OptionError("--only-new is for a model of items, but this one learned a running text (--stream)")
        opening = task.features.tokenizer.split(options.prefix)
        numbers = [END, *task.features.vocabulary.numbers(opening)]
        barred, end = None if options.unknown else UNKNOWN, None if task.stream else END
        choice = Choice(options.temperature, options.top_k, options.top_p, barred, end)

        def draw(count: int) -> list[str]:
            rows = self._sampler(count, numbers, options.length, choice, random)
            return [task.continued(options.prefix, opening, row) for row in rows]

        if not options.only_new:
            return draw(options.n)
        found: dict[str, None] = {}
        in_vain = 0
        while len(found) < options.n:
            if in_vain >= _PATIENCE:
                raise OptionError(
                    f"the model gave only {len(found)} new items of the {options.n} asked for, then none in "
                    f"{in_vain:,} tries; raise --temperature, or ask for fewer"
                )
            before, count = len(found), max(options.n - len(found), in_vain, 8)
            found |= dict.fromkeys(task.new_among(draw(count)))
            in_vain = in_vain + count if len(found) == before else 0
        return list(found)[: options.n]
