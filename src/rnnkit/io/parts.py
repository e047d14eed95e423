"""Reads a file's records in chunks, so that the memory of `predict` does not grow with the file's length."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice
from pathlib import Path

from rnnkit.io import conll, formats
from rnnkit.io.examples import Dataset, ReadOptions
from rnnkit.io.files import extension, file_lines
from rnnkit.io.records import Record, TableSchema, json_records
from rnnkit.io.rows import table_parts
from rnnkit.io.tables import table_records

PART_LINES = 5000


@dataclass(frozen=True)
class _Lines:
    """A re-iterable view of a file's lines. Each iteration reads the file again."""

    path: Path
    encoding: str

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(file_lines(self.path, self.encoding))


def record_parts(path: Path, layout: TableSchema, options: ReadOptions) -> Iterator[list[Record]]:
    """Read a data file's records in chunks, to bound memory. A format that cannot be split comes as one chunk."""
    return (part.examples for part in _parts(path, layout, options))


def _parts(path: Path, layout: TableSchema, options: ReadOptions) -> Iterable[Dataset[Record]]:
    name, suffix, lines = str(path), extension(path), _Lines(path, options.encoding)
    top = list(islice(lines, PART_LINES + 1)) if suffix in formats.STRUCTURED_SUFFIXES and path.is_file() else []
    if len(top) > PART_LINES:
        first = next((line.lstrip() for line in top if line.strip()), "[")
        if first.startswith('{"') or (suffix in formats.JSON_SUFFIXES and not first.startswith("[")):
            chunks = enumerate(batched(lines, PART_LINES, strict=False))
            return (json_records(list(part), name, layout, options, 1 + at * PART_LINES) for at, part in chunks)
        if suffix in conll.SUFFIXES:
            return conll.conll_records(_whole_sentences(lines), name, suffix, layout, options)
        if suffix in (".csv", ".tsv") and options.kind != "series" and not formats.is_fasttext(top):
            return table_records(table_parts(lines, name, suffix, layout, options, PART_LINES), layout, options)
    return [formats.read_records(path, layout, options)]


def _whole_sentences(lines: _Lines) -> Iterator[list[str]]:
    """Group the lines of a CoNLL file into large chunks that end at sentence boundaries."""
    part = []
    for line in lines:
        part.append(line)
        if len(part) > 10 * PART_LINES and not line.strip():
            yield part
            part = []
    yield part
