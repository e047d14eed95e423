"""A softmax over the vocabulary at each step."""

from torch import Tensor, from_numpy

from rnnkit.features.batch import Batch, Rows
from rnnkit.networks.parts import Head, Loss, Reading
from rnnkit.nn import Linear, cross_entropy


class NextTokenHead(Head):
    """The loss is the cross-entropy of each token, given the state that has read the tokens before it."""

    def __init__(self, size: int, symbols: int) -> None:
        super().__init__()
        self.output = Linear(size, symbols)

    def _costs(self, reading: Reading, batch: Batch) -> Tensor:
        assert isinstance(batch.inputs, Rows)
        return cross_entropy(self.output(reading.states.data), from_numpy(batch.inputs.values))

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        costs = self._costs(reading, batch)
        return Loss(costs.sum(), len(costs))

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        return {"log_probs": -self._costs(reading, batch)}
