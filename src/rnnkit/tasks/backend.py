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
"""The recurrent state between calls of `Backend.step`: named arrays or tensors, with the batch axis first."""

StepOutputs = Callable[..., Array]
"""A function, returned by `Backend.step`, that computes a named output of the head for each time step."""


class Backend(ABC):
    """Base class of the inference engines, PyTorch and ONNX Runtime. An instance runs one trained network."""

    causal: bool
    """Whether no output depends on later inputs, so that `step` can read a sequence in pieces."""
    network: Network | None = None
    """The PyTorch module, unless the model is an exported graph."""
    precision: Precision = "float32"

    @abstractmethod
    def predict(self, batch: Batch, decoding: Decoding) -> Outputs:
        """Run the network on a batch of any size, and return the head's outputs as NumPy arrays."""

    @abstractmethod
    def step(self, inputs: Inputs, state: RecurrentState | None = None) -> tuple[StepOutputs, RecurrentState]:
        """Run the network on the next chunk of each sequence. Returns a function for the outputs, and the new state."""

    def with_precision(self, precision: Precision) -> Backend:
        """Return a back end whose recurrent layers compute in this precision, or itself if that is fixed."""
        return self

    def checking(self) -> AbstractContextManager[None]:
        """Return a context manager that turns errors caused by a damaged exported model into ModelFileError."""
        return nullcontext()

    def choose(self, logits: Array, rule: SamplingRule, random: np.random.Generator) -> Array:
        """Sample a class for each row of `logits`."""
        return choose(logits, rule, random)


def select_rows(state: RecurrentState, rows: Array) -> RecurrentState:
    """Select the sequences at the indices `rows`, which may repeat, from a batched recurrent state."""
    return {name: values[rows] for name, values in state.items()}
