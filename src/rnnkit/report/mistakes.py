"""A model's worst examples."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnkit.batch import Array
from rnnkit.tasks.base import AnyTask
from rnnkit.tasks.display import Block

_WORST = 20
_FRAMES = 6


@dataclass(frozen=True)
class Mistake:
    """One wrong result. `cost` is in the unit that `measure` names; `index` counts the data's examples from 0."""

    index: int
    example: Any
    result: Any
    cost: float
    measure: str
    frames: Array | None
    """The image, or a few frames of the video, as the model saw it: (frames, height, width, channels)."""
    blocks: Sequence[Block]
    """How the page lays it out."""


def worst(task: AnyTask, examples: Sequence[Any], results: Sequence[Any]) -> list[Mistake]:
    """The costliest mistakes, worst first."""
    costs, mistakes = list(map(task.cost, examples, results, strict=True)), []
    for at in heapq.nlargest(_WORST, (at for at, (cost, _) in enumerate(costs) if cost > 0), key=costs.__getitem__):
        example, result = examples[at], results[at]
        mistakes.append(Mistake(at, example, result, *costs[at], _frames(task, example), task.display(example, result)))
    return mistakes


def _frames(task: AnyTask, example: Any) -> Array | None:
    frames = task.features.preprocessor.pictures(task.input_of(example))
    if frames is None or not len(frames):
        return None
    return frames[np.linspace(0, len(frames) - 1, min(len(frames), _FRAMES)).round().astype(int)]
