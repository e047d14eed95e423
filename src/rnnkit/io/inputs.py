"""Readers of the inputs to `predict`. No input is ever skipped, so that results stay aligned with inputs."""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, cast

from rnnkit.errors import DataError
from rnnkit.io import fasta, formats
from rnnkit.io.examples import DEFAULT_OPTIONS, FilePath, Input, Kind, ReadOptions, show
from rnnkit.io.files import extension, file_lines, stream_lines
from rnnkit.io.media import SUFFIX_KINDS, as_media, is_media, suffix_of
from rnnkit.io.parts import PART_LINES, record_parts
from rnnkit.io.records import FASTTEXT_PREFIX, Record, TableSchema, TargetType, json_records, split_fasttext
from rnnkit.io.values import as_text

_STDIN = "standard input"
_FILES_AT_ONCE = 256
_BATCH_AXES = {"audio": 3, "series": 3, "image": 3, "video": 4}
"""Minimum number of axes, excluding colour, for an array to be a batch of inputs and not a single input."""


def read_inputs(
    paths: Sequence[FilePath], options: ReadOptions = DEFAULT_OPTIONS, layout: TableSchema = formats.UNLABELLED
) -> Iterator[list[Input]]:
    """Yield inputs in chunks as they arrive, from files or, for `-` or no path, from standard input.

    Standard input and plain files hold JSONL, or else one text or media path per line. Tables give the column that
    `layout` names, CoNLL files their tokens, and a folder its media files. Files are read lazily.
    """
    kind = options.kind or "text"
    layout = replace(layout, target=TargetType.NONE, kinds=(kind,))
    files = [None if path == "-" else formats.existing_path(path) for path in paths]
    for are_media, group in groupby(files or [None], lambda file: kind != "text" and _is_media_file(file)):
        if are_media:
            chunks: Iterable[list[Input]] = [[as_media(file, kind, str(file)) for file in group]]
        else:
            chunks = chain.from_iterable(_file_inputs(file, layout, options) for file in group)
        size = PART_LINES if kind == "text" else _FILES_AT_ONCE
        yield from (chunk[start : start + size] for chunk in chunks for start in range(0, len(chunk), size))


def input_records(paths: Sequence[FilePath], options: ReadOptions, layout: TableSchema) -> Iterator[list[Record]]:
    """Read multi-field inputs for prediction, such as questions, in chunks from files or JSONL on standard input."""
    layout = replace(layout, target=TargetType.NONE)
    files = [None if path == "-" else formats.existing_path(path) for path in paths]
    for file in files or [None]:
        if file is not None:
            yield from record_parts(file, layout, options)
            continue
        start = 1
        for lines in _standard_input(options):
            yield json_records(lines, _STDIN, layout, options, start).examples
            start += len(lines)


def check_inputs(batch: Iterable[Any], kind: Kind = "text") -> list[Input]:
    """Validate the list of inputs passed to `predict`: strings or token lists, or else media of this kind."""
    if type(batch) is not list and not is_batch(batch):
        raise DataError(f"expected a list of inputs, found a {type(batch).__name__}: {show(batch)}")
    if kind == "text":
        return [
            item if type(item) is str and (item.isascii() or item.isprintable()) else as_text(item, f"input {number}")
            for number, item in enumerate(batch, 1)
        ]
    if is_media(batch) and (isinstance(batch, tuple) or _axes(batch, kind) < _BATCH_AXES[kind]):
        raise DataError(f"expected a list of inputs, found {show(batch)}; put a single input in a list")
    return [as_media(item, kind, f"input {number}") for number, item in enumerate(batch, 1)]


def _axes(array: Any, kind: Kind) -> int:
    return int(array.ndim - (kind in ("image", "video") and array.shape[-1] in (1, 3, 4)))


def _standard_input(options: ReadOptions) -> Iterator[list[str]]:
    return stream_lines(cast(io.BufferedIOBase, sys.stdin.buffer), _STDIN, options.encoding)


def _is_media_file(file: Path | None) -> bool:
    return file is not None and suffix_of(file) in SUFFIX_KINDS and not file.is_dir()


def _file_inputs(file: Path | None, layout: TableSchema, options: ReadOptions) -> Iterator[list[Input]]:
    (kind,) = layout.kinds
    if file is None:
        yield from _line_inputs(_standard_input(options), _STDIN, layout, options)
    elif kind == "text" and extension(file) in fasta.SUFFIXES:
        yield from _sequences(file_lines(file, options.encoding), str(file))
    elif kind == "text" and extension(file) not in formats.STRUCTURED_SUFFIXES and not file.is_dir():
        yield from _line_inputs(file_lines(file, options.encoding), str(file), layout, options)
    else:
        yield from (_inputs(records, kind) for records in record_parts(file, layout, options))


def is_batch(value: object) -> bool:
    """Whether a value is an ordered collection of items, and not a string, mapping, set or data frame."""
    unordered_or_single = isinstance(value, str | bytes | Mapping | AbstractSet) or hasattr(value, "columns")
    return isinstance(value, Iterable) and not unordered_or_single


def _line_inputs(
    blocks: Iterator[list[str]], name: str, layout: TableSchema, options: ReadOptions
) -> Iterator[list[Input]]:
    """Parse blocks of lines as FASTA, JSONL or one input per line, as the first non-blank lines indicate."""
    (kind,) = layout.kinds
    top, blocks = _peek(blocks)
    if kind == "text" and (fasta.is_fasta("", top) or (options.sequences and "".join(top[:1]).startswith(">"))):
        yield from _sequences(blocks, name)
        return
    is_jsonl, start = None, 1
    for lines in blocks:
        if is_jsonl is None:
            is_jsonl = next((_is_json_input(line, layout, options) for line in lines if line.strip()), None)
        if is_jsonl:
            yield _inputs(json_records(lines, name, layout, options, start).examples, kind)
        elif kind == "text":
            yield [split_fasttext(line)[0] if line.startswith(FASTTEXT_PREFIX) else line for line in lines]
        else:
            yield [as_media(line, kind, f"{name}, line {number}") for number, line in enumerate(lines, start)]
        start += len(lines)


def _peek(blocks: Iterator[list[str]]) -> tuple[list[str], Iterator[list[str]]]:
    """Return the first non-blank lines, for format detection, and an iterator that still yields every block."""
    read: list[list[str]] = []
    top: list[str] = []
    for lines in blocks:
        read.append(lines)
        top += islice(filter(str.strip, lines), 2)
        if len(top) != 1 or not top[0].startswith(">"):
            break
    return top, chain(read, blocks)


def _sequences(blocks: Iterator[list[str]], name: str) -> Iterator[list[Input]]:
    return ([fasta.untagged(entry) for entry in found] for found in fasta.entries(blocks, name))


def _is_json_input(line: str, layout: TableSchema, options: ReadOptions) -> bool:
    """Whether a line is a JSON object with an input field. A text model reads any other JSON as plain text."""
    try:
        value = json.loads(line, strict=False)
    except ValueError, RecursionError:
        return False
    names = (*layout.input_names, (options.text_column or "text").strip().casefold())
    return isinstance(value, dict) and (
        "text" not in layout.kinds or any(key.strip().casefold() in names for key in value)
    )


def _inputs(records: list[Record], kind: Kind) -> list[Input]:
    if kind == "text":
        return ["" if record.input is None else as_text(record.input, record.place) for record in records]
    return [as_media("", kind, record.place) if record.input is None else record.input for record in records]
