"""One reader per type of example. Each takes a path or examples in memory, and raises if it finds no examples."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

from rnnkit.errors import DataError
from rnnkit.io import fasta, formats
from rnnkit.io.examples import (
    BROKEN,
    DEFAULT_OPTIONS,
    Dataset,
    Input,
    Keyworded,
    Labelled,
    ReadOptions,
    Scored,
    Source,
    Tagged,
    Text,
    show,
    show_all,
)
from rnnkit.io.files import extension, files_under, read_lines
from rnnkit.io.labels import label_notes
from rnnkit.io.media import is_media
from rnnkit.io.records import MEMORY, Record, TableSchema, is_list
from rnnkit.io.schemes import Scheme, stray_tags
from rnnkit.io.series import load_series
from rnnkit.io.values import as_label, as_labels, as_number, as_text, as_tokens, has_decimal_commas, is_missing

_TOTALS = ("total", "total:", "grand total", "sum", "合计")


class SkipError(Exception):
    """Raised, with a reason, to skip an unusable example. `convert` counts these instead of failing."""


def read_tagged(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Tagged]:
    """Read sentences with one tag per token, or series with one tag per frame."""
    known = cache(lambda tag: as_label(tag, ""))
    places: list[str] = []

    def series(record: Record) -> Any:
        try:
            return load_series(record.input)
        except DataError as error:
            if options.kind is not None or len(records.examples) == 1:
                raise
            records.note_unreadable(str(error))
            raise SkipError(BROKEN) from error

    def example(record: Record) -> Tagged:
        tokens = series(record) if is_media(record.input) else as_tokens(record.input, record.place)
        if not is_list(record.target):
            raise DataError(f"{record.place}: expected a list of tags, found {show(record.target)}")
        if len(tokens) != len(record.target):
            counts = f"{len(tokens)} {unit}(s), found {len(record.target)}"
            raise DataError(f"{record.place}: expected a tag for each of {counts}")
        if not len(tokens):
            raise SkipError(f"no {unit}s")
        try:
            tags = list(map(known, record.target))
        except DataError, TypeError:
            tags = [as_label(tag, record.place) for tag in record.target]  # raises, with the place
        places.append(record.place)
        return Tagged(tokens, tags, None if is_missing(record.label) else as_label(record.label, record.place))

    records = formats.read_records(source, formats.TAGGED, options)
    unit = "token" if records.kind == "text" else "step"
    dataset = convert(records, example, formats.TAGGED)
    _check_tags(dataset, places)
    return dataset


def read_labelled(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Labelled]:
    """Read classification examples: texts or media, each with one label or a list of labels."""

    def example(record: Record) -> Labelled:
        text = input_of(record)
        labels = as_labels(record.target, record.place, options.label_separator)
        if labels is None and is_missing(record.target):
            raise SkipError("no label")
        return Labelled(text, (as_label(record.target, record.place),) if labels is None else tuple(labels))

    dataset = convert(formats.read_records(source, formats.LABELLED, options), example, formats.LABELLED)
    dataset.notes += label_notes(label for example in dataset.examples for label in example.labels)
    return dataset


def read_scored(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Scored]:
    """Read regression examples: texts or media, each with a number."""
    records = formats.read_records(source, formats.SCORED, options)
    decimal_comma = has_decimal_commas(records.examples)
    if decimal_comma:
        records.notes.append("numbers have decimal commas")

    def example(record: Record) -> Scored:
        text = input_of(record)
        value = as_number(record.target, record.place, decimal_comma)
        if value is None:
            raise SkipError("no number")
        if record is records.examples[-1] and records.name != MEMORY and str(text).casefold() in _TOTALS:
            raise SkipError("a spreadsheet's closing total")
        return Scored(text, value)

    return convert(records, example, formats.SCORED)


def read_keyworded(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Keyworded]:
    """Read documents with their keyphrases."""

    def example(record: Record) -> Keyworded:
        text = _text(record)
        keywords = as_labels(record.target, record.place, options.label_separator)
        if keywords is None and is_missing(record.target):
            raise SkipError("no keywords")
        if keywords is None:
            raise DataError(
                f"{record.place}: expected a list of keywords, found {show(record.target)}; "
                "if one string holds them all, say what separates them with --label-separator"
            )
        return Keyworded(text if isinstance(text, str) else " ".join(text), keywords)

    return convert(formats.read_records(source, formats.KEYWORDED, options), example, formats.KEYWORDED)


def read_items(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Text]:
    """Read unlabelled texts, such as the lines of a file."""
    return convert(formats.read_records(source, formats.UNLABELLED, options), _text, formats.UNLABELLED)


def read_stream(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[str]:
    """Read running text: one string per file or per string in memory. Every line of a file ends with a line feed."""
    if isinstance(source, str | os.PathLike) and extension(Path(source)) not in fasta.SUFFIXES:
        path = formats.existing_path(source)
        texts = {file: "\n".join([*read_lines(file, options.encoding), ""]) for file in files_under(path)}
        records = Dataset([Record(str(file), text) for file, text in texts.items()], str(path), "running text")
    else:
        records = formats.read_records(source, formats.UNLABELLED, options)

    def example(record: Record) -> str:
        if not isinstance(_text(record), str):
            raise DataError(f"{record.place}: expected running text as a string, found {show(record.input)}")
        return str(record.input)

    return convert(records, example, replace(formats.UNLABELLED, expected="Expected plain text."))


def input_of(record: Record) -> Input:
    """Return a record's media or its validated text. Raises `SkipError` if it has neither."""
    return cast(Input, record.input) if is_media(record.input) else _text(record)


def _text(record: Record) -> Text:
    if is_missing(record.input):
        raise SkipError("no text")
    text = as_text(record.input, record.place)
    if not text:
        raise SkipError("no text")
    return text.strip(" \t") if isinstance(text, str) else text


def convert[E](records: Dataset[Record], example: Callable[[Record], E], layout: TableSchema) -> Dataset[E]:
    """Validate records into examples by calling `example` on each, and count skips. Raises if none is left."""
    dataset = cast(Dataset[E], replace(records, examples=[]))
    for record in records.examples:
        try:
            dataset.examples.append(example(record))
        except SkipError as reason:
            dataset.skipped[str(reason).replace("no text", f"no {records.kind}")] += 1
    if not dataset.examples:
        reasons = "".join(f"; skipped {count:,} ({reason})" for reason, count in dataset.skipped.items())
        named = dataset.notes if dataset.skipped[BROKEN] else []
        raise DataError("\n".join([f"{dataset.name}: no examples{reasons}", *named, layout.expected]))
    return dataset


def _check_tags(dataset: Dataset[Tagged], places: list[str]) -> None:
    """Note the detected tag scheme, and reject a rare mistyped tag that would change the detection."""
    counts = Counter(tag for example in dataset.examples for tag in example.tags)
    strays = stray_tags(counts)
    if strays and sum(counts[tag] for tag in strays) < 0.01 * counts.total():
        pairs = zip(places, dataset.examples, strict=True)
        place, example = next(pair for pair in pairs if strays[0] in pair[1].tags)
        raise DataError(
            f"{place}: expected a tag with a prefix, like the others, on token "
            f"{example.tags.index(strays[0]) + 1} of this sentence; found {show(strays[0])}"
        )
    scheme = Scheme.detect(example.tags for example in dataset.examples)
    reason = f", as {show_all(strays)} lack(s) a prefix" if strays else ""
    dataset.notes.append(f"{len(counts):,} tags; scheme: {scheme.name}{reason}")
    dataset.notes += label_notes(counts)
