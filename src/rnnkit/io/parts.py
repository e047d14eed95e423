"""A file's records a part at a time, so that `predict` needs no more memory for a long file than for a short one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from rnnkit.io import conll, formats
from rnnkit.io.examples import Dataset, ReadOptions
from rnnkit.io.files import extension, file_lines
from rnnkit.io.records import Layout, Record, json_records
from rnnkit.io.rows import table_parts
from rnnkit.io.tables import table_records

PART_LINES = 5000


@dataclass(frozen=True)
class _Lines:
    """A file's lines, read anew each time that they are gone through."""

    path: Path
    encoding: str

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(file_lines(self.path, self.encoding))


def record_parts(path: Path, layout: Layout, options: ReadOptions) -> Iterator[list[Record]]:
    """The records that `read_records` gives. A JSON array, and series that span rows, are read whole."""
    return (part.examples for part in _parts(path, layout, options))


def _parts(path: Path, layout: Layout, options: ReadOptions) -> Iterable[Dataset[Record]]:
    name, suffix, lines = str(path), extension(path), _Lines(path, options.encoding)
    if suffix in formats.STRUCTURED_SUFFIXES and path.is_file() and len(top := _top(lines)) > PART_LINES:
        first = next((line.lstrip() for line in top if line.strip()), "[")
        if first.startswith('{"') or (suffix in formats.JSON_SUFFIXES and not first.startswith("[")):
            return _json_parts(lines, name, layout, options)
        if suffix in conll.SUFFIXES:
            return conll.conll_records(_whole_sentences(lines), name, suffix, layout, options)
        if suffix in (".csv", ".tsv") and options.kind != "series" and not formats.is_fasttext(top):
            return table_records(table_parts(lines, name, suffix, layout, options, PART_LINES), layout, options)
    return [formats.read_records(path, layout, options)]


def _top(lines: _Lines) -> list[str]:
    return list(islice(lines, PART_LINES + 1))


def _json_parts(lines: _Lines, name: str, layout: Layout, options: ReadOptions) -> Iterator[Dataset[Record]]:
    rest, start = iter(lines), 1
    while part := list(islice(rest, PART_LINES)):
        yield json_records(part, name, layout, options, start)
        start += len(part)


def _whole_sentences(lines: _Lines) -> Iterator[list[str]]:
    """CoNLL has a token a line, so a part takes more lines."""
    part = []
    for line in lines:
        part.append(line)
        if len(part) > 10 * PART_LINES and not line.strip():
            yield part
            part = []
    yield part
