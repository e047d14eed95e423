"""What the readers take and return."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Text = str | list[str]
"""Raw text, or ready tokens."""

type Media = Path | NDArray[Any] | tuple[NDArray[Any], int]
"""A file that has not been opened, an array, or audio samples with their rate."""

type Input = Text | Media

type Kind = Literal["text", "audio", "series", "video", "image", "music"]

type FilePath = str | os.PathLike[str]

type Source = FilePath | Iterable[Any]
"""A file or folder, or examples in memory."""

BROKEN = "cannot be read"
"""Why training skips an example whose file is missing or damaged."""

_MOST_NAMED = 20
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Tagged(NamedTuple):
    """A sentence with a tag for each token, or a series with one for each step, and perhaps a label for the whole."""

    tokens: list[str] | NDArray[Any]
    tags: list[str]
    label: str | None = None


class Labelled(NamedTuple):
    """An input with its classes: exactly one, unless the set has several labels an item."""

    input: Input
    labels: tuple[str, ...]


class Scored(NamedTuple):
    """An input with a finite number."""

    input: Input
    value: float


class Keyworded(NamedTuple):
    """A document with its keyphrases."""

    text: str
    keywords: list[str]


@dataclass(frozen=True)
class ReadOptions:
    """What a file cannot say about itself. A column is picked by its name or by its number, from 1."""

    encoding: str = "utf-8"
    text_column: str | None = None
    label_column: str | None = None
    label_separator: str | None = None
    kind: Kind | None = None
    """What a trained model reads. Before training, the data tells."""
    sequences: bool = False
    """Whether that model was trained on FASTA, so that a line that starts with `>` can only be a header."""


DEFAULT_OPTIONS = ReadOptions()


@dataclass
class Dataset[E]:
    """Examples, with an account of how they were read."""

    examples: list[E]
    name: str
    format: str
    notes: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    kind: Kind = "text"
    upper_case: bool = False
    """Whether the format ignores case, so that the texts were put in upper case."""

    def name_broken(self, message: str) -> None:
        """Note why a file is skipped, unless many have been. The caller then counts it as `BROKEN`."""
        if self.skipped[BROKEN] < _MOST_NAMED:
            self.notes.append(printable("skipped " + message.partition("\n")[0]))

    def summary(self) -> list[str]:
        """Lines that tell the user what was understood."""
        kept = len(self.examples)
        counts = f"read {kept + self.skipped.total():,}, kept {kept:,}"
        counts += "".join(f", skipped {count:,} ({reason})" for reason, count in self.skipped.items())
        return [f"{self.name}: {self.format}; {counts}", *self.notes, f"first example: {_describe(self.examples[0])}"]


def printable(text: str) -> str:
    """A user's text with its control characters spelled out."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def show(value: object, width: int = 60) -> str:
    """Quote a user's value for a message: short, on one line, and with control characters escaped."""
    if isinstance(value, Path):
        text = str(value)
        return repr(text if len(text) <= width - 2 else "..." + text[5 - width :])
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return f"an array of {' x '.join(map(str, value.shape))} numbers"
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], np.ndarray) and isinstance(value[1], int):
        return f"({show(value[0])}, {value[1]})"
    text = repr(value[:width] if isinstance(value, str | list) else value)
    return text if len(text) <= width else text[: width - 3] + "..."


def show_all(values: Iterable[object], limit: int = 12) -> str:
    """Quote the first few of a user's values."""
    listed = list(values)
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(show(value, 40) for value in listed[:limit]) + rest


def _describe(example: object) -> str:
    if hasattr(example, "describe"):
        return str(example.describe())
    match example:
        case Tagged(np.ndarray() as series, tags):
            return f"{show(series)} -> {show_all(tags, 8)}"
        case Tagged(tokens, tags, label):
            pairs = " ".join(f"{token}/{tag}" for token, tag in zip(tokens, tags, strict=True))
            return show(pairs, 120) + ("" if label is None else f" -> {show(label)}")
        case Labelled(text, targets) | Keyworded(text, targets):
            return f"{show(text, 80)} -> {show_all(targets, 4) or 'nothing'}"
        case Scored(text, value):
            return f"{show(text, 80)} -> {value:g}"
    return show(example, 80)
