"""A whole run: read the data, settle the options, fit the task, build the network and train it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, get_args

import torch

from rnnkit.data.examples import Dataset, ReadOptions, Source, show_all
from rnnkit.data.split import split as slice_off
from rnnkit.errors import DataError, OptionError
from rnnkit.networks.build import CellFactory, build, cell_named
from rnnkit.networks.network import Network, Predictor
from rnnkit.networks.parts import Loss
from rnnkit.options import Decoding, Options, Unit, flag
from rnnkit.tasks.base import Split, Task
from rnnkit.training.history import History
from rnnkit.training.loop import Trainer, Validation
from rnnkit.training.progress import Progress

_VALID_SHARE = 0.1
_MOST_VALID = 2000
_FEWEST_TO_SLICE = 50
_FEWEST_TO_TUNE = 30  # on fewer items, or on the training data, tuning makes a model overconfident
_EPOCHS_WITH_TIME = 3
_MOST_NAMED = 20


class Trained(NamedTuple):
    task: Task[Any, Any]
    network: Network
    options: Options
    history: History
    cell: CellFactory


def run(
    kind: type[Task[Any, Any]],
    data: Source,
    valid: Source | None,
    given: dict[str, Any],
    cell: CellFactory | None,
    earlier: Trained | None,
    progress: Progress,
) -> Trained:
    """`given` are the user's checked options, and `cell` the user's own cell class, if any."""
    started = monotonic()
    if earlier is not None:
        given = _inherited(kind, given, earlier)
        cell = earlier.cell
    if cell is None and "cell" in given:
        cell = cell_named(given["cell"])
    training, validation = _read(kind, data, valid, Options(**given), progress)

    inputs = list(map(kind.input_of, training.examples))
    if earlier is not None and (learned := earlier.task.features.splitter.kind) != training.kind:
        raise OptionError(f"the model to start from reads {learned}, but {training.name} has {training.kind}")
    splitter = earlier.task.features.splitter.extended(inputs) if earlier else kind.splitter(training, inputs, given)
    held_out = validation is not training.examples
    examples, split = _usable(kind, training.examples, partial(Split.of, splitter=splitter), training.name, progress)
    training = replace(training, examples=examples)
    if not split.size:
        raise DataError(f"{training.name}: every input is empty")
    options = _settled(kind, split, given)
    task = kind.fit(training, split, options, earlier.task if earlier else None)

    validation, validation_split = _usable(
        kind, validation if held_out else examples, task.split, "validation", progress
    )

    cell = cell or cell_named(options.cell)
    with _seeded(options):
        network = build(task, options, cell)
        if earlier is not None:
            network.inherit(earlier.network)
        weights = sum(parameter.numel() for parameter in network.parameters())
        progress.say(f"unit: {splitter.unit}; {split.size:,} steps; {options.design()}; {weights:,} weights")
        for name, value in task.describe().items():
            progress.say(f"{name}: {value}")
        if unseen := task.unseen(validation):
            progress.say(f"validation labels that training lacks, counted as errors: {show_all(unseen)}")
        tuning = held_out and len(validation) >= _FEWEST_TO_TUNE
        validate = _Validator(task, network, validation, validation_split, tuning)
        history = Trainer(network, task, task.batch(split, training.examples), options, progress, started).run(validate)
        validate(last=True)  # tunes the task for the weights that were kept
    best = history.best
    progress.say(f"kept epoch {best.number}, with {history.metric} {best.score:.4f}; {history.stopped}")
    vectors = options.vectors and _file_name(options.vectors)
    return Trained(task, network, replace(options, vectors=vectors), history, cell)


def _read(
    kind: type[Task[Any, Any]], data: Source, valid: Source | None, options: Options, progress: Progress
) -> tuple[Dataset[Any], Sequence[Any]]:
    """The training set and the validation examples."""
    reading = ReadOptions(**options.group("Reading"))
    training = kind.reader(options)(data, reading)
    for line in training.summary():
        progress.say(line)
    count = len(training.examples)
    if valid is not None:
        validation = kind.reader(options)(valid, reading)
        for line in validation.summary():
            progress.say(line)
        return training, validation.examples
    if count >= _FEWEST_TO_SLICE:
        share = min(_VALID_SHARE, _MOST_VALID / count)
        kept, held_out = slice_off(training.examples, share, options.seed, kind.stratum)
        kept, held_out = _with_every_class(kind, kept, held_out)
        if held_out:
            progress.say(f"validating on {len(held_out):,} of these, held out from training")
            return replace(training, examples=kept), held_out
    progress.say("too few examples to hold any out: the scores below are on the training data")
    return training, training.examples


def _usable(
    kind: type[Task[Any, Any]], examples: Sequence[Any], cut: Callable[..., Split], name: str, progress: Progress
) -> tuple[list[Any], Split]:
    """The examples that can be learned from, and their steps. The others are named and counted."""
    skipped: dict[int, str] = {}
    split = cut(list(map(kind.input_of, examples)), broken=skipped)
    for number, (example, steps) in enumerate(zip(examples, split.steps, strict=True)):
        if number not in skipped and (reason := kind.unfit(example, steps)):
            skipped[number] = reason
    if not skipped:
        return list(examples), split
    reasons = "".join(f"\n  {reason}" for reason in list(skipped.values())[:_MOST_NAMED])
    if len(skipped) == len(examples):
        raise DataError(f"{name}: no example can be used:{reasons}")
    for line in f"{name}: skipped {len(skipped):,} of {len(examples):,}:{reasons}".split("\n"):
        progress.say(line)
    kept = [number for number in range(len(examples)) if number not in skipped]
    inputs, steps = ([values[number] for number in kept] for values in (split.inputs, split.steps))
    return [examples[number] for number in kept], Split(inputs, steps, split.splitter)


def _with_every_class(kind: type[Task[Any, Any]], kept: list[Any], held_out: list[Any]) -> tuple[list[Any], list[Any]]:
    """Gives back to training the first held-out example of each class that it would otherwise never see."""
    known = set().union(*kind.classes(kept))
    returned: list[Any] = []
    rest: list[Any] = []
    for example, classes in zip(held_out, kind.classes(held_out), strict=True):
        (rest if classes <= known else returned).append(example)
        known |= classes
    return kept + returned, rest


def _settled(kind: type[Task[Any, Any]], split: Split, given: dict[str, Any]) -> Options:
    """The user's options over the task's defaults. A time budget allows more epochs than usual."""
    chosen: dict[str, Any] = {"unit": split.splitter.unit if split.splitter.unit in get_args(Unit) else None}
    chosen |= kind.defaults(split, given)
    if "patience" not in chosen:
        chosen["epochs"] *= _EPOCHS_WITH_TIME if "minutes" in given else 1
        chosen["patience"] = max(given.get("epochs", chosen["epochs"]) // 2, 3)
    return Options(**chosen | given)


def _inherited(kind: type[Task[Any, Any]], given: dict[str, Any], earlier: Trained) -> dict[str, Any]:
    """The given options, with the design of the model to start from."""
    if not isinstance(earlier.task, kind):
        raise OptionError(f"the model to start from is for {earlier.task.name}, not for {kind.name}")
    design = earlier.options.group("Network")
    del design["vocabulary"]
    for name, value in design.items():
        if (_file_name(given[name]) if name == "vectors" and name in given else given.get(name, value)) != value:
            has = "none" if value is None else value
            raise OptionError(f"{flag(name)} is {given[name]}, but the model to start from has {has}")
    return given | design


def _file_name(source: str) -> str:
    """A model records which vectors it has, but not where on this machine they lay."""
    return Path(source).name if Path(source).exists() else source


@contextmanager
def _seeded(options: Options) -> Iterator[None]:
    """Use the run's seed and threads, and give the caller's back afterwards."""
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(options.seed)
        torch.set_num_threads(options.threads or threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


class _Validator:
    def __init__(
        self, task: Task[Any, Any], network: Network, examples: Sequence[Any], split: Split, tuning: bool
    ) -> None:
        self._task = task
        self._tuning = tuning
        self._network = network
        self._examples = examples
        self._split = split
        self._batch = task.batch(self._split, examples)
        task.hold_out(self._split)

    def __call__(self, last: bool = False) -> Validation:
        losses: list[Loss] = []
        outputs = Predictor(self._network)(self._batch, Decoding(beam=1, **self._task.scoring), losses)
        loss = sum(part.total.item() for part in losses) / max(sum(part.terms for part in losses), 1)
        if not math.isfinite(loss):
            return Validation(loss, math.nan)
        if self._tuning and (last or self._task.tunes_each_epoch):
            self._task.tune(self._examples, self._split, outputs)
        scores = self._task.scores(self._examples, self._task.results(self._split, outputs), interval=False)
        return Validation(loss, scores[self._task.headline])
