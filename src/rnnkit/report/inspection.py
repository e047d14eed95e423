"""Gathers a report's numbers."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any, Unpack

from rnnkit.io.examples import FilePath, Source
from rnnkit.model import Model
from rnnkit.report import dynamics, mistakes, page
from rnnkit.report.attention import Attention, attention_maps
from rnnkit.signatures import ReadingArguments
from rnnkit.storage.history import History
from rnnkit.storage.outputs import write_whole
from rnnkit.tasks.base import Scores

_FIRST_MAPPED, _WORST_MAPPED = 4, 2


@dataclass(frozen=True, repr=False)
class Report:
    """Everything that the page shows."""

    task: str
    facts: dict[str, Any]
    """The network's design and size, and what the task says about itself."""
    history: History
    """Losses and the headline metric for each epoch; gradient norms for each update, and the clipping threshold."""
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
    label_noun: str
    """What the task calls its labels."""

    def __repr__(self) -> str:
        return f"<rnnkit report: {self.task}, {self.facts['network']}>"

    def html(self) -> str:
        """One page that needs no other file and no network."""
        return page.render(self)

    def save(self, path: FilePath) -> None:
        """Write the page. A file already there stays whole if this fails."""
        write_whole(path, self.html().encode())


def inspect(model: Model, data: Source, **reading: Unpack[ReadingArguments]) -> Report:
    """Study a model on labelled data. `reading` takes `encoding` and the other reading options of `train`."""
    model = model.on_cpu()
    weights = list(model.network.parameters())  # an exported model has no network, and says so
    task, examples = model.task, model.examples(data, **reading)
    inputs, kind = list(map(task.input_of, examples)), task.features.preprocessor.kind
    results, scores = model.assess(examples)
    worst = mistakes.worst(task, examples, results)
    mapped = [*range(min(len(inputs), _FIRST_MAPPED)), *(mistake.index for mistake in worst[:_WORST_MAPPED])]
    facts = {"network": model.options.architecture(), "weights": sum(each.numel() for each in weights)}
    return Report(
        task=task.name,
        facts=facts | ({"unit": model.options.unit} if model.options.unit else {"input": kind}) | task.describe(),
        history=model.history,
        scores=scores,
        gradient_flow=dynamics.gradient_flow(model, inputs),
        activations=dynamics.activations(model, inputs),
        attention=attention_maps(model, {index: inputs[index] for index in mapped}),
        confusions=Counter(chain.from_iterable(map(task.confusions, examples, results, strict=True))),
        mistakes=worst,
        label_noun=task.label_noun,
    )
