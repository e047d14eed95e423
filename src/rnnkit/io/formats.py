"""The column names that each task expects, and the choice of a parser for each file, folder or list."""

import os
import re
from dataclasses import replace
from pathlib import Path

from rnnkit.errors import DataError
from rnnkit.io import conll, fasta, folders, series, uea
from rnnkit.io.arrays import ARRAY_SUFFIXES
from rnnkit.io.examples import DEFAULT_OPTIONS, Dataset, Kind, ReadOptions, Source
from rnnkit.io.files import extension, files_under, read_lines
from rnnkit.io.media import MEDIA_KINDS, fits, resolve_kind, wanted_kinds
from rnnkit.io.records import (
    Record,
    TableSchema,
    TargetType,
    fasttext_records,
    json_records,
    memory_records,
    split_fasttext,
    with_kind,
)
from rnnkit.io.rows import read_table
from rnnkit.io.tables import table_records

_TEXT_NAMES = (
    *("text", "sentence", "review", "tokens", "content", "document", "comment", "message", "tweet", "utterance"),
    *("body", "query", "question", "abstract", "文本", "评论"),
)
_CLASS_NAMES = ("label", "labels", "class", "category", "intent", "sentiment", "target", "topic", "标签", "类别")
_TABLE = (
    "Expected a CSV, TSV or JSONL table with `label` and one of `text`, `audio`, `video`, `image` or `series`; "
    "fastText lines; FASTA; a .ts or .npz file; or one folder per class. For example:\n  text,label\n"
)
_ANY: tuple[Kind, ...] = ("text", *MEDIA_KINDS)

TAGGED = TableSchema(
    TargetType.TAGS,
    ("tokens", "words", "text"),
    ("tags", "ner_tags", "labels", "slots"),
    "Expected CoNLL columns (one token and its tag per line, a blank line between sentences), CoNLL-U, JSONL with "
    "lists `tokens` (or `series`) and `tags`, FASTA with tags, or a table of numbers with one time step per row. "
    "For example:\n  leave O\n  Taipei B-city",
    ("text", "series"),
)
LABELLED = TableSchema(
    TargetType.CLASS, _TEXT_NAMES, _CLASS_NAMES, _TABLE + "  a fine film,positive\n  a dull film,negative", _ANY
)
SCORED = TableSchema(
    TargetType.NUMBER,
    _TEXT_NAMES,
    ("label", "value", "score", "rating", "stars", "target"),
    _TABLE + "  a fine film,4.5\n  a dull film,2",
    _ANY,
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
    "Expected plain text with one item per line, or a CSV, TSV or JSONL table with a `text` column.",
)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
STRUCTURED_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", *conll.SUFFIXES, *fasta.SUFFIXES, uea.SUFFIX)
"""Suffixes of the formats that need parsing, unlike plain text with one item per line."""

_JSON_OBJECT = re.compile(r'\s*\{\s*"')


def read_records(source: Source, layout: TableSchema, options: ReadOptions) -> Dataset[Record]:
    """Parse a file, a folder or examples in memory. A file's format comes from its suffix, or else its first lines."""
    dataset = _source_records(source, layout, options)
    if dataset.kind == "series" and options.encoding != DEFAULT_OPTIONS.encoding:
        dataset.examples = [series.decoded(record, options.encoding) for record in dataset.examples]
    return dataset


def _source_records(source: Source, layout: TableSchema, options: ReadOptions) -> Dataset[Record]:
    if not isinstance(source, str | os.PathLike):
        return memory_records(source, layout, options)
    path = existing_path(source)
    if not path.is_dir():
        dataset = _file_records(path, layout, options)
        if dataset.examples and resolve_kind(dataset.kind, layout.kinds, options, dataset.name) != dataset.kind:
            raise DataError(f"{path}: this task cannot read {dataset.format}\n{layout.expected}")
        return dataset
    if layout.target in (TargetType.CLASS, TargetType.NUMBER):
        return folders.class_records(path, layout, options)
    if layout.target is not TargetType.NONE:
        raise DataError(f"{path}: expected a file, found a folder\n{layout.expected}")
    files = files_under(path)
    if (kind := folders.folder_kind(path, files, layout, options)) != "text":
        return folders.media_records(path, files, kind)
    parts = [_file_records(file, layout, options) for file in files]
    records = [record for part in parts for record in part.examples]
    return Dataset(records, str(path), f"{len(parts)} file(s)", upper_case=all(part.upper_case for part in parts))


def existing_path(source: str | os.PathLike[str]) -> Path:
    """Return a path with `~` expanded, or raise a DataError if it does not exist."""
    if not os.path.exists(os.path.expanduser(source)):
        is_text = isinstance(source, str) and (" " in source or "\n" in source)
        advice = "; examples in memory go in a list" if is_text else ""
        raise DataError(f"{os.fspath(source)[:300]!r}: no such file or folder{advice}")
    return Path(source).expanduser()


def is_fasttext(top: list[str]) -> bool:
    """Whether most of a file's first lines have fastText's labels."""
    return 2 * sum(bool(split_fasttext(line)[1]) for line in top) > len(top)


def _file_records(path: Path, layout: TableSchema, options: ReadOptions) -> Dataset[Record]:
    name, suffix, kinds = str(path), extension(path), wanted_kinds(layout.kinds, options)
    if suffix in ARRAY_SUFFIXES and "series" in kinds:
        return series.array_records(path, layout)
    is_plain = layout.target is TargetType.NONE and suffix not in STRUCTURED_SUFFIXES
    if is_plain and any(fits(path, kind) for kind in kinds):
        return with_kind(Dataset([Record(name, Path(path.name))], name, "one file"), "", layout, options)
    lines = read_lines(path, options.encoding)
    top = [line for line in lines[:1000] if line.strip()] or [line for line in lines if line.strip()]
    if not top:
        return Dataset([], name, "empty file")
    if fasta.is_fasta(suffix, top):
        return fasta.fasta_records(lines, name, layout, options)
    if suffix == uea.SUFFIX:
        return uea.uea_records(lines, name, layout)
    if is_plain:
        records = [Record(f"{name}, line {number}", line) for number, line in enumerate(lines, 1)]
        dataset = with_kind(Dataset(records, name, "text, one item per line"), "", layout, options)
        return dataset if dataset.kind == "text" else replace(dataset, format="one path per line")
    if suffix in JSON_SUFFIXES or _JSON_OBJECT.match(top[0]):
        return json_records(lines, name, layout, options)
    return _column_records(lines, top, name, suffix, layout, options)


def _column_records(
    lines: list[str], top: list[str], name: str, suffix: str, layout: TableSchema, options: ReadOptions
) -> Dataset[Record]:
    """Parse fastText lines, CoNLL columns or a table. `top` holds the first non-blank lines."""
    tags = layout.target is TargetType.TAGS
    if is_fasttext(top):
        if layout.target in (TargetType.CLASS, TargetType.NUMBER, TargetType.NONE):
            return fasttext_records(lines, name)
        raise DataError(f"{name}: this task cannot read fastText lines\n{layout.expected}")
    may_be_conll = suffix in conll.SUFFIXES or (tags and suffix != ".csv")
    if not may_be_conll or (suffix == ".tsv" and (options.kind == "series" or series.names_a_label(top[0]))):
        table = read_table(lines, name, suffix, layout, options)
        if (dataset := series.long_records(table, layout, options)) is not None:
            return dataset
        if not tags:
            return next(table_records([table], layout, options))
    if may_be_conll and layout.target in (TargetType.TAGS, TargetType.NONE):
        return next(conll.conll_records([lines], name, suffix, layout, options))
    found = "CoNLL columns" if may_be_conll else "a table"
    raise DataError(f"{name}: this task cannot read {found}\n{layout.expected}")
