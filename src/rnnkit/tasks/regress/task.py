"""The `Task` class of `regress`, and its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec.structs import replace

from rnnkit.batch import Array, Rows, cut, lengths_of
from rnnkit.errors import DataError
from rnnkit.inputs.base import Preprocessor, Tokenized
from rnnkit.inputs.fitting import fit_features
from rnnkit.inputs.series.features import SeriesPreprocessor
from rnnkit.io.examples import Dataset, Scored
from rnnkit.io.readers import read_scored
from rnnkit.options import FeatureOptions
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.classify.blending import Blend, best_blend, blend, linear_part
from rnnkit.tasks.defaults import OptionValues, item_defaults, schedule
from rnnkit.tasks.display import Block, Excerpt, LabelDiff, Line, Plot
from rnnkit.tasks.labels import empty_inputs
from rnnkit.tasks.metrics import magnitude, regression_scores

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_PLOTTED_STEPS = 500


@dataclass(slots=True)
class Regression:
    """The result of `regress` for one input."""

    value: Any
    """The predicted number, in the units of the training labels. None for an empty input."""


@dataclass(slots=True)
class StepRegression(Regression):
    """The result for a series that has a number at each time step. `value` is that of its last step."""

    values: list[float]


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

    @property
    def per_step(self) -> bool:
        """Whether the model gives a number for each time step of a series."""
        return _per_step(self.features.preprocessor)

    def reading(self) -> dict[str, Any]:
        return super().reading() | {"per_step": self.per_step}

    @classmethod
    def fit_preprocessor(cls, data: Dataset[Scored], inputs: Sequence[Any], overrides: OptionValues) -> Preprocessor:
        preprocessor = super().fit_preprocessor(data, inputs, overrides)
        if isinstance(preprocessor, SeriesPreprocessor) and np.ndim(data.examples[0].value):
            return replace(preprocessor, stride=1, history=True)
        return preprocessor

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        defaults = item_defaults(tokenized, overrides)
        if _per_step(tokenized.preprocessor):
            defaults |= schedule(tokenized, batch_tokens=1600, updates=480, epochs=(4, 150), batch_items=4)
            return defaults | {"bidirectional": False, "embedding": 48, "hidden": 64, "dropout": 0.1, "direct": False}
        return defaults | {"dropout": defaults["dropout"] / 2}

    @classmethod
    def fit(cls, data: Dataset[Scored], tokenized: Tokenized, options: FeatureOptions, initial: Self | None) -> Self:
        values = _labels(data.examples)
        scale = magnitude(values)
        mean, deviation = scale * float((values / scale).mean()), scale * float((values / scale).std())
        features = fit_features(tokenized, options, initial, 1, groups=(values > mean).tolist())
        if initial is not None:  # its weights were trained on its own standardisation
            return cls(features, initial.mean, initial.deviation, initial.blend)
        if values.min() == values.max():
            raise DataError(f"{data.name}: every label is {values[0]:g}; expected at least two different numbers")
        return cls(features, mean, deviation)

    def targets(self, examples: Sequence[Scored], tokenized: Tokenized) -> dict[str, Rows]:
        if self.per_step:
            rows = [(example.value - self.mean) / self.deviation for example in examples]
            return {"value": Rows(np.concatenate(rows, dtype=np.float32), lengths_of(rows))}
        return {"value": Rows.of([[(example.value - self.mean) / self.deviation] for example in examples], np.float32)}

    def tune(self, examples: Sequence[Scored], tokenized: Tokenized, outputs: Outputs) -> None:
        if self.per_step:
            return
        gold = self.targets(examples, tokenized)["value"].values
        self.blend = best_blend(outputs, lambda scores: float(np.square(scores[:, 0] - gold).sum()), (0.9, 1.0, 1.1))

    def without_network(self) -> Self | None:
        return linear_part(self, self.blend)

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Regression]:
        values = blend(outputs, self.blend)[:, 0].astype(np.float64) * self.deviation + self.mean
        if self.per_step:
            rows = cut(values.tolist(), lengths_of(tokenized.sequences))
            return [StepRegression(row[-1] if row else None, row) for row in rows]
        return list(map(Regression, values.tolist()))

    def returned(self, inputs: Sequence[Any], results: list[Regression]) -> list[Regression]:
        for index in empty_inputs(inputs):
            results[index].value = None
        return results

    def step_cells(self, input: Any, result: Regression) -> Sequence[dict[str, Any]]:
        if isinstance(result, StepRegression):
            return [{"prediction": value} for value in self.cells(input, result)["prediction"]]
        return super().step_cells(input, result)

    def cells(self, input: Any, result: Regression) -> dict[str, Any]:
        if isinstance(result, StepRegression):
            return {"prediction": [float(f"{value:.7g}") for value in result.values]}
        return {"prediction": None if result.value is None else float(f"{result.value:.7g}")}

    def baseline(self, examples: Sequence[Scored]) -> Scores:
        scale = magnitude(values := _labels(examples))
        return {"constant_rmse": scale * float((values / scale).std())} if examples else {}

    def scores(self, examples: Sequence[Scored], results: Sequence[Regression], interval: bool = True) -> Scores:
        if self.per_step:
            return _step_scores(examples, results)
        gold = [example.value for example in examples]
        return regression_scores(gold, [result.value for result in results], interval=interval)

    def describe(self) -> dict[str, Any]:
        each = "one for each step; " * self.per_step
        return {"labels": f"{each}mean {self.mean:.4g}, standard deviation {self.deviation:.4g}"}

    def head(self, size: int, options: FeatureOptions, encoder: Encoder, cell: CellFactory) -> Head:
        from rnnkit.tasks.classify.head import ValueHead
        from rnnkit.tasks.regress.head import StepValueHead

        return StepValueHead(size, encoder.output_size * options.direct) if self.per_step else ValueHead(size)

    def printed(self, result: Regression) -> list[str]:
        if isinstance(result, StepRegression):
            return [f"{value:.7g}" for value in result.values]
        return [] if result.value is None else [f"{result.value:.7g}"]

    def cost(self, example: Scored, result: Regression) -> tuple[float, str]:
        if isinstance(result, StepRegression):
            return _step_scores([example], [result])["mae"], "mean absolute error"
        return abs(result.value - example.value), "absolute error"

    def display(self, example: Scored, result: Regression) -> list[Block]:
        if isinstance(result, StepRegression):
            steps = np.arange(len(result.values))[:: len(result.values) // _PLOTTED_STEPS + 1]
            lines = [
                Line("true", "kept", steps, example.value[steps]),
                Line("predicted", "first", steps, np.array(result.values)[steps]),
            ]
            return [Plot("step", "label", lines)]
        return [Excerpt(example.input), LabelDiff([f"{example.value:.7g}"], self.printed(result))]


def _per_step(preprocessor: Preprocessor) -> bool:
    return isinstance(preprocessor, SeriesPreprocessor) and preprocessor.history


def _labels(examples: Sequence[Scored]) -> Array:
    """Every label of the examples, without those that are missing from a step."""
    values = [example.value for example in examples]
    labels = np.concatenate(values) if values and np.ndim(values[0]) else np.array(values)
    return labels[~np.isnan(labels)]


def _step_scores(examples: Sequence[Scored], results: Sequence[Any]) -> Scores:
    """Score every step that has a label, and also the last such step of each series alone.

    There is no confidence interval, since the steps of one series are not independent.
    """
    rows = [np.array([example.value, result.values]) for example, result in zip(examples, results, strict=True)]
    rows = [row[:, ~np.isnan(row[0])] for row in rows]
    scores = regression_scores(*np.concatenate(rows, axis=1), interval=False)
    last = regression_scores(*np.array([row[:, -1] for row in rows]).T, interval=False)
    return scores | {"last_step_rmse": last["rmse"], "items": len(rows), "steps": scores["items"]}
