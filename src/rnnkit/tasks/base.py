"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from rnnkit.data.examples import Dataset, ReadOptions, Source, Text, show_all
from rnnkit.features.batch import Array, Batch, Rows, State
from rnnkit.features.text import TextFeatures
from rnnkit.features.tokens import Tokenizer, choose_unit
from rnnkit.features.vocabulary import SymbolFeatures
from rnnkit.options import Options, Unit

Example = TypeVar("Example")
Result = TypeVar("Result")

Outputs = dict[str, Array]
"""What a head predicts: arrays with an entry for each token, or each item, along their first axis."""

Scores = dict[str, Any]

_FEATURES: dict[str, type[TextFeatures | SymbolFeatures]] = {
    "TextFeatures": TextFeatures,
    "SymbolFeatures": SymbolFeatures,
}


class Split(NamedTuple):
    """Inputs as the user gave them, their tokens, and the tokenizer that made those."""

    texts: Sequence[Text]
    tokens: list[list[str]]
    tokenizer: Tokenizer

    @classmethod
    def of(cls, texts: Sequence[Text], tokenizer: Tokenizer) -> Self:
        return cls(texts, list(map(tokenizer.split, texts)), tokenizer)

    @property
    def size(self) -> int:
        return sum(map(len, self.tokens))


@dataclass
class Task(ABC, Generic[Example, Result]):
    """A task as fitted to a training set. Its fields besides `features` are JSON values, saved in the model file."""

    features: TextFeatures | SymbolFeatures

    name: ClassVar[str]
    headline: ClassVar[str]
    """The metric that picks the best epoch."""
    lower_is_better: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def read(source: Source, options: ReadOptions) -> Dataset[Example]: ...

    @classmethod
    def reader(cls, options: Options) -> Callable[[Source, ReadOptions], Dataset[Example]]:
        """`read`, unless the options change what an example is."""
        return cls.read

    @staticmethod
    @abstractmethod
    def input_of(example: Example) -> Text: ...

    @staticmethod
    def stratum(example: Example) -> Hashable:
        """The validation slice takes its share of each stratum."""
        return None

    @staticmethod
    def classes(examples: Sequence[Example]) -> list[set[Hashable]]:
        """What each example teaches besides its stratum. The validation slice leaves some of each to train on."""
        return [set() for _ in examples]

    @classmethod
    def tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        return Tokenizer.fit(texts, unit or choose_unit(texts))

    @staticmethod
    @abstractmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        """The options that suit this training text, given those that the user set."""

    @classmethod
    @abstractmethod
    def fit(cls, data: Dataset[Example], split: Split, options: Options, earlier: Self | None) -> Self:
        """The task for this data. Whatever has a number in `earlier` keeps it, so that its weights can be reused."""

    @abstractmethod
    def targets(self, examples: Sequence[Example], split: Split) -> dict[str, Rows]: ...

    @abstractmethod
    def results(self, split: Split, outputs: Outputs) -> list[Result]: ...

    @abstractmethod
    def scores(self, examples: Sequence[Example], results: Sequence[Result], interval: bool = True) -> Scores: ...

    def tune(self, examples: Sequence[Example], split: Split, outputs: Outputs) -> None:
        """Set whatever is chosen on validation data rather than by gradient, such as a threshold."""

    def hold_out(self, split: Split) -> None:
        """Take note of the validation inputs, however few they are."""

    def unseen(self, examples: Sequence[Example]) -> list[str]:
        """The labels in these examples that training lacked, and that are therefore never predicted."""
        return []

    def describe(self) -> dict[str, Any]:
        """What `train` and `info` say about the fitted task."""
        return {}

    def split(self, texts: Sequence[Text]) -> Split:
        return Split.of(texts, self.features.tokenizer)

    def batch(self, split: Split, examples: Sequence[Example] | None = None) -> Batch:
        return Batch(self.features.encode(split.tokens), {} if examples is None else self.targets(examples, split))

    def state(self) -> State:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return own | {"features": {"kind": type(self.features).__name__, **self.features.state()}}

    @classmethod
    def from_state(cls, state: State) -> Self:
        features = _FEATURES[state["features"]["kind"]].from_state(state["features"])
        return cls(**state | {"features": features})


def with_new(known: Sequence[str], found: Iterable[str]) -> list[str]:
    """The known labels in their order, then the new ones sorted."""
    return [*known, *sorted(set(found) - set(known))]


def listed(labels: Sequence[str]) -> str:
    return f"{len(labels):,} ({show_all(labels, 8)})"


def numbering(labels: Sequence[str]) -> dict[str, int]:
    return {label: number for number, label in enumerate(labels)}


def schedule(split: Split, *, batch_tokens: int, steps: int, epochs: tuple[int, int], batch_items: int = 8) -> State:
    """Batch size and epochs for about `steps` updates, with the epochs kept within the given range.

    A batch holds `batch_items` items or more however long they are, and a small set is cut into several batches.
    """
    size = max(split.size, 1)
    batch_tokens = max(batch_tokens, batch_items * size // len(split.tokens))
    batch_tokens = max(min(batch_tokens, size // 8), 1)
    count = min(max(round(steps * batch_tokens / size), epochs[0]), epochs[1])
    return {"batch_tokens": batch_tokens, "epochs": count}
