"""The base class of tasks."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol, Self

from rnnkit.batch import Array, Batch, Rows
from rnnkit.errors import OptionError
from rnnkit.inputs.base import Preprocessor, Tokenized
from rnnkit.inputs.fitting import AnyFeatures, fit_features
from rnnkit.inputs.media import MEDIA_PREPROCESSORS
from rnnkit.inputs.text.tokens import Tokenizer, choose_unit
from rnnkit.io.examples import Dataset, FilePath, ReadOptions, Source, Text
from rnnkit.io.inputs import check_inputs, read_inputs
from rnnkit.options import Decoding, FeatureOptions, Options, Unit
from rnnkit.storage.schema import Saved
from rnnkit.tasks import tasks_where
from rnnkit.tasks.backend import Backend, Outputs
from rnnkit.tasks.defaults import OptionValues, item_defaults
from rnnkit.tasks.display import Block, Excerpt

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

Scores = dict[str, Any]
"""Metrics by name."""


class OutOfCore(Protocol):
    """Training data that is too large for memory. The task is fitted to `sample`, and then trained on all of it."""

    sample: Dataset[Any]
    held_out: list[Any]
    """Validation examples that both the sample and the batch leave out."""
    checksum: int
    scale: float
    """How many times larger the data is than the sample."""

    def defaults(self, tokenized: Tokenized, overrides: OptionValues) -> OptionValues: ...

    def batch(self, task: Any, initial: Any) -> Batch: ...


class Task[Example, Result, O: Options = FeatureOptions, D: Decoding = Decoding](Saved):
    """Everything that is particular to one task. An instance is fitted to a training set, and saved with the model.

    Class methods take part in training before there is an instance. A subclass must define `name` and the abstract
    methods; the others suit a task with one result per item. `O` and `D` are `options_class` and `decoding_class`.
    """

    features: AnyFeatures

    name: ClassVar[str]
    options_class: ClassVar[type[Options]] = FeatureOptions
    decoding_class: ClassVar[type[Decoding]] = Decoding
    lower_is_better: ClassVar[bool] = False
    tunes_each_epoch: ClassVar[bool] = True
    """Whether `tune` is called at each validation. Otherwise it is called once, for the weights that are kept."""
    scoring: ClassVar[Mapping[str, Any]] = {}
    """The prediction options that `scores` needs its results to be made with."""
    label_noun: ClassVar[str] = "labels"
    """What `unseen` lists."""

    # Reading examples

    @staticmethod
    @abstractmethod
    def read(source: Source, options: ReadOptions) -> Dataset[Example]:
        """Read labelled examples from a file, a folder or a list."""

    @classmethod
    def reader(cls, options: O) -> Callable[[Source, ReadOptions], Dataset[Example]]:
        """The function that reads examples: `read`, unless the options change what an example is."""
        return cls.read

    @staticmethod
    def out_of_core(source: Source, options: O, hold_out: bool, log: Callable[[str], None]) -> OutOfCore | None:
        """Open training data that is too large to read whole, or return None to read it as usual."""
        return None

    @staticmethod
    def input_of(example: Example) -> Any:
        """The part of an example that `predict` would be given. By default that is its first field."""
        return example[0]  # type: ignore[index]

    @staticmethod
    def stratum(example: Example) -> Hashable:
        """The key by which the validation split is stratified."""
        return None

    @staticmethod
    def classes(example: Example) -> set[Hashable]:
        """The labels in an example. The validation split leaves at least one example of each label to train on."""
        return set()

    @staticmethod
    def skip_reason(example: Example, sequence: Any) -> str | None:
        """Why training must skip an example whose input became this sequence, or None if it can be used."""
        return None

    # Fitting

    @classmethod
    def fit_preprocessor(cls, data: Dataset[Example], inputs: Sequence[Any], overrides: OptionValues) -> Preprocessor:
        """Choose how to turn inputs like these into sequences. `overrides` are the options that the user set."""
        if data.kind != "text":
            return MEDIA_PREPROCESSORS[data.kind].fit(inputs)
        tokenizer = cls.fit_tokenizer(inputs, overrides.get("unit"))
        if data.upper_case:
            tokenizer.case = "upper"
        return tokenizer

    @classmethod
    def fit_tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        return Tokenizer.fit(texts, unit or choose_unit(texts))

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        """The hyperparameters that suit these training inputs, given the options that the user set."""
        return item_defaults(tokenized, overrides)

    @classmethod
    def fit(cls, data: Dataset[Example], tokenized: Tokenized, options: O, initial: Self | None) -> Self:
        """Create the task for this data. Words and labels keep the numbers that they have in `initial`."""
        return cls(fit_features(tokenized, options, initial))  # type: ignore[arg-type]

    @property
    def linear_outputs(self) -> int:
        """How many scores the features' linear model gives for each item, if they have one."""
        return 1

    @abstractmethod
    def head(self, size: int, options: O, encoder: Encoder, cell: CellFactory) -> Head[D]:
        """Build the output layers, which read `size` numbers for each time step."""

    @abstractmethod
    def targets(self, examples: Sequence[Example], tokenized: Tokenized) -> dict[str, Rows]:
        """The arrays that the head's loss reads, with a row for each example."""

    def tune(self, examples: Sequence[Example], tokenized: Tokenized, outputs: Outputs) -> None:
        """Set the fields that are chosen on validation data rather than by gradient descent, such as a threshold."""

    def hold_out(self, tokenized: Tokenized) -> None:
        """Take note of the validation inputs, however few they are."""

    def describe(self) -> dict[str, Any]:
        """The facts about the fitted task that `train` and `info` print."""
        return {}

    # Predicting

    def check_inputs(self, batch: Iterable[Any]) -> list[Any]:
        """Validate the inputs that were given to `predict` in Python."""
        return check_inputs(batch, self.features.preprocessor.kind)

    def read_inputs(self, paths: Sequence[FilePath], options: ReadOptions) -> Iterator[list[Any]]:
        """Read the inputs in the files that were given to `predict` on the command line, in chunks."""
        preprocessor = self.features.preprocessor
        of_fasta = type(preprocessor) is Tokenizer and preprocessor.case == "upper"
        return read_inputs(paths, replace(options, sequences=of_fasta))

    def input_path(self, input: Any) -> Path | None:
        """The media file that an input is read from, which no output may replace."""
        return input if isinstance(input, Path) else None

    def predict(self, backend: Backend, inputs: Sequence[Any], decoding: D) -> list[Result]:
        """Take checked inputs all the way to results."""
        tokenized = self.split(inputs)
        batch = self.batch(tokenized)
        with backend.checking():
            return self.results(tokenized, backend.predict(batch, decoding))

    def split(self, inputs: Sequence[Any], broken: dict[int, str] | None = None) -> Tokenized:
        """Split each input into tokens or frames."""
        return Tokenized.of(inputs, self.features.preprocessor, broken)

    def batch(self, tokenized: Tokenized, examples: Sequence[Example] | None = None) -> Batch:
        """Encode inputs for the network and, for training, add the targets of their examples."""
        targets = {} if examples is None else self.targets(examples, tokenized)
        return Batch(self.features.encode(tokenized.sequences), targets)

    def predict_exported(self, graph: OnnxBackend, batch: Batch, decoding: D) -> Outputs:
        """Get the head's outputs from an exported graph. A task overrides this if its head searches or selects."""
        return graph.outputs(batch)

    @abstractmethod
    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Result]:
        """Turn the head's outputs into a result, which is a dataclass, for each input."""

    def printed(self, result: Result) -> Sequence[str]:
        """The tab-separated fields of the line that `rnnkit predict` prints."""
        return list(map(str, astuple(result)))  # type: ignore[call-overload]

    # Scoring and reporting

    @property
    @abstractmethod
    def metric(self) -> str:
        """The name of the score that picks the best epoch."""

    @abstractmethod
    def scores(self, examples: Sequence[Example], results: Sequence[Result], interval: bool = True) -> Scores:
        """Compute the metrics. With `interval`, they may include a confidence interval."""

    def unseen(self, examples: Sequence[Example]) -> list[str]:
        """The labels in these examples that training lacked, and that are therefore never predicted."""
        return []

    @abstractmethod
    def cost(self, example: Example, result: Result) -> tuple[float, str]:
        """How wrong a result is, where 0 is right, and the name of that measure. The report lists the costliest."""

    def confusions(self, example: Example, result: Result) -> Iterable[tuple[str, str]]:
        """The pairs (true label, predicted label) for the confusion matrix. "" stands for no label."""
        return ()

    def display(self, example: Example, result: Result) -> Sequence[Block]:
        """Lay out a mistake for the report."""
        return [Excerpt(self.input_of(example), "input"), Excerpt(" ".join(self.printed(result)), "predicted")]

    def step_labels(self, tokenized: Tokenized, lengths: list[int]) -> dict[int, Iterable[str]]:
        """For one input, which the encoder made into sequences of these lengths: those to report, with step labels."""
        return {0: tokenized.preprocessor.step_labels(tokenized.sequences[0], lengths[0])}

    # What only some tasks can do

    def listener(self, backend: Backend, decoding: D) -> Any:
        """Create what `Model.listen` returns."""
        self.refuse("listener", "listen")

    def vectors(self, results: Sequence[Result]) -> Array:
        """Stack the vectors of these results as (items, size)."""
        self.refuse("vectors", "give vectors")

    def decode_vectors(self, network: Any, vectors: Any) -> list[Any]:
        """Reconstruct an input from each vector."""
        self.refuse("decode_vectors", "decode vectors")

    def refuse(self, method: str, action: str) -> NoReturn:
        """Raise the error for an action that this task lacks, and name the tasks that have the method for it."""
        able = tasks_where(lambda task: getattr(task, method, None) is not getattr(Task, method, None))
        raise OptionError(f"only a model for {able} can {action}, and this model is for {self.name}")


type AnyTask = Task[Any, Any, Any, Any]
