"""Checkpoints: the state of a run in the model file's format, with a description that identifies the run."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from time import monotonic
from typing import Any
from zlib import crc32

import numpy as np
import torch

from rnnkit.errors import FormatVersionError, ModelFileError, OptionError
from rnnkit.options import flag
from rnnkit.storage.modelfile import read_state, write_state
from rnnkit.storage.outputs import FileKind, check_output
from rnnkit.storage.schema import State
from rnnkit.training.progress import Progress

_MIN_INTERVAL_SECONDS = 2.0
_MIN_INTERVAL_RATIO = 40  # time between checkpoints, over the time that writing one takes
_BLOCK_BYTES = 1 << 20


class Checkpoint:
    """Saves the state of a run at intervals.

    `run` identifies the run (see `description`). `saved` is the state to resume from, if there is one.
    """

    def __init__(self, path: str, run: State, saved: State | None, progress: Progress) -> None:
        self.path = path
        self.saved = saved
        self._run = run
        self._progress = progress
        self._failing = False
        self._next = monotonic() + _MIN_INTERVAL_SECONDS

    @property
    def due(self) -> bool:
        return monotonic() >= self._next

    def write(self, state: Callable[[], State], leads: bool) -> None:
        """Save a checkpoint. Every process calls `state`, but only rank 0 (`leads`) writes. A failed write warns."""
        began, content = monotonic(), state()
        if leads:
            try:
                write_state(self.path, {"run": self._run, "checkpoint": _map_leaves(content, _as_array)})
                self._failing = False
            except (ModelFileError, MemoryError) as error:
                if not self._failing:
                    self._progress.warn(f"the checkpoint was not saved: {str(error) or 'out of memory'}")
                self._failing = True
        now = monotonic()
        self._next = now + max(_MIN_INTERVAL_SECONDS, _MIN_INTERVAL_RATIO * (now - began)) if leads else np.inf


def set_aside(path: str, progress: Progress) -> None:
    """Rename the checkpoint of an earlier run, if there is one, so that a new run does not replace it."""
    if _has_content(path):
        previous = f"{path}.previous"
        check_output(previous, FileKind.CHECKPOINT)
        shutil.move(os.path.realpath(os.path.expanduser(path)), os.path.expanduser(previous))
        progress.warn(
            f"starting from the beginning; the checkpoint of the earlier run is now {previous}. "
            f"To continue that run, give --resume --checkpoint {previous}"
        )


def _has_content(path: str) -> bool:
    file = Path(path).expanduser()
    return file.exists() and file.stat().st_size > 0


def read_checkpoint(path: str) -> State | None:
    """Read a checkpoint file as a dict with the keys "run" and "checkpoint". A missing or empty file gives None."""
    if not _has_content(path):
        return None
    damaged = f"{path}: not a checkpoint, or a damaged one; remove it, or choose another file with --checkpoint"
    try:
        content = read_state(path)
    except FormatVersionError:
        raise
    except ModelFileError as error:
        raise ModelFileError(damaged) from error
    if set(content) != {"run", "checkpoint"} or not (content["checkpoint"] and isinstance(content["checkpoint"], dict)):
        raise ModelFileError(damaged)
    return content


def description(task: str, contents: dict[str, Any], options: dict[str, Any], processes: int) -> State:
    """Build a run's identity, to compare on resuming: its task, options, process count and checksums of its data."""
    checksums = {name: checksum(content) for name, content in contents.items()}
    return {"task": task, "contents": checksums, "options": options, "processes": processes}


def check_same(theirs: State, ours: State, problem: str, advice: str) -> None:
    """Raise an OptionError that lists the differences, if two runs differ in task, processes, data or options."""
    if theirs["task"] != ours["task"]:
        differences = [f"the task is {theirs['task']} there, {ours['task']} here"]
    elif theirs["processes"] != ours["processes"]:
        differences = [f"the number of processes is {theirs['processes']} there, {ours['processes']} here"]
    elif not (differences := [f"other {name}" for name, _, _ in _changes(theirs, ours, "contents")]):
        changes = _changes(theirs, ours, "options")
        differences = [f"{flag(name)} is {old} there, {new} here" for name, old, new in changes]
    if differences:
        raise OptionError(f"{problem}: {'; '.join(differences)}. {advice}")


def _changes(theirs: State, ours: State, part: str) -> Iterable[tuple[str, Any, Any]]:
    for name in theirs[part] | ours[part]:
        if (old := theirs[part].get(name)) != (new := ours[part].get(name)):
            yield name, "not set" if old is None else old, "not set" if new is None else new


def checksum(content: Any) -> int:
    """Compute a CRC-32 of examples or a state. Media files count by content, so data can move to another path."""
    return crc32(json.dumps(content, default=_plain).encode())


def _plain(value: Any) -> Any:
    """Convert a value that JSON cannot encode to a stand-in for `checksum`."""
    if isinstance(value, np.ndarray | np.generic):
        return [value.shape, str(value.dtype), crc32(np.ascontiguousarray(value).data)]
    if isinstance(value, Path):
        return [_file_checksum(file) for file in (sorted(value.iterdir()) if value.is_dir() else [value])]
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    return sorted(map(checksum, value)) if isinstance(value, set | frozenset) else str(value)


def _file_checksum(path: Path) -> int | None:
    total = 0
    try:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                total = crc32(block, total)
    except OSError:  # training skips such a file, and names it
        return None
    return total


def as_tensors(state: State) -> State:
    return _map_leaves(state, lambda value: torch.from_numpy(value) if isinstance(value, np.ndarray) else value)


def _as_array(value: Any) -> Any:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value


def _map_leaves(state: State, convert: Callable[[Any], Any]) -> State:
    return {key: _map_leaves(each, convert) if isinstance(each, dict) else convert(each) for key, each in state.items()}
