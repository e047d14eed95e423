"""Runs a model on labelled data, and gathers the numbers and the worst examples of its report."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Unpack

import numpy as np

from rnnkit.batch import Array
from rnnkit.io.examples import FilePath, Source
from rnnkit.model import Model
from rnnkit.report import dynamics, page
from rnnkit.signatures import ReadingArguments
from rnnkit.storage.history import History
from rnnkit.storage.outputs import write_atomically
from rnnkit.tasks.base import AnyTask, Scores
from rnnkit.tasks.display import Block, Plot

_MAX_MISTAKES = 20
_MAX_FRAMES = 6
_FIRST_MAPPED, _WORST_MAPPED = 4, 2  # how many of the first and of the worst examples get an attention map


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `rnnkit.inspect`: all the data that the HTML page shows."""

    task: str
    facts: dict[str, Any]
    """Summary facts for the page's header: architecture, weight count, kind of token or input, and task details."""
    history: History
    """Losses and the headline metric for each epoch; gradient norms for each update, and the clipping threshold."""
    scores: Scores
    """The scores on the inspected data, in the form that `Model.evaluate` returns."""
    gradient_flow: dict[str, dynamics.GradientFlow]
    """Gradient norms by direction: "forward" and, for bidirectional layers, "backward"."""
    activations: list[dynamics.Activations]
    attention: list[dynamics.Attention]
    """Attention maps of the first few items, then of the worst. Empty for a model without attention."""
    confusions: Counter[tuple[str, str]]
    """The count of each (true, predicted) pair."""
    mistakes: list[Mistake]
    label_noun: str
    """The plural noun for the task's labels in the page's text, such as "labels" or "characters"."""
    plots: Sequence[Plot]
    """The task's own charts of its results, such as a forecaster's error by horizon."""

    def __repr__(self) -> str:
        return f"<rnnkit report: {self.task}, {self.facts['network']}>"

    def html(self) -> str:
        """Render the report as one self-contained HTML page."""
        return page.render(self)

    def save(self, path: FilePath) -> None:
        """Write the HTML page atomically."""
        write_atomically(path, self.html().encode())


def inspect(model: Model, data: Source, **reading: Unpack[ReadingArguments]) -> Report:
    """Build a model's report on labelled data. `reading` takes the reading options of `train`, such as `encoding`."""
    model = model.on_cpu()
    weights = list(model.network.parameters())  # an exported model has no network, and says so
    task, dataset = model.task, model.dataset(data, **reading)
    examples = dataset.examples
    inputs, kind = list(map(task.input_of, examples)), task.features.preprocessor.kind
    results, scores = model.assess(examples)
    mistakes = worst(task, examples, results)
    mapped = [*range(min(len(inputs), _FIRST_MAPPED)), *(mistake.index for mistake in mistakes[:_WORST_MAPPED])]
    facts = {"network": model.options.architecture(), "weights": sum(each.numel() for each in weights)}
    return Report(
        task=task.name,
        facts=facts | ({"unit": model.options.unit} if model.options.unit else {"input": kind}) | task.describe(),
        history=model.history,
        scores=scores | dataset.counts(),
        gradient_flow=dynamics.gradient_flow(model, inputs),
        activations=dynamics.activations(model, inputs),
        attention=dynamics.attention_maps(model, {index: inputs[index] for index in mapped}),
        confusions=Counter(chain.from_iterable(map(task.confusions, examples, results, strict=True))),
        mistakes=mistakes,
        label_noun=task.label_noun,
        plots=task.plots(examples, results),
    )


@dataclass(frozen=True)
class Mistake:
    """One wrongly predicted example in the report. `cost` is the size of the error, in the unit `measure`."""

    index: int
    example: Any
    result: Any
    cost: float
    measure: str
    frames: Array | None
    """The image, or a few frames of the video, as the model saw it: (frames, height, width, channels)."""
    blocks: Sequence[Block]
    """The display elements, such as a text excerpt or a label diff, that show this mistake on the page."""


def worst(task: AnyTask, examples: Sequence[Any], results: Sequence[Any]) -> list[Mistake]:
    """Return the examples with the largest prediction errors, by the task's `cost`, worst first."""
    costs, mistakes = list(map(task.cost, examples, results, strict=True)), []
    for at in heapq.nlargest(
        _MAX_MISTAKES, (at for at, (cost, _) in enumerate(costs) if cost > 0), key=costs.__getitem__
    ):
        example, result = examples[at], results[at]
        mistakes.append(Mistake(at, example, result, *costs[at], _frames(task, example), task.display(example, result)))
    return mistakes


def _frames(task: AnyTask, example: Any) -> Array | None:
    frames = task.features.preprocessor.pictures(task.input_of(example))
    if frames is None or not len(frames):
        return None
    return frames[np.linspace(0, len(frames) - 1, min(len(frames), _MAX_FRAMES)).round().astype(int)]
