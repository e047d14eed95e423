"""The commands for embedding models, `nearest` and `decode`, and the .npy output of `predict`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import Files, ReadingFlags, Switch, given, whole_number
from rnnkit.errors import DataError, OptionError

_VECTORS_AT_ONCE = 4096


def nearest(
    model: str,
    corpus: str,
    /,
    *files: Files,
    n: Annotated[int, Parameter(name="-n", converter=whole_number)] = 5,
    json: Switch = False,
    reading: ReadingFlags = None,
) -> None:
    """Print the items of a corpus that an embed model finds nearest to each input.

    Args:
        model: The model file.
        corpus: The items to search, in any form that predict reads.
        files: The queries. Default: standard input.
        n: The number of items per query. Default: 5.
        json: Print one line with a JSON list per query.
    """
    from rnnkit.cli import output
    from rnnkit.io.examples import printable
    from rnnkit.neighbours import nearest

    loaded = rnnkit.load(model)
    options = loaded.read_options(**given(reading))
    items = [item for chunk in loaded.task.read_inputs([corpus], options) for item in chunk]
    if not items:
        raise DataError(f"{corpus}: there is nothing to search")
    vectors = loaded.task.vectors(loaded.predict(items))
    for queries in loaded.task.read_inputs(files, options):
        for neighbours in nearest(loaded.task.vectors(loaded.predict(queries)), vectors, n):
            rows = [(each.index, each.similarity, _as_text(items[each.index])) for each in neighbours]
            if json:
                records = [dict(zip(("index", "similarity", "item"), row, strict=True)) for row in rows]
                output.write([output.as_json(records)])
            else:
                output.write([*(f"{similarity:.4f}\t{printable(item)}" for _, similarity, item in rows), ""])


def decode(model: str, vectors: str, /) -> None:
    """Print the text that an embed model reconstructs from each vector.

    Args:
        model: The model file.
        vectors: A .npy file, as predict -o writes one.
    """
    import numpy as np

    from rnnkit.cli import output
    from rnnkit.io.examples import printable

    loaded = rnnkit.load(model)
    try:
        array = np.atleast_2d(np.lib.format.open_memmap(Path(vectors).expanduser(), "r"))
    except (OSError, ValueError) as error:
        raise DataError(f"{vectors}: expected a .npy file of vectors: {error}") from error
    for start in range(0, len(array), _VECTORS_AT_ONCE):
        try:
            texts = loaded.decode(array[start : start + _VECTORS_AT_ONCE])
        except DataError as error:
            raise DataError(f"{vectors}{f', after row {start:,}' if start else ''}: {error}") from error
        if not all(isinstance(text, str) for text in texts):
            raise OptionError("this model's vectors decode to frames, not to text: use model.decode in Python")
        output.write(printable(str(text)) for text in texts)


def write_vectors(file: BinaryIO, task: Any, chunks: Iterable[list[Any]]) -> None:
    """Stream the results' vectors to a .npy file. The header is rewritten at the end, with the number of rows."""
    from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

    header, rows = header_data_from_array_1_0(task.vectors([])), 0
    write_array_header_1_0(file, header)
    for results in chunks:
        file.write(task.vectors(results).tobytes())
        rows += len(results)
    file.seek(0)
    write_array_header_1_0(file, header | {"shape": (rows, header["shape"][1])})


def _as_text(item: Any) -> str:
    return " ".join(item) if isinstance(item, list) else str(item)
