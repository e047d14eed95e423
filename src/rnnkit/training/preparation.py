"""From the user's data to what the loop needs: settled options, a fitted task, batches and validation examples."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

from rnnkit.batch import Batch
from rnnkit.errors import DataError, OptionError
from rnnkit.inputs.base import Tokenized
from rnnkit.io.examples import Dataset, ReadOptions, Source
from rnnkit.io.split import split as slice_off
from rnnkit.options import Options, Unit
from rnnkit.storage.schema import from_state, to_state
from rnnkit.tasks import TASKS
from rnnkit.tasks.base import AnyTask
from rnnkit.training.progress import Progress

_VALID_SHARE = 0.1
_MOST_VALID = 2000
_FEWEST_TO_HOLD_OUT = 50
_FEWEST_TO_TUNE = 30  # on fewer items, or on the training data, tuning makes a model overconfident
_TIMED_EPOCHS_FACTOR = 3
_MOST_NAMED = 20
_MIN_DISTRIBUTED_UPDATES = 200
_FULL_COLLECTION_INTERVAL = 1000  # younger collections of cycles to a full one


class Prepared(NamedTuple):
    task: AnyTask
    options: Options
    batch: Batch
    size: int
    """The number of time steps in `batch`."""
    validation: list[Any]
    validation_inputs: Tokenized
    tuning: bool
    """Whether there are enough held-out examples to tune the task on."""
    contents: dict[str, Any]
    """The data as it was read, for telling one run from another."""


@contextmanager
def _few_full_collections() -> Iterator[None]:
    """A full collection searches all the examples so far. Young cycles, such as a decoder's, are still freed."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _FULL_COLLECTION_INTERVAL))
    try:
        yield
    finally:
        if old < _FULL_COLLECTION_INTERVAL:  # else another thread's run may have raised it, and will put it back
            gc.set_threshold(young, middle, old)


@_few_full_collections()
def prepare(
    task_class: type[AnyTask],
    data: Source,
    valid: Source | None,
    overrides: dict[str, Any],
    initial: AnyTask | None,
    process_count: int,
    progress: Progress,
) -> Prepared:
    requested = task_class.options_class(**overrides)
    large = task_class.out_of_core(data, requested, valid is None, progress.say)
    read, reading = task_class.reader(requested), ReadOptions(**requested.group("Reading"))
    training = _summarised(large.sample if large else read(data, reading), progress)
    validation = [] if valid is None else _summarised(read(valid, reading), progress).examples
    contents = {"training data": large.checksum if large else training.examples, "validation data": validation}
    if valid is None:
        training, validation = (training, large.held_out) if large else _hold_out(task_class, training, requested.seed)
        held_out = f"validating on {len(validation):,} of these, held out from training"
        progress.say(
            held_out if validation else "too few examples to hold any out: the scores below are on the training data"
        )

    inputs = list(map(task_class.input_of, training.examples))
    if initial is not None and (learned := initial.features.preprocessor.kind) != training.kind:
        raise OptionError(f"the model to start from reads {learned}, but {training.name} has {training.kind}")
    preprocessor = (
        initial.features.preprocessor.extended(inputs)
        if initial
        else task_class.fit_preprocessor(training, inputs, overrides)
    )
    examples, tokenized = _usable(
        task_class, training.examples, partial(Tokenized.of, preprocessor=preprocessor), training.name, progress
    )
    if not (size := round(tokenized.size * (large.scale if large else 1))):
        raise DataError(f"{training.name}: every input is empty")
    defaults = (large or task_class).defaults(tokenized, overrides)
    options = task_class.options_class(**_with_defaults(defaults, tokenized, overrides))
    options = _with_batch_per_process(options, size, 1 if "batch_tokens" in overrides else process_count)
    task = task_class.fit(replace(training, examples=examples), tokenized, options, initial)
    if task.name not in TASKS:  # a user's task whose fields cannot be saved fails now, and not after training
        from_state(to_state(task), task_class)

    checked, checked_inputs = _usable(task_class, validation or examples, task.split, "validation", progress)
    task.hold_out(checked_inputs)
    batch = large.batch(task, initial) if large else task.batch(tokenized, examples)
    tuning = bool(validation) and len(checked) >= _FEWEST_TO_TUNE
    return Prepared(task, options, batch, size, checked, checked_inputs, tuning, contents)


def _summarised(dataset: Dataset[Any], progress: Progress) -> Dataset[Any]:
    for line in dataset.summary():
        progress.say(line)
    return dataset


def _hold_out(task_class: type[AnyTask], training: Dataset[Any], seed: int) -> tuple[Dataset[Any], list[Any]]:
    """Split a dataset into training data and validation examples. A small dataset gives no validation examples."""
    if (count := len(training.examples)) >= _FEWEST_TO_HOLD_OUT:
        share = min(_VALID_SHARE, _MOST_VALID / count)
        kept, held_out = _with_every_class(task_class, *slice_off(training.examples, share, seed, task_class.stratum))
        if held_out:
            return replace(training, examples=kept), held_out
    return training, []


def _usable(
    task_class: type[AnyTask], examples: Sequence[Any], cut: Callable[..., Tokenized], name: str, progress: Progress
) -> tuple[list[Any], Tokenized]:
    """The examples that can be learned from, and their tokenized inputs. The others are reported."""
    skipped: dict[int, str] = {}
    tokenized = cut(list(map(task_class.input_of, examples)), broken=skipped)
    for number, (example, steps) in enumerate(zip(examples, tokenized.sequences, strict=True)):
        if number not in skipped and (reason := task_class.skip_reason(example, steps)):
            skipped[number] = reason
    if not skipped:
        return list(examples), tokenized
    reasons = "".join(f"\n  {reason}" for reason in list(skipped.values())[:_MOST_NAMED])
    if len(skipped) == len(examples):
        raise DataError(f"{name}: no example can be used:{reasons}")
    for line in f"{name}: skipped {len(skipped):,} of {len(examples):,}:{reasons}".split("\n"):
        progress.say(line)
    kept = [number for number in range(len(examples)) if number not in skipped]
    return [examples[number] for number in kept], tokenized.select(kept)


def _with_every_class(task_class: type[AnyTask], kept: list[Any], held_out: list[Any]) -> tuple[list[Any], list[Any]]:
    """Gives back to training the first held-out example of each class that it would otherwise never see."""
    known = set().union(*map(task_class.classes, kept))
    returned: list[Any] = []
    rest: list[Any] = []
    for example, classes in zip(held_out, map(task_class.classes, held_out), strict=True):
        (rest if classes <= known else returned).append(example)
        known |= classes
    return kept + returned, rest


def _with_defaults(defaults: dict[str, Any], tokenized: Tokenized, overrides: dict[str, Any]) -> dict[str, Any]:
    """The user's options over the task's defaults. A time budget allows more epochs than usual."""
    chosen: dict[str, Any] = {
        "unit": tokenized.preprocessor.unit if tokenized.preprocessor.unit in get_args(Unit) else None
    }
    chosen |= defaults
    if "patience" not in chosen:
        chosen["epochs"] *= _TIMED_EPOCHS_FACTOR if "minutes" in overrides else 1
        chosen["patience"] = max(overrides.get("epochs", chosen["epochs"]) // 2, 3)
    return chosen | overrides


def _with_batch_per_process(options: Options, size: int, process_count: int) -> Options:
    """Each process takes a batch of its own, so a run has fewer updates. A short run gets smaller batches."""
    updates = options.epochs * size / options.batch_tokens
    growth = min(max(updates / _MIN_DISTRIBUTED_UPDATES, 1), process_count)
    return replace(options, batch_tokens=max(round(options.batch_tokens * growth / process_count), 1))
