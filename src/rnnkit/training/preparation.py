"""From the user's data to what the loop needs: settled options, a fitted task, batches and validation examples."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

from rnnkit.data.examples import Dataset, ReadOptions, Source
from rnnkit.data.split import split as slice_off
from rnnkit.errors import DataError, OptionError
from rnnkit.features.batch import Batch
from rnnkit.features.corpus import Corpus
from rnnkit.options import Options, Unit
from rnnkit.tasks.base import Split, Task
from rnnkit.tasks.lm import LanguageModel
from rnnkit.tasks.lm_defaults import language_defaults
from rnnkit.training.large_text import LargeText
from rnnkit.training.progress import Progress

_VALID_SHARE = 0.1
_MOST_VALID = 2000
_FEWEST_TO_SLICE = 50
_FEWEST_TO_TUNE = 30  # on fewer items, or on the training data, tuning makes a model overconfident
_EPOCHS_WITH_TIME = 3
_MOST_NAMED = 20
_FEWEST_SHARED_STEPS = 200
_SELDOM = 1000  # younger collections of cycles to a full one


class Prepared(NamedTuple):
    task: Task[Any, Any]
    options: Options
    batch: Batch
    size: int
    """The steps in `batch`."""
    validation: list[Any]
    validation_split: Split
    tuning: bool
    contents: dict[str, Any]
    """The data as it was read, for telling one run from another."""


@contextmanager
def _few_full_collections() -> Iterator[None]:
    """A full collection searches all the examples so far. Young cycles, such as a decoder's, are still freed."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _SELDOM))
    try:
        yield
    finally:
        if old < _SELDOM:  # else another thread's run may have raised it, and will put it back
            gc.set_threshold(young, middle, old)


@_few_full_collections()
def prepare(
    kind: type[Task[Any, Any]],
    data: Source,
    valid: Source | None,
    given: dict[str, Any],
    earlier: Task[Any, Any] | None,
    processes: int,
    progress: Progress,
) -> Prepared:
    asked = Options(**given)
    corpus = Corpus.at(data, asked.encoding, asked.stream) if kind is LanguageModel else None
    large = None if corpus is None else LargeText(corpus, valid is None, progress)
    read, reading = kind.reader(asked), ReadOptions(**asked.group("Reading"))
    training = _summarised(large.sample if large else read(data, reading), progress)
    validation = [] if valid is None else _summarised(read(valid, reading), progress).examples
    contents = {"training data": large.survey.checksum if large else training.examples, "validation data": validation}
    if valid is None:
        training, validation = (training, large.held_out) if large else _sliced(kind, training, asked.seed)
        held_out = f"validating on {len(validation):,} of these, held out from training"
        progress.say(
            held_out if validation else "too few examples to hold any out: the scores below are on the training data"
        )

    inputs = list(map(kind.input_of, training.examples))
    if earlier is not None and (learned := earlier.features.splitter.kind) != training.kind:
        raise OptionError(f"the model to start from reads {learned}, but {training.name} has {training.kind}")
    splitter = earlier.features.splitter.extended(inputs) if earlier else kind.splitter(training, inputs, given)
    examples, split = _usable(kind, training.examples, partial(Split.of, splitter=splitter), training.name, progress)
    if not (size := round(split.size * (large.scale if large else 1))):
        raise DataError(f"{training.name}: every input is empty")
    defaults = language_defaults(split, given, size) if large else kind.defaults(split, given)
    options = _shared(_settled(defaults, split, given), size, 1 if "batch_tokens" in given else processes)
    task = kind.fit(replace(training, examples=examples), split, options, earlier)

    checked, checked_split = _usable(kind, validation or examples, task.split, "validation", progress)
    task.hold_out(checked_split)
    batch = large.batch(task, earlier) if large else task.batch(split, examples)
    tuning = bool(validation) and len(checked) >= _FEWEST_TO_TUNE
    return Prepared(task, options, batch, size, checked, checked_split, tuning, contents)


def _summarised(dataset: Dataset[Any], progress: Progress) -> Dataset[Any]:
    for line in dataset.summary():
        progress.say(line)
    return dataset


def _sliced(kind: type[Task[Any, Any]], training: Dataset[Any], seed: int) -> tuple[Dataset[Any], list[Any]]:
    """The set less some examples to validate on, and those. A small set gives none."""
    if (count := len(training.examples)) >= _FEWEST_TO_SLICE:
        share = min(_VALID_SHARE, _MOST_VALID / count)
        kept, held_out = _with_every_class(kind, *slice_off(training.examples, share, seed, kind.stratum))
        if held_out:
            return replace(training, examples=kept), held_out
    return training, []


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


def _settled(defaults: dict[str, Any], split: Split, given: dict[str, Any]) -> Options:
    """The user's options over the task's defaults. A time budget allows more epochs than usual."""
    chosen: dict[str, Any] = {"unit": split.splitter.unit if split.splitter.unit in get_args(Unit) else None}
    chosen |= defaults
    if "patience" not in chosen:
        chosen["epochs"] *= _EPOCHS_WITH_TIME if "minutes" in given else 1
        chosen["patience"] = max(given.get("epochs", chosen["epochs"]) // 2, 3)
    return Options(**chosen | given)


def _shared(options: Options, size: int, processes: int) -> Options:
    """Each process takes a batch of its own, so a run has fewer updates. One with few gets smaller batches."""
    steps = options.epochs * size / options.batch_tokens
    growth = min(max(steps / _FEWEST_SHARED_STEPS, 1), processes)
    return replace(options, batch_tokens=max(round(options.batch_tokens * growth / processes), 1))
