"""The state of a recurrent stack, carried from each window of a running text to the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnkit.features.batch import Batch
from rnnkit.features.streams import Stream
from rnnkit.nn import Ragged

Stack = Callable[..., tuple[Any, Any]]

_FORGETTING = 0.02
"""In training, the chance that a row starts its window afresh, so that the model also learns to begin a text."""


def carrying(stack: Stack | None, data: Batch) -> Stack | None:
    """The stack to read the batches of `data` with: if they continue one another, it keeps its state between calls."""
    if stack is None or not isinstance(data, Stream):
        return stack
    state: list[tuple[Tensor, ...]] | None = None

    def read(steps: Ragged) -> tuple[Any, Any]:
        nonlocal state
        output, state = stack(steps, state)
        if torch.is_grad_enabled():
            kept = torch.rand(len(steps.lengths), 1) >= _FORGETTING
            state = [tuple(each.detach() * kept for each in layer) for layer in state or ()]
        return output, state

    return read
