"""What `train` does round the Python call: it checks the paths, keeps a checkpoint, and saves the model."""

import os
import sys
from pathlib import Path
from typing import Any

import rnnkit
from rnnkit.errors import ModelFileError, OptionError


def train_and_save(
    task: str,
    data: str,
    output: str,
    settings: dict[str, Any],
    *,
    valid: str | None,
    start_from: str | None,
    quiet: bool,
) -> None:
    from rnnkit.cli.paths import check_apart_from_data
    from rnnkit.training.history import INTERRUPTED
    from rnnkit.training.team import place

    settings = {"checkpoint": f"{output}.checkpoint"} | settings
    checkpoint, leads = Path(settings["checkpoint"]).expanduser(), place()[0] == 0
    if os.path.realpath(checkpoint) == os.path.realpath(os.path.expanduser(output)):
        raise OptionError("--checkpoint and --output must be different files")
    if leads:
        for path in (output, str(checkpoint)):
            check_apart_from_data(path, (data, valid, settings.get("vectors"), settings.get("transcriber")))
    model = rnnkit.train(task, data, valid=valid, start_from=start_from, quiet=quiet, **settings)
    interrupted = model.history.stopped == INTERRUPTED
    if leads:
        if interrupted:
            _keep_previous(output, start_from)
        model.save(output)
        if not interrupted:
            checkpoint.unlink(missing_ok=True)
        if not quiet:
            print(f"saved {output}" + ("; --resume continues the run" if interrupted else ""), file=sys.stderr)
    if interrupted:
        raise KeyboardInterrupt


def _keep_previous(output: str, start_from: str | None) -> None:
    """Ctrl-C often means "cancel". It must not cost a finished model, or the one that the run started from."""
    from rnnkit.data.modelfile import write_whole
    from rnnkit.training.history import INTERRUPTED
    from rnnkit.training.saved import Saved

    path, copy = Path(output).expanduser(), f"{output}.previous"
    try:
        finished = Saved.read(path).history.stopped != INTERRUPTED
    except ModelFileError:
        finished = path.exists()  # of another version, say
    is_start = start_from is not None and os.path.realpath(os.path.expanduser(start_from)) == os.path.realpath(path)
    if finished or is_start:
        write_whole(copy, path.read_bytes())
        advice = f"; to resume, give --start-from {copy}" if is_start else ""
        print(f"the model that was in {output} is now in {copy}{advice}", file=sys.stderr)
