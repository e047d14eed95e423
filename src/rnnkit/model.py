"""train, load and Model: the tasks from Python."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from typing import Any

import torch

from rnnkit.cells import CELLS
from rnnkit.data.examples import Dataset, FilePath, ReadOptions, Source
from rnnkit.errors import OptionError
from rnnkit.networks.build import CellFactory, build
from rnnkit.networks.network import Predictor
from rnnkit.networks.sampling import Writer
from rnnkit.options import DECODING_FIELDS, FIELDS, SAMPLING_FIELDS, Decoding, Sampling, checked, flag
from rnnkit.tasks.base import Scores
from rnnkit.tasks.lm import LanguageModel
from rnnkit.tasks.registry import task_named
from rnnkit.training.progress import Progress
from rnnkit.training.run import Trained, run
from rnnkit.training.saved import Saved, understood

_CHUNK_CHARACTERS = 1 << 20
_MEDIA_CHARACTERS = 1 << 11  # what any other input counts as
_DEFAULT_DECODING = Decoding()


class Model:
    """A trained network with its task, its options and the history of its training.

    `network` is a PyTorch module with `encoder`, `stack`, `deep` and `head`. Prediction uses a snapshot of the
    stack, taken at the first call.
    """

    def __init__(self, trained: Trained) -> None:
        self.task, self.network, self.options, self.history, self._cell = trained
        self.network.eval()

    def __repr__(self) -> str:
        return f"<rnnkit.Model: {self.task.name}, {self.options.design()}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_predictor", "_writer")}

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.network)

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
        helpers = {"lm": "lm", "transcriber": "transcribe"}
        return Decoding(
            **options | {name: _opened(options[name], name, helpers[name]) for name in helpers if name in options}
        )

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
        split = self.task.split(inputs)
        return self.task.results(split, self._predictor(self.task.batch(split), decoding))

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

    def sample(self, n: int | None = None, **options: Any) -> list[str]:
        """New text from a language model. `n` and `options` are the fields of `rnnkit.options.Sampling`."""
        return self._writer(Sampling(**checked(options | {"n": n}, self.task.name, SAMPLING_FIELDS)))

    @cached_property
    def _writer(self) -> Writer:
        if not isinstance(self.task, LanguageModel):
            raise OptionError(f"only a language model can sample, and this model is for {self.task.name}")
        return Writer(self.task, self.network, self.options.precision)

    def save(self, path: FilePath) -> None:
        """Write the model as one file. A file already there stays whole if this fails."""
        weights = {name: value.numpy() for name, value in self.network.state_dict().items()}
        Saved(self.task, self.options, self.history, weights).write(path)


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
    kind = task_named(task)
    factory = cell if callable(cell) else None
    given = checked(options | {"cell": _name_of(cell) if callable(cell) else cell}, task)
    earlier = None
    if start_from is not None:
        if not isinstance(start_from, Model | str | PathLike):
            raise OptionError(f"start_from must be a Model or the path of one, not {start_from!r}")
        model = start_from if isinstance(start_from, Model) else load(start_from, cell=factory)
        earlier = Trained(model.task, model.network, model.options, model.history, model._cell)
    return Model(run(kind, data, valid, given, factory, earlier, Progress(quiet)))


def load(path: FilePath, *, cell: CellFactory | None = None) -> Model:
    """Open a saved model. One that was trained with your own cell needs its class as `cell`."""
    task, options, history, weights = Saved.read(path)
    if cell is None and options.cell not in CELLS:
        raise OptionError(f"{path} uses its author's own {options.cell}: open it with rnnkit.load(path, cell=TheClass)")
    if cell is not None and _name_of(cell) != options.cell:
        raise OptionError(f"{path} was trained with {options.cell}, not with {_name_of(cell)}")
    cell = cell or CELLS[options.cell]
    with understood(path), torch.random.fork_rng(devices=[]):
        network = build(task, options, cell)
        network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return Model(Trained(task, network, options, history, cell))


def _opened(model: Any, option: str, task: str) -> Model:
    """The model that an option names."""
    if not isinstance(model, Model | str | PathLike):
        raise OptionError(f"{flag(option)} must be a Model or the path of one, not {model!r}")
    opened = model if isinstance(model, Model) else load(model)
    if opened.task.name != task:
        raise OptionError(f"{flag(option)} must be a model for {task}, not for {opened.task.name}")
    return opened


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Tokens and results are many small objects without cycles. Searching them for cycles took a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _name_of(cell: CellFactory) -> str:
    built_in = (name for name, factory in CELLS.items() if factory is cell)
    return next(built_in, f"cell {getattr(cell, '__name__', type(cell).__name__)}")
