"""Runs one training job: prepares the data, builds the network and trains it, from the start or from a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from time import monotonic
from typing import Any, NamedTuple

import torch

from rnnkit.backends.build import build, cell_named
from rnnkit.cells import CellFactory
from rnnkit.errors import OptionError
from rnnkit.io.examples import Source, show_all
from rnnkit.network.devices import generators
from rnnkit.network.network import Network
from rnnkit.options import Options, flag
from rnnkit.storage.history import INTERRUPTED, History
from rnnkit.storage.modelfile import as_model_file_error
from rnnkit.storage.outputs import FileKind, check_output
from rnnkit.storage.schema import State
from rnnkit.tasks.base import AnyTask
from rnnkit.training.checkpoint import Checkpoint, check_same, description, read_checkpoint, set_aside
from rnnkit.training.distributed import ProcessGroup, restarts
from rnnkit.training.preparation import Prepared, prepare
from rnnkit.training.progress import Progress
from rnnkit.training.stages import Stages
from rnnkit.training.verdict import beats_guessing

_NEARLY_PERFECT = 0.98


class Trained(NamedTuple):
    """A trained model in memory, as training returns it and fine-tuning starts from it."""

    task: AnyTask
    network: Network
    options: Options
    history: History
    cell: CellFactory


def run(
    task_class: type[AnyTask],
    data: Source,
    valid: Source | None,
    overrides: dict[str, Any],
    cell: CellFactory | None,
    initial: Trained | None,
    progress: Progress,
) -> Trained:
    """Train a model. Its network is returned on the CPU, wherever it was trained.

    Args:
        overrides: The options that the user set, already checked.
        cell: The user's own cell class, if any.
        initial: The model to start from, if any.
    """
    started = monotonic()
    if initial is not None:
        overrides = _inherited(task_class, overrides, initial)
        cell = initial.cell
    if cell is None and "cell" in overrides:
        cell = cell_named(overrides["cell"])
    requested = task_class.options_class(**overrides)
    processes = ProcessGroup.join(requested.device)
    progress = progress if processes.leads else Progress(quiet=True)
    saved = processes.from_leader(lambda: _to_resume(requested, progress))

    prepared = prepare(task_class, data, valid, overrides, initial.task if initial else None, processes.size, progress)
    task, options = prepared.task, prepared.options
    checkpoint = _checkpoint(prepared, initial, saved, processes, progress)
    del saved

    cell = cell or cell_named(options.cell)
    with _seeded(options, processes.device):
        network = build(task, options, cell)
        if initial is not None:
            network.inherit(initial.network)
        _announce(prepared, network, processes, progress)
        stages = Stages(cell, processes, progress, started, from_scratch=initial is None)
        prepared, network, history = stages.run(prepared, network, checkpoint)
    task, options, best = prepared.task, prepared.options, history.best
    if prepared.hint and (task.lower_is_better or best.score < _NEARLY_PERFECT):
        progress.say(prepared.hint)
    for score in task.baseline(prepared.validation).values():
        progress.say(f"always giving the best single answer would have {history.metric} {score:.4f}")
        better = beats_guessing(best.score, score, task.lower_is_better, len(prepared.validation))
        if not (better or history.advice or history.stopped == INTERRUPTED):
            history.advice = (
                f"as far as {len(prepared.validation):,} validation examples can tell, the model is no better than "
                "always giving that answer. Check that the summary above shows the right inputs and labels; if it "
                "does, the model needs more examples"
            )
    return Trained(task, network, options.for_saving(), history, cell)


def _announce(prepared: Prepared, network: Network, processes: ProcessGroup, progress: Progress) -> None:
    task, architecture = prepared.task, prepared.options.architecture()
    unit, weights = task.features.preprocessor.unit, sum(parameter.numel() for parameter in network.parameters())
    progress.say(f"unit: {unit}; {prepared.size:,} tokens or frames; {architecture}; {weights:,} weights")
    progress.say(f"settings: {prepared.options.summary(prepared.chosen)}")
    for name, value in (task.features.describe() | task.describe()).items():
        progress.say(f"{name}: {value}")
    if unseen := task.unseen(prepared.validation):
        progress.say(f"validation labels that training lacks, counted as errors: {show_all(unseen)}")
    if processes.size > 1:
        progress.say(f"{processes.size} processes, each with batches of {prepared.options.batch_tokens:,} tokens")


def _to_resume(options: Options, progress: Progress) -> State | None:
    """Check the checkpoint's path, and return its contents if the run is to resume from it."""
    path, resume = options.checkpoint, options.resume or restarts() > 0
    if path is None:
        if options.resume:
            raise OptionError("resume needs checkpoint=, the path of the file to continue from")
        return None
    check_output(path, FileKind.CHECKPOINT)
    saved = read_checkpoint(path) if resume else None
    if resume and not saved:
        progress.say(f"there is no checkpoint {path} yet: starting from the beginning")
    return saved


def _checkpoint(
    prepared: Prepared, initial: Trained | None, saved: State | None, processes: ProcessGroup, progress: Progress
) -> Checkpoint | None:
    """Check that all processes and the saved state belong to the same run, and return its checkpoint, if any."""
    path = prepared.options.checkpoint
    if path is None and processes.size == 1:
        return None
    contents = prepared.contents | {each.metadata["file"]: file for each, file in prepared.options.files().items()}
    if initial is not None:
        contents["weights to start from"] = [each.cpu().numpy() for each in initial.network.state_dict().values()]
    options = asdict(prepared.options.for_saving())
    del options["threads"], options["device"]
    ours = description(prepared.task.name, contents, options, processes.size)
    first, *others = processes.gathered(ours)
    for rank, theirs in enumerate(others, 1):
        check_same(theirs, first, f"process {rank} differs from process 0", "Give all the same data and options")
    if path is None:
        return None
    if saved:
        with as_model_file_error(path, "checkpoint", passing=OptionError):
            problem = f"{path} is the checkpoint of another run"
            check_same(saved["run"], ours, problem, "Leave out --resume to start again")
    else:
        processes.from_leader(lambda: set_aside(path, progress))
    return Checkpoint(path, ours, saved["checkpoint"] if saved else None, progress)


def _inherited(task_class: type[AnyTask], overrides: dict[str, Any], initial: Trained) -> dict[str, Any]:
    """Merge the architecture of the model to start from into the user's options, and refuse conflicts."""
    if not isinstance(initial.task, task_class):
        raise OptionError(f"the model to start from is for {initial.task.name}, not for {task_class.name}")
    architecture = initial.options.group("Network")
    del architecture["vocabulary"]
    requested = task_class.options_class(**overrides).for_saving()
    for name, value in architecture.items():
        if name in overrides and getattr(requested, name) != value:
            has = "none" if value is None else value
            raise OptionError(f"{flag(name)} is {overrides[name]}, but the model to start from has {has}")
    if initial.options.feature_column or isinstance(initial.options.text_column, list):  # its inputs have these parts
        overrides = {name: getattr(initial.options, name) for name in ("text_column", "feature_column")} | overrides
    return overrides | architecture


@contextmanager
def _seeded(options: Options, device: torch.device) -> Iterator[None]:
    """Set the run's random seed and thread count, and restore the caller's afterwards."""
    threads, states = torch.get_num_threads(), [(each, each.get_state()) for each in generators(device)]
    for generator, _ in states:
        generator.manual_seed(options.seed)
    torch.set_num_threads(options.threads or threads)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        for generator, state in states:
            generator.set_state(state)
