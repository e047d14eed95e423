"""Gathers a report's numbers."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from rnnkit.data.examples import FilePath, Source
from rnnkit.data.outputs import write_whole
from rnnkit.model import Model
from rnnkit.report import dynamics, mistakes, page
from rnnkit.report.attention import Attention, attention_maps
from rnnkit.tasks.base import Scores
from rnnkit.training.history import History

_FIRST_MAPPED, _WORST_MAPPED = 4, 2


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
    attention: list[Attention]
    """For a translator with attention: of the first few items, then of the worst."""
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
    weights = list(model.network.parameters())  # an exported model has no network, and says so
    if weights[0].device.type != "cpu":
        model = deepcopy(model).to("cpu")
    task, examples = model.task, model.examples(data, **reading)
    inputs, kind = list(map(task.input_of, examples)), task.features.splitter.kind
    results, scores = model.assess(examples)
    worst = mistakes.worst(task, examples, results)
    mapped = [*range(min(len(inputs), _FIRST_MAPPED)), *(mistake.index for mistake in worst[:_WORST_MAPPED])]
    facts = {"network": model.options.design(), "weights": sum(each.numel() for each in weights)}
    return Report(
        task=task.name,
        facts=facts | ({"unit": model.options.unit} if kind == "text" else {"input": kind}) | task.describe(),
        history=model.history,
        scores=scores,
        gradient_flow=dynamics.gradient_flow(model, inputs),
        activations=dynamics.activations(model, inputs),
        attention=attention_maps(model, {index: inputs[index] for index in mapped}),
        confusions=mistakes.confusions(task, examples, results),
        mistakes=worst,
    )
