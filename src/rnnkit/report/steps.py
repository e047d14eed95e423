"""The sequences that a recurrent stack reads, with a label for each step: a token, a note, a time or a place."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnkit.data.notes import pitch_name
from rnnkit.features import events
from rnnkit.features.audio import FRAMES_A_SECOND, FRAMES_A_STEP, LogMel
from rnnkit.features.base import Splitter
from rnnkit.features.passages import QuestionSplitter
from rnnkit.features.questions import lines_of
from rnnkit.features.series import Series
from rnnkit.features.video import Clips, Pictures
from rnnkit.model import Model
from rnnkit.tasks.base import Split

START, END = "▸", "◂"

_FRAMES_A_VIDEO_STEP = 2
_LINES = 4  # of one question


class Steps(NamedTuple):
    labels: list[str]
    vectors: Tensor
    """(steps, size), from the encoder."""


def read(model: Model, input: Any, most: int) -> list[Steps]:
    """The first `most` steps of an input. A question is several sequences: itself, then its context and choices."""
    split = model.task.split([str(input) if isinstance(input, str) else input])  # running text is read as an item
    with torch.no_grad():
        encoded = model.network.encoder(model.task.batch(split).inputs).steps
    vectors = encoded.data.split(encoded.lengths.tolist())
    if isinstance(split.splitter, QuestionSplitter):
        named = _of_question(split.splitter, split.steps[0], vectors)
    else:
        named = [(labels(model, split, len(vectors[0])), vectors[0])]
    return [Steps(list(islice(names, most)), own[:most].clone()) for names, own in named if len(own)]


def labels(model: Model, split: Split, count: int) -> Iterator[str]:
    """For a split of one input, which became `count` steps."""
    steps = split.steps[0]
    if split.splitter.kind == "music":
        pitches = steps[:-1, events.PITCH].tolist()
        return chain([START], ("|" if pitch == events.NONE else pitch_name(pitch) for pitch in pitches))
    if split.splitter.kind != "text":
        return _of_media(split.splitter, count)
    boundaries = count - len(steps)
    return chain([START] * boundaries, steps) if model.task.name == "lm" else chain(steps, [END] * boundaries)


def _of_question(splitter: QuestionSplitter, asked: Any, vectors: tuple[Tensor, ...]) -> list[tuple[Any, Tensor]]:
    named = {line: (line.words, own) for line, own in zip(lines_of([asked]), vectors, strict=False)}
    media = [] if splitter.framer is None else [(_of_media(splitter.framer, len(vectors[-1])), vectors[-1])]
    return [named.pop(asked.question), *media, *named.values()][:_LINES]


def _of_media(framer: Splitter, count: int) -> Iterator[str]:
    """Where each step begins."""
    steps = range(count)
    match framer:
        case LogMel():
            return (f"{step * FRAMES_A_STEP / FRAMES_A_SECOND:.2f} s" for step in steps)
        case Series(stride=stride):
            return (str(step * stride) for step in steps)
        case Clips(rate=rate, every=every):
            frames = (step * _FRAMES_A_VIDEO_STEP * every for step in steps)
            return (f"{frame / rate:.2f} s" if rate else str(frame) for frame in frames)
        case Pictures(shape=shape):
            columns = round(math.sqrt(count * shape.width / shape.height))
            return ("{},{}".format(*divmod(step, columns)) for step in steps)
    raise TypeError(f"the steps of {type(framer).__name__} have no labels")
