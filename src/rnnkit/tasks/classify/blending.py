"""The ensemble of a network and a linear model, as a weighted sum of their scores."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from rnnkit.batch import Array
from rnnkit.inputs.text.features import HashedFeatures
from rnnkit.tasks.backend import Outputs

if TYPE_CHECKING:
    from rnnkit.tasks.base import AnyTask

_PRIOR_ITEMS = 10  # a weight of 0 for either part is penalised like the loss of this many validation items
_MIN_NETWORK_GAIN = 0.01  # a network that lowers the validation loss by a smaller fraction is not worth its time

Blend = tuple[Annotated[float, Meta(ge=0, le=100)], Annotated[float, Meta(ge=0, le=100)]]
"""The ensemble weights of the network and of the linear model. Their sum scales the scores, which calibrates them."""


def blend(outputs: Outputs, weights: Blend) -> Array:
    """The weighted sum of the network's and the linear model's scores, as (items, outputs)."""
    if "direct" not in outputs:
        return outputs["scores"] * sum(weights)
    return outputs["scores"] * weights[0] + outputs["direct"] * weights[1]


def best_blend(outputs: Outputs, loss: Callable[[Array], float], scales: Sequence[float] = (1.0,)) -> Blend:
    """Grid-search the weights on validation data. `scales` are the candidates for their sum.

    A prior favours equal weights, which a few validation items cannot overturn.
    The network gets no weight if it would barely lower the loss.
    """
    shares = np.linspace(0, 1, 11).tolist() if "direct" in outputs else [0.0]
    losses = {
        (share, scale): loss(blend(outputs, (scale * (1 - share), scale * share)))
        for share in shares
        for scale in scales
    }
    prior = _PRIOR_ITEMS / len(outputs["scores"])
    share, scale = min(losses, key=lambda at: losses[at] * (1 + prior * (2 * at[0] - 1) ** 2))
    alone = min(losses, key=lambda at: (at[0] < 1, losses[at]))
    if alone[0] == 1 and losses[alone] <= losses[share, scale] * (1 + _MIN_NETWORK_GAIN):
        share, scale = alone
    return scale * (1 - share), scale * share


def linear_part[T: AnyTask](task: T, weights: Blend) -> T | None:
    """Return a copy of a task that has only its linear model's features, if the blend gives the network no weight."""
    if weights[0] or not isinstance(task.features, HashedFeatures) or task.features.linear is None:
        return None
    return replace(task, features=task.features.linear_only())
