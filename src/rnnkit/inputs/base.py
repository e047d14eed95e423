"""What every kind of input provides: a preprocessor, features, and an encoder that the features build."""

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
"""How a report shows the symbols for the start and the end of a sequence."""


class Preprocessor(Saved):
    """Turns each input into a sequence: text into tokens, or media into frames."""

    @property
    @abstractmethod
    def kind(self) -> Kind:
        """The kind of input that it reads."""

    @property
    @abstractmethod
    def unit(self) -> str:
        """What an element of a sequence is called, such as "word" or "frame"."""

    @abstractmethod
    def split_all(self, inputs: Sequence[Any], broken: dict[int, str] | None = None) -> Sequence[Any]:
        """The sequence for each input. An unreadable one raises an error or, given `broken`, is noted there."""

    def extended(self, inputs: Sequence[Any]) -> Self:
        """The preprocessor for a model that is fine-tuned on these inputs."""
        return self

    def step_labels(self, sequence: Any, count: int) -> Iterable[str]:
        """A report's label for each of the `count` time steps that the encoder made of a sequence."""
        return map(str, range(count))

    def pictures(self, input: Any) -> Array | None:
        """An input as frames (count, height, width, channels) that a report can show, if it is visual."""
        return None


class Tokenized(NamedTuple):
    """Inputs as the user gave them, the sequence of tokens or frames of each, and the preprocessor that made those."""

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
        """The preprocessor, where the inputs are text."""
        return self.preprocessor  # type: ignore[return-value]


class Features(Saved):
    """What training has learned about its inputs, such as a vocabulary or each channel's mean and deviation."""

    @property
    @abstractmethod
    def preprocessor(self) -> Preprocessor: ...

    @abstractmethod
    def encode(self, sequences: Sequence[Any]) -> Inputs:
        """Convert the preprocessor's sequences to the arrays that the encoder reads."""

    @abstractmethod
    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        """Build the module that embeds each time step in `size` numbers. A linear model has `linear_outputs` scores."""

    def graph_inputs(self, inputs: Any) -> dict[str, Array]:
        """Convert what `encode` gave to the padded arrays that the encoder declares for an exported graph."""
        return {"tokens": inputs.padded(), "lengths": inputs.lengths}
