"""Reads a data set's labels as what they stand for, refuses too few or too many, and points out likely mistakes."""

import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io.examples import LabelType, ReadOptions, show, show_all
from rnnkit.io.records import Record, Records
from rnnkit.io.values import as_label, as_labels, canonical, is_list, is_missing, parsed, unwrapped

_MISSING = frozenset(("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"))
_SEPARATORS = ",;|#+/ "
_LIST = re.compile(r"\[[^][]*,[^][]*\]")
_VECTOR = re.compile(r"[01](( [01])+|([,;][01]){2,})")


def class_labels(records: Records, options: ReadOptions) -> list[tuple[str, ...] | None]:
    """Return each record's labels, or None where it has none, and set the data set's `labels` and `label_type`."""
    keys = [target if type(target) in (str, int) else _key(target) for target in records.values("target")]
    counts, first = Counter(keys), 0
    firsts = [first := keys.index(key, first) for key in counts]  # one pass, as `counts` is in order of appearance
    distinct, names = dict(zip(counts, records.take(firsts), strict=True)), label_names(options)
    missing = _MISSING.difference(names, options.labels) if records.table and not records.table.typed else ()
    cells = {key: _labels_in(record, options.label_separator, missing) for key, record in distinct.items()}
    vectors = [list(map(canonical, each)) for each in cells.values() if each is not None]
    width = len(vectors[0]) if vectors else 0
    if width > 1 and all(len(each) == width and {*each} <= {"0", "1", "False", "True"} for each in vectors):
        if len(names) != width:
            record = next(distinct[key] for key, each in cells.items() if each)
            raise DataError(
                f"{record.target_place}: {show(record.target)} has a 0 or 1 for each of {width} labels; name them in "
                f"order, as with --label-names {','.join(f'label{at + 1}' for at in range(width))}"
            )
        cells = {
            key: each and [str(at) for at in range(width) if canonical(each[at]) in ("1", "True")]
            for key, each in cells.items()
        }
    spellings = {canonical(label): label for label in options.labels}
    labels: dict[Any, tuple[str, ...] | None] = dict.fromkeys(cells)
    for key, each in cells.items():
        if each is not None:
            own = (named(label, names, distinct[key].target_place) for label in each)
            labels[key] = tuple(dict.fromkeys(spellings.setdefault(canonical(label), label) for label in own))
    records.labels = list(dict.fromkeys(label for each in labels.values() for label in each or ()))
    records.label_type = "str" if names else label_type(record.target for record in distinct.values())
    records.notes += label_notes(records.labels)
    if options.label_separator is None and not options.labels:
        _check_joined(records, {labels[key]: count for key, count in counts.items()})
    return list(map(labels.__getitem__, keys))


def label_names(options: ReadOptions) -> list[str]:
    """Return the names that --label-names gives one by one, or in one string with commas."""
    names = options.listed("label_names")
    return [as_label(name, "--label-names") for name in (names[0].split(",") if len(names) == 1 else names)]


def named(label: str, names: Sequence[str], place: str) -> str:
    """Replace a number by its name in `names`, which count from 0. A name `old=new` renames any label."""
    if not names or not (number := canonical(label)).removeprefix("-").isdecimal():
        return next((name[len(label) + 1 :] for name in names if name.startswith(f"{label}=")), label)
    if len(number) > 9 or not 0 <= int(number) < len(names):
        raise DataError(f"{place}: --label-names has names for 0 to {len(names) - 1}, but none for {show(label)}")
    return names[int(number)]


def label_type(targets: Iterable[Any]) -> LabelType:
    """Tell whether labels, or lists of them, were all given as integers or all as booleans."""
    lists = (target if is_list(target) or isinstance(target, set) else [target] for target in targets)
    values = [value for each in lists for value in each if not is_missing(value)]
    if flags := [isinstance(value, bool | np.bool_) for value in values].count(True):
        return "bool" if flags == len(values) else "str"
    return "int" if values and all(isinstance(value, numbers.Real) and value % 1 == 0 for value in values) else "str"


def _key(target: Any) -> tuple[str]:
    return (repr(target.tolist() if hasattr(target, "tolist") else target),)


def _labels_in(record: Record, separator: str | None, missing: Collection[str]) -> list[str] | None:
    target, place = record.target, record.target_place
    if is_missing(target) or (isinstance(target, str) and target.strip() in missing):
        return None
    if isinstance(target, str) and separator is None and _VECTOR.fullmatch(target.strip()):
        return list(target.strip()[::2])
    labels = as_labels(target, place, separator)
    return [as_label(unwrapped(parsed(target, place)), place)] if labels is None else labels


def _check_joined(records: Records, counts: Mapping[tuple[str, ...] | None, int]) -> None:
    """Stop if over a tenth of the examples have a label that looks like several joined. Point out fewer in a note.

    Its parts must occur in other labels too or, if only spaces join them, be labels themselves.
    """
    for separator in _SEPARATORS:
        parts = {label: {part.strip(" []") for part in label.split(separator)} for label in records.labels}
        shared = Counter(part for own in parts.values() for part in own if separator != " ")
        known = {part for part, count in shared.items() if count > 1}.union(records.labels)
        joined = [label for label, own in parts.items() if len(own) > 1 and (own <= known or _LIST.fullmatch(label))]
        if joined:
            advice = f"{show(joined[0])} looks like several labels; to split it, give --label-separator '{separator}'"
            if 10 * sum(counts.get((label,), 0) for label in joined) > len(records.values("target")):
                raise DataError(f"{records.name}: {advice}, or give an empty separator to keep it whole")
            records.notes.append(advice)
            return


def require_classes(labels: Iterable[str], name: str) -> None:
    """Raise a DataError if the training labels have under two classes, too many, or 50 or more that never repeat."""
    counts = Counter(labels)
    if len(counts) < 2:
        found = f"only {show_all(counts)}" if counts else "none"
        raise DataError(f"{name}: expected at least two different labels, found {found}")
    if len(counts) >= 50 and len(counts) == counts.total():
        raise DataError(
            f"{name}: expected labels that several examples share, but all {len(counts):,} differ "
            f"({show_all(counts, 3)}); pick another column with --label-column, or use `regress` for numbers"
        )
    limit_labels(counts, name, limits.LABELS)


def limit_labels(labels: Collection[str], name: str, limit: int) -> None:
    """Raise a DataError if there are more than `limit` distinct labels."""
    if len(labels) > limit:
        raise DataError(
            f"{name}: expected at most {limit:,} different labels, found {len(labels):,} ({show_all(labels, 3)}); "
            "check that the right column is read"
        )


def unseen_labels(known: Iterable[str], found: Iterable[str]) -> list[str]:
    """Return the labels in `found` that are not in `known`, sorted."""
    return sorted(set(found) - set(known))


def label_notes(labels: Iterable[str]) -> list[str]:
    """Point out labels that differ only in case."""
    spellings = defaultdict(list)
    for label in labels:
        spellings[label.casefold()].append(label)
    twins = [each for each in spellings.values() if len(each) > 1]
    return [f"labels that differ only in case are kept apart: {show_all(each)}" for each in twins[:10]]
