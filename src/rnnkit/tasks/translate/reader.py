"""Reads the examples of `translate`: sources with their reference translations."""

from collections.abc import Hashable
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from rnnkit.errors import DataError
from rnnkit.io import formats
from rnnkit.io.examples import DEFAULT_OPTIONS, Dataset, Input, ReadOptions, Segment, Source, show, show_all
from rnnkit.io.readers import SkipError, convert, input_of
from rnnkit.io.records import Record
from rnnkit.io.table import TableSchema, TargetType
from rnnkit.io.values import as_label, as_tokens, is_list, is_missing
from rnnkit.tasks.translate.lexicon import lexicon_records

TRANSLATED = TableSchema(
    TargetType.TEXT,
    ("source", "src", "input", "text", "word", "audio"),
    ("target", "tgt", "trg", "output", "translation", "pronunciation", "reference", "references", "targets"),
    "Expected a CSV, TSV or JSONL table with `source` (or `audio`) and `target`. For example:\n"
    "  source,target\n  Ein Hund rennt.,A dog runs.",
    kinds=("text", "audio"),
    in_order=True,
)


class Pair(NamedTuple):
    """A translation example: a source, which is text or audio, and its reference translations."""

    source: Input
    targets: tuple[str, ...]
    """The reference translations, any of which is a correct output."""

    def describe(self) -> str:
        return f"{show(self.source, 80)} -> {show_all(self.targets, 4)}"


def read_pairs(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Pair]:
    """Read translation examples, merging rows with the same source so that none leaks into validation."""
    records = lexicon_records(source, options) or formats.read_records(source, TRANSLATED, options)
    dataset = convert(records, _pair, TRANSLATED)
    pairs: dict[Hashable, tuple[Input, dict[str, None], str | None]] = {}
    for (input, targets), group in zip(dataset.examples, dataset.groups or repeat(None), strict=False):
        key = (
            input if isinstance(input, str | Path | Segment) else tuple(input) if isinstance(input, list) else id(input)
        )
        pairs.setdefault(key, (input, {}, group))[1].update(dict.fromkeys(targets))
    if repeats := len(dataset.examples) - len(pairs):
        dataset.notes.append(f"{repeats:,} more row(s) repeat a source, and are further references for it")
    dataset.examples = [Pair(input, tuple(targets)) for input, targets, _ in pairs.values()]
    dataset.groups = dataset.groups and [group for _, _, group in pairs.values()]
    return dataset


def _pair(record: Record) -> Pair:
    source = input_of(record)
    values = _references(record) if is_list(record.target) else [record.target]
    if not (targets := tuple(as_label(value, record.target_place) for value in values if not is_missing(value))):
        raise SkipError("no target")
    return Pair(source, targets)


def _references(record: Record) -> list[Any]:
    """Interpret a list in the target column: as several references, or as one reference's tokens.

    Single words count as tokens if the source is pre-tokenised too. A tuple always holds references.
    """
    values = as_tokens(record.target, record.place)
    if len(values) < 2 or isinstance(record.target, tuple) or any(" " in value.strip() for value in values):
        return list(values)
    if isinstance(record.input, list):
        return [" ".join(values)]
    raise DataError(
        f"{record.place}: cannot tell whether {show(values)} is one target's tokens or several references; "
        "join tokens with spaces, or give each reference a row of its own"
    )
