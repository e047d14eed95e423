"""The column names that each task expects, and the choice of a parser for each file, folder or list."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import DataError
from rnnkit.io import conll, fasta, folders, grids, objects, series, uea
from rnnkit.io.arrays import ARRAY_SUFFIXES, as_series, load_array
from rnnkit.io.examples import DEFAULT_OPTIONS, Kind, Media, ReadOptions, Source, collector_paused, show
from rnnkit.io.files import WORKBOOK_SUFFIXES, Lines, extension, files_under, is_large
from rnnkit.io.media import MEDIA_KINDS, fits, resolve_kind, suffix_of, wanted_kinds
from rnnkit.io.records import Record, Records, row_records, token_records
from rnnkit.io.roles import Resolver, Roles
from rnnkit.io.table import Table, TableSchema, TargetType
from rnnkit.io.timelines import TimelineResolver

_TEXT_NAMES = (
    *("text", "sentence", "review", "tokens", "content", "document", "comment", "message", "tweet", "utterance"),
    *("body", "query", "question", "abstract", "文本", "评论"),
)
_CLASS_NAMES = ("label", "labels", "class", "category", "intent", "sentiment", "target", "topic", "标签", "类别")
_TABLE = (
    "Expected a table with `label` and one of `text`, `audio`, `video`, `image` or `series`; "
    "fastText lines; FASTA; a .ts or .npz file; or one folder per class. For example:\n  text,label\n"
)
_ANY: tuple[Kind, ...] = ("text", *MEDIA_KINDS)

TAGGED = TableSchema(
    TargetType.TAGS,
    ("tokens", "words", "token", "word", *(name for name in _TEXT_NAMES if name not in ("tokens", "sentence"))),
    ("tags", "ner_tags", "labels", "slots", "tag", "ner_tag", "ner", "spans", "entities", "label"),
    "Expected CoNLL columns (one token and its tag per line, a blank line between sentences), CoNLL-U, a table with "
    "`tokens` and `tags` or with `text` and `spans`, FASTA with tags, or a table with one token or time step per row. "
    "For example:\n  leave O\n  Taipei B-city",
    ("text", "series"),
    extras=("label", "intent"),
    per_token=True,
)
LABELLED = TableSchema(
    TargetType.CLASS,
    _TEXT_NAMES,
    _CLASS_NAMES,
    _TABLE + "  a fine film,positive\n  a dull film,negative",
    _ANY,
    several_inputs=True,
)
SCORED = TableSchema(
    TargetType.NUMBER,
    _TEXT_NAMES,
    ("label", "value", "score", "rating", "stars", "target", "rul"),
    _TABLE + "  a fine film,4.5\n  a dull film,2",
    _ANY,
    several_inputs=True,
)
KEYWORDED = TableSchema(
    TargetType.PHRASES,
    _TEXT_NAMES,
    ("keywords", "keyphrases", "labels", "label"),
    'Expected JSONL. For example:\n  {"text": "Gated networks remember", "keywords": ["gated networks"]}',
)
UNLABELLED = TableSchema(
    TargetType.NONE,
    _TEXT_NAMES,
    _CLASS_NAMES,  # not read, but they mark a header
    "Expected plain text with one item per line, or a table (CSV, TSV, JSON, Parquet or Excel) with a `text` column.",
)

_ONE_SERIES = TableSchema(TargetType.NONE, (), (), "Expected one time step per row.", ("series",), per_token=True)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES)
STRUCTURED_SUFFIXES = (*_TABLE_SUFFIXES, *conll.SUFFIXES, *fasta.SUFFIXES, uea.SUFFIX)
"""Suffixes of the formats that need parsing, unlike plain text with one item per line."""

FASTTEXT_PREFIX = "__label__"
_FASTTEXT_LABEL = re.compile(rf"(?<![^ \t,]){FASTTEXT_PREFIX}([^ \t]*?),?(?:[ \t]+|$|(?<=,)(?={FASTTEXT_PREFIX}))")


@collector_paused()
def read_records(source: Source, schema: TableSchema, options: ReadOptions) -> Records:
    """Parse a file, a folder or examples in memory. A file's format comes from its suffix, or else its first lines."""
    return next(record_parts(source, schema, options, None))


def record_parts(source: Source, schema: TableSchema, options: ReadOptions, size: int | None) -> Iterator[Records]:
    """Parse data in parts of about `size` rows, to bound memory. Some formats always come as one part."""
    if not isinstance(source, str | os.PathLike):
        parts = table_records([objects.memory_table(source, schema, options)], schema, options)
    elif (path := existing_path(source)).is_dir():
        parts = iter([_folder_records(path, schema, options)])
    else:
        parts = _file_records(path, schema, options, size if path.is_file() else None)
    for number, part in enumerate(parts):
        if size and not number and part.steps is not None:  # the rows of one example may lie anywhere in the file
            yield from record_parts(source, schema, options, None) if next(parts, None) else [part]
            return
        if len(part.values("input")) and resolve_kind(part.kind, schema.kinds, options, part.name) != part.kind:
            raise DataError(f"{part.name}: this task cannot read {part.format}\n{schema.expected}")
        if part.kind == "series" and options.encoding != DEFAULT_OPTIONS.encoding:
            part.examples = [_decoded(record, options.encoding) for record in part.examples]
        yield part


def table_records(tables: Iterable[Table], schema: TableSchema, options: ReadOptions) -> Iterator[Records]:
    """Resolve the roles of a table's columns, and yield the records of each of its parts."""
    names, roles = None, Roles()
    for table in tables:
        if not table.lines or not table.columns:
            blank = [
                Record(table.place(row), None, extras=dict.fromkeys(schema.extras)) for row in range(len(table.lines))
            ]
            yield replace(Records.of(table, Roles(), wanted_kinds(schema.kinds, options)[0]), examples=blank)
            continue
        if table.is_tuples:
            roles = Roles.in_order(table)
        elif names != (names := [column.name for column in table.columns]):
            roles = (TimelineResolver if schema.timeline else Resolver)(table, schema, options).resolve()
        else:
            roles = roles.of(table)
        match roles.row:
            case "example":
                yield row_records(table, roles, schema, options)
            case "token":
                yield token_records(table, roles, schema)
            case "time step":
                yield series.long_records(table, roles, schema, options)
            case "series":
                yield series.wide_records(table, roles, schema)
            case "moment":
                yield Records.of(table, roles, "series")


def load_series(input: Media, encoding: str = "utf-8") -> NDArray[np.float64]:
    """Load one series as (frames, channels) from an array, a NumPy file or a table."""
    if not isinstance(input, Path):
        return as_series(input, show(input))
    if suffix_of(input) in ARRAY_SUFFIXES:
        return as_series(load_array(input), str(input))
    records = next(_file_records(input, _ONE_SERIES, ReadOptions(encoding), None))
    if len(records.examples) != 1 or records.steps is None:
        raise DataError(f"{input}: expected one series, as a table of numbers with one time step per row")
    return as_series(records.examples[0].input, str(input))


def _decoded(record: Record, encoding: str) -> Record:
    """Load a series' CSV file now, as the preprocessor does not know its encoding. That reports an unreadable file."""
    with suppress(DataError):
        return record._replace(input=load_series(record.input, encoding)) if isinstance(record.input, Path) else record
    return record


def existing_path(source: str | os.PathLike[str]) -> Path:
    """Return a path with `~` expanded, or raise a DataError if it does not exist."""
    if not os.path.exists(os.path.expanduser(source)):
        is_text = isinstance(source, str) and (" " in source or "\n" in source)
        advice = "; examples in memory go in a list" if is_text else ""
        raise DataError(f"{os.fspath(source)[:300]!r}: no such file or folder{advice}")
    return Path(source).expanduser()


def split_fasttext(line: str) -> tuple[str, list[str]]:
    """Split a line in fastText's format into its text and its labels."""
    return _FASTTEXT_LABEL.sub("", line).strip(" \t"), _FASTTEXT_LABEL.findall(line)


def _folder_records(path: Path, schema: TableSchema, options: ReadOptions) -> Records:
    if schema.target in (TargetType.CLASS, TargetType.NUMBER):
        return folders.class_records(path, schema, options)
    if schema.target is not TargetType.NONE:
        raise DataError(f"{path}: expected a file, found a folder\n{schema.expected}")
    files = files_under(path)
    if (kind := folders.folder_kind(path, files, schema, options)) != "text":
        return folders.media_records(path, files, kind)
    parts = [next(_file_records(file, schema, options, None)) for file in files]
    records = [record for part in parts for record in part.examples]
    return Records(records, str(path), f"{len(parts)} file(s)", upper_case=all(part.upper_case for part in parts))


def _file_records(path: Path, schema: TableSchema, options: ReadOptions, size: int | None) -> Iterator[Records]:
    name, suffix, kinds = str(path), extension(path), wanted_kinds(schema.kinds, options)
    is_plain = schema.target is TargetType.NONE and suffix not in STRUCTURED_SUFFIXES and not schema.timeline
    if suffix in ARRAY_SUFFIXES and "series" in kinds:
        return iter([series.array_records(path, schema)])
    if suffix == ".parquet":
        return table_records(objects.parquet_tables(path, schema, options, size), schema, options)
    if suffix in WORKBOOK_SUFFIXES:
        return table_records(grids.workbook_tables(path, schema, options), schema, options)
    if is_plain and any(fits(path, kind) for kind in kinds):
        return table_records([Table(name, "one file").filled([("", [Path(path.name)])], [1])], schema, options)
    lines: Iterable[str] = Lines(path, options.encoding)
    if not size and not is_large(path):  # a pipe can be read only once
        lines = list(lines)
    if not (top := list(islice(filter(str.strip, lines), 1000))):
        return iter([Records([], name, "empty file")])
    if fasta.is_fasta(suffix, top):
        return iter([fasta.fasta_records(list(lines), name, schema, options)])
    if suffix == uea.SUFFIX:
        return iter([uea.uea_records(list(lines), name, schema)])
    if is_plain:
        table = Table(name, "one item per line").filled([("", cells := list(lines))], range(1, len(cells) + 1))
        return table_records([table], schema, options)
    if suffix in JSON_SUFFIXES or re.match(r'\s*\{\s*("|$)', "".join(top[:2])):
        return table_records(_json_tables(lines, top, name, suffix, schema, options, size), schema, options)
    if suffix in (".yml", ".yaml", ".xml"):
        raise DataError(f"{name}: its records are nested, in YAML or XML; save them as JSON or as a CSV table")
    if 2 * sum(bool(split_fasttext(line)[1]) for line in top) > len(top):
        return iter([_fasttext_records(lines, name, schema)])
    if suffix in conll.SUFFIXES or (
        schema.target is TargetType.TAGS and suffix != ".csv" and not conll.is_table(top, options)
    ):
        if schema.target not in (TargetType.TAGS, TargetType.NONE):
            raise DataError(f"{name}: this task cannot read CoNLL columns\n{schema.expected}")
        return conll.conll_records(lines, name, suffix, schema, options, size)
    return table_records(grids.delimited_tables(lines, name, suffix, schema, options, size), schema, options)


def _json_tables(
    lines: Iterable[str],
    top: list[str],
    name: str,
    suffix: str,
    schema: TableSchema,
    options: ReadOptions,
    size: int | None,
) -> Iterator[Table]:
    first = top[0].strip()
    if first[0] == "[" or first == "{" or (suffix == ".json" and (len(top) == 1 or first[-1] != "}")):
        yield objects.json_table(lines, name, schema, options)
        return
    start = 1
    for part in batched(lines, size, strict=False) if size else [list(lines)]:
        yield objects.jsonl_table(part, name, schema, options, start)
        start += len(part)


def _fasttext_records(lines: Iterable[str], name: str, schema: TableSchema) -> Records:
    if schema.target not in (TargetType.CLASS, TargetType.NUMBER, TargetType.NONE):
        raise DataError(f"{name}: this task cannot read fastText lines\n{schema.expected}")
    records = Records([], name, "fastText lines")
    for number, (text, labels) in ((at, split_fasttext(line)) for at, line in enumerate(lines, 1) if line.strip()):
        target: Any = labels if len(labels) > 1 else next(iter(labels), None)
        records.examples.append(Record(f"{name}, line {number}", text, target))
    return records
