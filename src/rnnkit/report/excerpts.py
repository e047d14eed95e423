"""Examples and results, cut down to what a page can show."""

import base64
import io
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import require
from rnnkit.inputs.text.tokens import is_unspaced
from rnnkit.io.examples import show
from rnnkit.tasks.display import Highlights, TagDiff

_CHARACTERS = 600
_TOKENS = 150
_BEFORE = 10  # tokens before the first difference
_SENTENCES = 12
_GAP = "…"


class Stretch(NamedTuple):
    text: str
    differs: bool


class Sentence(NamedTuple):
    number: int
    text: str
    weight: float


def brief(input: Any, most: int = _CHARACTERS) -> str:
    """The start of a text on one line, or the name of any other input."""
    if hasattr(input, "describe"):
        text = input.describe()
    elif isinstance(input, list):
        text = " ".join(input[:most])
    else:
        text = str(input) if isinstance(input, str | Path) else show(input)
    return text[:most].replace("\n", " ↵ ") + _GAP * (len(text) > most)


def _start(wanted: Sequence[str], given: Sequence[str]) -> int:
    """Where to begin showing two sequences: long ones from just before they first differ."""
    if max(len(wanted), len(given)) <= _TOKENS:
        return 0
    pairs = enumerate(zip(wanted, given, strict=False))
    return max(next((at for at, (one, other) in pairs if one != other), min(len(wanted), len(given))) - _BEFORE, 0)


def tag_columns(block: TagDiff) -> list[tuple[str, str, str]]:
    """(token, true tag, predicted tag). The steps of a series that agree in both tags are one column."""
    columns = list(zip(block.tokens, block.true, block.predicted, strict=True))
    if block.merge:
        runs = ((tags, [step for step, *_ in run]) for tags, run in groupby(columns, lambda column: column[1:]))
        columns = [(run[0] + f"–{run[-1]}" * (len(run) > 1), wanted, given) for (wanted, given), run in runs]
    start, gap = _start([column[1] for column in columns], [column[2] for column in columns]), [(_GAP, "O", "O")]
    return gap * (start > 0) + columns[start : start + _TOKENS] + gap * (len(columns) > start + _TOKENS)


def differences(wanted: str, given: str) -> list[list[Stretch]]:
    """Each of two texts as stretches that the other has or lacks: of words or, without spaces, of characters."""
    space = "" if is_unspaced([wanted]) or " " not in wanted + given else " "
    sides = [text.split() if space else list(text) for text in (wanted, given)]
    start = _start(*sides)
    sides = [[brief(token, 60) for token in side[start : start + 2 * _TOKENS]] for side in sides]
    edits = SequenceMatcher(None, sides[0], sides[1], autojunk=False).get_opcodes()
    spans = [(edit[0], edit[1], edit[2]) for edit in edits], [(edit[0], edit[3], edit[4]) for edit in edits]
    shown = []
    for side, own in zip(sides, spans, strict=True):
        stretches = [Stretch(_GAP + space, False)] * (start > 0)
        for name, first, end in own:
            if tokens := side[first : min(end, _TOKENS)]:
                stretches += [Stretch(space.join(tokens), name != "equal"), Stretch(space, False)]
        shown.append(stretches + [Stretch(_GAP, False)] * (len(side) > _TOKENS))
    return shown


def closest_first(references: Sequence[str], text: str) -> list[str]:
    return sorted(references, key=lambda each: -SequenceMatcher(None, each[:_CHARACTERS], text[:_CHARACTERS]).ratio())


def sentences(block: Highlights) -> list[Sentence]:
    """All of a short context; of a long one, the highlighted sentences."""
    short = len(block.sentences) <= _SENTENCES and sum(map(len, block.sentences)) <= _CHARACTERS
    indices = range(len(block.sentences)) if short else sorted(block.weights)
    return [Sentence(index + 1, brief(block.sentences[index]), block.weights.get(index, 0.0)) for index in indices]


def picture(frames: Array) -> str:
    """Frames (count, height, width, channels) side by side, as a data URL."""
    file, strip = io.BytesIO(), np.concatenate(list(frames), axis=1)
    require("PIL.Image", "video").fromarray(strip[..., 0] if strip.shape[2] == 1 else strip).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
