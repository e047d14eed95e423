"""The example types, read options and data set that all readers share, and helpers that quote values in messages."""

import gc
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Text = str | list[str]
"""Raw text, or a list of tokens."""

type Media = Path | Segment | NDArray[Any] | tuple[NDArray[Any], int]
"""An audio, image, video or series input: a file or a part of one, an array, or (audio samples, sample rate)."""

type Input = Text | Media | Fields

type Kind = Literal["text", "audio", "series", "video", "image", "music"]

type FilePath = str | os.PathLike[str]

type Source = FilePath | Iterable[Any]
"""Where data comes from: the path of a file or folder, a data frame, or an iterable of examples."""

LabelType = Literal["str", "int", "bool"]
"""The type in which labels were given. Examples always hold them as strings."""

MEMORY = "examples in memory"

BROKEN = "cannot be read"
"""The skip reason for an example whose file is missing or damaged."""

_MAX_NAMED_FILES = 20
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Segment:
    """The part of a recording from `start` to `end` seconds. An `end` of None is the end of the file."""

    path: Path
    start: float
    end: float | None

    def __repr__(self) -> str:
        return f"{self.path} from {self.start:g} s" + ("" if self.end is None else f" to {self.end:g} s")


@dataclass(frozen=True)
class Fields:
    """An input that is several columns of one row: its texts, and its numbers and categories by column name."""

    texts: tuple[Text, ...]
    features: dict[str, float | str | None]

    def describe(self) -> str:
        texts = [show(text, 50) for text in self.texts]
        return ", ".join([*texts, *(f"{name}={show(value, 20)}" for name, value in self.features.items())])


class Tagged(NamedTuple):
    """A sentence with one tag per token, or a series with one per frame, and an optional label for the whole."""

    tokens: list[str] | NDArray[Any]
    tags: list[str]
    label: str | None = None


class Labelled(NamedTuple):
    """An input with its class labels: exactly one, unless the data set is multi-label."""

    input: Input
    labels: tuple[str, ...]


class Scored(NamedTuple):
    """An input with a regression target, which is a finite number."""

    input: Input
    value: Any
    """For a series, it may be an array with a number for each step, or NaN where a step has none."""


class Keyworded(NamedTuple):
    """A document with its keyphrases."""

    text: str
    keywords: list[str]


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a data file. A column is picked by its name or by its 1-based number."""

    encoding: str = "utf-8"
    sheet: str | None = None
    text_column: str | Sequence[str] | None = None
    feature_column: str | Sequence[str] | None = None
    label_column: str | Sequence[str] | None = None
    label_names: str | Sequence[str] | None = None
    label_separator: str | None = None
    id_column: str | Sequence[str] | None = None
    time_column: str | None = None
    group_column: str | None = None
    ignore_column: str | Sequence[str] | None = None
    media_folder: str | None = None
    date_order: str | None = None
    known_column: str | Sequence[str] | None = None

    # The other fields tell what a trained model knows.
    remembered: frozenset[str] = frozenset()
    """The names of the options that come from training. A file may lack the columns that they name."""
    kind: Kind | None = None
    """The kind of input that the model reads. None before training, when it is detected from the data."""
    sequences: bool = False
    """Whether the model was trained on FASTA, so that a line that starts with `>` can only be a header."""
    labels: Sequence[str] = ()
    """The model's labels or tags, as it spells them."""
    channels: Sequence[str] = ()
    """The name of each channel of the model's series, or "" for one without a name."""
    numbers: Sequence[str] | None = None
    """The feature columns that the model reads as numbers. The others are categories."""
    tokenize: Callable[[str], list[str]] | None = None
    """How a tagger splits raw text into tokens."""
    per_step: bool | None = None
    """Whether the model gives a number for each step of a series. None before training."""
    layout: Any = None
    """How a forecaster's tables are laid out: their frequency and their other columns."""

    def listed(self, option: str) -> list[str]:
        """Return the values of an option that may have none, one or several."""
        value = getattr(self, option)
        return [value] if isinstance(value, str) else list(value or ())

    @property
    def chosen(self) -> list[str]:
        """Every column that an option picks, in lower case."""
        options = (name for name in vars(self) if name.endswith("_column"))
        return [choice.strip().casefold() for option in options for choice in self.listed(option)]


DEFAULT_OPTIONS = ReadOptions()


@dataclass
class Dataset[E]:
    """A list of examples, with its source's name and format, notes for the user, and counts of skipped examples."""

    examples: list[E]
    name: str
    format: str
    notes: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    kind: Kind = "text"
    upper_case: bool = False
    """Whether the format ignores case, so that the texts were put in upper case."""
    changed: Counter[str] = field(default_factory=Counter)
    """How many parts of the kept examples, such as spans, had to be changed in each way."""
    groups: list[str | None] | None = None
    """The group of each example, such as its speaker, if the data has groups."""
    in_time_order: bool = False
    """Whether the examples are consecutive pieces of one series, so that validation must take the last ones."""
    labels: Sequence[str] = ()
    """The distinct class labels, as they are spelled here."""
    label_type: LabelType = "str"
    tokenized: bool = False
    """Whether the tokens were made from raw text by rnnkit's own rules."""
    reading: dict[str, Any] = field(default_factory=dict)
    """What was inferred that holds for the validation data too, as fields of `ReadOptions`."""

    def note_unreadable(self, message: str) -> None:
        """Record, for the first few unreadable files, why each is skipped. The caller counts it under `BROKEN`."""
        if self.skipped[BROKEN] < _MAX_NAMED_FILES:
            self.notes.append(printable("skipped " + message.partition("\n")[0]))

    def counts(self) -> dict[str, dict[str, int]]:
        """The counts of what was skipped and changed, where there are any, as the scores list them."""
        return {name: dict(+own) for name, own in (("skipped", self.skipped), ("changed", self.changed)) if +own}

    def summary(self) -> list[str]:
        """Describe the format, the counts and the first example, so that the user can check how the data was read."""
        kept = len(self.examples)
        counts = f"read {kept + self.skipped.total():,}, kept {kept:,}"
        counts += "".join(f", skipped {count:,} ({reason})" for reason, count in self.skipped.items())
        notes = [*self.notes, *(f"{count:,} {change}" for change, count in self.changed.items() if count)]
        return [f"{self.name}: {self.format}; {counts}", *notes, f"first example: {_describe(self.examples[0])}"]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would waste time scanning the many small objects of a table or its results."""
    if enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def printable(text: str) -> str:
    """Escape the control characters in a user's text, so that it is safe to print."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def show(value: object, width: int = 60) -> str:
    """Quote a user's value for a message: short, on one line, and with control characters escaped."""
    if isinstance(value, Fields):
        return value.describe()
    if isinstance(value, Path | Segment):
        text = str(value)
        return repr(text if len(text) <= width - 2 else "..." + text[5 - width :])
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return f"an array of {' x '.join(map(str, value.shape))} numbers"
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], np.ndarray) and isinstance(value[1], int):
        return f"({show(value[0])}, {value[1]})"
    text = repr(value[:width] if isinstance(value, str | list) else value)
    return text if len(text) <= width else text[: width - 3] + "..."


def show_all(values: Iterable[object], limit: int = 12) -> str:
    """Format the first `limit` values for a message, quoted and comma-separated, with a count of the rest."""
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
            return f"{show(text, 80)} -> {show(value) if np.ndim(value) else format(value, 'g')}"
    return show(example, 80)
