"""The interface of the published recurrences, and the plain loop that they are compared with."""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map


class Recurrence(nn.Module):
    """A step for `rnnkit.scan`, whose width is about `size`. `state_shapes` has a shape for each state."""

    is_random = False
    state_shapes: tuple[tuple[int, ...], ...]

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.state_shapes = size, ((size,),)

    def inputs(self, steps: int, batch: int) -> Any:
        return torch.randn(steps, batch, self.size)

    def state(self, batch: int) -> Any:
        states = tuple(torch.rand(batch, *shape) / 2 for shape in self.state_shapes)
        return states if len(states) > 1 else states[0]

    def context(self, batch: int) -> Any:
        return None


def parameter(*shape: int, scale: float = 1) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * scale)


def loop(step: Any, inputs: Any, state: Any, context: Any = None) -> tuple[Any, Any]:
    """Run a step over time as one would without rnnkit."""
    outputs, (tensors, tree) = [], tree_flatten(inputs)
    for row in zip(*(each.unbind() for each in tensors), strict=True):
        x = row[0] if tree.is_leaf() else tree.unflatten(row)
        output, state = step(x, state) if context is None else step(x, state, context)
        outputs.append(output)
    return tree_map(lambda *each: torch.stack(each), *outputs), state
