"""The ensemble of a network and a linear model, as a weighted sum of their scores."""

from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta

from rnnkit.batch import Array
from rnnkit.tasks.backend import Outputs

Blend = tuple[Annotated[float, Meta(ge=0, le=100)], Annotated[float, Meta(ge=0, le=100)]]
"""The weight of the network, and that of the linear model."""


def blend(outputs: Outputs, weights: Blend) -> Array:
    """The scores (items, outputs) of the network and of the linear model, each times its weight."""
    if "direct" not in outputs:
        return outputs["scores"] * sum(weights)
    return outputs["scores"] * weights[0] + outputs["direct"] * weights[1]


def best_blend(outputs: Outputs, loss: Callable[[Array], float], scales: Sequence[float] = (1.0,)) -> Blend:
    """The weights with the lowest validation loss. Where word order matters, the linear model's falls to 0."""

    def cost(weights: Blend) -> float:
        return loss(blend(outputs, weights))

    shares = np.linspace(0, 1, 11).tolist() if "direct" in outputs else [0.0]
    return min(((scale * (1 - share), scale * share) for scale in scales for share in shares), key=cost)
