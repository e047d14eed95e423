"""train, load and Model: the tasks from Python. PyTorch is imported on demand, so an exported model needs none."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from rnnkit import limits
from rnnkit.data.examples import Dataset, FilePath, ReadOptions, Source
from rnnkit.data.modelfile import is_onnx
from rnnkit.data.outputs import fingerprints
from rnnkit.errors import Error, MissingExtraError, OptionError
from rnnkit.kernels.lazy import Lazy
from rnnkit.options import DECODING_FIELDS, FIELDS, SAMPLING_FIELDS, Decoding, Options, Sampling, checked, flag
from rnnkit.runtime.session import Session
from rnnkit.tasks.base import Outputs, Scores
from rnnkit.tasks.registry import task_named
from rnnkit.training.saved import Saved, understood

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.networks.network import Network
    from rnnkit.training.run import Trained

_CHUNK_CHARACTERS = 1 << 20
_MEDIA_CHARACTERS = 1 << 11  # what any other input counts as
_DEFAULT_DECODING = Decoding()
_HELPERS = {"lm": "lm", "transcriber": "transcribe"}  # the options that name another model, and its task
_CACHED = "_predictor", "_writer"


class Model:
    """A trained network with its task, its options and the history of its training.

    Prediction uses a snapshot of the recurrent layers, taken at the first call; or, for an exported model, ONNX
    Runtime. `int8` tells whether the model came from `quantize`.
    """

    def __init__(self, source: Trained | Session, int8: bool = False) -> None:
        self._source, self.int8 = source, int8
        known = source.saved if isinstance(source, Session) else source
        self.task, self.options, self.history = known.task, known.options, known.history
        if not isinstance(source, Session):
            source.network.eval()

    def __repr__(self) -> str:
        return f"<rnnkit.Model: {self.task.name}, {self.options.design()}{', int8' * self.int8}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHED}

    @property
    def _trained(self) -> Trained:
        if isinstance(self._source, Session):
            raise OptionError(f"{self._source.path} can only predict; for this, use the model it was exported from")
        return self._source._replace(task=self.task, options=self.options, history=self.history)

    @property
    def network(self) -> Network:
        """A PyTorch module with `encoder`, `stack`, `deep` and `head`."""
        return self._trained.network

    def to(self, device: str) -> Self:
        """Move the network to "cpu" or "cuda", and return the model."""
        network = self.network
        from rnnkit.networks.devices import device_named

        network.to(device_named(device))
        for name in _CACHED:
            vars(self).pop(name, None)
        return self

    def on_cpu(self) -> Model:
        """This model or, if it is on a GPU, a copy on the CPU."""
        return self if next(self.network.parameters()).is_cpu else self._rebuilt(self._saved(self.int8))

    def _rebuilt(self, saved: Saved) -> Model:
        from rnnkit.training.restore import restored

        return Model(restored(saved, self._trained.cell), saved.int8)

    @Lazy
    def _predictor(self) -> Callable[[Any, Decoding], Outputs]:
        from rnnkit.networks.network import Predictor

        return Predictor(self.network, "int8" if self.int8 else "float32")

    def predict(self, inputs: Any, **decoding: Any) -> Any:
        """A result for each input, in order. A lone string, path or dict is one input, and gets one result.

        An input is text, a list of tokens, or for media a `Path` or an array. `decoding` takes the fields of
        `rnnkit.options.Decoding`.
        """
        if isinstance(inputs, str | PathLike) or (isinstance(inputs, Mapping) and self.task.name == "answer"):
            return self.predict([inputs], **decoding)[0]
        options = self._decoding(decoding)
        results = self._results(self.task.check_inputs(inputs), options)
        return [result.top(options.top) for result in results] if options.top else results

    def _decoding(self, given: dict[str, Any]) -> Decoding:
        if not given:
            return _DEFAULT_DECODING
        options = checked(given, self.task.name, DECODING_FIELDS)
        options.update({name: _opened(options[name], name) for name in _HELPERS if name in options})
        return Decoding(**options)

    def _results(self, inputs: Sequence[Any], decoding: Decoding) -> list[Any]:
        if len(inputs) < 2:
            return self._run(inputs, decoding) if inputs else []
        size = sum(len(each) if isinstance(each, str | list) else _MEDIA_CHARACTERS for each in inputs)
        if size > _CHUNK_CHARACTERS:  # the features of all need not fit in memory
            middle = len(inputs) // 2
            return self._results(inputs[:middle], decoding) + self._results(inputs[middle:], decoding)
        with _collector_paused():
            return self._run(inputs, decoding)

    def _run(self, inputs: Sequence[Any], decoding: Decoding) -> list[Any]:
        split = self.task.split(inputs if decoding.transcriber is None else _heard(inputs, decoding.transcriber))
        batch = self.task.batch(split)
        if isinstance(self._source, Session):  # only now does it show whether the graph is the one that its task had
            with understood(self._source.path, passing=Error):
                return self.task.results(split, self._source(batch, decoding))
        return self.task.results(split, self._predictor(batch, decoding))

    def examples(self, data: Source, **reading: Any) -> list[Any]:
        """The examples in labelled data. `reading` takes `encoding` and the other reading options of `train`."""
        return self._read(data, reading).examples

    def read_options(self, **reading: Any) -> ReadOptions:
        """How files are read: columns and label separator as in training, unless `reading` says otherwise."""
        if other := [name for name in reading if name in FIELDS and FIELDS[name].metadata["group"] != "Reading"]:
            raise OptionError(f"{other[0]!r} is an option of training, not of reading")
        remembered = self.options.group("Reading") | {"encoding": None}
        return ReadOptions(**checked(remembered | reading, self.task.name), kind=self.task.features.splitter.kind)

    def _read(self, data: Source, reading: dict[str, Any]) -> Dataset[Any]:
        return self.task.reader(self.options)(data, self.read_options(**reading))

    def evaluate(self, data: Source, **options: Any) -> Scores:
        """The task's metrics on labelled data, with an interval for the first. `options` are of reading or decoding."""
        decoding = {name: options.pop(name) for name in DECODING_FIELDS if name in options}
        dataset = self._read(data, options)
        _, scores = self.assess(dataset.examples, **decoding)
        return scores | {"skipped": dict(dataset.skipped)} if dataset.skipped else scores

    def assess(self, examples: Sequence[Any], **decoding: Any) -> tuple[list[Any], Scores]:
        """The result for each of `examples`, and the metrics that `evaluate` gives."""
        results = self._results(list(map(self.task.input_of, examples)), self._decoding(decoding | self.task.scoring))
        scores = self.task.scores(examples, results)
        if unseen := self.task.unseen(examples):
            scores["unseen_labels"] = unseen
        return results, scores

    def _task_of(self, rule: str, *names: str) -> Any:
        if self.task.name not in names:
            raise OptionError(f"{rule}, and this model is for {self.task.name}")
        return self.task

    def sample(self, n: int | None = None, **options: Any) -> list[Any]:
        """New text from a language model, or new pieces of music. The arguments are those of `options.Sampling`."""
        sampling = Sampling(**checked(options | {"n": n}, self.task.name, SAMPLING_FIELDS))
        if sampling.n > limits.SAMPLES or sampling.n * (len(sampling.prefix) + sampling.length) > limits.SAMPLED_TOKENS:
            raise OptionError(f"-n can be at most {limits.SAMPLES:,}, and -n times --length {limits.SAMPLED_TOKENS:,}")
        return self._writer(sampling)

    @Lazy
    def _writer(self) -> Callable[[Sampling], list[Any]]:
        task, network = (
            self._task_of("only a language model or a music model can sample", "lm", "music"),
            self.on_cpu().network,
        )
        precision: Any = "int8" if self.int8 else self.options.precision
        if task.name == "music":
            from rnnkit.networks.composing import Composer

            return Composer(task, network, precision)
        from rnnkit.networks.sampling import Writer

        return Writer(task, network, precision)

    def listen(self, **decoding: Any) -> Any:
        """A `Listener`, which transcribes a recording while it arrives. `decoding` is as in `predict`."""
        task, network = self._task_of("only a transcriber can listen", "transcribe"), self.on_cpu().network
        from rnnkit.networks.listening import Listener

        return Listener(task, network, self._decoding(decoding), "int8" if self.int8 else "float32")

    def decode(self, vectors: Any) -> list[Any]:
        """What an `embed` model reconstructs from each of these vectors."""
        task, network = self._task_of("only an embedding model can decode vectors", "embed"), self.network
        from rnnkit.networks.heads.reconstruction import decode

        return task.decoded(decode(network, task.check_vectors(vectors)))

    def nearest(self, queries: Any, corpus: Any, n: int = 5) -> Any:
        """For each query, the `n` inputs in `corpus` whose vectors are closest to its own."""
        task = self._task_of("only an embedding model can find neighbours", "embed")
        return task.nearest(self.predict(queries), self.predict(corpus), n)

    def _saved(self, int8: bool) -> Saved:
        weights = {name: value.cpu().numpy() for name, value in self.network.state_dict().items()}
        return Saved(self.task, self.options, self.history, weights, int8)

    def save(self, path: FilePath) -> None:
        """Write the model as one file. A file already there stays whole if this fails."""
        self._saved(self.int8).write(path)

    def quantize(self) -> Model:
        """A copy that saves and exports its matrices in 8 bits, and runs its recurrent layers in them."""
        return self._rebuilt(Saved.from_state(self._saved(int8=True).state()))

    def export(self, path: FilePath) -> None:
        """Write the network as one ONNX file, with all that `load` needs to use it without PyTorch."""
        saved = self._saved(self.int8)
        from rnnkit.export.networks import export_network
        from rnnkit.networks.devices import float32_by_default

        with float32_by_default():
            export_network(saved, self.on_cpu().network.eval(), path)


def train(
    task: str,
    data: Source,
    *,
    valid: Source | None = None,
    cell: str | CellFactory | None = None,
    start_from: FilePath | Model | None = None,
    transcriber: FilePath | Model | None = None,
    quiet: bool = False,
    **options: Any,
) -> Model:
    """Train a model for `task` on a file, a folder or examples in memory.

    Args:
        valid: Validation data; by default a seeded slice of `data`.
        cell: The name of a built-in cell, or a `Cell` class.
        start_from: A model to continue from, which is left unchanged. New words and labels are added.
        transcriber: For `answer`, a `transcribe` model that turns spoken passages into text.
        quiet: Print no progress on standard error.
        options: The fields of `rnnkit.options.Options`, which are the flags of `rnnkit train`.
    """
    _require_torch("training")
    from rnnkit.networks.devices import float32_by_default
    from rnnkit.training.progress import Progress
    from rnnkit.training.restore import cell_name
    from rnnkit.training.run import run

    kind = task_named(task)
    factory = cell if callable(cell) else None
    given = checked(options | {"cell": cell_name(cell) if callable(cell) else cell}, task)
    earlier = None if start_from is None else _model(start_from, "start_from", factory).on_cpu()._trained
    sources = data, valid
    if checked({"transcriber": transcriber}, task, DECODING_FIELDS):
        recogniser, reading = _opened(transcriber, "transcriber"), ReadOptions(**Options(**given).group("Reading"))
        data = _as_text(kind.read(data, reading), recogniser)
        valid = None if valid is None else _as_text(kind.read(valid, reading), recogniser)
    with float32_by_default():
        model = Model(run(kind, data, valid, given, factory, earlier, Progress(quiet)))
    model.history.sources = fingerprints(sources)
    return model


def load(path: FilePath, *, cell: CellFactory | None = None, device: str = "cpu") -> Model:
    """Open a saved or an exported model. A saved one that was trained with your own cell needs its class as `cell`."""
    if is_onnx(path):
        session = Session(path)
        model = Model(session, session.saved.int8)
    else:
        saved = Saved.read(path)
        _require_torch(f"{path}, unless it is exported,")
        from rnnkit.training.restore import opened

        model = Model(opened(saved, cell, path), saved.int8)
    return model if device == "cpu" else model.to(device)


def _require_torch(purpose: str) -> None:
    if find_spec("torch") is None:
        raise MissingExtraError(f"{purpose} needs PyTorch: in rnnkit's folder, run pip install .")


def _model(model: Any, option: str, cell: CellFactory | None = None) -> Model:
    if not isinstance(model, Model | str | PathLike):
        raise OptionError(f"{option} must be a Model or the path of one, not {model!r}")
    return model if isinstance(model, Model) else load(model, cell=cell)


def _opened(model: Any, option: str) -> Model:
    """The model that an option of decoding names."""
    opened = _model(model, flag(option))
    if opened.task.name != _HELPERS[option]:
        raise OptionError(f"{flag(option)} must be a model for {_HELPERS[option]}, not for {opened.task.name}")
    return opened


def _heard(questions: Sequence[Any], transcriber: Model) -> list[Any]:
    """The questions with their spoken passages as text."""
    from rnnkit.tasks.answer import transcribed

    return transcribed(questions, lambda recordings: [result.text for result in transcriber.predict(recordings)])


def _as_text(data: Dataset[Any], transcriber: Model) -> Any:
    """A set of questions for training, with transcripts in place of its recordings."""
    from rnnkit.tasks.answer import audible

    return replace(data, examples=_heard(audible(data, transcriber.task.features.splitter), transcriber), kind="text")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Tokens and results are many small objects without cycles. Searching them for cycles took a third of the time."""
    if enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
