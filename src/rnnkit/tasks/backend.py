"""The interface through which tasks run a trained network, whether in PyTorch or in ONNX Runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnkit.batch import Array, Batch, Inputs
from rnnkit.decoding import SamplingRule, choose
from rnnkit.options import Decoding

if TYPE_CHECKING:
    from rnnkit.kernels.precision import Precision
    from rnnkit.network.network import Network

Outputs = dict[str, Array]
"""What a head predicts: arrays with an entry for each token, or each item, along their first axis."""

RecurrentState = dict[str, Any]
"""The back end's own arrays or tensors by name. Each has the batch on its first axis."""

StepOutputs = Callable[..., Array]
"""Computes the named output of the head, with a row for each time step. Other inputs that it needs are keywords."""


class Backend(ABC):
    """Runs one trained network."""

    causal: bool
    """Whether no output depends on later inputs, so that `step` can read a sequence in pieces."""
    network: Network | None = None
    """The PyTorch module, unless the model is an exported graph."""
    precision: Precision = "float32"

    @abstractmethod
    def predict(self, batch: Batch, decoding: Decoding) -> Outputs:
        """Compute the outputs that the task's `results` reads, for a batch of any size."""

    @abstractmethod
    def step(self, inputs: Inputs, state: RecurrentState | None = None) -> tuple[StepOutputs, RecurrentState]:
        """Read the next time steps of each sequence, going on from `state` or, without one, from the start."""

    def with_precision(self, precision: Precision) -> Backend:
        """A back end whose recurrent layers multiply in this precision, if it has the choice."""
        return self

    def checking(self) -> AbstractContextManager[None]:
        """A context for using the outputs. It reports a failure that the model's file causes as a ModelFileError."""
        return nullcontext()

    def choose(self, logits: Array, rule: SamplingRule, random: np.random.Generator) -> Array:
        """Sample a class for each row of `logits`."""
        return choose(logits, rule, random)


def select_rows(state: RecurrentState, rows: Array) -> RecurrentState:
    """The state of the chosen sequences, which may repeat."""
    return {name: values[rows] for name, values in state.items()}
