"""A whole run: prepare the data, build the network and train it, from its start or from a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch

from rnnkit.data.examples import Source, show_all
from rnnkit.data.outputs import FileKind, check_output
from rnnkit.errors import OptionError
from rnnkit.features.batch import State
from rnnkit.networks.build import CellFactory, build, cell_named
from rnnkit.networks.devices import generators, placed
from rnnkit.networks.network import Network
from rnnkit.options import Options, flag
from rnnkit.tasks.base import Task
from rnnkit.training.checkpoint import Checkpoint, check_same, description, read_checkpoint, set_aside
from rnnkit.training.history import History
from rnnkit.training.interrupt import Interrupt
from rnnkit.training.loop import Trainer
from rnnkit.training.preparation import Prepared, prepare
from rnnkit.training.progress import Progress
from rnnkit.training.saved import understood
from rnnkit.training.team import Team, own_core, restarts
from rnnkit.training.validation import Validator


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
    """`given` are the user's checked options, and `cell` the user's own cell class, if any.

    The network comes back on the CPU, wherever it was trained.
    """
    started = monotonic()
    if earlier is not None:
        given = _inherited(kind, given, earlier)
        cell = earlier.cell
    if cell is None and "cell" in given:
        cell = cell_named(given["cell"])
    asked = Options(**given)
    team = Team.join(asked.device)
    progress = progress if team.leads else Progress(quiet=True)
    saved = team.from_leader(lambda: _to_resume(asked, progress))

    prepared = prepare(kind, data, valid, given, earlier.task if earlier else None, team.size, progress)
    task, options = prepared.task, prepared.options
    recorded = replace(options, vectors=options.vectors and _file_name(options.vectors), checkpoint=None, resume=False)
    checkpoint = _checkpoint(prepared, recorded, earlier, saved, team, progress)
    del saved

    cell = cell or cell_named(options.cell)
    with _seeded(options, team.device):
        network = build(task, options, cell)
        if earlier is not None:
            network.inherit(earlier.network)
        _announce(prepared, network, team, progress)
        network.to(team.device)
        with placed(team.device), own_core(), Interrupt() as interrupt:
            validate = Validator(task, network, prepared.validation, prepared.validation_split, prepared.tuning, team)
            trainer = Trainer(network, prepared.batch, validate, options, team, progress, started)
            history = trainer.run(checkpoint, interrupt)
            if prepared.tuning and not (task.tunes_each_epoch and trainer.kept_last_validated):
                validate(last=True)  # tunes the task for the weights that were kept
    best = history.best
    progress.say(f"kept epoch {best.number:.5g}, with {history.metric} {best.score:.4f}; {history.stopped}")
    return Trained(task, network.cpu(), recorded, history, cell)


def _announce(prepared: Prepared, network: Network, team: Team, progress: Progress) -> None:
    task, design = prepared.task, prepared.options.design()
    weights = sum(parameter.numel() for parameter in network.parameters())
    progress.say(f"unit: {task.features.splitter.unit}; {prepared.size:,} steps; {design}; {weights:,} weights")
    for name, value in task.describe().items():
        progress.say(f"{name}: {value}")
    if unseen := task.unseen(prepared.validation):
        progress.say(f"validation labels that training lacks, counted as errors: {show_all(unseen)}")
    if team.size > 1:
        progress.say(f"{team.size} processes, each with batches of {prepared.options.batch_tokens:,} steps")


def _to_resume(options: Options, progress: Progress) -> State | None:
    """What the checkpoint holds, if the run is to continue from it."""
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
    prepared: Prepared, recorded: Options, earlier: Trained | None, saved: State | None, team: Team, progress: Progress
) -> Checkpoint | None:
    """Also makes sure that all processes, and the saved state, are of one run."""
    path, vectors = prepared.options.checkpoint, prepared.options.vectors
    if path is None and team.size == 1:
        return None
    contents = prepared.contents | {
        "word vectors": vectors and Path(vectors).expanduser(),
        "weights to start from": earlier and [each.cpu().numpy() for each in earlier.network.state_dict().values()],
    }
    options = {name: value for name, value in asdict(recorded).items() if name not in ("threads", "device")}
    ours = description(prepared.task.name, contents, options, team.size)
    first, *others = team.gathered(ours)
    for rank, theirs in enumerate(others, 1):
        check_same(theirs, first, f"process {rank} differs from process 0", "Give all the same data and options")
    if path is None:
        return None
    if saved:
        with understood(path, "checkpoint", passing=OptionError):
            check_same(
                saved["run"], ours, f"{path} is the checkpoint of another run", "Leave out --resume to start again"
            )
    else:
        team.from_leader(lambda: set_aside(path, progress))
    return Checkpoint(path, ours, saved["checkpoint"] if saved else None, progress)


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
def _seeded(options: Options, device: torch.device) -> Iterator[None]:
    """Use the run's seed and threads, and give the caller's back afterwards."""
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
