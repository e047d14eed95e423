"""Base classes for all inputs: a `Preprocessor` makes tokens or frames, and `Features` turn those into arrays."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from rnnkit.batch import Array, Inputs
from rnnkit.io.examples import Kind
from rnnkit.storage.schema import Saved

if TYPE_CHECKING:
    from rnnkit.inputs.text.tokens import Tokenizer
    from rnnkit.network.base import Encoder

START_LABEL, END_LABEL = "▸", "◂"
"""The characters that stand for the start-of-sequence and end-of-sequence tokens in the HTML report."""


class Preprocessor(Saved):
    """Turns each input into a sequence: text into tokens, or media into frames."""

    @property
    @abstractmethod
    def kind(self) -> Kind:
        """The kind of input that this preprocessor reads, such as "text" or "audio"."""

    @property
    @abstractmethod
    def unit(self) -> str:
        """The name of one element of a sequence, such as "word" or "frame"."""

    @abstractmethod
    def split_all(self, inputs: Sequence[Any], broken: dict[int, str] | None = None) -> Sequence[Any]:
        """Convert each input to tokens or frames. A `broken` dict collects errors by index instead of raising."""

    def extended(self, inputs: Sequence[Any]) -> Self:
        """Return this preprocessor adapted to new inputs, for fine-tuning on them."""
        return self

    def reading(self) -> dict[str, Any]:
        """What a reader must know of the inputs that this preprocessor takes, as fields of `ReadOptions`."""
        return {"kind": self.kind}

    def step_labels(self, sequence: Any, count: int) -> Iterable[str]:
        """Return a display label, such as a token or a time, for each of a sequence's `count` time steps."""
        return map(str, range(count))

    def pictures(self, input: Any) -> Array | None:
        """Return an image or video as (frames, height, width, channels) for a report, or None for other inputs."""
        return None


class Tokenized(NamedTuple):
    """Raw inputs, the token or frame sequence of each, and the preprocessor that made the sequences."""

    inputs: Sequence[Any]
    sequences: Sequence[Any]
    preprocessor: Preprocessor

    @classmethod
    def of(cls, inputs: Sequence[Any], preprocessor: Preprocessor, broken: dict[int, str] | None = None) -> Self:
        return cls(inputs, preprocessor.split_all(inputs, broken), preprocessor)

    def select(self, items: Sequence[int]) -> Tokenized:
        inputs, sequences = ([each[item] for item in items] for each in (self.inputs, self.sequences))
        return Tokenized(inputs, sequences, self.preprocessor)

    @property
    def size(self) -> int:
        """The total number of tokens or frames."""
        return sum(map(len, self.sequences))

    @property
    def tokenizer(self) -> Tokenizer:
        """The preprocessor, typed as a tokenizer. Only valid for text."""
        return self.preprocessor  # type: ignore[return-value]


class Features(Saved):
    """Input representation fitted to the training data, such as a vocabulary or per-channel statistics."""

    @property
    @abstractmethod
    def preprocessor(self) -> Preprocessor: ...

    @abstractmethod
    def encode(self, sequences: Sequence[Any]) -> Inputs:
        """Convert the preprocessor's sequences to the arrays that the encoder reads."""

    @abstractmethod
    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        """Build the PyTorch encoder that maps these features to a vector of `size` dimensions per time step."""

    def describe(self) -> dict[str, str]:
        """The choices among the features that `train` and `info` print."""
        return {}

    def graph_inputs(self, inputs: Any) -> dict[str, Array]:
        """Convert the result of `encode` to the named, padded input arrays of an exported graph."""
        return {"tokens": inputs.padded(), "lengths": inputs.lengths}
