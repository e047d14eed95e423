"""Writes output files atomically, and decides which existing files an output may replace.

An output may replace an empty file or a file of its own kind, but never an input. `check_output` applies that rule,
and every write goes through it.
"""

import csv
import io
import json
import os
import re
import secrets
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from rnnkit.errors import ModelFileError
from rnnkit.io.examples import FilePath
from rnnkit.io.files import files_under

_HEAD_BYTES = 1 << 16
_HEAD_LINES = 200
_MAX_FINGERPRINTS = 2000
_MIN_LINE_FRACTION = 2 / 3  # labelled data may also have title rows and comments
_TABS = "tab-separated columns"
_CONLL_TAG = re.compile(r" (O|[BIES]-\S+)$")
_RESULT = rb"(prediction|log_prob|vector)(_\d+)?"
_RESULTS = re.compile(rb'[^{\n]*[,\t]%b[,\t\n]|\{[^\n]*, "%b": ' % (_RESULT, _RESULT))  # a table that `predict` wrote
_PROBABILITIES = re.compile(rb"\t[01]\.\d{4}\b\t?")  # as `predict --top` prints them after each label


class FileKind(StrEnum):
    """The kinds of file that the overwrite check tells apart. Each value is the phrase used in error messages."""

    CHECKPOINT = "a checkpoint"
    MODEL = "a trained model"
    ONNX = "an ONNX model"
    REPORT = "a report"
    MIDI = "sampled music"
    PICTURE = "a picture that rnnkit drew"
    ARRAY = "a NumPy array"
    PARQUET = "a Parquet table of results"
    FOREIGN = "data that rnnkit did not write"
    TEXT = "text"


# A file is of the first kind whose pattern matches its start. Any other file is text.
_SIGNATURES = {
    FileKind.CHECKPOINT: rb'.{8}\{"__metadata__":\{"rnnkit":.{,64}\\"model\\":\{\\"run\\"',
    FileKind.MODEL: rb'.{8}\{"__metadata__":\{"rnnkit"',
    FileKind.ONNX: rb"\x08.\x12",
    FileKind.REPORT: rb"\s*<!doctype html>.{,1000}<title>rnnkit report",
    FileKind.MIDI: rb"MThd.{,54}rnnkit",
    FileKind.PICTURE: rb"\x89PNG.{,54}rnnkit",
    FileKind.ARRAY: rb"\x93NUMPY",
    FileKind.PARQUET: rb"PAR1.*rnnkit predict",
    FileKind.FOREIGN: rb".*\x00",
}


def check_output(
    path: FilePath,
    kind: FileKind,
    content: bytes = b"",
    *,
    inputs: Iterable[FilePath | None] = (),
    training_data: Collection[str] = (),
) -> None:
    """Raise ModelFileError unless an output of this kind can be written at `path` and may replace what is there.

    Args:
        content: The output or its start, once it is known.
        inputs: The files that the command reads.
        training_data: The `fingerprints` of the files that the model was trained on.
    """
    with _as_write_error(path):
        if not is_stream(path) or kind is FileKind.CHECKPOINT:
            with _temporary_file_beside(path):
                pass
        target = Path(path).expanduser()
        if not target.is_file() or not target.stat().st_size:
            return
        sources = [os.path.expanduser(each) for each in inputs if each]
        if any(os.path.exists(each) and target.samefile(each) for each in sources):
            lost = "the data that this command reads"
        elif is_stream(path):  # standard output that is redirected to a file is appended to
            return
        elif training_data and fingerprints([target])[0] in training_data:
            lost = "the model's training data"
        elif not (lost := _what_would_be_lost(_read_head(target), kind, content, target.suffix.lower())):
            return
    raise ModelFileError(f"{path}: saving there would overwrite {lost}; choose another path, or remove the file")


def _what_would_be_lost(old: bytes, kind: FileKind, new: bytes, suffix: str) -> str:
    """Describe what overwriting a file that starts with `old` would destroy, or return "" if that is safe."""
    if (found := kind_of(old)) is not kind or found is FileKind.FOREIGN:
        return found if found is FileKind.FOREIGN else f"{found} with {kind}"
    if new and kind is FileKind.MODEL:
        before, after = _model_metadata(old), _model_metadata(new)
        if after.get("int8") and before and not before.get("int8") and before.get("history") != after.get("history"):
            return "a trained model with the int8 copy of another"
    if new and kind is FileKind.TEXT:
        if _RESULTS.match(old) or _RESULTS.match(new):
            is_safe = _RESULTS.match(new) and (_RESULTS.match(old) or not _data_format(old, suffix))
            return "" if is_safe else "a table of results" if _RESULTS.match(old) else "what looks like labelled data"
        found_format = _data_format(old, suffix)
        # Results such as keywords have a varying number of fields, so one tab shows that they may have been a table.
        same_table = found_format == _TABS and b"\t" in _PROBABILITIES.sub(b"", new)
        if found_format not in ("", _data_format(new, suffix)) and not same_table:
            return f"what looks like labelled data ({found_format})"
    return ""


def kind_of(head: bytes) -> FileKind:
    """Identify the kind of a file from its first bytes."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), FileKind.TEXT)


def _read_head(path: Path) -> bytes:
    """Read the first bytes of a file. For a model, they include its whole header. Parquet's last are added."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(b"PAR1"):
            file.seek(max(path.stat().st_size - 16 * _HEAD_BYTES, 0))
            return head + file.read()
        header_size = int.from_bytes(head[:8], "little") if kind_of(head) is FileKind.MODEL else 0
        return head + file.read(min(header_size, path.stat().st_size))


def _model_metadata(head: bytes) -> dict[str, Any]:
    """Parse the JSON part of a model file. A damaged file gives an empty dict."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        header = json.loads(head[8 : 8 + int.from_bytes(head[:8], "little")])
        return dict(json.loads(header["__metadata__"]["rnnkit"])["model"])
    return {}


def _data_format(head: bytes, suffix: str) -> str:
    """Name the labelled data format that a text starts with, or return "" for plain text."""
    start = b"".join(islice(io.BytesIO(head[:_HEAD_BYTES]), _HEAD_LINES))
    text = _PROBABILITIES.sub(b"", start).decode("utf-8-sig", "replace").lstrip()
    first = text.partition("\n")[0]
    if re.match(r'\[?\s*\{\s*"', text):
        with suppress(ValueError, TypeError, RecursionError):
            return f"JSON with the fields {', '.join(json.loads(first))}"
        return "JSON"
    if text.startswith("__label__"):
        return "fastText"
    if re.search(r"(?im)^@data\s*$", text):
        return "time series"
    if suffix == ".csv" and "\t" not in first:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=max(",;", key=first.count))
        formats = [f"CSV with {len(row)} columns" if len(row) > 1 else "" for row in rows if row]
    else:
        lines = filter(str.strip, text.splitlines())
        formats = [_TABS if "\t" in line else "CoNLL" if _CONLL_TAG.search(line) else "" for line in lines]
    counts = Counter(formats).items()
    return next((name for name, count in counts if count >= max(2, _MIN_LINE_FRACTION * len(formats))), "")


def fingerprints(sources: Iterable[Any]) -> list[str]:
    """Return a "size:checksum" string for each file in these paths, to recognise training data later.

    A model stores the fingerprints, since nothing else tells its training corpus from text that it has sampled.
    """
    paths = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    found = []
    for path in islice((file for each in paths for file in files_under(each) if file.is_file()), _MAX_FINGERPRINTS):
        with suppress(OSError), path.open("rb") as file:
            found.append(f"{path.stat().st_size}:{zlib.crc32(file.read(_HEAD_BYTES)):x}")
    return found


def is_stream(path: FilePath) -> bool:
    """Whether the path is a pipe, a device such as /dev/null, or an open file descriptor such as /dev/stdout."""
    path = Path(path).expanduser()
    is_descriptor = re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)", os.path.abspath(path)) is not None
    return is_descriptor or (os.path.exists(path) and (path.is_fifo() or path.is_char_device()))


def write_atomically(path: FilePath, content: bytes) -> None:
    """Write a file atomically: on failure, `path` is left as it was."""
    with atomic_writer(path) as file:
        file.write(content)


@contextmanager
def atomic_writer(path: FilePath) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete. A stream is written to directly."""
    with _as_write_error(path):
        if is_stream(path):
            with Path(path).expanduser().open("ab") as file:
                yield file
            return
        with _temporary_file_beside(path) as (temporary, target):
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                head = _read_head(temporary)
                check_output(path, kind_of(head), head)
                temporary.chmod(target.stat().st_mode)
            temporary.replace(target)


@contextmanager
def _temporary_file_beside(path: FilePath) -> Iterator[tuple[Path, Path]]:
    """Create a temporary file beside `path`, and remove it on exit. Yields it and `path` with links resolved."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    temporary = target.parent / f".rnnkit-{secrets.token_hex(6)}.tmp"
    if os.fspath(path).endswith(("/", os.sep)) or is_stream(path) or (target.exists() and not target.is_file()):
        raise ModelFileError(f"{path}: expected the path of a file, not a folder or device")
    if not target.parent.is_dir():
        raise ModelFileError(f"{path}: cannot be written: there is no folder {target.parent}")
    if target.exists() and not os.access(target, os.W_OK):
        raise ModelFileError(f"{path}: cannot be written: the file is read-only")
    temporary.touch(exist_ok=False)
    try:
        yield temporary, target
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _as_write_error(path: FilePath) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the command line ends quietly on it
        raise
    except OSError as error:
        raise ModelFileError(f"{path}: cannot be written: {error.strerror or error}") from error
