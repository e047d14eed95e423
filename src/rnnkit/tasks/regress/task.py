"""The `Task` class of `regress`, and its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rnnkit.batch import Rows
from rnnkit.errors import DataError
from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.fitting import fit_features
from rnnkit.io.examples import Dataset, Scored
from rnnkit.io.readers import read_scored
from rnnkit.options import FeatureOptions
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.classify.blending import Blend, best_blend, blend, linear_part
from rnnkit.tasks.defaults import OptionValues, item_defaults
from rnnkit.tasks.display import Block, Excerpt, LabelDiff
from rnnkit.tasks.labels import empty_inputs
from rnnkit.tasks.metrics import magnitude, regression_scores

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head


@dataclass(slots=True)
class Regression:
    """The result of `regress` for one input."""

    value: Any
    """The predicted number, in the units of the training labels. None for an empty input."""


class Regress(Task[Scored, Regression]):
    """Regression on standardised targets, so that their units do not matter."""

    mean: float
    deviation: float
    """The standard deviation of the training labels."""
    blend: Blend = (0.5, 0.5)

    name = "regress"
    metric = "rmse"
    lower_is_better = True
    read = staticmethod(read_scored)

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        defaults = item_defaults(tokenized, overrides)
        return defaults | {"dropout": defaults["dropout"] / 2}

    @classmethod
    def fit(cls, data: Dataset[Scored], tokenized: Tokenized, options: FeatureOptions, initial: Self | None) -> Self:
        values = np.array([example.value for example in data.examples])
        scale = magnitude(values)
        mean, deviation = scale * float((values / scale).mean()), scale * float((values / scale).std())
        features = fit_features(tokenized, options, initial, 1, groups=(values > mean).tolist())
        if initial is not None:  # its weights were trained on its own standardisation
            return cls(features, initial.mean, initial.deviation, initial.blend)
        if values.min() == values.max():
            raise DataError(f"{data.name}: every label is {values[0]:g}; expected at least two different numbers")
        return cls(features, mean, deviation)

    def targets(self, examples: Sequence[Scored], tokenized: Tokenized) -> dict[str, Rows]:
        return {"value": Rows.of([[(example.value - self.mean) / self.deviation] for example in examples], np.float32)}

    def tune(self, examples: Sequence[Scored], tokenized: Tokenized, outputs: Outputs) -> None:
        gold = self.targets(examples, tokenized)["value"].values
        self.blend = best_blend(outputs, lambda scores: float(np.square(scores[:, 0] - gold).sum()), (0.9, 1.0, 1.1))

    def without_network(self) -> Self | None:
        return linear_part(self, self.blend)

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Regression]:
        values = blend(outputs, self.blend)[:, 0].astype(np.float64) * self.deviation + self.mean
        return list(map(Regression, values.tolist()))

    def returned(self, inputs: Sequence[Any], results: list[Regression]) -> list[Regression]:
        for index in empty_inputs(inputs):
            results[index].value = None
        return results

    def cells(self, input: Any, result: Regression) -> dict[str, Any]:
        return {"prediction": None if result.value is None else float(f"{result.value:.7g}")}

    def baseline(self, examples: Sequence[Scored]) -> Scores:
        scale = magnitude(values := np.array([example.value for example in examples]))
        return {"constant_rmse": scale * float((values / scale).std())} if examples else {}

    def scores(self, examples: Sequence[Scored], results: Sequence[Regression], interval: bool = True) -> Scores:
        gold = [example.value for example in examples]
        return regression_scores(gold, [result.value for result in results], interval=interval)

    def describe(self) -> dict[str, Any]:
        return {"labels": f"mean {self.mean:.4g}, standard deviation {self.deviation:.4g}"}

    def head(self, size: int, options: FeatureOptions, encoder: Encoder, cell: CellFactory) -> Head:
        from rnnkit.tasks.classify.head import ValueHead

        return ValueHead(size)

    def printed(self, result: Regression) -> list[str]:
        return [] if result.value is None else [f"{result.value:.7g}"]

    def cost(self, example: Scored, result: Regression) -> tuple[float, str]:
        return abs(result.value - example.value), "absolute error"

    def display(self, example: Scored, result: Regression) -> list[Block]:
        return [Excerpt(example.input), LabelDiff([f"{example.value:.7g}"], self.printed(result))]
