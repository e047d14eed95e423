"""Records, which are unvalidated inputs and targets, and their parsers for JSON, fastText and examples in memory."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rnnkit.errors import DataError
from rnnkit.io.examples import Dataset, Kind, ReadOptions, show, show_all
from rnnkit.io.media import MEDIA_KINDS, as_media, is_media, kind_of, media_column, resolve_kind, wanted_kinds

MEMORY = "examples in memory"
_SEGMENT_STARTS = ("start", "offset", "start_time", "begin")
FASTTEXT_PREFIX = "__label__"
_FASTTEXT_LABEL = re.compile(rf"(?<![^ \t]){FASTTEXT_PREFIX}([^ \t]*)[ \t]*")


class Record(NamedTuple):
    """One unvalidated example. `place` is its location for error messages, such as "a.csv, line 3"."""

    place: str
    input: Any
    target: Any = None
    label: Any = None  # of a whole tagged sentence
    extras: Mapping[str, Any] = MappingProxyType({})  # unvalidated values of the fields in `TableSchema.extras`


class TargetType(Enum):
    """The type of target that a task predicts."""

    NONE = "nothing"
    CLASS = "label"
    NUMBER = "number"
    PHRASES = "keywords"
    TAGS = "tags"
    TEXT = "text"


@dataclass(frozen=True)
class TableSchema:
    """The column names and the types of input and target that a task reads. Names are lower-case, preferred first."""

    target: TargetType
    input_names: tuple[str, ...]
    target_names: tuple[str, ...]
    expected: str  # the formats, with an example, for messages
    kinds: tuple[Kind, ...] = ("text",)
    extras: tuple[str, ...] = ()  # further fields or columns to read where they exist
    in_order: bool = False  # whether, of two columns that no name tells apart, the first is the input

    def extras_among(self, names: Iterable[Any]) -> dict[str, Any]:
        """Find the task's optional columns among `names`, as a dict from lower-case name to the name as written."""
        wanted = self.extras + (_SEGMENT_STARTS if "audio" in self.kinds else ())
        return {key: name for name in names if (key := str(name).strip().casefold()) in wanted}


def is_list(value: object) -> bool:
    """Whether a value is an ordered collection; a string is not one."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def with_kind(dataset: Dataset[Record], column: object, layout: TableSchema, options: ReadOptions) -> Dataset[Record]:
    """Set `dataset.kind` (text, audio, ...) from its inputs, and convert any media to paths or arrays in place."""
    if not dataset.examples:
        return dataset
    folder, inputs = Path(dataset.name).parent, [record.input for record in dataset.examples]
    wanted = wanted_kinds(layout.kinds, options)
    found = kind_of(column, inputs, wanted, folder)
    if list(wanted) == ["text"] and isinstance(inputs[0], str) and not _names_media(column, inputs, folder):
        found = "text"  # file names can be texts too
    dataset.kind = resolve_kind(found, layout.kinds, options, dataset.name)
    for index, (place, value, *_) in enumerate(dataset.examples):
        if dataset.kind != "text":
            blank = value is None or isinstance(value, float) or (isinstance(value, str) and not value.strip())
            media = None if blank else as_media(value, dataset.kind, place, folder)
            dataset.examples[index] = dataset.examples[index]._replace(input=media)
        elif type(value) is not str and is_media(value):
            raise DataError(f"{place}: expected text or a list of tokens, found {show(value)}")
    if dataset.kind != "text":
        _refuse_segments(dataset.examples)
    return dataset


def _refuse_segments(records: list[Record]) -> None:
    starts: dict[Path, list[Any]] = {}
    for record in (record for record in records if isinstance(record.input, Path)):
        start = [record.extras.get(name) for name in _SEGMENT_STARTS]
        if starts.setdefault(record.input, start) != start:
            raise DataError(
                f"{record.place}: expected a file for each example, found another segment of {show(record.input)}; "
                "files are read whole, so cut them first"
            )


def _names_media(column: object, inputs: list[Any], folder: Path) -> bool:
    return str(column).strip().casefold() in MEDIA_KINDS or os.path.isfile(folder / inputs[0])


def memory_records(examples: Iterable[Any], layout: TableSchema, options: ReadOptions) -> Dataset[Record]:
    """Parse examples in memory: `(input, target)` pairs, bare inputs if there is no target, or dicts as in JSONL."""
    shape = "inputs" if layout.target is TargetType.NONE else f"(input, {layout.target.value}) pairs"
    if not isinstance(examples, Iterable) or isinstance(examples, Mapping | bytes) or hasattr(examples, "columns"):
        raise DataError(f"expected a path or a list of {shape}, found a {type(examples).__name__}")
    placed = [(f"example {number}", example) for number, example in enumerate(examples, 1)]
    if placed and isinstance(placed[0][1], Mapping):
        return _object_records(placed, MEMORY, "dicts", layout, options)
    if layout.target is TargetType.NONE:
        return with_kind(Dataset([Record(*each) for each in placed], MEMORY, shape), "", layout, options)
    sizes = (2, 3) if layout.target is TargetType.TAGS else (2,)
    for place, example in placed:
        if not is_list(example) or len(example) not in sizes:
            raise DataError(f"{place}: expected one of a list of {shape}, found {show(example)}")
    records = [Record(place, *example) for place, example in placed]
    return with_kind(Dataset(records, MEMORY, shape), "", layout, options)


def json_records(
    lines: list[str], name: str, layout: TableSchema, options: ReadOptions, start: int = 1
) -> Dataset[Record]:
    """Parse JSONL, or one JSON array of objects. `start` is the line number of the first of `lines`.

    Where there is no target, a blank line is a record without an input, so that results stay aligned with the lines.
    """
    if next((line for line in lines if line.strip()), "").lstrip().startswith("["):
        values = _parse_json("\n".join(lines), name, start)
        placed = [(f"{name}, item {number}", value) for number, value in enumerate(values, 1)]
        return _object_records(placed, name, "JSON", layout, options)
    numbered = [(number, line) for number, line in enumerate(lines, start) if line.strip()]
    placed = [(f"{name}, line {number}", _parse_json(line, name, number)) for number, line in numbered]
    dataset = _object_records(placed, name, "JSONL", layout, options)
    if layout.target is TargetType.NONE:
        filled, blank = iter(dataset.examples), dict.fromkeys(layout.extras)
        dataset.examples = [
            next(filled) if line.strip() else Record(f"{name}, line {number}", None, extras=blank)
            for number, line in enumerate(lines, start)
        ]
    return dataset


def split_fasttext(line: str) -> tuple[str, list[str]]:
    """Split a line in fastText's format into its text and its labels."""
    return _FASTTEXT_LABEL.sub("", line).strip(" \t"), _FASTTEXT_LABEL.findall(line)


def fasttext_records(lines: list[str], name: str) -> Dataset[Record]:
    """Parse fastText's format: one example per line, with `__label__` before each label."""
    records = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            text, labels = split_fasttext(line)
            target = labels if len(labels) > 1 else next(iter(labels), None)
            records.append(Record(f"{name}, line {number}", text, target))
    return Dataset(records, name, "fastText lines")


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}"
        raise DataError(f"{place}: expected one JSON object per line; {error.msg} (column {error.colno})") from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{name}, line {first_line}: expected one JSON object per line; {error}") from error


def _object_records(
    placed: list[tuple[str, Any]], name: str, format_name: str, layout: TableSchema, options: ReadOptions
) -> Dataset[Record]:
    dataset: Dataset[Record] = Dataset([], name, format_name)
    for place, value in placed:
        if not isinstance(value, Mapping):
            raise DataError(f"{place}: expected an object with named fields, found {show(value)}\n{layout.expected}")
    if not placed:
        return dataset
    keys = list(dict.fromkeys(key for _, value in placed for key in value))
    media = _media_key(keys, [value for _, value in placed[:1000]], name, layout, options)
    if layout.in_order and not media and len(keys) == 2 and _has_no_names(keys, layout, options):
        picked = keys[: 1 if layout.target is TargetType.NONE else 2]
    else:
        picked = _picked_keys(keys, media, name, layout, options)
    label = next((key for key in keys if key in ("label", "intent") and key not in picked), None)
    extras = layout.extras_among(keys)
    dataset.format += f" (fields {show_all(picked)})"
    for place, value in placed:
        if missing := [key for key in picked if key not in value]:
            raise DataError(f"{place}: expected the field {show(missing[0])}, found {show_all(value) or 'none'}")
        record = Record(place, *(value[key] for key in picked))
        if extras:
            record = record._replace(extras={extra: value[key] for extra, key in extras.items() if key in value})
        dataset.examples.append(record._replace(label=value.get(label)) if layout.target is TargetType.TAGS else record)
    return with_kind(dataset, picked[0], layout, options)


def _has_no_names(keys: list[Any], layout: TableSchema, options: ReadOptions) -> bool:
    known = (*layout.input_names, *layout.target_names, "id")
    picks = options.text_column, options.label_column
    return picks == (None, None) and not any(str(key).strip().casefold() in known for key in keys)


def _picked_keys(keys: list[Any], media: Any, name: str, layout: TableSchema, options: ReadOptions) -> list[Any]:
    """Return the key of the input field and, if the task has a target, the key of the target field."""
    picked = [media or _pick_key(keys, layout.input_names, options.text_column, "--text-column", name, layout)]
    if layout.target is TargetType.NONE:
        return picked
    if media and len(keys) == 2 and options.label_column is None:
        return picked + [key for key in keys if key != media]
    return [*picked, _pick_key(keys, layout.target_names, options.label_column, "--label-column", name, layout)]


def _media_key(
    keys: list[Any], objects: list[Mapping[Any, Any]], name: str, layout: TableSchema, options: ReadOptions
) -> Any:
    """Return the name of the JSON field that holds audio, video, series or images, or None if there is none."""
    if options.text_column is not None:
        return None
    fields = [key for key in keys if str(key).strip().casefold() not in (*layout.target_names, *layout.extras)]
    has_text = any(str(key).strip().casefold() in layout.input_names for key in keys)
    columns = [[each.get(key) for each in objects] for key in fields]
    kinds = wanted_kinds(layout.kinds, options)
    index = media_column(fields, columns, kinds, has_text and "text" in kinds, Path(name).parent)
    if index is None and not has_text:
        return next((key for key in fields if key in MEDIA_KINDS), None)
    return None if index is None else fields[index]


def _pick_key(
    keys: list[Any], names: tuple[str, ...], chosen: str | None, flag: str, name: str, layout: TableSchema
) -> Any:
    wanted = names if chosen is None else (str(chosen).strip().casefold(),)
    for group in (wanted[:1], wanted[1:]):
        matches = [key for key in keys if str(key).strip().casefold() in group]
        if len(matches) == 1:
            return matches[0]
    raise DataError(
        f"{name}: expected one field named {show(wanted[0])}, found {show_all(keys) or 'none'}; "
        f"pick one with {flag}\n{layout.expected}"
    )
