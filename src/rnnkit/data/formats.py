"""What each task reads, and which parser a source goes to."""

import os
import re
from dataclasses import replace
from pathlib import Path

from rnnkit.data import conll, folders
from rnnkit.data.examples import Dataset, Kind, ReadOptions, Source
from rnnkit.data.files import extension, files_under, read_lines
from rnnkit.data.media import MEDIA_KINDS, fits, settled_kind
from rnnkit.data.records import (
    Layout,
    Record,
    Target,
    fasttext_records,
    json_records,
    memory_records,
    split_fasttext,
    with_kind,
)
from rnnkit.data.tables import table_records
from rnnkit.errors import DataError

_TEXT_NAMES = (
    *("text", "sentence", "review", "tokens", "content", "document", "comment", "message", "tweet", "utterance"),
    *("body", "query", "question", "abstract", "文本", "评论"),
)
_CLASS_NAMES = ("label", "labels", "class", "category", "intent", "sentiment", "target", "topic", "标签", "类别")
_TABLE = "Expected a CSV, TSV or JSONL table, fastText lines or a folder a class. For example:\n  text,label\n"
_ANY: tuple[Kind, ...] = ("text", *MEDIA_KINDS)

TAGGED = Layout(
    Target.TAGS,
    ("tokens", "words", "text"),
    ("tags", "ner_tags", "labels", "slots"),
    "Expected CoNLL columns (a token and its tag a line, a blank line between sentences), CoNLL-U, or JSONL with "
    "lists `tokens` and `tags`. For example:\n  leave O\n  Taipei B-city",
)
LABELLED = Layout(
    Target.CLASS, _TEXT_NAMES, _CLASS_NAMES, _TABLE + "  a fine film,positive\n  a dull film,negative", _ANY
)
SCORED = Layout(
    Target.NUMBER,
    _TEXT_NAMES,
    ("label", "value", "score", "rating", "stars", "target"),
    _TABLE + "  a fine film,4.5\n  a dull film,2",
    _ANY,
)
KEYWORDED = Layout(
    Target.PHRASES,
    _TEXT_NAMES,
    ("keywords", "keyphrases", "labels", "label"),
    'Expected JSONL. For example:\n  {"text": "Gated networks remember", "keywords": ["gated networks"]}',
)
UNLABELLED = Layout(
    Target.NONE,
    _TEXT_NAMES,
    _CLASS_NAMES,  # not read, but they mark a header
    "Expected plain text with an item a line, or a CSV, TSV or JSONL table with a `text` column.",
)

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
STRUCTURED_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", *conll.SUFFIXES)
"""Files whose lines are not themselves the texts."""

_JSON_OBJECT = re.compile(r'\s*\{\s*"')


def read_records(source: Source, layout: Layout, options: ReadOptions) -> Dataset[Record]:
    """Parse a source. The suffix tells a file's format; where it says nothing, the first lines do."""
    if not isinstance(source, str | os.PathLike):
        return memory_records(source, layout, options)
    path = existing_path(source)
    if not path.is_dir():
        dataset = _file_records(path, layout, options)
        if dataset.examples and settled_kind(dataset.kind, layout.kinds, options, dataset.name) != dataset.kind:
            raise DataError(f"{path}: this task cannot read {dataset.format}\n{layout.expected}")
        return dataset
    if layout.target in (Target.CLASS, Target.NUMBER):
        return folders.class_records(path, layout, options)
    if layout.target is not Target.NONE:
        raise DataError(f"{path}: expected a file, found a folder\n{layout.expected}")
    files = files_under(path)
    if (kind := folders.folder_kind(path, files, layout, options)) != "text":
        return folders.media_records(path, files, kind)
    parts = [_file_records(file, layout, options) for file in files]
    return Dataset([record for part in parts for record in part.examples], str(path), f"{len(parts)} file(s)")


def existing_path(source: str | os.PathLike[str]) -> Path:
    """The path of a file or folder that exists."""
    if not os.path.exists(os.path.expanduser(source)):
        is_text = isinstance(source, str) and (" " in source or "\n" in source)
        advice = "; examples in memory go in a list" if is_text else ""
        raise DataError(f"{os.fspath(source)[:300]!r}: no such file or folder{advice}")
    return Path(source).expanduser()


def _file_records(path: Path, layout: Layout, options: ReadOptions) -> Dataset[Record]:
    name, suffix = str(path), extension(path)
    if (
        layout.target is Target.NONE
        and suffix not in STRUCTURED_SUFFIXES
        and any(fits(path, kind) for kind in layout.kinds)
    ):
        return with_kind(Dataset([Record(name, path.absolute())], name, "one file"), "", layout, options)
    lines = read_lines(path, options.encoding)
    top = [line for line in lines[:1000] if line.strip()] or [line for line in lines if line.strip()]
    if not top:
        return Dataset([], name, "empty file")
    if layout.target is Target.NONE and suffix not in STRUCTURED_SUFFIXES:
        records = [Record(f"{name}, line {number}", line) for number, line in enumerate(lines, 1)]
        dataset = with_kind(Dataset(records, name, "text, an item a line"), "", layout, options)
        return dataset if dataset.kind == "text" else replace(dataset, format="a path a line")
    if suffix in _JSON_SUFFIXES or _JSON_OBJECT.match(top[0]):
        return json_records(lines, name, layout, options)
    if 2 * sum(bool(split_fasttext(line)[1]) for line in top) > len(top):
        found = "fastText lines"
        if layout.target in (Target.CLASS, Target.NUMBER, Target.NONE):
            return fasttext_records(lines, name)
    elif suffix in conll.SUFFIXES or (layout.target is Target.TAGS and suffix != ".csv"):
        found = "CoNLL columns"
        if layout.target in (Target.TAGS, Target.NONE):
            return conll.conll_records(lines, name, suffix, layout, options)
    else:
        found = "a table"
        if layout.target is not Target.TAGS:
            return table_records(lines, name, suffix, layout, options)
    raise DataError(f"{name}: this task cannot read {found}\n{layout.expected}")
