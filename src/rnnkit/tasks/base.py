"""`Task`, the base class that defines how a task reads data, builds its head, predicts and is scored."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, fields, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol, Self

from msgspec import structs

from rnnkit.batch import Array, Batch, Rows
from rnnkit.errors import OptionError
from rnnkit.inputs.base import Preprocessor, Tokenized
from rnnkit.inputs.fitting import AnyFeatures, fit_features, with_features_of
from rnnkit.inputs.media import fit_media
from rnnkit.inputs.text.features import HashedFeatures
from rnnkit.inputs.text.rows import RowTokenizer
from rnnkit.inputs.text.tokens import Tokenizer, choose_unit
from rnnkit.inputs.text.vectors.suggestion import suggested_vectors
from rnnkit.io.examples import Dataset, Fields, ReadOptions, Segment, Source, Text
from rnnkit.io.formats import UNLABELLED
from rnnkit.io.inputs import check_inputs, is_table, read_inputs
from rnnkit.io.split import identity
from rnnkit.io.table import TableSchema
from rnnkit.options import Decoding, FeatureOptions, Options, Unit
from rnnkit.storage.schema import Saved
from rnnkit.tasks import tasks_where
from rnnkit.tasks.backend import Backend, Outputs
from rnnkit.tasks.defaults import OptionValues, item_defaults
from rnnkit.tasks.display import Block, Excerpt, Plot

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

Scores = dict[str, Any]
"""Evaluation results: a dict from each metric's name to its value."""


class OutOfCore(Protocol):
    """Training data too large for memory. Vocabulary and defaults come from `sample`; training uses all the data."""

    sample: Dataset[Any]
    held_out: list[Any]
    """The validation examples, which are excluded from `sample` and from the training data."""
    checksum: int
    scale: float
    """How many times larger the data is than the sample."""

    def defaults(self, tokenized: Tokenized, overrides: OptionValues) -> OptionValues: ...

    def batch(self, task: Any, initial: Any) -> Batch: ...


class Task[Example, Result, O: Options = FeatureOptions, D: Decoding = Decoding](Saved):
    """Base class of tasks: how to read examples, build the head, predict and score. It is saved with the model.

    Class methods take part in training before there is an instance. A subclass must define `name` and the abstract
    methods; the others suit a task with one result per item. `O` and `D` are `options_class` and `decoding_class`.
    """

    features: AnyFeatures

    name: ClassVar[str]
    options_class: ClassVar[type[Options]] = FeatureOptions
    decoding_class: ClassVar[type[Decoding]] = Decoding
    lower_is_better: ClassVar[bool] = False
    good_enough: ClassVar[float] = math.inf
    """A validation score from which no further `attempts` are made, if a higher score is better."""
    tunes_each_epoch: ClassVar[bool] = True
    """Whether `tune` is called at each validation. Otherwise it is called once, for the weights that are kept."""
    min_to_tune: ClassVar[int] = 30
    """Tuning on fewer validation examples, or on the training data, makes a model overconfident."""
    scoring: ClassVar[Mapping[str, Any]] = {}
    """Prediction options that evaluation always sets, because the task's metrics depend on them."""
    label_noun: ClassVar[str] = "labels"
    """The plural noun for the task's labels in the report, such as "labels" or "characters"."""
    input_schema: ClassVar[TableSchema] = replace(UNLABELLED, several_inputs=True)
    """The columns that `predict` looks for in a table."""

    # Reading examples

    @staticmethod
    @abstractmethod
    def read(source: Source, options: ReadOptions) -> Dataset[Example]:
        """Read labelled examples from a file, a folder or a list."""

    @classmethod
    def reader(cls, options: O) -> Callable[[Source, ReadOptions], Dataset[Example]]:
        """Return the function that reads labelled examples: `read`, unless an option such as `stream` needs another."""
        return cls.read

    @staticmethod
    def out_of_core(source: Source, options: O, hold_out: bool, log: Callable[[str], None]) -> OutOfCore | None:
        """Open training data that is too large to read whole, or return None to read it as usual."""
        return None

    @staticmethod
    def input_of(example: Example) -> Any:
        """The part of an example that `predict` would be given. By default that is its first field."""
        return example[0]  # type: ignore[index]

    @classmethod
    def identity(cls, example: Example) -> Hashable:
        """A key that examples with equal inputs share. The validation split keeps them on one side."""
        return identity(cls.input_of(example))

    @staticmethod
    def stratum(example: Example) -> Hashable:
        """The key by which the validation split is stratified."""
        return None

    @staticmethod
    def classes(example: Example) -> set[Hashable]:
        """The labels in an example. The validation split leaves at least one example of each label to train on."""
        return set()

    @classmethod
    def own_split(
        cls, data: Dataset[Example], valid: Dataset[Example] | None, options: O, initial: Self | None
    ) -> tuple[Dataset[Example], list[Example]] | None:
        """Return the training data and the validation examples, or None to hold out random examples as usual."""
        return None

    def scored(self, data: Dataset[Example]) -> Dataset[Example]:
        """Turn labelled data into the examples that a trained model is scored on, such as backtests."""
        return data

    @staticmethod
    def skip_reason(example: Example, sequence: Any) -> str | None:
        """Return why an example cannot be trained on, given its tokens or frames, or None if it can be."""
        return None

    # Fitting

    @classmethod
    def fit_preprocessor(cls, data: Dataset[Example], inputs: Sequence[Any], overrides: OptionValues) -> Preprocessor:
        """Create the tokenizer or media preprocessor for these inputs. `overrides` holds the user's options."""
        if data.kind != "text":
            return fit_media(data.kind, inputs, overrides)
        rows = inputs if isinstance(inputs[0], Fields) else []
        tokenizer = cls.fit_tokenizer([text for row in rows for text in row.texts] or inputs, overrides.get("unit"))
        if data.upper_case:
            tokenizer.case = "upper"
        return RowTokenizer.of(tokenizer, rows) if rows else tokenizer

    @classmethod
    def fit_tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        return Tokenizer.fit(texts, unit or choose_unit(texts))

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        """The hyperparameters that suit these training inputs, given the options that the user set."""
        return item_defaults(tokenized, overrides)

    @classmethod
    def fit(cls, data: Dataset[Example], tokenized: Tokenized, options: O, initial: Self | None) -> Self:
        """Create the task, with its features and labels, from training data. Ids from `initial` are kept."""
        return cls(fit_features(tokenized, options, initial))  # type: ignore[arg-type]

    @property
    def linear_outputs(self) -> int:
        """The number of outputs, such as one per class, of the linear model that is ensembled with the network."""
        return 1

    @abstractmethod
    def head(self, size: int, options: O, encoder: Encoder, cell: CellFactory) -> Head[D]:
        """Build the task's output layers and loss (its `Head`), for hidden vectors of `size` dimensions."""

    @abstractmethod
    def targets(self, examples: Sequence[Example], tokenized: Tokenized) -> dict[str, Rows]:
        """Encode the examples' labels as the named arrays that the head's loss reads, with a row per example."""

    def tune(self, examples: Sequence[Example], tokenized: Tokenized, outputs: Outputs) -> None:
        """Set the fields that are chosen on validation data rather than by gradient descent, such as a threshold."""

    def uncut(self, examples: Sequence[Example]) -> list[Example] | None:
        """Return the training examples with the parts that `own_split` cut off them, if any, to refit on."""
        return None

    def extended(self, tokenized: Tokenized, options: O) -> Self:
        """Return a copy with the features of the held-out inputs too, to be trained on them. Ids are kept."""
        return structs.replace(self, features=with_features_of(tokenized, self.features, options, self.linear_outputs))

    def without_network(self) -> Self | None:
        """Return a copy that needs no recurrent layers, if `tune` has found that they add nothing."""
        return None

    def hold_out(self, tokenized: Tokenized) -> None:
        """Hook that gets the validation inputs before training. `lm` records them, so `only_new` can exclude them."""

    def hint(self, tokenized: Tokenized) -> str | None:
        """Return a line on an option that would likely give a better model of these training inputs."""
        hashed = isinstance(self.features, HashedFeatures) and self.features.vectors is None
        if not (model := hashed and suggested_vectors(tokenized)):
            return None
        return f"pretrained word vectors often help with this little text: try --vectors {model}, which downloads it"

    def describe(self) -> dict[str, Any]:
        """The facts about the fitted task that `train` and `info` print."""
        return {}

    # Predicting

    def is_single(self, inputs: Any) -> bool:
        """Whether what was given to `predict` in Python is one input, which gets one result and not a list."""
        return isinstance(inputs, str | PathLike | Mapping)

    def given_inputs(self, inputs: Any, decoding: D, reading: Callable[[], ReadOptions]) -> list[Any]:
        """Read the table, or validate the list, that was given to `predict` in Python."""
        return self.table_inputs(inputs, reading()) if is_table(inputs) else self.check_inputs(inputs)

    def check_inputs(self, batch: Iterable[Any]) -> list[Any]:
        """Validate the inputs that were given to `predict` in Python."""
        return check_inputs(batch, self.features.preprocessor.kind)

    def reading(self) -> dict[str, Any]:
        """What the fitted task knows about its data, as fields of `ReadOptions`."""
        return self.features.preprocessor.reading()

    def read_inputs(self, sources: Sequence[Source], options: ReadOptions) -> Iterator[list[Any]]:
        """Read the inputs in the files that were given to `predict` on the command line, in chunks."""
        return read_inputs(sources, options, self.input_schema)

    def table_inputs(self, table: Source, options: ReadOptions) -> list[Any]:
        """Read the inputs in a data frame or a list of dicts that was given to `predict` in Python."""
        return [input for chunk in self.read_inputs([table], options) for input in chunk]

    def input_path(self, input: Any) -> Path | None:
        """Return the path of an input's media file, or None, so that the command line never overwrites it."""
        return input.path if isinstance(input, Segment) else input if isinstance(input, Path) else None

    def predict(self, backend: Backend, inputs: Sequence[Any], decoding: D) -> list[Result]:
        """Tokenise and encode validated inputs, run the network on them, and return a result for each."""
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

    def training_batch(self, tokenized: Tokenized, examples: Sequence[Example], options: O) -> Batch:
        """Encode the training set. A task overrides this if it trains on other pieces than it predicts."""
        return self.batch(tokenized, examples)

    def predict_exported(self, graph: OnnxBackend, batch: Batch, decoding: D) -> Outputs:
        """Run an exported ONNX model on a batch. A task overrides this to add decoding, such as beam search."""
        return graph.outputs(batch)

    @abstractmethod
    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Result]:
        """Turn the head's outputs into a result, which is a dataclass, for each input."""

    def returned(self, inputs: Sequence[Any], results: list[Result]) -> list[Result]:
        """Adapt results for the user, as by giving an empty input no label. Scoring does not call this."""
        return results

    def cells(self, input: Any, result: Result) -> dict[str, Any]:
        """The columns that `predict` adds to an input's row of a table. By default they are the result's fields."""
        return {each.name: getattr(result, each.name) for each in fields(result)}  # type: ignore[arg-type]

    def step_cells(self, input: Any, result: Result) -> Sequence[dict[str, Any]]:
        """The columns that `predict` adds to each row of an input that has a token or time step in each row."""
        return [self.cells(input, result)] * len(input)

    def result_table(self, inputs: Sequence[Any], results: Sequence[Any]) -> dict[str, Sequence[Any]] | None:
        """The columns of a table that `predict` writes in place of the input's rows and of lines, or None."""
        return None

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

    def baseline(self, examples: Sequence[Example]) -> Scores:
        """The main metric of the best constant answer for these examples, under a name that says so."""
        return {}

    def unseen(self, examples: Sequence[Example]) -> list[str]:
        """The labels in these examples that training lacked, and that are therefore never predicted."""
        return []

    @abstractmethod
    def cost(self, example: Example, result: Result) -> tuple[float, str]:
        """Return the size of a prediction's error (0 if correct) and the name of its unit, to rank mistakes."""

    def confusions(self, example: Example, result: Result) -> Iterable[tuple[str, str]]:
        """The pairs (true label, predicted label) for the confusion matrix. "" stands for no label."""
        return ()

    def display(self, example: Example, result: Result) -> Sequence[Block]:
        """Return the display elements, such as excerpts and diffs, that show a wrong prediction in the report."""
        return [Excerpt(self.input_of(example), "input"), Excerpt(" ".join(self.printed(result)), "predicted")]

    def plots(self, examples: Sequence[Example], results: Sequence[Result]) -> Sequence[Plot]:
        """Return charts of all the results, for the top of the report."""
        return ()

    def step_labels(self, tokenized: Tokenized, lengths: list[int]) -> dict[int, Iterable[str]]:
        """Return display labels for one input's time steps, keyed by the index of each encoded sequence to report."""
        return {0: tokenized.preprocessor.step_labels(tokenized.sequences[0], lengths[0])}

    # What only some tasks can do

    def listener(self, backend: Backend, decoding: D) -> Any:
        """Create the streaming transcriber for `Model.listen`. A task that has none raises OptionError."""
        self.refuse("listener", "listen")

    def vectors(self, results: Sequence[Result]) -> Array:
        """Stack the embeddings of these results as (items, size). A task that has none raises OptionError."""
        self.refuse("vectors", "give vectors")

    def decode_vectors(self, network: Any, vectors: Any) -> list[Any]:
        """Reconstruct an input from each vector."""
        self.refuse("decode_vectors", "decode vectors")

    def anomalies(self, backend: Backend, inputs: Sequence[Any]) -> list[Any]:
        """Score how unexpected each step of each input is, for `Model.anomalies`."""
        self.refuse("anomalies", "find anomalies")

    def picture(self, inputs: Sequence[Any], results: Sequence[Any]) -> bytes:
        """Draw inputs and their results as a PNG image."""
        self.refuse("picture", "draw its results")

    def refuse(self, method: str, action: str) -> NoReturn:
        """Raise OptionError because this task cannot do `action`, naming the tasks that implement `method`."""
        able = tasks_where(lambda task: getattr(task, method, None) is not getattr(Task, method, None))
        raise OptionError(f"only a model for {able} can {action}, and this model is for {self.name}")


type AnyTask = Task[Any, Any, Any, Any]
