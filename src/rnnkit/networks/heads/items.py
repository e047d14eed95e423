"""Heads with one answer an item: labels, or a number."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, as_tensor, nn
from torch.nn import functional

from rnnkit.features.batch import Batch
from rnnkit.networks.parts import Head, Loss, Reading
from rnnkit.nn import Linear, max_pool
from rnnkit.tasks.hashed import DIRECT_WIDTH


class ItemHead(Head):
    """The network and the encoder's linear model each learn the whole task, and the task blends their scores.

    Trained on the sum of their scores, the quicker learner would leave the other nothing to learn.
    """

    def __init__(self, size: int, outputs: int) -> None:
        super().__init__()
        self.output = Linear(size, outputs)
        self.direct_bias = nn.Parameter(torch.zeros(outputs))
        # The outputs that have no column of their own in the linear model are mixtures of those that do.
        self.mixtures = None
        if outputs > DIRECT_WIDTH:
            self.mixtures = nn.Parameter(torch.randn(DIRECT_WIDTH, outputs - DIRECT_WIDTH) * DIRECT_WIDTH**-0.5)

    @abstractmethod
    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        """The loss of scores (items, outputs), summed over the items."""

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        outputs = {"scores": self.output(max_pool(reading.states))}
        if (direct := reading.encoded.direct) is not None:
            if self.mixtures is not None:
                direct = torch.cat([direct, direct @ self.mixtures], dim=1)
            outputs["direct"] = direct + self.direct_bias
        return outputs

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        costs = [self.cost(scores, batch) for scores in self.predict(reading, batch).values()]
        return Loss(torch.stack(costs).mean(), len(reading.states.lengths))


class LabelHead(ItemHead):
    """Cross-entropy of a softmax over the labels or, for `several` labels an item, of a sigmoid for each."""

    class_weights: Tensor

    def __init__(self, size: int, class_weights: Sequence[float], several: bool = False) -> None:
        super().__init__(size, len(class_weights))
        self.register_buffer("class_weights", torch.tensor(class_weights), persistent=False)
        self.several = several

    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        labels = batch.targets["labels"]
        marks = np.zeros(scores.shape, np.float32)
        marks[labels.owners(), labels.values] = 1
        truth = as_tensor(marks)
        if self.several:
            weights = self.class_weights
            return functional.binary_cross_entropy_with_logits(scores, truth, reduction="sum", pos_weight=weights)
        return functional.cross_entropy(scores, truth, self.class_weights, reduction="sum")


class ValueHead(ItemHead):
    """Squared error."""

    def __init__(self, size: int) -> None:
        super().__init__(size, 1)

    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        return functional.mse_loss(scores[:, 0], as_tensor(batch.targets["value"].values), reduction="sum")
