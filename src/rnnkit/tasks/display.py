"""The blocks from which a task lays out a wrong prediction. The report draws each with the macro that it names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Excerpt:
    """The start of a text, or the name of any other input. As the first block, it also shows a picture."""

    value: Any
    title: str = ""
    macro = "excerpt"


@dataclass
class LabelDiff:
    """The true and the predicted labels, marked where they differ. Two labels are equal if their `key`s are."""

    true: Sequence[str]
    predicted: Sequence[str]
    title: str = ""
    key: Callable[[str], str] = str
    macro = "label_diff"

    def is_among(self, label: str, labels: Sequence[str]) -> bool:
        return self.key(label) in map(self.key, labels)


@dataclass
class TagDiff:
    """Tokens above their true and predicted tags. With `merge`, a run of equal tags is shown once."""

    tokens: Sequence[str]
    true: Sequence[str]
    predicted: Sequence[str]
    merge: bool = False
    title: str = ""
    macro = "tag_diff"


@dataclass
class TextDiff:
    """A predicted text under its references, marked where it differs from the closest."""

    references: Sequence[str]
    predicted: str
    title: str
    predicted_title: str
    macro = "text_diff"


@dataclass
class Highlights:
    """Numbered sentences. Those whose index has a weight from 0 to 1 are highlighted."""

    sentences: Sequence[str]
    weights: Mapping[int, float]
    title: str
    macro = "highlights"


Block = Excerpt | LabelDiff | TagDiff | TextDiff | Highlights
