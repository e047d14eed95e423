"""The ensemble of a network and a linear model, as a weighted sum of their scores."""

from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta

from rnnkit.batch import Array
from rnnkit.tasks.backend import Outputs

Blend = tuple[Annotated[float, Meta(ge=0, le=100)], Annotated[float, Meta(ge=0, le=100)]]
"""The ensemble weights of the network and of the linear model. Their sum scales the scores, which calibrates them."""


def blend(outputs: Outputs, weights: Blend) -> Array:
    """The weighted sum of the network's and the linear model's scores, as (items, outputs)."""
    if "direct" not in outputs:
        return outputs["scores"] * sum(weights)
    return outputs["scores"] * weights[0] + outputs["direct"] * weights[1]


def best_blend(outputs: Outputs, loss: Callable[[Array], float], scales: Sequence[float] = (1.0,)) -> Blend:
    """Grid-search the weights for the lowest validation loss. `scales` are the candidates for their sum."""
    shares = np.linspace(0, 1, 11).tolist() if "direct" in outputs else [0.0]
    grid = [(scale * (1 - share), scale * share) for scale in scales for share in shares]
    return min(grid, key=lambda weights: loss(blend(outputs, weights)))
