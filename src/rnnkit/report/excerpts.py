"""Shortens examples and results to what the report's page can show."""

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

_MAX_CHARACTERS = 600
_MAX_TOKENS = 150
_CONTEXT_TOKENS = 10  # shown before the first difference
_MAX_SENTENCES = 12
_ELLIPSIS = "…"


class Segment(NamedTuple):
    text: str
    differs: bool


class Sentence(NamedTuple):
    number: int
    text: str
    weight: float


def brief(input: Any, limit: int = _MAX_CHARACTERS) -> str:
    """Return the start of a text on one line, or a short description of any other input."""
    if hasattr(input, "describe"):
        text = input.describe()
    elif isinstance(input, list):
        text = " ".join(input[:limit])
    else:
        text = str(input) if isinstance(input, str | Path) else show(input)
    return text[:limit].replace("\n", " ↵ ") + _ELLIPSIS * (len(text) > limit)


def _start(true: Sequence[str], predicted: Sequence[str]) -> int:
    """Return where to start an excerpt of two token sequences: 0, or if long, just before they first differ."""
    if max(len(true), len(predicted)) <= _MAX_TOKENS:
        return 0
    pairs = enumerate(zip(true, predicted, strict=False))
    first = next((at for at, (one, other) in pairs if one != other), min(len(true), len(predicted)))
    return max(first - _CONTEXT_TOKENS, 0)


def tag_columns(block: TagDiff) -> list[tuple[str, str, str]]:
    """Return (token, true tag, predicted tag) columns. In a series, consecutive frames with equal tags are merged."""
    columns = list(zip(block.tokens, block.true, block.predicted, strict=True))
    if block.merge:
        runs = ((tags, [frame for frame, *_ in run]) for tags, run in groupby(columns, lambda column: column[1:]))
        columns = [(run[0] + f"–{run[-1]}" * (len(run) > 1), true, predicted) for (true, predicted), run in runs]
    start, gap = _start([column[1] for column in columns], [column[2] for column in columns]), [(_ELLIPSIS, "O", "O")]
    return gap * (start > 0) + columns[start : start + _MAX_TOKENS] + gap * (len(columns) > start + _MAX_TOKENS)


def differences(true: str, predicted: str) -> list[list[Segment]]:
    """Diff two texts by word, or by character if they have no spaces. Returns the segments of each text."""
    space = "" if is_unspaced([true]) or " " not in true + predicted else " "
    sides = [text.split() if space else list(text) for text in (true, predicted)]
    start = _start(*sides)
    sides = [[brief(token, 60) for token in side[start : start + 2 * _MAX_TOKENS]] for side in sides]
    edits = SequenceMatcher(None, sides[0], sides[1], autojunk=False).get_opcodes()
    spans = [edit[:3] for edit in edits], [(edit[0], *edit[3:]) for edit in edits]
    shown = []
    for side, own in zip(sides, spans, strict=True):
        segments = [Segment(_ELLIPSIS + space, False)] * (start > 0)
        for name, first, end in own:
            if tokens := side[first : min(end, _MAX_TOKENS)]:
                segments += [Segment(space.join(tokens), name != "equal"), Segment(space, False)]
        shown.append(segments + [Segment(_ELLIPSIS, False)] * (len(side) > _MAX_TOKENS))
    return shown


def closest_first(references: Sequence[str], text: str) -> list[str]:
    start = text[:_MAX_CHARACTERS]
    return sorted(references, key=lambda each: -SequenceMatcher(None, each[:_MAX_CHARACTERS], start).ratio())


def sentences(block: Highlights) -> list[Sentence]:
    """Select the sentences to show: all of a short context, and only the highlighted ones of a long context."""
    short = len(block.sentences) <= _MAX_SENTENCES and sum(map(len, block.sentences)) <= _MAX_CHARACTERS
    indices = range(len(block.sentences)) if short else sorted(block.weights)
    return [Sentence(index + 1, brief(block.sentences[index]), block.weights.get(index, 0.0)) for index in indices]


def picture(frames: Array) -> str:
    """Encode frames (count, height, width, channels) side by side as a PNG data URL."""
    file, strip = io.BytesIO(), np.concatenate(list(frames), axis=1)
    require("PIL.Image", "video").fromarray(strip[..., 0] if strip.shape[2] == 1 else strip).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
