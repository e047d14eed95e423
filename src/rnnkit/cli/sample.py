"""The command that writes new text or music."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import SamplingFlags, given


def sample(
    model: str, /, *, output: Annotated[str | None, Parameter(alias="-o")] = None, options: SamplingFlags = None
) -> None:
    """Print new text or music: 10 items of up to 200 tokens, or a piece of 200 notes, unless you say otherwise.

    Args:
        model: The model file.
        output: A file to write instead. For music, solo.mid also gives a picture, solo.png, and -n numbers them.
    """
    from rnnkit.cli.output import write
    from rnnkit.io.messages import say
    from rnnkit.storage.outputs import check_output, kind_of, write_whole

    loaded: Any = rnnkit.load(model)
    settings = getattr(loaded.task, "command_sampling", {}) | given(options)
    samples = loaded.sample(**settings)
    if output is None:
        write(loaded.task.sample_lines(samples))
        if loaded.task.sampling_hint:
            say(loaded.task.sampling_hint)
        return
    files, inputs = loaded.task.sample_files(samples, Path(output).expanduser()), [model, settings.get("prefix")]
    for path, content in files.items():  # no file is written unless all can be
        check_output(path, kind_of(content), content, inputs=inputs, training_data=loaded.history.sources)
    for path, content in files.items():
        write_whole(path, content)
        say(f"saved {path}")
