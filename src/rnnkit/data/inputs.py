"""Inputs to `predict`. None is ever skipped, so that results stay aligned with them."""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, cast

from rnnkit.data import formats
from rnnkit.data.examples import DEFAULT_OPTIONS, FilePath, ReadOptions, Text, show
from rnnkit.data.files import extension, file_lines, stream_lines
from rnnkit.data.records import FASTTEXT_PREFIX, Record, json_records, split_fasttext
from rnnkit.data.values import as_text
from rnnkit.errors import DataError

_STDIN = "standard input"


def read_inputs(paths: Sequence[FilePath], options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[list[Text]]:
    """The inputs in files or, for `-` or no path, on standard input, in chunks of as many as have arrived.

    Standard input and plain files hold text or JSONL, an input a line, and are read as they are consumed. Tables give
    their text, and CoNLL files their tokens.
    """
    files = [None if path == "-" else formats.existing_path(path) for path in paths]
    for file in files or [None]:
        if file is None:
            stdin = cast(io.BufferedIOBase, sys.stdin.buffer)
            yield from _line_inputs(stream_lines(stdin, _STDIN, options.encoding), _STDIN, options)
        elif extension(file) not in formats.STRUCTURED_SUFFIXES:
            yield from _line_inputs(file_lines(file, options.encoding), str(file), options)
        elif records := formats.read_records(file, formats.UNLABELLED, options).examples:
            yield _texts(records)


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


def _line_inputs(blocks: Iterator[list[str]], name: str, options: ReadOptions) -> Iterator[list[Text]]:
    """The first line that is not blank decides whether the lines are JSONL or text."""
    is_jsonl, start = None, 1
    for lines in blocks:
        if is_jsonl is None:
            is_jsonl = next((_is_json_input(line, options) for line in lines if line.strip()), None)
        if not is_jsonl:
            yield [split_fasttext(line)[0] if line.startswith(FASTTEXT_PREFIX) else line for line in lines]
        elif records := json_records(lines, name, formats.UNLABELLED, options, start).examples:
            yield _texts(records)
        start += len(lines)


def _is_json_input(line: str, options: ReadOptions) -> bool:
    """Whether a line is a JSON object with a field for the text. Any other JSON is itself the text."""
    try:
        value = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    names = (*formats.UNLABELLED.input_names, (options.text_column or "text").strip().casefold())
    return isinstance(value, dict) and any(key.strip().casefold() in names for key in value)


def _texts(records: list[Record]) -> list[Text]:
    return ["" if record.input is None else as_text(record.input, record.place) for record in records]
