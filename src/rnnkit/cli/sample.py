"""The command that writes new text."""

from typing import Annotated

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import SamplingFlags, given


def sample(
    model: str, /, *, output: Annotated[str | None, Parameter(alias="-o")] = None, options: SamplingFlags = None
) -> None:
    """Print new text from a language model: 10 items of up to 200 tokens, unless you say otherwise.

    Args:
        model: The model file.
        output: A file to write instead.
    """
    from rnnkit.cli.output import sample_lines, write
    from rnnkit.data.modelfile import check_writable, write_whole

    if output is not None:
        check_writable(output, protect=[model])
    loaded = rnnkit.load(model)
    lines = sample_lines(loaded.sample(**given(options)), loaded.options.stream)
    if output is None:
        write(lines)
    else:
        write_whole(output, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
