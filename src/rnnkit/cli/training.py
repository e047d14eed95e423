"""The file handling of `rnnkit train`: it checks the paths, keeps a checkpoint, and saves the model."""

import errno
import os
from pathlib import Path
from typing import Any

import rnnkit
from rnnkit.api import advise, train_model
from rnnkit.errors import Error, ModelFileError, OptionError
from rnnkit.io.messages import say
from rnnkit.saved import SavedModel
from rnnkit.storage.history import INTERRUPTED
from rnnkit.storage.outputs import FileKind, check_output, is_stream, write_atomically
from rnnkit.training.distributed import rank_and_size


def train_and_save(
    task: str, data: str, output: str, settings: dict[str, Any], valid: str | None, start_from: str | None, quiet: bool
) -> None:
    if not is_stream(output):
        settings = {"checkpoint": f"{output}.checkpoint"} | settings
    checkpoint = Path(settings["checkpoint"]).expanduser() if "checkpoint" in settings else None
    if checkpoint and os.path.realpath(checkpoint) == os.path.realpath(os.path.expanduser(output)):
        raise OptionError("--checkpoint and --output must be different files")
    if leads := rank_and_size()[0] == 0:
        named = (value for value in settings.values() if isinstance(value, str))  # some options name files
        check_output(output, FileKind.MODEL, inputs=[data, valid, *named])
    model = train_model(task, data, settings | {"valid": valid, "start_from": start_from, "quiet": quiet})
    interrupted = model.history.stopped == INTERRUPTED
    if leads:
        if interrupted and not is_stream(output):
            _keep_previous(output, start_from)
        _save(model, output, None if interrupted else checkpoint)
        if not quiet:
            resumable = interrupted and checkpoint and checkpoint.exists()
            say(f"saved {output}" + ("; --resume continues the run" if resumable else ""))
    advise(model, quiet)
    if interrupted:
        raise KeyboardInterrupt


def _save(model: rnnkit.Model, output: str, checkpoint: Path | None) -> None:
    """Save the model, then delete its checkpoint. If the disk is full, delete the checkpoint first and retry."""
    try:
        model.save(output)
    except ModelFileError as error:
        disk_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if not (disk_full and checkpoint and checkpoint.exists()):
            raise
        state = checkpoint.read_bytes()
        checkpoint.unlink()
        try:
            model.save(output)
        except BaseException:
            write_atomically(checkpoint, state)
            raise
    if checkpoint:
        checkpoint.unlink(missing_ok=True)


def _keep_previous(output: str, start_from: str | None) -> None:
    """Copy the model at `output` to OUTPUT.previous, if it was fully trained or is the one being fine-tuned."""
    path, copy = Path(output).expanduser(), f"{output}.previous"
    try:
        finished = SavedModel.read(path)[0].history.stopped != INTERRUPTED
    except Error:
        finished = path.exists() and path.stat().st_size > 0  # of another version, say
    is_start = start_from is not None and os.path.realpath(os.path.expanduser(start_from)) == os.path.realpath(path)
    if finished or is_start:
        write_atomically(copy, path.read_bytes())
        advice = f"; to resume, give --start-from {copy}" if is_start else ""
        say(f"the model that was in {output} is now in {copy}{advice}")
