"""Heads that make one prediction per item."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, as_tensor, nn
from torch.nn import functional

from rnnkit.batch import Batch
from rnnkit.inputs.text.features import LINEAR_COLUMNS
from rnnkit.network.base import EncoderOutput, Head, Loss
from rnnkit.nn import Linear, max_pool


class ItemHead(Head):
    """A linear layer on the max-pooled states, ensembled with the encoder's linear model if it has one.

    Each of the two has its own loss, and the task blends their scores afterwards. With one loss on the summed scores,
    the model that learns faster would leave the other no gradient.
    """

    def __init__(self, size: int, outputs: int) -> None:
        super().__init__()
        self.output = Linear(size, outputs)
        self.direct_bias = nn.Parameter(torch.zeros(outputs))
        # The linear model has at most LINEAR_COLUMNS outputs. Any others are learned combinations of those.
        self.mixtures = None
        if outputs > LINEAR_COLUMNS:
            self.mixtures = nn.Parameter(torch.randn(LINEAR_COLUMNS, outputs - LINEAR_COLUMNS) * LINEAR_COLUMNS**-0.5)

    @abstractmethod
    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        """Return the loss of the predicted `scores` (items, outputs) against the batch's targets, summed over items."""

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        outputs = {"scores": self.output(max_pool(encoder_output.states))}
        if (direct := encoder_output.encoded.linear_scores) is not None:
            if self.mixtures is not None:
                direct = torch.cat([direct, direct @ self.mixtures], dim=1)
            outputs["direct"] = direct + self.direct_bias
        return outputs

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        costs = [self.cost(scores, batch) for scores in self.predict(encoder_output, batch).values()]
        return Loss(torch.stack(costs).mean(), len(encoder_output.states.lengths))


class LabelHead(ItemHead):
    """The classification head, trained with softmax cross-entropy or, with `multi_label`, binary cross-entropy."""

    class_weights: Tensor

    def __init__(self, size: int, class_weights: Sequence[float], multi_label: bool = False) -> None:
        super().__init__(size, len(class_weights))
        self.register_buffer("class_weights", torch.tensor(class_weights), persistent=False)
        self.multi_label = multi_label

    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        labels = batch.targets["labels"]
        multi_hot = np.zeros(scores.shape, np.float32)
        multi_hot[labels.row_ids(), labels.values] = 1
        truth = as_tensor(multi_hot)
        if self.multi_label:
            weights = self.class_weights
            return functional.binary_cross_entropy_with_logits(scores, truth, reduction="sum", pos_weight=weights)
        return functional.cross_entropy(scores, truth, self.class_weights, reduction="sum")


class ValueHead(ItemHead):
    """The head of `regress`: one output per item, trained with squared error."""

    def __init__(self, size: int) -> None:
        super().__init__(size, 1)

    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        return functional.mse_loss(scores[:, 0], as_tensor(batch.targets["value"].values), reduction="sum")
