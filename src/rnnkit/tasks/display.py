"""Display elements with which a task shows a wrong prediction in the HTML report. Each names its Jinja macro."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import ArrayLike


@dataclass
class Excerpt:
    """Report element that shows the start of a text, or the name of a media input and, if first, its picture."""

    value: Any
    title: str = ""
    macro = "excerpt"


@dataclass
class LabelDiff:
    """Report element that shows true and predicted labels and marks differences. Labels are compared by `key`."""

    true: Sequence[str]
    predicted: Sequence[str]
    title: str = ""
    key: Callable[[str], str] = str
    macro = "label_diff"

    def is_among(self, label: str, labels: Sequence[str]) -> bool:
        return self.key(label) in map(self.key, labels)


@dataclass
class TagDiff:
    """Report element that shows tokens above their true and predicted tags. `merge` collapses runs of equal tags."""

    tokens: Sequence[str]
    true: Sequence[str]
    predicted: Sequence[str]
    merge: bool = False
    title: str = ""
    macro = "tag_diff"


@dataclass
class TextDiff:
    """Report element that shows a predicted text under its references, diffed against the closest one."""

    references: Sequence[str]
    predicted: str
    title: str
    predicted_title: str
    macro = "text_diff"


@dataclass
class Highlights:
    """Report element that shows numbered sentences, highlighted by `weights` (sentence index to 0..1)."""

    sentences: Sequence[str]
    weights: Mapping[int, float]
    title: str
    macro = "highlights"


class Line(NamedTuple):
    """One line of a chart. `style` is a CSS class. A line without a name is left out of the legend."""

    name: str
    style: str
    x: ArrayLike
    y: ArrayLike


@dataclass
class Plot:
    """Report element that shows a line chart. `x` and `y` are the titles of its axes."""

    x: str
    y: str
    lines: Sequence[Line]
    caption: str = ""
    title: str = ""
    macro = "plot"


Block = Excerpt | LabelDiff | TagDiff | TextDiff | Highlights | Plot
