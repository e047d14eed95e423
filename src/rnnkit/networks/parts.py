"""What encoders and heads are, and what passes between them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from rnnkit.features.batch import Batch
from rnnkit.nn import Linear, Ragged
from rnnkit.options import Decoding


class Encoded(NamedTuple):
    steps: Ragged
    """A vector a step."""
    direct: Tensor | None = None
    """The scores (items, width) of a linear model over the features, which bypass the recurrent stack."""


class Reading(NamedTuple):
    """What a head works from."""

    states: Ragged
    """A vector a step, from the stack and the deep output."""
    encoded: Encoded


class Loss(NamedTuple):
    total: Tensor
    terms: int
    """The number of tokens or items that `total` is summed over."""


class Encoder(nn.Module, ABC):
    output_size: int

    @abstractmethod
    def forward(self, inputs: Any) -> Encoded:
        """`inputs` are what this kind of input's features make."""


class Head(nn.Module, ABC):
    tokens_at_once = 24_000
    """In prediction. The more there are, the more often a word's vector is shared."""

    @abstractmethod
    def loss(self, reading: Reading, batch: Batch) -> Loss: ...

    @abstractmethod
    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        """Values for each token, or each item, along their first axis. The batch may have no targets."""

    def batch_size(self, decoding: Decoding) -> int:
        """`tokens_at_once`, for a head whose memory depends on how it searches."""
        return self.tokens_at_once

    def snapshot(self) -> "Head":
        """The head to predict with on the CPU, while the weights stay as they are."""
        return self

    def search(self, reading: Reading, batch: Batch, decoding: Decoding) -> dict[str, Tensor]:
        """`predict`, for a head whose results depend on how hard it looks."""
        return self.predict(reading, batch)

    def validation_loss(self, reading: Reading, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        """`loss`, for a head that cannot read it off what `predict` has just given."""
        return self.loss(reading, batch)


class StepScores(nn.Module):
    """Scores for each step from its state and, if `shortcut` gives their size, from the encoder's vectors too."""

    def __init__(self, size: int, shortcut: int, outputs: int) -> None:
        super().__init__()
        self.from_states = Linear(size, outputs)
        self.from_inputs = Linear(shortcut, outputs, bias=False) if shortcut else None

    def forward(self, reading: Reading) -> Tensor:
        scores = self.from_states(reading.states.data)
        return scores if self.from_inputs is None else scores + self.from_inputs(reading.encoded.steps.data)
