"""Heads that make one prediction per item."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, as_tensor, nn
from torch.nn import functional

from rnnkit.batch import Array, Batch
from rnnkit.inputs.text.encoder import HashedEncoder
from rnnkit.inputs.text.features import LINEAR_COLUMNS, HashedInputs
from rnnkit.network.base import Encoder, EncoderOutput, Head, Loss
from rnnkit.nn import Linear, max_pool
from rnnkit.nn.svm import Solver

_COSTS = (0.05, 0.15, 0.5, 1.5, 5.0, 15.0, 50.0)  # the linear model's C is raised until validation gets worse
_USUAL_COST = 1.5
_CALIBRATIONS = (0.5, 0.6, 0.7, 0.85, 1.0, 1.2, 1.4, 1.7, 2.0, 2.6)


class ItemHead(Head):
    """A linear layer on the max-pooled states, ensembled with the encoder's linear model if it has one.

    The two are fitted apart, and the task blends their scores afterwards. With one loss on the summed scores, the model
    that learns faster would leave the other no gradient. The linear model is solved, unless it is being fine-tuned or
    has fewer columns than outputs; then it learns by gradient descent, like the network.
    """

    hinge: bool
    """Whether the linear model is a support vector machine. If not, it is a ridge regression."""
    linear_scale = 1.0
    """Multiplies the solved weights, to turn a support vector machine's margins into roughly calibrated logits."""

    def __init__(self, size: int, outputs: int, encoder: Encoder | None = None) -> None:
        super().__init__()
        self.output = Linear(size, outputs)
        self.direct_bias = nn.Parameter(torch.zeros(outputs))
        linear = encoder.linear if isinstance(encoder, HashedEncoder) else None
        width = LINEAR_COLUMNS if linear is None else linear.weights.shape[1]
        self.mixtures = None  # outputs past the linear model's columns are learned combinations of those
        if outputs > width:
            self.mixtures = nn.Parameter(torch.randn(width, outputs - width) * width**-0.5)

    @abstractmethod
    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        """Return the loss of the predicted `scores` (items, outputs) against the batch's targets, summed over items."""

    @abstractmethod
    def linear_targets(self, batch: Batch) -> tuple[Array, Array | float]:
        """Return the linear model's targets (items, outputs), and each output's weight for its positive ones."""

    @torch.no_grad()
    def solve(
        self, encoder: Encoder, options: Any, training: Batch, validation: Batch | None, late: Callable[[], bool]
    ) -> tuple[Batch, dict[str, Any]]:
        inputs = training.inputs
        if not isinstance(inputs, HashedInputs) or inputs.linear is None or self.mixtures is not None:
            return training, {}
        assert isinstance(encoder, HashedEncoder)
        targets, positive = self.linear_targets(training)
        solver = Solver(*encoder.linear_design(inputs), targets, self.hinge)
        costs = _COSTS if validation and not options.linear_cost else [options.linear_cost or _USUAL_COST]
        best: tuple[float, float, Tensor] | None = None
        for cost in costs:
            weights = as_tensor(solver.solve(cost, positive, late)) * self.linear_scale
            self._set_linear(encoder, weights)
            loss = self._calibrated_cost(encoder, validation) if validation else 0.0
            if best and loss >= best[0]:
                break
            best = loss, cost, weights
            if late():
                break
        assert best is not None
        self._set_linear(encoder, best[2])
        return Batch(inputs._replace(linear=None), training.targets), {"linear_cost": best[1]}

    def _set_linear(self, encoder: HashedEncoder, weights: Tensor) -> None:
        encoder.set_linear(weights[:-1])
        self.direct_bias.copy_(weights[-1])

    def _calibrated_cost(self, encoder: Encoder, batch: Batch) -> float:
        """Return the linear model's loss, at the temperature that suits it best."""
        parts = batch.parts(self.prediction_batch_tokens)
        scores = torch.cat([encoder.eval()(part.inputs).linear_scores for part in parts]) + self.direct_bias
        return min(float(self.cost(scale * scores, batch)) for scale in (_CALIBRATIONS if self.hinge else [1.0]))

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

    def validation_loss(self, encoder_output: EncoderOutput, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        return Loss(self.cost(outputs["scores"], batch), len(outputs["scores"]))


class LabelHead(ItemHead):
    """The classification head, trained with softmax cross-entropy or, with `multi_label`, binary cross-entropy."""

    class_weights: Tensor
    hinge = True

    def __init__(
        self, size: int, class_weights: Sequence[float], multi_label: bool = False, encoder: Encoder | None = None
    ) -> None:
        super().__init__(size, len(class_weights), encoder)
        self.register_buffer("class_weights", torch.tensor(class_weights), persistent=False)
        self.multi_label = multi_label
        self.linear_scale = 4.0 if multi_label else 1 + 0.8 * math.log(len(class_weights))

    def _multi_hot(self, batch: Batch) -> Array:
        labels = batch.targets["labels"]
        multi_hot = np.zeros((len(labels.lengths), len(self.class_weights)), np.float32)
        multi_hot[labels.row_ids(), labels.values] = 1
        return multi_hot

    def linear_targets(self, batch: Batch) -> tuple[Array, Array]:
        weights, count = self.class_weights.numpy(), len(self.class_weights)
        if not self.multi_label:  # one class against the rest, whose examples all have the weight 1
            weights = (count * weights - 1) / (count - 1)
        return 2 * self._multi_hot(batch) - 1, weights

    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        truth = as_tensor(self._multi_hot(batch))
        if self.multi_label:
            weights = self.class_weights
            return functional.binary_cross_entropy_with_logits(scores, truth, reduction="sum", pos_weight=weights)
        return functional.cross_entropy(scores, truth, self.class_weights, reduction="sum")


class ValueHead(ItemHead):
    """The head of `regress`: one output per item, trained with squared error."""

    hinge = False

    def __init__(self, size: int) -> None:
        super().__init__(size, 1)

    def linear_targets(self, batch: Batch) -> tuple[Array, float]:
        return batch.targets["value"].values[:, None], 1.0

    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        return functional.mse_loss(scores[:, 0], as_tensor(batch.targets["value"].values), reduction="sum")
