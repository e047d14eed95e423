"""Checks that an output will not take the place of the user's data."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnkit.data import midi
from rnnkit.data.arrays import ARRAY_SUFFIXES
from rnnkit.data.files import extension, file_marks
from rnnkit.data.formats import STRUCTURED_SUFFIXES
from rnnkit.data.media import SUFFIX_KINDS
from rnnkit.data.modelfile import check_writable, read_model
from rnnkit.data.pieces import Piece
from rnnkit.errors import ModelFileError

if TYPE_CHECKING:
    from rnnkit.model import Model

_DATA_SUFFIXES = (*STRUCTURED_SUFFIXES, *SUFFIX_KINDS, *ARRAY_SUFFIXES, *midi.SUFFIXES)


def check_apart_from_data(output: str, sources: Iterable[str | None]) -> None:
    """Fail now if a model or a report could not be written, or would replace data.

    That is one of `sources`, a file inside one, or a file of a kind that a table may name.
    """
    paths = [os.path.realpath(os.path.expanduser(source)) for source in sources if source]
    check_writable(output, protect=paths)
    target = Path(os.path.realpath(os.path.expanduser(output)))
    is_data = extension(target) in _DATA_SUFFIXES or any(map(target.is_relative_to, paths))
    if is_data and target.exists() and extension(target) != ".html" and not is_model(target):
        raise ModelFileError(f"{output}: saving there would overwrite the data; choose another path")


def check_not_learned(output: str | Path, model: "Model") -> None:
    """Fail now if the output is a file that the model was trained on, or a copy of one."""
    if os.path.isfile(os.path.expanduser(output)) and set(file_marks([output])) & set(model.history.sources):
        raise ModelFileError(f"{output}: saving there would overwrite the model's training data; choose another path")


def apart_from(output: str, chunks: Iterable[list[Any]]) -> Iterator[list[Any]]:
    """The inputs of `predict`, or an error once one of them turns out to be the output."""
    exists = os.path.exists(os.path.expanduser(output))
    for chunk in chunks:
        if exists:
            media = (Path(each.name) if isinstance(each, Piece) else getattr(each, "context", each) for each in chunk)
            check_writable(output, protect=[each for each in media if isinstance(each, Path)])
        yield chunk


def is_model(path: Path) -> bool:
    if not os.path.isfile(os.path.expanduser(path)):  # opening a pipe would wait for a writer
        return False
    try:
        read_model(path)
    except ModelFileError:
        return False
    return True
