"""Checks a data set's labels: refuses too few or too many, and points out spellings that look like mistakes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io.examples import show, show_all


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
    """Warn of likely mistakes: labels that differ only in case, or one label that looks like several joined."""
    distinct = dict.fromkeys(labels)
    spellings = defaultdict(list)
    for label in distinct:
        spellings[label.casefold()].append(label)
    notes = [
        f"labels that differ only in case are kept apart: {show_all(twins)}"
        for twins in spellings.values()
        if len(twins) > 1
    ][:10]
    for separator in ",;|":
        parts = {label: [part.strip() for part in label.split(separator)] for label in distinct if separator in label}
        if joined := next((label for label in parts if all(part in distinct for part in parts[label])), None):
            notes.append(f"{show(joined)} is read as one label; for several, give --label-separator '{separator}'")
    return notes
