"""The command that writes new text or music."""

import sys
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
    from rnnkit.cli.paths import check_not_learned
    from rnnkit.data import fasta
    from rnnkit.data.modelfile import check_writable, write_whole

    settings, loaded = given(options), rnnkit.load(model)
    if output is not None:
        check_not_learned(output, loaded)
    music = loaded.task.name == "music"
    protect = [model, settings["prefix"]] if music and "prefix" in settings else [model]
    if music and output is not None and not output.lower().endswith(".jsonl"):
        _write_pieces(loaded, {"n": 1} | settings, output, protect)
        return
    if output is not None:
        check_writable(output, protect)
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
        print("for a file that you can play, add -o piece.mid", file=sys.stderr)


def _write_pieces(model: "Model", settings: dict[str, Any], output: str, protect: list[str]) -> None:
    """No file is written unless all can be. One that the user did not name is replaced only if rnnkit wrote it."""
    from rnnkit.cli.paths import check_not_learned
    from rnnkit.data.midi import SUFFIXES
    from rnnkit.data.modelfile import check_writable
    from rnnkit.data.notes import MARK

    named = Path(output).expanduser()
    if named.suffix.lower() not in SUFFIXES:
        raise OptionError(f"-o {output}: expected a name that ends in .mid, or in .jsonl for the notes as text")
    pieces = model.sample(**settings)
    numbers = [f"-{number:0{len(str(len(pieces)))}}" for number in range(1, len(pieces) + 1)]
    paths = [named.with_stem(named.stem + number) for number in numbers] if len(pieces) > 1 else [named]
    for path in [*paths, *(path.with_suffix(".png") for path in paths)]:
        check_writable(path, protect)
        check_not_learned(path, model)
        if path != named and path.exists() and MARK.encode() not in path.read_bytes()[:64]:
            raise OptionError(f"{path} would be overwritten, and rnnkit did not write it; move it, or change -o")
    for piece, path in zip(pieces, paths, strict=True):
        piece.save(path)
        piece.draw(path.with_suffix(".png"))
        print(f"saved {path} and {path.with_suffix('.png')}", file=sys.stderr)
