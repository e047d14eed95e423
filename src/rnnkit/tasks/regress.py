"""regress: a number for a whole item."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rnnkit.data.examples import Dataset, Input, Scored
from rnnkit.data.readers import read_scored
from rnnkit.errors import DataError
from rnnkit.features.batch import Rows
from rnnkit.options import Options
from rnnkit.tasks.base import Outputs, Scores, Split, Task
from rnnkit.tasks.hashed import fit_features
from rnnkit.tasks.items import best_blend, blend, item_defaults
from rnnkit.tasks.metrics import regression_scores
from rnnkit.tasks.metrics.numbers import magnitude


@dataclass(slots=True)
class Regression:
    value: float


@dataclass
class Regress(Task[Scored, Regression]):
    """The network learns the target in standard deviations from its mean, so that its units do not matter."""

    mean: float
    deviation: float
    blend: Sequence[float] = (0.5, 0.5)

    name = "regress"
    headline = "rmse"
    lower_is_better = True
    read = staticmethod(read_scored)

    @staticmethod
    def input_of(example: Scored) -> Input:
        return example.input

    @staticmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        defaults = item_defaults(split, given)
        return defaults | {"dropout": defaults["dropout"] / 2}

    @classmethod
    def fit(cls, data: Dataset[Scored], split: Split, options: Options, earlier: Self | None) -> Self:
        values = np.array([example.value for example in data.examples])
        scale = magnitude(values)
        mean, deviation = scale * float((values / scale).mean()), scale * float((values / scale).std())
        features = fit_features(split, options, earlier, 1, groups=(values > mean).tolist())
        if earlier is not None:  # its weights answer on its own scale
            return cls(features, earlier.mean, earlier.deviation, earlier.blend)
        if values.min() == values.max():
            raise DataError(f"{data.name}: every label is {values[0]:g}; expected at least two different numbers")
        return cls(features, mean, deviation)

    def targets(self, examples: Sequence[Scored], split: Split) -> dict[str, Rows]:
        return {"value": Rows.of([[(example.value - self.mean) / self.deviation] for example in examples], np.float32)}

    def tune(self, examples: Sequence[Scored], split: Split, outputs: Outputs) -> None:
        gold = self.targets(examples, split)["value"].values
        self.blend = best_blend(outputs, lambda scores: float(np.square(scores[:, 0] - gold).sum()), (0.9, 1.0, 1.1))

    def results(self, split: Split, outputs: Outputs) -> list[Regression]:
        values = blend(outputs, self.blend)[:, 0].astype(np.float64) * self.deviation + self.mean
        return list(map(Regression, values.tolist()))

    def scores(self, examples: Sequence[Scored], results: Sequence[Regression], interval: bool = True) -> Scores:
        gold = [example.value for example in examples]
        return regression_scores(gold, [result.value for result in results], interval=interval)

    def describe(self) -> dict[str, Any]:
        return {"labels": f"mean {self.mean:.4g}, standard deviation {self.deviation:.4g}"}
