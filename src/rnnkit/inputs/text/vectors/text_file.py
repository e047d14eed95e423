"""Reader of GloVe, word2vec and fastText text files: one word and its vector per line, after an optional header."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import DataError
from rnnkit.inputs.text.vectors.table import WordVectors, fold, standardise
from rnnkit.io.examples import show
from rnnkit.io.files import extension, file_lines

COMMONEST_WORDS = 100_000
_COUNTS = re.compile(r"\d+ (\d{1,9})")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def read_text_vectors(path: Path, encoding: str, keep: Iterable[str]) -> WordVectors:
    """Read the first `COMMONEST_WORDS` vectors and those of the words in `keep`. Other lines are not parsed."""
    if extension(path) == ".bin":
        raise DataError(f"{path}: expected vectors as text (.txt or .vec), found a binary file")
    wanted = set(map(fold, keep))
    words: list[str] = []
    rows: list[NDArray[np.float32]] = []
    size = 0
    for number, written in enumerate(chain.from_iterable(file_lines(path, encoding)), 1):
        line = written.replace("\t", " ").rstrip(" ")
        if not line or (len(words) >= COMMONEST_WORDS and fold(line.partition(" ")[0]) not in wanted):
            continue
        if not size and (counts := _COUNTS.fullmatch(line)):
            size = int(counts[1])
            continue
        size = size or line.count(" ")
        word, *numbers = line.rsplit(" ", size)  # from the right: a few of GloVe's words hold spaces
        row = _parse(numbers)
        has_spare_number = " " in word and "." in word and _NUMBER.fullmatch(word.rpartition(" ")[2])
        if not size or len(row) != size or has_spare_number:
            raise DataError(
                f"{path}, line {number}: expected a word and {size or 'its'} finite numbers separated by spaces, "
                f"as in a GloVe, word2vec or fastText text file; found {show(line)}"
            )
        words.append(word)
        rows.append(row)
    if not rows:
        raise DataError(f"{path}: no vectors; expected a word and its numbers on each line")
    return WordVectors(standardise(np.stack(rows)), words)


def _parse(numbers: list[str]) -> NDArray[np.float32]:
    """Parse a vector. The result is empty if any entry is not a finite number."""
    try:
        with np.errstate(over="ignore"):
            row = np.array(numbers, np.float32)
    except ValueError:
        return np.empty(0, np.float32)
    return row if np.isfinite(row).all() else row[:0]
