"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from rnnkit.data import inputs as user_inputs
from rnnkit.data.examples import Dataset, FilePath, ReadOptions, Source, Text, show_all
from rnnkit.features.base import Features, Splitter, Stored
from rnnkit.features.batch import Array, Batch, Rows, State
from rnnkit.features.kinds import FRAMERS
from rnnkit.features.tokens import Tokenizer, choose_unit
from rnnkit.options import Options, Unit

Example = TypeVar("Example")
Result = TypeVar("Result")

Outputs = dict[str, Array]
"""What a head predicts: arrays with an entry for each token, or each item, along their first axis."""

Scores = dict[str, Any]


class Split(NamedTuple):
    """Inputs as the user gave them, the tokens or frames of each, and the splitter that made those."""

    inputs: Sequence[Any]
    steps: Sequence[Any]
    splitter: Splitter

    @classmethod
    def of(cls, inputs: Sequence[Any], splitter: Splitter, broken: dict[int, str] | None = None) -> Self:
        return cls(inputs, splitter.split_all(inputs, broken), splitter)

    @property
    def size(self) -> int:
        return sum(map(len, self.steps))

    @property
    def tokenizer(self) -> Tokenizer:
        """The splitter, where the inputs are text."""
        assert isinstance(self.splitter, Tokenizer)
        return self.splitter


@dataclass
class Task(ABC, Generic[Example, Result]):
    """A task as fitted to a training set. The model file keeps its fields: JSON values, arrays and features."""

    features: Features

    name: ClassVar[str]
    lower_is_better: ClassVar[bool] = False
    tunes_each_epoch: ClassVar[bool] = True
    """Otherwise `tune` is called once, for the weights that are kept."""
    scoring: ClassVar[dict[str, Any]] = {}
    """The options of `Decoding` that `scores` needs its results to be made with."""

    @property
    @abstractmethod
    def headline(self) -> str:
        """The metric that picks the best epoch."""

    @staticmethod
    @abstractmethod
    def read(source: Source, options: ReadOptions) -> Dataset[Example]: ...

    @classmethod
    def reader(cls, options: Options) -> Callable[[Source, ReadOptions], Dataset[Example]]:
        """`read`, unless the options change what an example is."""
        return cls.read

    @staticmethod
    @abstractmethod
    def input_of(example: Example) -> Any: ...

    @staticmethod
    def stratum(example: Example) -> Hashable:
        """The validation slice takes its share of each stratum."""
        return None

    @staticmethod
    def classes(examples: Sequence[Example]) -> list[set[Hashable]]:
        """What each example teaches besides its stratum. The validation slice leaves some of each to train on."""
        return [set() for _ in examples]

    @classmethod
    def splitter(cls, data: Dataset[Example], inputs: Sequence[Any], given: dict[str, Any]) -> Splitter:
        """What cuts inputs like these into steps, given the options that the user set."""
        if data.kind != "text":
            return FRAMERS[data.kind].fit(inputs)
        tokenizer = cls.tokenizer(inputs, given.get("unit"))
        if data.upper_case:
            tokenizer.case = "upper"
        return tokenizer

    @classmethod
    def tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        return Tokenizer.fit(texts, unit or choose_unit(texts))

    @staticmethod
    def unfit(example: Example, steps: Any) -> str | None:
        """Why training has to skip an example that has these steps, if it has to."""
        return None

    @staticmethod
    @abstractmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        """The options that suit these training inputs, given those that the user set."""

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

    def check_inputs(self, batch: Iterable[Any]) -> list[Any]:
        """The inputs that were given to `predict` in Python."""
        return user_inputs.check_inputs(batch, self.features.splitter.kind)

    def read_inputs(self, paths: Sequence[FilePath], options: ReadOptions) -> Iterator[list[Any]]:
        """The inputs in the files that were given to `predict` on the command line, in chunks."""
        splitter = self.features.splitter
        of_fasta = type(splitter) is Tokenizer and splitter.case == "upper"
        return user_inputs.read_inputs(paths, replace(options, sequences=of_fasta))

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

    def split(self, inputs: Sequence[Any], broken: dict[int, str] | None = None) -> Split:
        return Split.of(inputs, self.features.splitter, broken)

    def batch(self, split: Split, examples: Sequence[Example] | None = None) -> Batch:
        return Batch(self.features.encode(split.steps), {} if examples is None else self.targets(examples, split))

    def state(self) -> State:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value.pack() if isinstance(value, Stored) else value for name, value in own.items()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        packed = [name for name, value in state.items() if isinstance(value, dict) and set(value) == {"class", "state"}]
        unpacked: State = {name: Stored.unpack(state[name]) for name in packed}
        return cls(**state | unpacked)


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
    batch_tokens = max(batch_tokens, batch_items * size // len(split.steps))
    batch_tokens = max(min(batch_tokens, size // 8), 1)
    count = min(max(round(steps * batch_tokens / size), epochs[0]), epochs[1])
    return {"batch_tokens": batch_tokens, "epochs": count}
