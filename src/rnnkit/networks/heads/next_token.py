"""A softmax over the vocabulary at each step."""

import torch
from torch import Tensor, nn

from rnnkit.features.batch import Array, Batch
from rnnkit.features.vocabulary import UNKNOWN
from rnnkit.networks.encoders.symbols import SymbolEncoder
from rnnkit.networks.parts import Head, Loss, Reading
from rnnkit.nn import Linear, cross_entropy, embedding_bag, linear

_RIVALS = 1500  # about how many tokens a training step scores, where the vocabulary is more than twice that
_LOGITS_AT_ONCE = 8_000_000


class NextTokenHead(Head):
    """The loss is the cross-entropy of each token, given the state that has read the tokens before it.

    `counts` are the tokens' frequencies in training, and the bias starts as their logarithm. With `tied`, the output
    weights are that encoder's embeddings (Press and Wolf 2017), after a projection if the sizes differ.
    """

    tokens_at_once = 4096  # each has a score for the whole vocabulary
    _seen_once: Tensor
    _chances: Tensor | None

    def __init__(self, size: int, counts: Array, tied: SymbolEncoder | None) -> None:
        super().__init__()
        frequencies = torch.as_tensor(counts + 1.0).float()
        self._tied = (tied,)  # in a tuple, so that the embeddings are registered, and saved, once
        self.weights = None if tied else nn.Parameter(torch.randn(len(counts), size) * 0.3 * size**-0.5)
        self.projection = Linear(size, tied.output_size, bias=False) if tied and size != tied.output_size else None
        self.bias = nn.Parameter((frequencies / frequencies.mean()).log())
        self.register_buffer("_seen_once", torch.as_tensor(counts == 1), persistent=False)
        self.register_buffer("_chances", _chances(frequencies) if len(counts) > 2 * _RIVALS else None, persistent=False)

    def _factors(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The two matrices whose rows' products, with the bias, are the logits."""
        weights = self.weights if self._tied[0] is None else self._tied[0].embeddings
        assert weights is not None
        return states if self.projection is None else self.projection(states), weights

    def logits(self, states: Tensor) -> Tensor:
        return linear(*self._factors(states), self.bias)

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        states, targets = reading.states.data, torch.as_tensor(batch.targets["next"].values)
        if self.training:  # tokens seen once show how often, and where, new text has a token that was never seen
            targets = targets.masked_fill(self._seen_once[targets] & (torch.rand(len(targets)) < 0.5), UNKNOWN)
        if self.training and self._chances is not None:
            return Loss(self._sampled_loss(states, targets, self._chances), len(targets))
        return Loss(cross_entropy(self.logits(states), targets).sum(), len(targets))

    def _sampled_loss(self, states: Tensor, targets: Tensor, chances: Tensor) -> Tensor:
        """Each target against one random set of rivals, whose logits are less the log of their chance of being in it.

        That is the likelihood of the target given the set, and the full softmax's optimum is also its optimum
        (importance sampling: Bengio and Senecal 2008).
        """
        states, weights = self._factors(states)
        bias = self.bias - chances.log()
        drawn = torch.rand(len(chances)) < chances
        rivals, among = drawn.nonzero()[:, 0], drawn[targets]
        columns = (drawn.cumsum(0) - 1)[targets] * among
        rival_weights = embedding_bag(weights, rivals)
        costs = cross_entropy(linear(states, rival_weights, bias.index_select(0, rivals)), columns)
        # A target that was not drawn was scored as token 0. Its own logit takes that one's place, and joins the sum.
        rows = (~among).nonzero()[:, 0]
        others = targets[rows]
        pairs = torch.stack([others, torch.zeros_like(others)], 1).ravel()
        differences = embedding_bag(
            weights, pairs, torch.full_like(others, 2), torch.tensor([1.0, -1.0]).repeat(len(rows))
        )
        leads = (states.index_select(0, rows) * differences).sum(1) + bias.index_select(0, others) - bias[0]
        return (costs * among).sum() + nn.functional.softplus(costs.index_select(0, rows) - leads).sum()

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        rows = _LOGITS_AT_ONCE // len(self.bias) + 1
        targets = torch.as_tensor(batch.targets["next"].values)
        parts = zip(reading.states.data.split(rows), targets.split(rows), strict=True)
        return {"log_probs": -torch.cat([cross_entropy(self.logits(states), tokens) for states, tokens in parts])}

    def validation_loss(self, reading: Reading, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        return Loss(-outputs["log_probs"].sum(), len(outputs["log_probs"]))


def _chances(frequencies: Tensor) -> Tensor:
    """Each token's chance of being a rival: it grows with its frequency, up to 1, and they add up to `_RIVALS`."""
    chances = frequencies**0.75
    for _ in range(20):
        chances = (chances * (_RIVALS / chances.sum())).clamp(max=1)
    chances[0] = 1
    return chances
