"""Records: an input and a target as a format holds them, before either is checked."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnkit.data.examples import Dataset, ReadOptions, show, show_all
from rnnkit.data.files import files_under, read_lines, visible_entries
from rnnkit.errors import DataError

MEMORY = "examples in memory"
FASTTEXT_PREFIX = "__label__"
_FASTTEXT_LABEL = re.compile(rf"(?<![^ \t]){FASTTEXT_PREFIX}([^ \t]*)[ \t]*")


class Record(NamedTuple):
    """One example, unchecked. `place` says where it stands, for messages."""

    place: str
    input: Any
    target: Any = None
    label: Any = None  # of a whole tagged sentence


class Target(Enum):
    """The kind of value that a task learns to give."""

    NONE = "nothing"
    CLASS = "label"
    NUMBER = "number"
    PHRASES = "keywords"
    TAGS = "tags"


@dataclass(frozen=True)
class Layout:
    """What a task reads. Each tuple of names is in lower case and starts with the documented one."""

    target: Target
    input_names: tuple[str, ...]
    target_names: tuple[str, ...]
    expected: str  # the formats, with an example, for messages


def is_list(value: object) -> bool:
    """Whether a value is an ordered collection; a string is not one."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def memory_records(examples: Iterable[Any], layout: Layout, options: ReadOptions) -> Dataset[Record]:
    """Examples in memory: `(input, target)` pairs, plain inputs where there is no target, or dicts as in JSONL."""
    shape = "inputs" if layout.target is Target.NONE else f"(input, {layout.target.value}) pairs"
    if not isinstance(examples, Iterable) or isinstance(examples, Mapping | bytes) or hasattr(examples, "columns"):
        raise DataError(f"expected a path or a list of {shape}, found a {type(examples).__name__}")
    placed = [(f"example {number}", example) for number, example in enumerate(examples, 1)]
    if placed and isinstance(placed[0][1], Mapping):
        return _object_records(placed, MEMORY, "dicts", layout, options)
    if layout.target is Target.NONE:
        return Dataset([Record(place, example) for place, example in placed], MEMORY, shape)
    sizes = (2, 3) if layout.target is Target.TAGS else (2,)
    for place, example in placed:
        if not is_list(example) or len(example) not in sizes:
            raise DataError(f"{place}: expected one of a list of {shape}, found {show(example)}")
    return Dataset([Record(place, *example) for place, example in placed], MEMORY, shape)


def json_records(lines: list[str], name: str, layout: Layout, options: ReadOptions, start: int = 1) -> Dataset[Record]:
    """A JSON object a line, or one JSON array of objects. `start` is the number of the first of the lines."""
    if next((line for line in lines if line.strip()), "").lstrip().startswith("["):
        values = _parse_json("\n".join(lines), name, start)
        placed = [(f"{name}, item {number}", value) for number, value in enumerate(values, 1)]
        return _object_records(placed, name, "JSON", layout, options)
    numbered = [(number, line) for number, line in enumerate(lines, start) if line.strip()]
    placed = [(f"{name}, line {number}", _parse_json(line, name, number)) for number, line in numbered]
    return _object_records(placed, name, "JSONL", layout, options)


def split_fasttext(line: str) -> tuple[str, list[str]]:
    """The text and the labels of a line in fastText's format."""
    return _FASTTEXT_LABEL.sub("", line).strip(" \t"), _FASTTEXT_LABEL.findall(line)


def fasttext_records(lines: list[str], name: str) -> Dataset[Record]:
    """fastText's format: an item a line, with `__label__` before each label."""
    records = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            text, labels = split_fasttext(line)
            target = labels if len(labels) > 1 else next(iter(labels), None)
            records.append(Record(f"{name}, line {number}", text, target))
    return Dataset(records, name, "fastText lines")


def folder_records(folder: Path, encoding: str) -> Dataset[Record]:
    """A folder for each class, with a file for each item."""
    dataset: Dataset[Record] = Dataset([], str(folder), "a folder a class")
    entries = visible_entries(folder)
    classes = [entry for entry in entries if entry.is_dir()]
    if not classes:
        found = show_all(entry.name for entry in entries) or "nothing"
        raise DataError(f"{folder}: expected a file, or a folder with a folder for each class; it holds {found}")
    if {"train", "test"} <= {entry.name.lower() for entry in classes}:
        raise DataError(f"{folder}: 'train' and 'test' are not classes; name one of those folders instead")
    if len(entries) > len(classes):
        dataset.skipped["file outside a class's folder"] = len(entries) - len(classes)
    for entry in classes:
        for path in files_under(entry):
            dataset.examples.append(Record(str(path), "\n".join(read_lines(path, encoding)), entry.name))
    return dataset


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}"
        raise DataError(f"{place}: expected a JSON object a line; {error.msg} (column {error.colno})") from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{name}, line {first_line}: expected a JSON object a line; {error}") from error


def _object_records(
    placed: list[tuple[str, Any]], name: str, format_name: str, layout: Layout, options: ReadOptions
) -> Dataset[Record]:
    dataset: Dataset[Record] = Dataset([], name, format_name)
    for place, value in placed:
        if not isinstance(value, Mapping):
            raise DataError(f"{place}: expected an object with named fields, found {show(value)}\n{layout.expected}")
    if not placed:
        return dataset
    keys = list(dict.fromkeys(key for _, value in placed for key in value))
    picked = [_pick_key(keys, layout.input_names, options.text_column, "--text-column", name, layout)]
    if layout.target is not Target.NONE:
        picked.append(_pick_key(keys, layout.target_names, options.label_column, "--label-column", name, layout))
    label = next((key for key in keys if key in ("label", "intent") and key not in picked), None)
    dataset.format += f" (fields {show_all(picked)})"
    for place, value in placed:
        if missing := [key for key in picked if key not in value]:
            raise DataError(f"{place}: expected the field {show(missing[0])}, found {show_all(value) or 'none'}")
        record = Record(place, *(value[key] for key in picked))
        dataset.examples.append(record._replace(label=value.get(label)) if layout.target is Target.TAGS else record)
    return dataset


def _pick_key(keys: list[Any], names: tuple[str, ...], chosen: str | None, flag: str, name: str, layout: Layout) -> Any:
    wanted = names if chosen is None else (str(chosen).strip().casefold(),)
    for group in (wanted[:1], wanted[1:]):
        matches = [key for key in keys if str(key).strip().casefold() in group]
        if len(matches) == 1:
            return matches[0]
    raise DataError(
        f"{name}: expected one field named {show(wanted[0])}, found {show_all(keys) or 'none'}; "
        f"pick one with {flag}\n{layout.expected}"
    )
