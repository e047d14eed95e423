"""The base classes of encoders and heads, and what passes between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rnnkit.batch import Array, Batch, Rows
from rnnkit.errors import OptionError
from rnnkit.nn import Linear, Ragged, Recurrent
from rnnkit.nn.ragged import first_rows
from rnnkit.options import Decoding
from rnnkit.symbolic import Symbolic

NamedState = dict[str, Tensor]
"""A recurrent state as a flat dict. Each tensor is (batch, ...), and starts as zeros."""
Axis = int | str
"""One dimension of an ONNX graph's input or output: a fixed size, or the name of a dynamic axis."""


class Encoded(NamedTuple):
    """The output of an `Encoder`, which is the input of the recurrent layers."""

    steps: Ragged
    """The input vector of each time step, for all sequences of the batch, as a ragged tensor."""
    linear_scores: Tensor | None = None
    """The scores (items, columns) of a linear model over the features, which bypass the recurrent layers."""


class EncoderOutput(NamedTuple):
    """The input of a `Head`: the output of the recurrent layers, and that of the input encoder."""

    states: Ragged
    """The hidden vector of each time step, after the recurrent layers and any feed-forward layers on top."""
    encoded: Encoded


class Loss(NamedTuple):
    """A summed loss and its number of terms, so that batches of different sizes can be averaged."""

    total: Tensor
    terms: int
    """The number of tokens or items that `total` is summed over."""


class GraphInterface(Protocol):
    """The interface through which encoders and heads declare the inputs and outputs of an exported graph.

    Its values are symbolic, and can be used as NumPy arrays or as tensors. `dtype` is the name of a NumPy type.
    """

    def input(self, name: str, dtype: Any, *axes: Axis) -> Any: ...

    def output(self, name: str, value: Any, *axes: Axis) -> None:
        """Declare an output of the graph. `axes` name its leading axes."""

    def packed(self, padded: Any, lengths: Any) -> Any:
        """Remove the padding from (batch, time, ...), and concatenate the sequences."""

    def padded(self, rows: Any, lengths: Any, axis: str, fill: float | None = None) -> Any:
        """Pad concatenated sequences to (batch, time, ...). An input axis named `axis`, if any, sets the length."""

    def branch(self, name: str, given: Callable[[], Sequence[Any]], missing: Callable[[], Sequence[Any]]) -> list[Any]:
        """Add a conditional to the graph: run `given` if the optional input `name` is fed, and otherwise `missing`.

        Inputs that are declared inside either function are optional.
        """

    def rows(
        self, name: str, dtype: Any, *sizes: Axis, axes: Sequence[str] = ("batch", "time"), lengths: str = "lengths"
    ) -> Rows:
        """Declare a padded input and its lengths, and return them in the ragged form that networks read."""
        padded, counts = self.input(name, dtype, *axes, *sizes), self.input(lengths, "int64", axes[0])
        return Rows(self.packed(padded, counts), counts)


Encode = Callable[[], tuple[EncoderOutput, Batch]]
"""A callback for ONNX export that declares the encoder's inputs and traces the network up to the head."""


class Encoder(nn.Module, ABC):
    """Turns the features of one kind of input into a vector of `output_size` numbers for each time step."""

    output_size: int
    state_sizes: Mapping[str, int] = {}
    """The name and size of each state tensor that the encoder carries between streaming calls of `step`."""

    @abstractmethod
    def forward(self, inputs: Any) -> Encoded:
        """Encode a batch of inputs, as the `encode` method of the matching features returns them."""

    def step(self, inputs: Any, state: NamedState | None) -> tuple[Encoded, NamedState]:
        """Encode the next chunk of a stream, given the previous call's `state`. Also returns the new state."""
        return self(inputs), {}

    def declare_inputs(self, graph: GraphInterface) -> Any:
        """Declare this encoder's inputs in an ONNX graph, and return symbolic values for `forward` to trace."""
        raise OptionError(f"{type(self).__name__} cannot be exported, because it does not define declare_inputs")

    def rate_factors(self, options: Any) -> dict[Tensor, float]:
        """Return learning rate multipliers for the parameters that need their own, such as embedding tables."""
        return {}


class MediaEncoder(Encoder):
    """Base class of the audio, series, image and video encoders, which read raw frames of `frame_shape`."""

    frame_shape: Sequence[int]
    frame_dtype = "float32"

    def declare_inputs(self, graph: GraphInterface, batch_axis: str = "batch") -> Rows:
        return graph.rows("frames", self.frame_dtype, *self.frame_shape, axes=(batch_axis, "time"))


class Head[D: Decoding = Decoding](nn.Module, ABC):
    """The output layers and the loss of a task. `D` is the class of its prediction options."""

    prediction_batch_tokens = 24_000
    """The default batch size in prediction. A word is embedded once per batch, so large batches save work."""
    time_outputs: ClassVar[tuple[str, ...]] = ()
    """The outputs of `predict` that have a row for each time step. The others have a row for each item."""
    streams: ClassVar[bool] = False
    """Whether the head can run incrementally, via `step_output`. A causal network then exports its state too."""
    adjusted_option: str | None = None
    """The option, if any, whose value `adjust` applies after training. By default validation chooses it."""
    adjustments: Sequence[float] = ()
    """The values of `adjusted_option` to choose from, in order. A tie goes to the first."""

    @abstractmethod
    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss: ...

    @abstractmethod
    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        """Compute the head's named output tensors, with a row per token or per item. Targets may be absent."""

    def solve(
        self, encoder: Encoder, options: Any, training: Batch, validation: Batch | None, late: Callable[[], bool]
    ) -> tuple[Batch, dict[str, Any]]:
        """Fit the weights that have a better solver than gradient descent, such as a linear model's, before training.

        It ends early once `late` is true. Returns the data for gradient descent, and the options that it chose.
        """
        return training, {}

    def adjust(self, value: float) -> None:
        """Change the trained weights by this value of `adjusted_option`."""

    def batch_size(self, decoding: D) -> int:
        """The batch size in prediction, in tokens. A head overrides this if a wider search needs more memory."""
        return self.prediction_batch_tokens

    def snapshot(self) -> Head[D]:
        """Return the head to use for CPU inference: itself, or in a subclass a faster copy with frozen weights."""
        return self

    def search(self, encoder_output: EncoderOutput, batch: Batch, decoding: D) -> dict[str, Tensor]:
        """Predict with the given decoding options. A head overrides this if it has a search, such as beam search."""
        return self.predict(encoder_output, batch)

    def validation_loss(self, encoder_output: EncoderOutput, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        """The loss on validation data. A head overrides this if it can reuse the `outputs` of `predict`."""
        return self.loss(encoder_output, batch)

    def step_output(self, name: str, encoder_output: EncoderOutput, **given: Tensor) -> Tensor:
        """Compute the named output for sampling or streaming, with a row for each time step."""
        raise NotImplementedError

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        """Declare the outputs of the exported graph, which by default are those of `predict`."""
        encoder_output, batch = encode()
        for name, value in self.predict(encoder_output, batch).items():
            if name in self.time_outputs:
                graph.output(name, graph.padded(value, encoder_output.states.lengths, "time"), "batch", "time")
            else:
                graph.output(name, value, "batch")

    def attention_map(self, encoder_output: EncoderOutput, batch: Batch, most: int) -> tuple[list[str], Array] | None:
        """Decode one input into up to `most` tokens and their attention (layers, heads, tokens, time), if any."""
        return None


class StepScores(nn.Module):
    """A linear layer on each time step's state. With `skip_size`, it has a skip connection from the input encoder."""

    def __init__(self, size: int, skip_size: int, outputs: int) -> None:
        super().__init__()
        self.from_states = Linear(size, outputs)
        self.from_inputs = Linear(skip_size, outputs, bias=False) if skip_size else None

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        scores = self.from_states(encoder_output.states.data)
        return scores if self.from_inputs is None else scores + self.from_inputs(encoder_output.encoded.steps.data)


def chunks(rows: Tensor, size: int) -> Sequence[Tensor]:
    """Split rows into chunks to bound the memory of prediction. An exported graph keeps them whole."""
    return [rows] if isinstance(rows, Symbolic) else rows.split(size)


def state_sizes(*layers: Recurrent | None) -> list[dict[str, tuple[int, ...]]]:
    """Return, for each layer and direction, the shapes of its state tensors, keyed `state_{cell}_{tensor}`."""
    cells = [cell for layer in layers if layer is not None for cell in layer.cells]
    return [
        {f"state_{entry}_{part}": shape for part, shape in enumerate(cell.state_shapes)}
        for entry, cell in enumerate(cells)
    ]


def named_state(state: Iterable[Sequence[Tensor]]) -> NamedState:
    """Flatten a nested recurrent state, [layer and direction][tensor], to a dict keyed `state_{cell}_{tensor}`."""
    return {f"state_{entry}_{part}": value for entry, parts in enumerate(state) for part, value in enumerate(parts)}


def nested_state(state: Mapping[str, Tensor], sizes: Sequence[Iterable[str]]) -> list[tuple[Tensor, ...]]:
    """Regroup a flat dict of state tensors into one tuple per layer and direction, as `sizes` lists them."""
    return [tuple(state[name] for name in entry) for entry in sizes]


def step_places(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each time step of concatenated sequences, the index of its sequence and its position in that sequence."""
    row_ids = torch.repeat_interleave(lengths)
    return row_ids, torch.arange(row_ids.shape[0]) - first_rows(lengths)[row_ids]


def positions(lengths: Tensor) -> Tensor:
    """The position of each time step in its own sequence, from 0."""
    return step_places(lengths)[1]
