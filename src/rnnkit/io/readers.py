"""One reader per type of example. Each takes a path or examples in memory, and raises if it finds no examples."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from itertools import compress, repeat
from pathlib import Path
from typing import Any, cast

import numpy as np

from rnnkit.errors import DataError
from rnnkit.io import fasta, formats
from rnnkit.io.arrays import as_series
from rnnkit.io.examples import (
    BROKEN,
    DEFAULT_OPTIONS,
    MEMORY,
    Dataset,
    Fields,
    Input,
    Keyworded,
    Labelled,
    ReadOptions,
    Scored,
    Source,
    Tagged,
    Text,
    collector_paused,
    show,
    show_all,
)
from rnnkit.io.files import extension, files_under, read_lines
from rnnkit.io.labels import class_labels, label_names, label_notes, label_type, named
from rnnkit.io.media import is_media
from rnnkit.io.records import Record, Records
from rnnkit.io.schemes import Scheme, stray_tags
from rnnkit.io.table import TableSchema
from rnnkit.io.values import (
    as_label,
    as_labels,
    as_number,
    as_text,
    as_tokens,
    canonical,
    has_decimal_commas,
    is_list,
    is_missing,
    parsed,
)

_PARTS = "(begin|beg|inside|in|middle|end|last|single|unit)"
_PREFIX_AS_WORD = re.compile(rf"^{_PARTS}(?=[-_.:/])|(?<=[-_.:/]){_PARTS}$|^(outside|out|other)$", re.IGNORECASE)
_TOTALS = ("total", "total:", "grand total", "sum", "合计")


class SkipError(Exception):
    """Raised, with a reason, to skip an unusable example. `convert` counts these instead of failing."""


def read_tagged(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Tagged]:
    """Read sentences with one tag per token, or series with one tag per frame."""
    return tagged_examples(formats.read_records(source, formats.TAGGED, options), options, label_names(options))


def tagged_examples(records: Records, options: ReadOptions, names: list[str]) -> Dataset[Tagged]:
    """Validate records of tokens or frames and their tags. `names` are those of tags that are numbers."""
    spellings = {canonical(tag): tag for tag in options.labels}

    def as_tag(value: Any, place: str) -> str:
        tag = named(as_label(value, place), names, place)
        return spellings.setdefault(canonical(tag), tag)

    known = cache(lambda tag: as_tag(tag, ""))
    places: list[str] = []

    def series(record: Record) -> Any:
        try:
            return formats.load_series(record.input)
        except DataError as error:
            if options.kind is not None or len(records.examples) == 1:
                raise
            records.note_unreadable(str(error))
            raise SkipError(BROKEN) from error

    def example(record: Record) -> Tagged:
        tokens = series(record) if is_media(record.input) else as_tokens(record.input, record.input_place)
        place, written = record.target_place, parsed(record.target, record.target_place)
        if not is_list(written):
            raise DataError(f"{place}: expected a list of tags, found {show(written)}")
        if len(tokens) != len(written):
            raise DataError(f"{place}: expected a tag for each of {len(tokens)} {unit}(s), found {len(written)}")
        if not len(tokens):
            raise SkipError(f"no {unit}s")
        try:
            tags = list(map(known, written))
        except DataError, TypeError:
            tags = [as_tag(tag, place) for tag in written]  # raises, with the place
        places.append(record.place)
        return Tagged(tokens, tags, None if is_missing(record.label) else as_label(record.label, record.place))

    unit = "token" if records.kind == "text" else "step"
    dataset = convert(records, example, formats.TAGGED)
    dataset.labels = list(spellings.values())
    if unit == "step" and not names:
        dataset.label_type = label_type(record.target for record in records.examples)
    elif not (names or options.kind or records.upper_case) and all(map(str.isdecimal, spellings)):
        raise DataError(
            f"{places[0]}: the tags are numbers, which do not tell spans from the tokens outside them; give their "
            "names from 0 on, separated by commas, with --label-names (such as O,B-PER,I-PER)"
        )
    short = {tag: _PREFIX_AS_WORD.sub(lambda word: word[0][0].upper(), tag) for tag in dataset.labels}
    renames = [f"{tag}={new}" for tag, new in short.items() if tag != new and not (names or options.labels)]
    if renames and not Scheme.detect([list(short)]).has_prefixes and Scheme.detect([list(short.values())]).has_prefixes:
        advice = f"rename them with --label-names {shlex.quote(','.join(renames))}"
        raise DataError(f"{dataset.name}: the tags seem to mark spans, in an unknown scheme; {advice}")
    _check_tags(dataset, places)
    return dataset


@collector_paused()
def read_labelled(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Labelled]:
    """Read classification examples: texts or media, each with one label or a list of labels."""
    records = formats.read_records(source, formats.LABELLED, options)
    labels = class_labels(records, options)
    inputs, targets = records.values("input"), iter(labels)
    if records.table and not records.table.typed and set(map(type, inputs)) == {str} and None not in labels:
        texts = list(map(str.strip, inputs, repeat(" \t")))  # decoded text is valid, so no call per row is needed
        if all(texts) and not any(map(str.isspace, texts)):
            return _dataset(records, list(map(tuple.__new__, repeat(Labelled), zip(texts, labels, strict=True))))

    def example(record: Record) -> Labelled:
        own, input = next(targets), input_of(record)
        if own is None:
            raise SkipError("no label")
        return Labelled(input, own)

    return convert(records, example, formats.LABELLED)


@collector_paused()
def read_scored(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Scored]:
    """Read regression examples: texts or media, each with a number."""
    records = formats.read_records(source, formats.SCORED, options)
    if records.kind == "series" and any(is_list(parsed(each.target, each.place)) for each in records.examples[:1]):
        if options.per_step is False:
            raise DataError(f"{records.name}: expected one number for each series, as the model was trained on")
        dataset = convert(records, _step_scored, formats.SCORED)
        dataset.reading = {"per_step": True}
        return dataset
    if options.per_step:
        raise DataError(f"{records.name}: expected a number for each step of a series, as the model was trained on")
    decimal_comma = has_decimal_commas(record.target for record in records.examples)
    if decimal_comma:
        records.notes.append("numbers have decimal commas")

    def example(record: Record) -> Scored:
        text = input_of(record)
        value = as_number(record.target, record.target_place, decimal_comma)
        if value is None:
            raise SkipError("no number")
        if record is records.examples[-1] and records.name != MEMORY and str(text).casefold() in _TOTALS:
            raise SkipError("a spreadsheet's closing total")
        return Scored(text, value)

    return convert(records, example, formats.SCORED)


def _step_scored(record: Record) -> Scored:
    series, place = formats.load_series(record.input), record.target_place
    values = as_series(parsed(record.target, place), place)
    if values.shape != (len(series), 1):
        raise DataError(f"{place}: expected a number for each of {len(series)} step(s), found {show(record.target)}")
    if np.isnan(values).all():
        raise SkipError("no number")
    return Scored(series, np.asarray(values)[:, 0])


def read_keyworded(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Keyworded]:
    """Read documents with their keyphrases."""

    def example(record: Record) -> Keyworded:
        text = _text(record)
        keywords = as_labels(record.target, record.target_place, options.label_separator)
        if keywords is None and is_missing(record.target):
            raise SkipError("no keywords")
        if keywords is None:
            raise DataError(
                f"{record.target_place}: expected a list of keywords, found {show(record.target)}; "
                "if one string holds them all, say what separates them with --label-separator"
            )
        return Keyworded(text if isinstance(text, str) else " ".join(text), list(dict.fromkeys(keywords)))

    return convert(formats.read_records(source, formats.KEYWORDED, options), example, formats.KEYWORDED)


def read_items(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Text]:
    """Read unlabelled texts, such as the lines of a file."""
    return convert(formats.read_records(source, formats.UNLABELLED, options), _text, formats.UNLABELLED)


def read_stream(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[str]:
    """Read running text: one string per file or per string in memory. Every line of a file ends with a line feed."""
    if isinstance(source, str | os.PathLike) and extension(Path(source)) not in fasta.SUFFIXES:
        path = formats.existing_path(source)
        texts = {file: "\n".join([*read_lines(file, options.encoding), ""]) for file in files_under(path)}
        records = Records([Record(str(file), text) for file, text in texts.items()], str(path), "running text")
    else:
        records = formats.read_records(source, formats.UNLABELLED, options)

    def example(record: Record) -> str:
        if not isinstance(_text(record), str):
            raise DataError(f"{record.place}: expected running text as a string, found {show(record.input)}")
        return str(record.input)

    return convert(records, example, replace(formats.UNLABELLED, expected="Expected plain text."))


def input_of(record: Record) -> Input:
    """Return a record's media or its validated text. Raises `SkipError` if it has neither."""
    if type(input := record.input) is str and input.isascii() and not input.isspace() and input:  # the usual case
        return input.strip(" \t")
    if isinstance(input, Fields):
        if not any(input.texts) and all(value is None for value in input.features.values()):
            raise SkipError("no text")
        return input
    return cast(Input, input) if is_media(input) else _text(record)


def _text(record: Record) -> Text:
    if is_missing(record.input):
        raise SkipError("no text")
    text = as_text(record.input, record.input_place)
    if not text:
        raise SkipError("no text")
    return text.strip(" \t") if isinstance(text, str) else text


def _dataset[E](records: Records, examples: list[E]) -> Dataset[E]:
    return Dataset(examples, *(getattr(records, each.name) for each in fields(Dataset)[1:]))


def convert[E](records: Records, example: Callable[[Record], E], schema: TableSchema) -> Dataset[E]:
    """Validate records into examples by calling `example` on each, and count skips. Raises if none is left."""
    dataset: Dataset[E] = _dataset(records, [])
    kept = [True] * len(records.examples)
    for index, record in enumerate(records.examples):
        try:
            dataset.examples.append(example(record))
        except SkipError as reason:
            dataset.skipped[str(reason).replace("no text", f"no {records.kind}")] += 1
            kept[index] = False
    dataset.groups = records.groups and list(compress(records.groups, kept))
    if not dataset.examples:
        reasons = "".join(f"; skipped {count:,} ({reason})" for reason, count in dataset.skipped.items())
        broken = dataset.notes if dataset.skipped[BROKEN] else []
        raise DataError("\n".join([f"{dataset.name}: no examples{reasons}", *broken, schema.expected]))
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
