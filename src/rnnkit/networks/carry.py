"""The state of a recurrent stack, carried from each window of a running text to the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnkit.features.batch import Batch, State
from rnnkit.features.streams import Stream
from rnnkit.nn import Ragged

Stack = Callable[..., tuple[Any, Any]]

_FORGETTING = 0.02
"""In training, the chance that a row starts its window afresh, so that the model also learns to begin a text."""


def carrying(stack: Stack | None, data: Batch) -> Stack | None:
    """The stack to read the batches of `data` with: if they continue one another, it keeps its state between calls."""
    return Carry(stack) if stack is not None and isinstance(data, Stream) else stack


class Carry:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._state: list[tuple[Tensor, ...]] | None = None

    def __call__(self, steps: Ragged) -> tuple[Any, Any]:
        output, state = self._stack(steps, self._state)
        if torch.is_grad_enabled():
            kept = torch.rand(len(steps.lengths), 1) >= _FORGETTING
            state = [tuple(each.detach() * kept for each in layer) for layer in state]
        self._state = state
        return output, state

    def state_dict(self) -> State:
        layers = enumerate(self._state or ())
        return {str(depth): {str(at): each.cpu() for at, each in enumerate(layer)} for depth, layer in layers}

    def load_state_dict(self, saved: State, device: torch.device) -> None:
        layers = [saved[str(depth)] for depth in range(len(saved))]
        self._state = [tuple(layer[str(at)].to(device).float() for at in range(len(layer))) for layer in layers] or None
