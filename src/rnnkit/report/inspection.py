"""Gathers a report's numbers."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from rnnkit.data.examples import FilePath, Source
from rnnkit.data.modelfile import write_whole
from rnnkit.model import Model
from rnnkit.report import dynamics, mistakes, page
from rnnkit.tasks.base import Scores
from rnnkit.training.history import History


@dataclass(frozen=True, repr=False)
class Report:
    """Everything that the page shows."""

    task: str
    facts: dict[str, Any]
    """The network's design and size, and what the task says about itself."""
    history: History
    """Losses and the headline metric for each epoch; gradient norms for each step, and the clipping threshold."""
    scores: Scores
    """As `Model.evaluate` gives them."""
    gradient_flow: dict[str, dynamics.GradientFlow]
    """For "forward" and, in a bidirectional stack, "backward"."""
    activations: list[dynamics.Activations]
    confusions: Counter[tuple[str, str]]
    """(true, predicted) -> how often."""
    mistakes: list[mistakes.Mistake]

    def __repr__(self) -> str:
        return f"<rnnkit report: {self.task}, {self.facts['network']}>"

    def html(self) -> str:
        """One page that needs no other file and no network."""
        return page.render(self)

    def save(self, path: FilePath) -> None:
        """Write the page. A file already there stays whole if this fails."""
        write_whole(path, self.html().encode())


def inspect(model: Model, data: Source, **reading: Any) -> Report:
    """Study a model on labelled data. `reading` takes `encoding` and the other reading options of `train`."""
    task, examples = model.task, model.examples(data, **reading)
    texts = list(map(task.input_of, examples))
    results, scores = model.assess(examples)
    weights = sum(each.numel() for each in model.network.parameters())
    return Report(
        task=task.name,
        facts={"network": model.options.design(), "weights": weights, "unit": model.options.unit, **task.describe()},
        history=model.history,
        scores=scores,
        gradient_flow=dynamics.gradient_flow(model, texts),
        activations=dynamics.activations(model, texts),
        confusions=mistakes.confusions(examples, results),
        mistakes=mistakes.worst(examples, results),
    )
