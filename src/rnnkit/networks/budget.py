"""Refuses a network that would be too large, before its weights are allocated."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rnnkit.errors import OptionError
from rnnkit.options import Options

_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn
_GATES = 4


class Budget(TorchFunctionMode):
    """Counts the values of the tensors that are made inside it, and raises before they pass `most`."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most, self._made = most, 0

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function in _FACTORIES and args:
            self._made += math.prod(args[0] if isinstance(args[0], Sequence) else args)
            refuse_past(self._most, self._made)
        return function(*args, **(kwargs or {}))


def refuse_past(most: int, weights: int) -> None:
    if weights > most:
        raise OptionError(
            f"the network would have {weights:,} weights or more, and the limit is {most:,}; "
            "lower --hidden, --layers, --embedding or --vocabulary"
        )


def layer_weights(options: Options, task: str) -> int:
    """About how many the layers have with an LSTM. Initialising them could take minutes before `Budget` acts."""
    hidden, directions = options.hidden, 1 + options.bidirectional
    size = directions * hidden if options.layers else options.embedding
    inputs = options.embedding + (options.layers - 1) * size if options.layers else 0
    weights = _GATES * directions * hidden * (inputs + options.layers * hidden) + options.deep_output * size**2
    if task in ("translate", "embed"):
        weights += options.decoder_layers * 2 * _GATES * options.embedding**2
    return weights
