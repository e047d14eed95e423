"""Reads pieces of music from MIDI files, JSON and Python objects."""

import io
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, cast

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io.examples import BROKEN, DEFAULT_OPTIONS, MEMORY, Dataset, ReadOptions, Source, show, show_all
from rnnkit.io.files import extension, files_under, read_lines, stream_lines
from rnnkit.io.formats import existing_path
from rnnkit.io.values import is_list
from rnnkit.tasks.music.midi import SUFFIXES, read_midi
from rnnkit.tasks.music.notes import NOTE, PITCHES, TEMPO, TEMPO_RANGE, as_notes, normalize_notes, notes_of_roll
from rnnkit.tasks.music.pieces import Piece

_JSON = (".json", ".jsonl")
_EXPECTED = (
    "Expected MIDI files (.mid), or piano rolls as JSON (.json): a list of pieces, each a list of steps, each a list "
    "of the MIDI pitches that sound, such as [[[60, 64, 67], [], [62]]]. Unpack an archive first."
)
_RANGES = (0, limits.BEATS), (1e-6, limits.BEATS), (0, PITCHES - 1), (1, 127), (0, 127)  # for each field of NOTE


def read_pieces(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Piece]:
    """Read the pieces that have notes. In training, an unreadable file among several is reported and skipped."""
    changes: Counter[str] = Counter()
    if isinstance(source, str | os.PathLike):
        path = existing_path(source)
        data: Dataset[Piece] = Dataset([], str(path), "")
        items: list[Any] = _music_files(path, data.skipped)
    else:
        data, items = Dataset([], MEMORY, ""), _as_list(source)
    for number, item in enumerate(items, 1):
        try:
            pieces = _pieces(item, f"example {number}", options, changes)
        except DataError as error:
            if options.kind is not None or len(items) == 1 or not isinstance(item, str | os.PathLike):
                raise
            data.note_unreadable(str(error))
            data.skipped[BROKEN] += 1
        else:
            data.examples += [piece for piece in pieces if len(piece.notes)]
            data.skipped += {"no notes": sum(not len(piece.notes) for piece in pieces)}
    if not data.examples:
        reasons = "".join(f"; skipped {count:,} ({reason})" for reason, count in data.skipped.items())
        raise DataError("\n".join([f"{data.name}: no pieces{reasons}", *data.notes, _EXPECTED]))
    rolls = all(piece.steps is not None for piece in data.examples)
    data.kind, data.format = "music", "piano rolls" if rolls else "notes, timed in beats"
    data.notes += [f"{change}: {count:,}" for change, count in changes.items() if count]
    return data


def check_pieces(batch: Iterable[Any]) -> list[Piece]:
    """Convert the inputs of `predict` to `Piece`s. Each is a `Piece`, a piano roll, or a one-piece file's path."""
    return [one_piece(item, f"input {number}") for number, item in enumerate(_as_list(batch), 1)]


def one_piece(item: Any, place: str, options: ReadOptions = DEFAULT_OPTIONS) -> Piece:
    pieces = _pieces(item, place, options, Counter())
    if len(pieces) != 1:
        raise DataError(f"{place}: expected one piece, but {item} holds {len(pieces):,}")
    return pieces[0]


def piece_inputs(sources: Sequence[Any], options: ReadOptions) -> Iterator[list[Piece]]:
    """Read pieces for prediction from files or folders. Each line of standard input is a piece as JSON, or a path."""
    for path in sources or ["-"]:
        if path != "-":
            for file in _music_files(existing_path(path), Counter()):
                yield _pieces(file, str(file), options, Counter())
            continue
        blocks = stream_lines(cast(io.BufferedIOBase, sys.stdin.buffer), "standard input", options.encoding)
        for number, line in enumerate((line.strip() for lines in blocks for line in lines), 1):
            is_path = line and not line.startswith(("[", "{"))
            item = line if is_path else _parse_json(line or "[]", "standard input", number)
            yield [one_piece(item, f"standard input, line {number}", options)]


def _as_list(batch: Any) -> list[Any]:
    if not isinstance(batch, Iterable) or isinstance(batch, str | bytes | Mapping):
        raise DataError(f"expected a list of pieces, piano rolls or paths, found a {type(batch).__name__}")
    return list(batch)


def _music_files(path: Path, skipped: Counter[str]) -> list[Path]:
    """List a folder's MIDI files or, if it has none, its JSON files. JSON beside MIDI is taken to be metadata."""
    if not path.is_dir():
        return [path]
    files = files_under(path)
    kept = [file for file in files if file.suffix.lower() in SUFFIXES]
    kept = kept or [file for file in files if extension(file) in _JSON]
    if not kept:
        raise DataError(f"{path}: no music among {show_all(file.name for file in files) or 'no files'}\n{_EXPECTED}")
    if {"train", "test"} <= {file.relative_to(path).parts[0].partition(".")[0].lower() for file in kept}:
        raise DataError(f"{path}: holds both train and test; give one of them")
    skipped += {"other files": len(files) - len(kept)}
    return kept


def _pieces(item: Any, place: str, options: ReadOptions, changes: Counter[str]) -> list[Piece]:
    if isinstance(item, Piece):
        return [item]
    if not isinstance(item, str | os.PathLike):
        return [_piece(item, place, changes)]
    path = existing_path(item)
    if path.suffix.lower() in SUFFIXES:
        return [Piece(*read_midi(path, changes), name=str(path))]
    if extension(path) not in _JSON:
        raise DataError(f"{path}: not a music file\n{_EXPECTED}")
    return [_piece(value, where, changes) for where, value in _json_values(path, options.encoding)]


def _json_values(path: Path, encoding: str) -> list[tuple[str, Any]]:
    """Parse a JSON or JSONL music file into (location for errors, JSON value), one pair per piece of music."""
    lines = read_lines(path, encoding)
    nonblank = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if extension(path) == ".jsonl" or not nonblank:
        return [(f"{path}, line {number}", _parse_json(line, str(path), number)) for number, line in nonblank]
    value = _parse_json("\n".join(lines), str(path), 1)
    if is_list(value) and not any(is_list(step) and step and isinstance(step[0], Real) for step in value):
        return [(f"{path}, piece {number}", each) for number, each in enumerate(value, 1)]
    return [(str(path), value)]


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        advice = "; a file with a piece on each line is named .jsonl" if error.msg == "Extra data" else ""
        place = f"{name}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise DataError(f"{place}: expected JSON: {error.msg}{advice}") from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{name}, line {first_line}: expected JSON: {error}") from error


def _piece(value: Any, place: str, changes: Counter[str]) -> Piece:
    if isinstance(value, Mapping):
        return _note_list(value, place, changes)
    if not is_list(value):
        raise DataError(f"{place}: expected a piece, found {show(value)}\n{_EXPECTED}")
    if len(value) > limits.BEATS:
        raise DataError(f"{place}: expected at most {limits.BEATS:,} steps, found {len(value):,}")
    steps = []
    for number, step in enumerate(value, 1):
        if not is_list(step) or not all(_within(pitch, 0, PITCHES - 1, whole=True) for pitch in step):
            raise DataError(f"{place}, step {number}: expected a list of MIDI pitches (0 to 127), found {show(step)}")
        steps.append(set(map(int, step)))
        if len(step) >= 12 and sum(pitch == 0 for pitch in step) > len(step) / 2:
            raise DataError(f"{place}, step {number}: expected the pitches that sound, found a value for every key")
        changes["doubled notes merged"] += len(step) - len(steps[-1])
    return Piece(notes_of_roll(steps), steps=len(steps), name=place)


def _note_list(value: Mapping[Any, Any], place: str, changes: Counter[str]) -> Piece:
    """Parse {"tempo": ..., "notes": [...]}, the form in which `sample` prints a piece that is not a piano roll."""
    rows, tempo = value.get("notes"), value.get("tempo", TEMPO)
    if rows is None or not is_list(rows):
        advice = "; save each split as a file of its own" if "train" in value else ""
        raise DataError(f"{place}: expected a piece, found an object with {show_all(value)}{advice}\n{_EXPECTED}")
    if not _within(tempo, *TEMPO_RANGE):
        raise DataError(f"{place}: expected a tempo of {TEMPO_RANGE[0]:g} to {TEMPO_RANGE[1]:g}, found {show(tempo)}")
    for number, row in enumerate(rows, 1):
        valid = is_list(row) and len(row) == len(_RANGES)
        valid = valid and all(_within(row[i], low, high, whole=i > 1) for i, (low, high) in enumerate(_RANGES))
        if not valid or row[0] + row[1] > limits.BEATS:
            raise DataError(f"{place}, note {number}: expected [{', '.join(NOTE.names or ())}], found {show(row)}")
    return Piece(normalize_notes(as_notes(rows), changes), float(tempo), name=place)


def _within(value: Any, low: float, high: float, whole: bool = False) -> bool:
    number: Any = value  # mypy does not take a Real for a number
    return isinstance(value, Real) and type(number) is not bool and low <= number <= high and not (whole and number % 1)
