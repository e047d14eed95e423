"""Inputs to `predict`. None is ever skipped, so that results stay aligned with them."""

import io
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, cast

from rnnkit.data import formats
from rnnkit.data.examples import DEFAULT_OPTIONS, FilePath, ReadOptions, Text, show
from rnnkit.data.files import extension, file_lines, stream_lines
from rnnkit.data.records import FASTTEXT_PREFIX, split_fasttext
from rnnkit.data.values import as_text
from rnnkit.errors import DataError


def read_inputs(paths: Sequence[FilePath], options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[list[Text]]:
    """The inputs in files or, for `-` or no path, on standard input, in chunks of as many as have arrived.

    Plain text has an input a line, and is read as it is consumed. Tables give their text, CoNLL files their tokens.
    """
    files = [None if path == "-" else formats.existing_path(path) for path in paths]
    for file in files or [None]:
        if file is None:
            stdin = cast(io.BufferedIOBase, sys.stdin.buffer)
            yield from map(_without_labels, stream_lines(stdin, "standard input", options.encoding))
        elif extension(file) not in formats.STRUCTURED_SUFFIXES:
            yield from map(_without_labels, file_lines(file, options.encoding))
        elif records := formats.read_records(file, formats.UNLABELLED, options).examples:
            yield ["" if record.input is None else as_text(record.input, record.place) for record in records]


def check_inputs(batch: Iterable[Any]) -> list[Text]:
    """The inputs of a batch given in Python: each a string, or a list of tokens."""
    if type(batch) is not list and not _is_batch(batch):
        raise DataError(f"expected a list of inputs, found a {type(batch).__name__}: {show(batch)}")
    return [
        item if type(item) is str and (item.isascii() or item.isprintable()) else as_text(item, f"input {number}")
        for number, item in enumerate(batch, 1)
    ]


def _is_batch(value: object) -> bool:
    unordered_or_single = isinstance(value, str | bytes | Mapping | AbstractSet) or hasattr(value, "columns")
    return isinstance(value, Iterable) and not unordered_or_single


def _without_labels(lines: list[str]) -> list[Text]:
    return [split_fasttext(line)[0] if line.startswith(FASTTEXT_PREFIX) else line for line in lines]
