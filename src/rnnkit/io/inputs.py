"""Readers of the inputs to `predict`. No input is ever skipped, so that results stay aligned with inputs."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, cast

from rnnkit.errors import DataError
from rnnkit.io import conll, fasta, formats
from rnnkit.io.examples import DEFAULT_OPTIONS, Fields, Input, Kind, ReadOptions, Source, show
from rnnkit.io.files import extension, file_lines, stream_lines
from rnnkit.io.header import count_names
from rnnkit.io.media import SUFFIX_KINDS, as_media, is_media, suffix_of, wanted_kinds
from rnnkit.io.messages import say
from rnnkit.io.objects import is_frame, jsonl_table
from rnnkit.io.records import Record, Records
from rnnkit.io.table import TableSchema, TargetType, key_of
from rnnkit.io.values import as_text, is_missing

PART_LINES = 5000
_STDIN = "standard input"
_BATCH_AXES = {"audio": 3, "series": 3, "image": 3, "video": 4}
"""Minimum number of axes, excluding colour, for an array to be a batch of inputs and not a single input."""


class Chunk(list[Any]):
    """Some inputs of `predict`, with the records that they come from, so that their table can be written back."""

    def __init__(self, records: Records, convert: Callable[[Record, Kind], Any]) -> None:
        super().__init__(convert(record, records.kind) for record in records.examples)
        self.records = records


def _input(record: Record, kind: Kind) -> Input:
    if kind != "text":
        return as_media("", kind, record.place) if record.input is None else record.input
    if isinstance(record.input, Fields) or (isinstance(record.input, str) and record.input.isascii()):
        return record.input
    return "" if is_missing(record.input) else as_text(record.input, record.input_place)


def read_inputs(
    sources: Sequence[Source],
    options: ReadOptions = DEFAULT_OPTIONS,
    schema: TableSchema = formats.UNLABELLED,
    convert: Callable[[Record, Kind], Any] = _input,
) -> Iterator[list[Any]]:
    """Yield inputs in chunks as they arrive, from files, tables in memory or, for `-` or no source, standard input.

    Standard input and plain files hold JSONL, or else one text or media path per line. Tables give the columns that
    `schema` names, CoNLL files their tokens, and a folder its media files. `convert` makes an input of each record.
    """
    kinds = tuple(wanted_kinds(schema.kinds, options))
    schema = replace(schema, target=TargetType.NONE, kinds=kinds)
    paths = [_checked(source) for source in sources] or [None]
    for are_media, group in groupby(paths, lambda path: "text" not in kinds and _is_media_file(path)):
        if are_media:
            files = [Record(str(file), as_media(file, kinds[0], str(file))) for file in group]
            parts: Iterable[Records] = [Records(files, "", "", kind=kinds[0])]
        else:
            parts = chain.from_iterable(_parts(source, schema, options) for source in group)
        for part in parts:
            for reason, count in part.table.skipped.items() if part.table else ():
                say(f"{part.name}: skipped {count:,} ({reason})")
            if part.examples or part.table:
                yield Chunk(part, convert)


def is_table(batch: object) -> bool:
    """Whether the inputs of `predict` are rows with named columns: a data frame, or a list of dicts."""
    return is_frame(batch) or (isinstance(batch, list | tuple) and bool(batch) and isinstance(batch[0], Mapping))


def check_inputs(batch: Iterable[Any], kind: Kind = "text") -> list[Input]:
    """Validate the list of inputs passed to `predict`: strings or token lists, or else media of this kind."""
    if type(batch) is not list and not is_batch(batch):
        raise DataError(f"expected a list of inputs, found a {type(batch).__name__}: {show(batch)}")
    if kind == "text":
        return [
            item
            if (type(item) is str and (item.isascii() or item.isprintable())) or type(item) is Fields
            else as_text(item, f"input {number}")
            for number, item in enumerate(batch, 1)
        ]
    if is_media(batch) and (isinstance(batch, tuple) or _axes(batch, kind) < _BATCH_AXES[kind]):
        raise DataError(f"expected a list of inputs, found {show(batch)}; put a single input in a list")
    return [as_media(item, kind, f"input {number}") for number, item in enumerate(batch, 1)]


def _axes(array: Any, kind: Kind) -> int:
    return int(array.ndim - (kind in ("image", "video") and array.shape[-1] in (1, 3, 4)))


def _checked(source: Source) -> Any:
    if isinstance(source, str | os.PathLike):
        return None if source == "-" else formats.existing_path(source)
    return source


def _is_media_file(source: Any) -> bool:
    return isinstance(source, Path) and suffix_of(source) in SUFFIX_KINDS and not source.is_dir()


def _parts(source: Any, schema: TableSchema, options: ReadOptions) -> Iterator[Records]:
    if source is None:
        blocks = stream_lines(cast(io.BufferedIOBase, sys.stdin.buffer), _STDIN, options.encoding)
        return _line_parts(blocks, _STDIN, False, schema, options)
    if isinstance(source, Path) and schema.kinds[0] == "text" and not source.is_dir():
        is_fasta = extension(source) in fasta.SUFFIXES
        if is_fasta or extension(source) not in formats.STRUCTURED_SUFFIXES:
            return _line_parts(file_lines(source, options.encoding), str(source), is_fasta, schema, options)
    return formats.record_parts(source, schema, options, PART_LINES)


def is_batch(value: object) -> bool:
    """Whether a value is an ordered collection of items, and not a string, mapping, set or data frame."""
    unordered_or_single = isinstance(value, str | bytes | Mapping | AbstractSet) or hasattr(value, "columns")
    return isinstance(value, Iterable) and not unordered_or_single


def _line_parts(
    blocks: Iterator[list[str]], name: str, is_fasta: bool, schema: TableSchema, options: ReadOptions
) -> Iterator[Records]:
    """Parse blocks of lines as FASTA, CoNLL, JSONL or one input per line, as the first non-blank lines indicate."""
    kind, known = schema.kinds[0], schema.names(options)
    top, blocks = _peek(blocks)
    first = "".join(top[:1])
    if kind == "text" and (is_fasta or fasta.is_fasta("", top) or (options.sequences and first.startswith(">"))):
        for entries in fasta.entries(blocks, name):
            yield Records([Record(entry.place, fasta.untagged(entry)) for entry in entries], name, "FASTA")
        return
    if schema.per_token and conll.has_tags(top, options.labels):
        yield from conll.conll_records(chain.from_iterable(blocks), name, "", schema, options, PART_LINES)
        return
    if any(count_names(first.split(delimiter), known) > 1 for delimiter in ",;\t"):
        say(f"{name} starts like a table, but each line is read as one input; name a .csv or .tsv file instead")
    names = {each.partition(".")[0] for each in (*schema.input_names, *options.listed("text_column"))}
    is_jsonl, start = "question" in schema.extras or _is_json_input(first, names if kind == "text" else None), 1
    for lines in (block[at : at + PART_LINES] for block in blocks for at in range(0, len(block), PART_LINES)):
        if is_jsonl:
            yield from formats.table_records([jsonl_table(lines, name, schema, options, start)], schema, options)
        else:
            places = (f"{name}, line {number}" for number in range(start, start + len(lines)))
            records = [Record(place, _line_input(line, kind, place)) for place, line in zip(places, lines, strict=True)]
            yield Records(records, name, "one input per line", kind=kind)
        start += len(lines)


def _line_input(line: str, kind: Kind, place: str) -> Input:
    if kind != "text":
        return as_media(line, kind, place)
    return formats.split_fasttext(line)[0] if line.startswith(formats.FASTTEXT_PREFIX) else line


def _peek(blocks: Iterator[list[str]]) -> tuple[list[str], Iterator[list[str]]]:
    """Return the first non-blank lines, for format detection, and an iterator that still yields every block."""
    read: list[list[str]] = []
    top: list[str] = []
    for lines in blocks:
        read.append(lines)
        top += islice(filter(str.strip, lines), 100)
        if len(top) != 1 or not top[0].startswith(">"):
            break
    return top, chain(read, blocks)


def _is_json_input(line: str, names: set[str] | None) -> bool:
    """Whether a line is a JSON object with an input field. A text model reads any other JSON as plain text."""
    try:
        value = json.loads(line, strict=False)
    except ValueError, RecursionError:
        return False
    return isinstance(value, dict) and (names is None or any(key_of(key) in map(key_of, names) for key in value))
