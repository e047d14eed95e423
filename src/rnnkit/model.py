"""The class `Model`, and `load`. PyTorch is imported on demand, so an exported model needs none."""

from __future__ import annotations  # or `inspect.signature` would look up the names that only type checkers import

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from msgspec.structs import replace

from rnnkit import limits
from rnnkit.backends.onnx_runtime import OnnxBackend
from rnnkit.batch import Array
from rnnkit.errors import MissingExtraError, OptionError
from rnnkit.io.examples import Dataset, FilePath, ReadOptions, Source, collector_paused
from rnnkit.neighbours import Neighbour, nearest
from rnnkit.options import Decoding, Options, Sampling, TopDecoding, checked, flag
from rnnkit.saved import SavedModel
from rnnkit.signatures import DecodingArguments, EvaluationArguments, ReadingArguments, SamplingArguments
from rnnkit.storage.modelfile import as_model_file_error, write_state
from rnnkit.storage.schema import to_state
from rnnkit.tasks import tasks_where
from rnnkit.tasks.backend import Backend
from rnnkit.tasks.base import AnyTask, Scores, Task
from rnnkit.tasks.generative import GenerativeTask

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.network import Network
    from rnnkit.tasks.forecast.anomalies import Anomalies
    from rnnkit.tasks.forecast.series import Forecast
    from rnnkit.tasks.transcribe.streaming import StreamingTranscriber
    from rnnkit.training.run import Trained

type SingleInput = str | PathLike[str] | Mapping[str, Any]
"""What `predict` takes as one input rather than as a batch."""
type Predicting[R] = Model[Task[Any, R, Any, Any]]

_CHUNK_CHARACTERS = 1 << 20
_MEDIA_CHARACTERS = 1 << 11  # what any other input counts as


class Model[T: AnyTask = AnyTask]:
    """A trained network with its `task`, its `options` and the `history` of its training.

    `backend` runs the network: PyTorch, on a snapshot of the recurrent layers that is taken at the first call, or ONNX
    Runtime for an exported model. `int8` tells whether the model came from `quantize`.
    """

    def __init__(self, saved: SavedModel[Any], backend: Backend, cell: CellFactory | None = None) -> None:
        self._task, self.backend, self._cell = saved.task, backend, cell
        self.options: Options = saved.options
        self.history, self.int8 = saved.history, saved.int8

    @classmethod
    def in_pytorch(cls, saved: SavedModel[Any], cell: CellFactory, network: Network | None = None) -> Self:
        """Create a `Model` with the PyTorch back end, from `network` or else from the weights in `saved`."""
        from rnnkit.backends.build import restore
        from rnnkit.backends.pytorch import TorchBackend

        return cls(saved, TorchBackend(network or restore(saved, cell), "int8" if saved.int8 else "float32"), cell)

    def __repr__(self) -> str:
        return f"<rnnkit.Model: {self.task.name}, {self.options.architecture()}{', int8' * self.int8}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sampler"}

    @property
    def task(self) -> T:
        """The fitted task: its features, labels and tuned thresholds."""
        return self._task

    @property
    def network(self) -> Network:
        """The model's PyTorch module, with parts `encoder`, `stack`, `deep` and `head`. An exported model has none."""
        if isinstance(self.backend, OnnxBackend):
            raise OptionError(
                f"{self.backend.path} has no PyTorch network; for this, use the model it was exported from"
            )
        return self.backend.network  # type: ignore[return-value]

    def trained(self) -> Trained:
        """Return the task, CPU network, options, history and cell, as the starting point for fine-tuning."""
        network = self.on_cpu().network
        from rnnkit.training.run import Trained

        return Trained(self.task, network, self.options, self.history, self._cell)  # type: ignore[arg-type]

    def to(self, device: str) -> Self:
        """Move the network to "cpu" or "cuda", and return the model."""
        network = self.network
        from rnnkit.network.devices import device_named

        network.to(device_named(device))
        self.backend = self.backend.with_precision(self.backend.precision)  # which drops the snapshot
        vars(self).pop("_sampler", None)
        return self

    def on_cpu(self) -> Self:
        """This model or, if it is on a GPU, a copy on the CPU."""
        if self.backend.network is None or next(self.network.parameters()).is_cpu:
            return self
        return self.in_pytorch(self._saved(), self._cell)  # type: ignore[arg-type]

    @overload
    def predict(
        self: Predicting[Forecast], inputs: Source, **options: Unpack[EvaluationArguments]
    ) -> list[Forecast]: ...
    @overload
    def predict[R](self: Predicting[R], inputs: SingleInput, **options: Unpack[EvaluationArguments]) -> R: ...
    @overload
    def predict[R](self: Predicting[R], inputs: Iterable[Any], **options: Unpack[EvaluationArguments]) -> list[R]: ...
    def predict[R](
        self: Predicting[R], inputs: SingleInput | Iterable[Any], **options: Unpack[EvaluationArguments]
    ) -> R | list[R]:
        """Give a result for each input, in order. A lone string, path or dict is one input, and gets one result.

        An input is text, a list of tokens, or for media a `Path` or an array. A data frame or a list of dicts is read
        as a table, with the columns of training unless the options name others. A forecaster reads a path as a
        table too, and gives a result for each series.
        """
        if self.task.is_single(inputs):
            return self.predict([inputs], **options)[0]
        reading, others = _reading_and_others(options)
        decoding = self._decoding(others)
        inputs = self.task.given_inputs(inputs, decoding, lambda: self.read_options(**reading))
        results: list[Any] = self.task.returned(inputs, self._results(inputs, decoding))
        top = decoding.top if isinstance(decoding, TopDecoding) else None
        return [result.top(top) for result in results] if top else results

    def _decoding(self, values: Mapping[str, Any]) -> Decoding:
        return self.task.decoding_class(**task_options(type(self.task), "decoding_class", values) if values else {})

    def _results(self, inputs: Sequence[Any], decoding: Decoding) -> list[Any]:
        if len(inputs) < 2:
            return self.task.predict(self.backend, inputs, decoding) if inputs else []
        size = sum(len(each) if isinstance(each, str | list) else _MEDIA_CHARACTERS for each in inputs)
        if size > _CHUNK_CHARACTERS:  # the features of all need not fit in memory
            middle = len(inputs) // 2
            return self._results(inputs[:middle], decoding) + self._results(inputs[middle:], decoding)
        with collector_paused():
            return self.task.predict(self.backend, inputs, decoding)

    def read_options(self, **reading: Unpack[ReadingArguments]) -> ReadOptions:
        """Return the options for reading a data file: by default those of training, except the encoding."""
        remembered = self.options.group("Reading") | {"encoding": None}
        if other := [name for name in reading if name not in remembered and hasattr(self.options, name)]:
            raise OptionError(f"{other[0]!r} is an option of training, not of reading")
        values = checked(Options, remembered | dict(reading))
        return ReadOptions(**values, remembered=frozenset(values.keys() - reading.keys()), **self.task.reading())

    def examples(self, data: Source, **reading: Unpack[ReadingArguments]) -> list[Any]:
        """Read labelled data into a list of the task's examples, with the column settings used in training."""
        return self.dataset(data, **reading).examples

    def dataset(self, data: Source, **reading: Unpack[ReadingArguments]) -> Dataset[Any]:
        """Read labelled data as `examples` does, with the counts of what was skipped or changed."""
        return self.task.scored(self.task.reader(self.options)(data, self.read_options(**reading)))

    def evaluate(self, data: Source, **options: Unpack[EvaluationArguments]) -> Scores:
        """Compute the task's metrics on labelled data, with a confidence interval for the main one."""
        reading, decoding = _reading_and_others(options)
        dataset = self.dataset(data, **reading)
        return self.assess(dataset.examples, **decoding)[1] | dataset.counts()

    def assess(self, examples: Sequence[Any], **decoding: Unpack[DecodingArguments]) -> tuple[list[Any], Scores]:
        """Predict on labelled examples that are already read, and return the predictions and their metrics."""
        results = self._results(
            list(map(self.task.input_of, examples)), self._decoding({**decoding, **self.task.scoring})
        )
        scores = self.task.scores(examples, results)
        scores |= self.task.baseline(examples)
        if unseen := self.task.unseen(examples):
            scores["unseen_labels"] = unseen
        return results, scores

    def sample[S](
        self: Model[GenerativeTask[Any, Any, S]], n: int | None = None, **options: Unpack[SamplingArguments]
    ) -> list[S]:
        """Sample `n` texts from a language model, or pieces from a model of music. The default is 10."""
        sampling = Sampling(**checked(Sampling, {**options, "n": n}))
        if sampling.n > limits.SAMPLES or sampling.n * (len(sampling.prefix) + sampling.length) > limits.SAMPLED_TOKENS:
            raise OptionError(f"-n can be at most {limits.SAMPLES:,}, and -n times --length {limits.SAMPLED_TOKENS:,}")
        with self.backend.checking():
            return self._sampler(sampling)

    @cached_property
    def _sampler(self) -> Callable[[Sampling], list[Any]]:
        if not isinstance(self.task, GenerativeTask):
            self.task.refuse("sampler", "sample")
        return self.task.sampler(self.on_cpu().backend.with_precision("int8" if self.int8 else self.options.precision))

    def anomalies(self, table: Source, **reading: Unpack[ReadingArguments]) -> list[Anomalies]:
        """Score each value of each series by how far it lies from what a forecaster expected from its past."""
        if type(self.task).anomalies is Task.anomalies:
            self.task.anomalies(self.backend, [])  # refuses before the table is read
        return self.task.anomalies(self.backend, self.task.table_inputs(table, self.read_options(**reading)))

    def listen(self, **decoding: Unpack[DecodingArguments]) -> StreamingTranscriber:
        """Return a streaming transcriber, which turns chunks of one recording into text as they arrive."""
        return self.task.listener(self.on_cpu().backend, self._decoding(decoding))

    def decode(self, vectors: Iterable[Any]) -> list[str | Array]:
        """Give the text, or the frames, that an `embed` model reconstructs from each vector."""
        return self.task.decode_vectors(self.network, vectors)

    @overload
    def nearest(self, queries: SingleInput, corpus: Iterable[Any], n: int = 5) -> list[Neighbour]: ...
    @overload
    def nearest(self, queries: Iterable[Any], corpus: Iterable[Any], n: int = 5) -> list[list[Neighbour]]: ...
    def nearest(
        self, queries: SingleInput | Iterable[Any], corpus: Iterable[Any], n: int = 5
    ) -> list[Neighbour] | list[list[Neighbour]]:
        """For each query, find the `n` inputs in `corpus` whose vectors are closest to its own."""
        if isinstance(corpus, str | PathLike):
            raise OptionError("the corpus must be a list of inputs")
        if isinstance(queries, str | PathLike):
            return self.nearest([queries], corpus, n)[0]
        return nearest(self.task.vectors(self.predict(queries)), self.task.vectors(self.predict(corpus)), n)

    def _saved(self, with_weights: bool = True) -> SavedModel[Any]:
        weights = {name: value.cpu().numpy() for name, value in self.network.state_dict().items() if with_weights}
        return SavedModel(self.task.name, self.task, self.options, self.history, weights, self.int8)

    def save(self, path: FilePath) -> None:
        """Write the model as one file. A file already there stays whole if this fails."""
        write_state(path, to_state(self._saved(), self.int8))

    def quantize(self) -> Self:
        """Return an int8 copy, which saves and exports its matrices in int8 and runs its recurrent layers in int8."""
        state = to_state(replace(self._saved(), int8=True), int8=True)
        return self.in_pytorch(SavedModel.from_state(state, type(self.task)), self._cell)  # type: ignore[arg-type]

    def export(self, path: FilePath) -> None:
        """Write the network as one ONNX file, with all that `load` needs to use it without PyTorch."""
        network = self.on_cpu().network.eval()
        from rnnkit.backends.onnx.tracer import write_graph
        from rnnkit.network.devices import float32_by_default

        with float32_by_default():
            write_graph(path, network.trace, self.int8, to_state(self._saved(with_weights=False), self.int8))


def load[T: AnyTask = AnyTask](
    path: FilePath, *, task: type[T] | None = None, cell: CellFactory | None = None, device: str = "cpu"
) -> Model[T]:
    """Open a saved or an exported model.

    A model file holds no code. If the model has your own task or, unless it is exported, your own cell, pass the class.
    """
    saved, graph = SavedModel.read(path, task)
    if graph is not None:
        model: Model[T] = Model(saved, OnnxBackend(graph, saved.task, path))
    else:
        require_torch(f"{path}, unless it is exported,")
        from rnnkit.backends.build import saved_cell

        cell = saved_cell(saved.options.cell, cell, path)
        with as_model_file_error(path):
            model = Model.in_pytorch(saved, cell)
    return model if device == "cpu" else model.to(device)


def _reading_and_others(options: Mapping[str, Any]) -> tuple[Any, Any]:
    reading = {name: value for name, value in options.items() if hasattr(Options, name)}
    return reading, {name: value for name, value in options.items() if name not in reading}


def require_torch(purpose: str) -> None:
    if find_spec("torch") is None:
        raise MissingExtraError(f"{purpose} needs PyTorch: in rnnkit's folder, run pip install .")


def as_model(model: Any, option: str, **classes: Any) -> Model:
    """Return `model` if it is a `Model`, or else load it from that path. `option` names it in errors."""
    if not isinstance(model, Model | str | PathLike):
        raise OptionError(f"{option} must be a Model or the path of one, not {model!r}")
    return model if isinstance(model, Model) else load(model, **classes)


def task_options(task: type[AnyTask], which: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate a task's training or prediction options (`which` names the class), and load any models they name."""
    declared = {each.name: each.metadata for each in fields(getattr(task, which))}
    values = {name: value for name, value in values.items() if value is not None}
    for name in (name for name in values if name not in declared):
        if others := tasks_where(lambda other, name=name: hasattr(getattr(other, which), name)):  # type: ignore[misc]
            raise OptionError(f"{flag(name)} is for {others}, not for {task.name}")
    values = checked(getattr(task, which), values)
    for name in (name for name in values if "model_for" in declared[name]):
        values[name], wanted = as_model(values[name], flag(name)), declared[name]["model_for"]
        if values[name].task.name != wanted:
            raise OptionError(f"{flag(name)} must be a model for {wanted}, not for {values[name].task.name}")
    return values
