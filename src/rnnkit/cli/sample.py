"""The command that writes new text or music."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import SamplingFlags, given
from rnnkit.errors import OptionError

if TYPE_CHECKING:
    from rnnkit.model import Model


def sample(
    model: str, /, *, output: Annotated[str | None, Parameter(alias="-o")] = None, options: SamplingFlags = None
) -> None:
    """Print new text or music: 10 items of up to 200 tokens, or a piece of 200 notes, unless you say otherwise.

    Args:
        model: The model file.
        output: A file to write instead. For music, solo.mid also gives a picture, solo.png, and -n numbers them.
    """
    from rnnkit.cli.output import as_json, sample_lines, write
    from rnnkit.data import fasta
    from rnnkit.data.messages import say
    from rnnkit.data.outputs import FileKind, check_output, write_whole

    settings, loaded = given(options), rnnkit.load(model)
    music = loaded.task.name == "music"
    inputs = [model, settings.get("prefix") if music else None]
    if music and output is not None and not output.lower().endswith(".jsonl"):
        _write_pieces(loaded, {"n": 1} | settings, output, inputs)
        return
    if output is not None:
        check_output(output, FileKind.TEXT, inputs=inputs, training_data=loaded.history.sources)
    if music:
        lines = [as_json(piece.as_json()) for piece in loaded.sample(**{"n": 1} | settings)]
    elif output is not None and Path(output).suffix.lower() in fasta.SUFFIXES:
        lines = [f">sample{number}\n{text}" for number, text in enumerate(loaded.sample(**settings), 1)]
    else:
        lines = list(sample_lines(loaded.sample(**settings), loaded.options.stream))
    if output is not None:
        write_whole(output, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
        return
    write(lines)
    if music:
        say("for a file that you can play, add -o piece.mid")


def _write_pieces(model: "Model", settings: dict[str, Any], output: str, inputs: list[str | None]) -> None:
    """Write each piece as a MIDI file and a picture. No file is written unless all can be."""
    from rnnkit.data.messages import say
    from rnnkit.data.midi import SUFFIXES
    from rnnkit.data.outputs import FileKind, check_output

    named = Path(output).expanduser()
    if named.suffix.lower() not in SUFFIXES:
        raise OptionError(f"-o {output}: expected a name that ends in .mid, or in .jsonl for the notes as text")
    pieces = model.sample(**settings)
    numbers = [f"-{number:0{len(str(len(pieces)))}}" for number in range(1, len(pieces) + 1)]
    paths = [named.with_stem(named.stem + number) for number in numbers] if len(pieces) > 1 else [named]
    for path in paths:
        check_output(path, FileKind.MIDI, inputs=inputs, training_data=model.history.sources)
        check_output(path.with_suffix(".png"), FileKind.PICTURE)
    for piece, path in zip(pieces, paths, strict=True):
        piece.save(path)
        piece.draw(path.with_suffix(".png"))
        say(f"saved {path} and {path.with_suffix('.png')}")
