"""Prepares the user's data for training: reads it, holds out validation examples, chooses options and fits the task."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np

from rnnkit.batch import Batch
from rnnkit.errors import DataError, OptionError
from rnnkit.inputs.base import Tokenized
from rnnkit.io.examples import Dataset, Fields, ReadOptions, Source
from rnnkit.io.split import held_out
from rnnkit.options import Options, Unit
from rnnkit.storage.schema import from_state, to_state
from rnnkit.tasks import TASKS
from rnnkit.tasks.base import AnyTask
from rnnkit.training.progress import Progress

_VALID_FRACTION = 0.1
_MAX_VALID_EXAMPLES = 2000
_MIN_TO_HOLD_OUT = 50
_OPTIONAL_IN_VALIDATION = frozenset({"group_column", "ignore_column", "sheet"})
_LAYER_OPTIONS = frozenset({"cell", "hidden", "layers", "bidirectional"})
_TIMED_EPOCHS_FACTOR = 3
_MAX_EXTENSION = 4  # without a time budget, a run that is still learning grows to this many times its planned length
_UNLIMITED_EPOCHS = 10**9
_MAX_SKIP_REASONS = 20
_MIN_DISTRIBUTED_UPDATES = 200
_FULL_COLLECTION_INTERVAL = 1000  # collections of younger generations per full garbage collection


class Prepared(NamedTuple):
    """Everything that training needs: the fitted task, final options, training set (`batch`) and validation data."""

    task: AnyTask
    options: Options
    chosen: list[str]
    """The names of the options that were chosen from the data."""
    max_epochs: int
    """How long a run that is still learning may become. `options.epochs` is the length that is planned at first."""
    batch: Batch
    size: int
    """The number of tokens or frames in the training set."""
    validation: list[Any]
    validation_inputs: Tokenized
    held_out: bool
    """Whether `validation` is apart from the training data. If not, it is the training data."""
    tuning: bool
    """Whether there are enough validation examples to tune settings such as thresholds and ensemble weights."""
    may_drop_layers: bool
    """Whether the recurrent layers go if they add nothing. They stay if the user has asked for a kind or size."""
    refit_examples: tuple[list[Any], Tokenized] | None
    """The training examples and their inputs, if the run is to end by training on the validation examples with them."""
    hint: str | None
    contents: dict[str, Any]
    """The training and validation data by name, whose checksums tell whether a checkpoint is from this run."""


@contextmanager
def _few_full_collections() -> Iterator[None]:
    """Make full garbage collections rare, since each scans every example. Young cycles are still freed."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _FULL_COLLECTION_INTERVAL))
    try:
        yield
    finally:
        if old < _FULL_COLLECTION_INTERVAL:  # else another thread's run may have raised it, and will restore it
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
    """Read and tokenize the data, and fit the task. `initial` is the task of the model to start from, if any."""
    requested = task_class.options_class(**overrides)
    large = task_class.out_of_core(data, requested, valid is None, progress.say)
    read, reading = task_class.reader(requested), ReadOptions(**requested.group("Reading"))
    if initial is not None:
        reading = replace(reading, **{name: value for name, value in initial.reading().items() if name != "kind"})
    training = _summarised(large.sample if large else read(data, reading), progress)
    reading = replace(reading, labels=[*training.labels, *reading.labels], remembered=_OPTIONAL_IN_VALIDATION)
    given = None if valid is None else _summarised(read(valid, replace(reading, **training.reading)), progress)
    validation = given.examples if given else []
    contents = {"training data": large.checksum if large else training.examples, "validation data": validation}
    if own := task_class.own_split(training, given, requested, initial):
        training, validation = own
        progress.say(f"validating on {len(validation):,} backtest(s)")
    elif valid is None:
        if large:
            validation = large.held_out
        else:
            training, validation = _hold_out(task_class, training, requested.seed, progress)
        if validation:
            progress.say(f"validating on {len(validation):,} of these, held out from training")
        else:
            progress.say("too few different examples to hold any out: the scores below are on the training data")

    inputs = list(map(task_class.input_of, training.examples))
    if initial is not None and isinstance(inputs[0], Fields) and reading.numbers is None:
        raise OptionError("the model to start from reads one text, and cannot learn further columns")
    if initial is None:
        preprocessor = task_class.fit_preprocessor(training, inputs, overrides)
    elif (kind := initial.features.preprocessor.kind) == training.kind:
        preprocessor = initial.features.preprocessor.extended(inputs)
    else:
        raise OptionError(f"the model to start from reads {kind}, but {training.name} has {training.kind}")
    tokenize = partial(Tokenized.of, preprocessor=preprocessor)
    examples, tokenized = _usable(task_class, training.examples, tokenize, training.name, progress)
    if not (size := round(tokenized.size * (large.scale if large else 1))):
        raise DataError(f"{training.name}: every input is empty")
    defaults = (large or task_class).defaults(tokenized, overrides)
    if not own and ("epochs" in overrides or len(validation) >= _MAX_VALID_EXAMPLES):  # it would gain little
        defaults = defaults | {"refit": False}
    options = task_class.options_class(**_with_defaults(defaults, tokenized, overrides))
    options = _with_batch_per_process(options, size, 1 if "batch_tokens" in overrides else process_count)
    task = task_class.fit(replace(training, examples=examples), tokenized, options, initial)
    if task.name not in TASKS:  # a user's task whose fields cannot be saved fails now, and not after training
        try:
            from_state(to_state(task), task_class)
        except (TypeError, ValueError) as error:
            raise OptionError(f"{task_class.__name__} has a field that cannot be saved: {error}") from error

    usable, usable_inputs = _usable(task_class, validation or examples, task.split, "validation", progress)
    task.hold_out(usable_inputs)
    batch = large.batch(task, initial) if large else task.training_batch(tokenized, examples, options)
    tuning = bool(validation) and len(usable) >= task.min_to_tune
    may_drop = tuning and options.layers > 0 and not overrides.keys() & _LAYER_OPTIONS
    kept = (examples, tokenized) if options.refit and valid is None and validation and not large else None
    max_epochs = _UNLIMITED_EPOCHS if options.minutes else _MAX_EXTENSION * options.epochs
    max_epochs = max_epochs if validation and "epochs" not in overrides else options.epochs
    hint = task.hint(tokenized) if initial is None else None
    return Prepared(
        task, options, [*defaults], max_epochs, batch, size, usable, usable_inputs, bool(validation), tuning, may_drop,
        kept, hint, contents,
    )  # fmt: skip


def with_held_out(prepared: Prepared, epochs: int) -> Prepared:
    """Prepare a run of a few more epochs, at half the learning rate, on the training and validation examples."""
    assert prepared.refit_examples is not None
    (examples, tokenized), held = prepared.refit_examples, prepared.validation_inputs
    options = prepared.options
    if whole := prepared.task.uncut(examples):
        both = held = prepared.task.split(list(map(prepared.task.input_of, whole)))
    else:
        both = Tokenized([*tokenized.inputs, *held.inputs], [*tokenized.sequences, *held.sequences], held.preprocessor)
    task = prepared.task.extended(held, options)
    return prepared._replace(
        task=task,
        options=replace(options, epochs=epochs, learning_rate=options.learning_rate / 2, keep="last"),
        max_epochs=epochs,
        batch=task.training_batch(both, whole or [*examples, *prepared.validation], options),
        validation=prepared.validation[:1],  # only to notice a loss that is not finite
        validation_inputs=prepared.validation_inputs.select([0]),
        held_out=False,
        tuning=False,
        may_drop_layers=False,
        refit_examples=None,
    )


def _summarised(dataset: Dataset[Any], progress: Progress) -> Dataset[Any]:
    for line in dataset.summary():
        progress.say(line)
    return dataset


def _hold_out(
    task_class: type[AnyTask], training: Dataset[Any], seed: int, progress: Progress
) -> tuple[Dataset[Any], list[Any]]:
    """Split a dataset into training data and validation examples. A small dataset gives no validation examples.

    The two sides share no input and no group. The pieces of one long series are split by time.
    """
    examples, size = training.examples, len(training.examples)
    inputs = list(map(task_class.identity, examples))
    if len(set(inputs)) < _MIN_TO_HOLD_OUT:
        return training, []
    order = np.random.default_rng(seed).permutation(size).tolist()
    count = min(round(_VALID_FRACTION * size), _MAX_VALID_EXAMPLES)
    choose = partial(
        held_out,
        count=count,
        order=[0, *range(size - 1, 0, -1)] if training.in_time_order else order,
        classes=lambda index: task_class.classes(examples[index]),
    )
    held: set[int] = set()
    if groups := training.groups:
        held = choose(
            [(group,) if group else key for group, key in zip(groups, inputs, strict=True)], strata=[None] * size
        )
        whole = f"{len({groups[index] for index in held}):,} of {len(set(groups)):,} groups are held out whole"
        progress.say(whole if held else "no group can be held out whole, so the scores do not show how new groups fare")
    held = held or choose(inputs, strata=list(map(task_class.stratum, examples)))
    kept = [index for index in order if index not in held]
    repeated = {inputs[index] for index in held}.intersection(inputs[index] for index in kept) if groups else set()
    validation = [examples[index] for index in order if index in held and inputs[index] not in repeated]
    if len(validation) < len(held):
        progress.say(f"left out {len(held) - len(validation):,} example(s) of those groups, whose inputs training has")
    return (
        (replace(training, examples=[examples[index] for index in kept]), validation) if validation else (training, [])
    )


def _usable(
    task_class: type[AnyTask], examples: list[Any], tokenize: Callable[..., Tokenized], name: str, progress: Progress
) -> tuple[list[Any], Tokenized]:
    """Tokenize the examples, and drop and report those that cannot be used. Returns the rest and their inputs."""
    skipped: dict[int, str] = {}
    tokenized = tokenize(list(map(task_class.input_of, examples)), broken=skipped)
    for number, (example, sequence) in enumerate(zip(examples, tokenized.sequences, strict=True)):
        if number not in skipped and (reason := task_class.skip_reason(example, sequence)):
            skipped[number] = reason
    if not skipped:
        return list(examples), tokenized
    reasons = "".join(f"\n  {reason}" for reason in list(skipped.values())[:_MAX_SKIP_REASONS])
    if len(skipped) == len(examples):
        raise DataError(f"{name}: no example can be used:{reasons}")
    for line in f"{name}: skipped {len(skipped):,} of {len(examples):,}:{reasons}".split("\n"):
        progress.say(line)
    kept = [number for number in range(len(examples)) if number not in skipped]
    return [examples[number] for number in kept], tokenized.select(kept)


def _with_defaults(defaults: dict[str, Any], tokenized: Tokenized, overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge the user's options over the task's defaults. A time budget raises the default number of epochs."""
    unit = tokenized.preprocessor.unit
    chosen: dict[str, Any] = {"unit": unit if unit in get_args(Unit) else None} | defaults
    if "patience" not in chosen:
        chosen["epochs"] *= _TIMED_EPOCHS_FACTOR if "minutes" in overrides else 1
        chosen["patience"] = max(overrides.get("epochs", chosen["epochs"]) // 2, 3)
    return chosen | overrides


def _with_batch_per_process(options: Options, size: int, process_count: int) -> Options:
    """Set the batch size per process. It shrinks if the combined batches would leave the run too few updates."""
    updates = options.epochs * size / options.batch_tokens
    growth = min(max(updates / _MIN_DISTRIBUTED_UPDATES, 1), process_count)
    return replace(options, batch_tokens=max(round(options.batch_tokens * growth / process_count), 1))
