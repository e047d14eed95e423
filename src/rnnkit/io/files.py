"""Reads text from plain files, compressed files and pipes. All the format parsers use it.

Only LF, CRLF and CR end a line. The encoding is the one given: it is never guessed.
"""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from rnnkit import limits
from rnnkit.errors import DataError, OptionError
from rnnkit.io.arrays import ARRAY_SUFFIXES
from rnnkit.io.media import SUFFIX_KINDS

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BLOCK_BYTES = 1 << 20
_LARGE_BYTES = 8 * _BLOCK_BYTES
_NOT_TEXT = {
    **dict.fromkeys((*WORKBOOK_SUFFIXES, ".numbers"), "a workbook; save the sheet as CSV (UTF-8)"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "an archive; unpack it first"),
    **dict.fromkeys((".parquet", ".arrow", ".pkl"), "a binary table; save it as CSV or JSONL"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".rtf"), "a formatted document; save it as plain text"),
    **dict.fromkeys(ARRAY_SUFFIXES, "a NumPy array"),
    **{suffix: f"one {kind} file" for suffix, kind in SUFFIX_KINDS.items()},
}


def extension(path: Path) -> str:
    """Return the lower-case suffix that names the format, ignoring compression: `.csv` for `Reviews.CSV.gz`."""
    compressed = path.suffix.lower() in _OPENERS
    return (Path(path.stem) if compressed else path).suffix.lower()


def is_large(path: Path) -> bool:
    """Whether a file is so large that reading it again costs less than holding its lines in memory."""
    return os.path.isfile(path) and os.path.getsize(path) > _LARGE_BYTES


def read_lines(path: Path, encoding: str) -> list[str]:
    """Read every line of a plain or compressed file, without line ends."""
    return list(Lines(path, encoding))


@dataclass(frozen=True)
class Lines:
    """The lines of a file, which each iteration reads again, so that they need not fit in memory."""

    path: Path
    encoding: str

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(file_lines(self.path, self.encoding))


def file_lines(path: Path, encoding: str) -> Iterator[list[str]]:
    """Yield the lines of a plain or compressed file in blocks."""
    return _lines(file_text(path, encoding), str(path))


def stream_lines(stream: io.BufferedIOBase, name: str, encoding: str) -> Iterator[list[str]]:
    """Yield the lines of a stream in blocks as they arrive, so that input from a pipe is answered at once."""
    return _lines(_stream_text(stream, name, encoding), name)


def file_text(path: Path, encoding: str) -> Iterator[str]:
    """Yield the text of a plain or compressed file in blocks that may end mid-line, with LF for every line end."""
    if kind := _NOT_TEXT.get(extension(path)):
        raise DataError(f"{path}: expected a text file, found {kind}")
    try:
        with path.open("rb") as file, _OPENERS.get(path.suffix.lower(), nullcontext)(file) as stream:
            for text in _stream_text(stream, str(path), encoding):
                if file.seekable() and stream.tell() > max(limits.UNPACKED_BYTES, limits.UNPACKING_RATIO * file.tell()):
                    raise DataError(
                        f"{path}: unpacks to over {limits.UNPACKING_RATIO} times its size, which real data does not; "
                        "if it is what you meant, unpack it first"
                    )
                yield text
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _stream_text(stream: io.BufferedIOBase, name: str, encoding: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(_decoder(encoding), translate=True)
    lines_read = 0
    more = True
    while more:
        block = stream.read1(_BLOCK_BYTES)
        more = bool(block)
        try:
            text = decoder.decode(block, final=not more)
        except UnicodeError as error:
            valid = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise _not_text(name, lines_read, valid.decode(encoding, "ignore"), encoding, "other bytes") from error
        if "\0" in text:  # UTF-16 with no byte-order mark can pass for UTF-8
            raise _not_text(name, lines_read, text.partition("\0")[0], encoding, "a NUL character")
        lines_read += text.count("\n")
        yield text


def _lines(blocks: Iterator[str], name: str) -> Iterator[list[str]]:
    unfinished: list[str] = []  # the pieces of a line whose end has not arrived
    size, number = 0, 1
    for text in blocks:
        unfinished.append(text)
        if (size := size + (len(text) if (end := text.find("\n")) < 0 else end)) > limits.LINE_CHARACTERS:
            raise DataError(f"{name}, line {number}: expected a line of at most {limits.LINE_CHARACTERS:,} characters")
        if "\n" in text:
            *lines, rest = (block := "".join(unfinished)).split("\n")
            unfinished, size, number = [rest], len(rest), number + len(lines)
            # Files that were joined by `cat` have a byte-order mark at each join.
            yield [line.lstrip("\ufeff") for line in lines] if "\ufeff" in block else lines
    if rest := "".join(unfinished).lstrip("\ufeff"):
        yield [rest]


def visible_entries(folder: Path, pattern: str = "*") -> list[Path]:
    """List a folder in sorted order, without hidden files and those that file managers leave behind."""

    def hidden(name: str) -> bool:
        return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")

    return sorted(path for path in folder.glob(pattern) if not any(map(hidden, path.relative_to(folder).parts)))


def files_under(path: Path) -> list[Path]:
    """List the visible files at any depth of a folder, or the path itself if it is a file."""
    return [entry for entry in visible_entries(path, "**/*") if entry.is_file()] if path.is_dir() else [path]


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # also refuses codecs that are not text encodings
    except LookupError as error:
        raise OptionError(f"unknown encoding {encoding!r}; common ones are utf-8, utf-16, cp1252 and gbk") from error
    return codecs.getincrementaldecoder(encoding)()


def _not_text(name: str, lines_read: int, before: str, encoding: str, found: str) -> DataError:
    line = lines_read + io.StringIO(before, newline=None).read().count("\n") + 1
    return DataError(
        f"{name}, line {line}: expected {encoding} text, found {found}. Save the file as UTF-8, "
        "or give its encoding with --encoding (such as cp1252, gbk or utf-16)"
    )
