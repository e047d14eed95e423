"""The `Task` class of `forecast`, and its results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from msgspec import Meta, structs

from rnnkit.batch import Array, Batch, Rows
from rnnkit.errors import DataError, OptionError
from rnnkit.inputs.base import Tokenized
from rnnkit.io.examples import Dataset, ReadOptions, Source, collector_paused
from rnnkit.io.messages import say
from rnnkit.io.writing import Columns
from rnnkit.storage.schema import Count, Saved, expect, expect_array
from rnnkit.tasks.backend import Backend, Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.defaults import OptionValues
from rnnkit.tasks.display import Block, Plot
from rnnkit.tasks.forecast import ForecastDecoding, ForecastOptions, backtests, ensemble, views
from rnnkit.tasks.forecast.anomalies import Anomalies, find_anomalies
from rnnkit.tasks.forecast.ensemble import LEVELS, MEDIAN, MEMBERS
from rnnkit.tasks.forecast.features import WindowFeatures, Windowing, WindowInputs, actual_values
from rnnkit.tasks.forecast.future import with_future
from rnnkit.tasks.forecast.reader import read_series
from rnnkit.tasks.forecast.scoring import Scoring
from rnnkit.tasks.forecast.seasons import find_seasons
from rnnkit.tasks.forecast.series import Backtest, Collection, Forecast, Window

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_EPOCHS = 8
_HORIZON_WITHOUT_SEASON = 6
_LEARNING_CURVE = 0.3  # errors fall with this power of the history that refitting adds, so the intervals narrow too
_RIDGE_VALUES = 4_000_000  # in the windows that the ridge regression is fitted on
_VALUES_AT_ONCE = 100_000


class Ridge(Saved):
    """The weights of the ridge regression, as (features, horizon)."""

    weights: Array


class Ends(Saved):
    """For each series of training, the index on the grid after its last step. A test scores what follows."""

    indices: dict[str, Annotated[int, Meta(ge=-(2**53), le=2**53)]]


class Forecaster(Task[Window, Forecast, ForecastOptions, ForecastDecoding]):
    """An ensemble of a recurrent network, a ridge regression, the Theta method and seasonal naive."""

    features: WindowFeatures  # type: ignore[assignment]
    ridge: Ridge
    ends: Ends
    steps: Count
    """How many steps the model has been trained on."""
    weights: list[Annotated[float, Meta(ge=0, le=1)]]
    """The weight of each of `MEMBERS`. Until the network is trained, it has them all."""
    widths: list[Annotated[float, Meta(ge=0, le=100)]]
    """The factor that calibrates each of the network's intervals, from the widest."""
    member_errors: list[float]
    """Each member's MASE on the validation data, and then the ensemble's. Empty until they are measured."""

    name = "forecast"
    options_class = ForecastOptions
    decoding_class = ForecastDecoding
    metric = "mase"
    lower_is_better = True
    tunes_each_epoch = False
    min_to_tune = 1
    read = staticmethod(read_series)

    def __post_init__(self) -> None:
        sizes = self.sizes
        shape = ensemble.ridge_size(sizes.context, sizes.season), sizes.horizon
        expect_array(self.ridge.weights, np.float32, *shape, low=-np.inf, high=np.inf)
        expect((len(self.weights), len(self.widths)) == (len(MEMBERS), MEDIAN), "a weight for each member and interval")

    @property
    def sizes(self) -> Windowing:
        return self.features.preprocessor

    # Training

    @classmethod
    def reader(cls, options: ForecastOptions) -> Callable[[Source, ReadOptions], Collection]:
        return partial(read_series, training=options)

    @staticmethod
    def input_of(example: Window) -> Window:
        return example

    @classmethod
    def own_split(
        cls, data: Any, valid: Any, options: ForecastOptions, initial: Self | None
    ) -> tuple[Dataset[Window], list[Window]]:
        values = [each.series.values for each in data.examples]
        if max(map(len, values)) < 3:
            raise DataError(f"{data.name}: expected a series of at least 3 steps")
        seasons = initial.sizes.seasons if initial else find_seasons(values, data.layout.frequency, options.season)
        horizon = options.horizon or (seasons[0] if seasons[0] > 1 else _HORIZON_WITHOUT_SEASON)
        data = replace(data, seasons=seasons, horizon=horizon)
        if valid is not None:
            return data, backtests.later_backtests(valid, _ends(data.examples), seasons[0], horizon)
        cuts, validation = backtests.split_by_time(data)
        if not validation:
            raise DataError(f"{data.name}: no series has a value near its end to validate on, and one before that")
        return replace(data, examples=cuts), validation

    @classmethod
    def fit_preprocessor(cls, data: Any, inputs: Sequence[Window], overrides: OptionValues) -> Windowing:
        if "unit" in overrides:
            raise OptionError("--unit is for text, but this data has series")
        return Windowing.fit(data, overrides.get("context"))

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        sizes: Any = tokenized.preprocessor
        return {
            "horizon": sizes.horizon,
            "season": sizes.season,
            "context": sizes.context,
            "cell": "gru",
            "bidirectional": False,
            "hidden": 64,
            "embedding": 64,
            "dropout": 0.1,
            "weight_decay": min(3 * (600 * sizes.horizon / tokenized.size) ** 1.5, 10.0),
            "learning_rate": 0.004,
            "clip": 2.0,
            "epochs": _EPOCHS,
            "batch_tokens": _batch_windows(sizes) * sizes.horizon,
            "keep": "last",
            "refit": True,
            "patience": _EPOCHS,
        }

    @classmethod
    def fit(cls, data: Dataset[Window], tokenized: Tokenized, options: ForecastOptions, initial: Self | None) -> Self:
        sizes: Any = tokenized.preprocessor
        features = initial.features if initial else WindowFeatures.fit(sizes, data.examples)
        ends = Ends((initial.ends.indices if initial else {}) | _ends(data.examples))
        steps = tokenized.size + (initial.steps if initial else 0)
        alone = [float(name == "network") for name in MEMBERS]
        return cls(features, _fit_ridge(features, data.examples), ends, steps, alone, [1.0] * MEDIAN, [])

    def head(self, size: int, options: ForecastOptions, encoder: Encoder, cell: CellFactory) -> Head[Any]:
        from rnnkit.tasks.forecast.head import QuantileHead

        return QuantileHead(self.features, size, options.hidden, options.bidirectional and options.layers > 0)

    def training_batch(self, tokenized: Tokenized, examples: Sequence[Window], options: ForecastOptions) -> Batch:
        updates = min(2.25 * math.sqrt(tokenized.size), 1500)
        return backtests.TrainingWindows(
            self.features, examples, _batch_windows(self.sizes) * math.ceil(updates / _EPOCHS)
        )

    def uncut(self, examples: Sequence[Window]) -> list[Window]:
        return [Window(each.series, len(each.series.values)) for each in examples]

    def extended(self, tokenized: Tokenized, options: ForecastOptions) -> Self:
        steps = max(tokenized.size, self.steps)
        widths = [width * (self.steps / steps) ** _LEARNING_CURVE for width in self.widths]
        return structs.replace(self, ridge=_fit_ridge(self.features, tokenized.sequences), steps=steps, widths=widths)

    def batch(self, tokenized: Tokenized, examples: Sequence[Window] | None = None) -> Batch:
        inputs = self.features.encode(tokenized.sequences)
        if examples is None:
            return Batch(inputs, {})
        return backtests.with_targets(inputs, actual_values(examples, self.sizes.horizon))

    def targets(self, examples: Sequence[Window], tokenized: Tokenized) -> dict[str, Rows]:
        return self.batch(tokenized, examples).targets

    def tune(self, examples: Sequence[Window], tokenized: Tokenized, outputs: Outputs) -> None:
        batch: Any = self.batch(tokenized, examples)
        actual, weights = (batch.targets[name].values for name in ("residuals", "weights"))
        quantiles, scored = outputs["quantiles"], weights > 0
        members = self._members(batch.inputs, outputs).transpose(0, 2, 1)
        spreads = quantiles - quantiles[..., MEDIAN, None]
        count = backtests.independent_count(examples, scored, self.sizes.horizon)
        found = ensemble.Backtests(actual[scored], members[scored], spreads[scored], weights[scored], count)
        self.weights = ensemble.best_weights(found, horizons := self.steps / self.sizes.horizon)
        self.widths = ensemble.calibrated_widths(found, self.weights, horizons)
        scores = self.scores(examples, self.results(tokenized, outputs))
        self.member_errors = [*(row["mase"] for row in scores["members"].values()), scores["mase"]]

    def describe(self) -> dict[str, Any]:
        sizes, covariates = self.sizes, self.sizes.layout.covariates
        facts = {
            "frequency": str(sizes.layout.frequency),
            "seasons": " and ".join(map(str, sizes.seasons)) + " steps" if sizes.season > 1 else "none",
            "horizon": f"{sizes.horizon} steps, from the {sizes.context} before them",
            "calendar": ", ".join(sizes.cycles),
            "known in advance": ", ".join(each.name for each in covariates if each.known),
            "known for the past": ", ".join(each.name for each in covariates if not each.known),
        }
        if self.member_errors:
            rows = zip(MEMBERS, self.weights, self.member_errors, strict=False)
            facts |= {
                f"{name} member": f"weight {weight:.2f}, validation mase {error:.4f}" for name, weight, error in rows
            }
            facts["ensemble"] = f"validation mase {self.member_errors[-1]:.4f}"
        return {name: fact for name, fact in facts.items() if fact}

    # Predicting

    def is_single(self, inputs: Any) -> bool:
        return False

    def given_inputs(self, inputs: Any, decoding: ForecastDecoding, reading: Callable[[], ReadOptions]) -> list[Window]:
        options = reading()
        return with_future(self.table_inputs(inputs, options), decoding.future, options, self.sizes.horizon)

    def table_inputs(self, table: Any, options: ReadOptions) -> list[Window]:
        is_read = isinstance(table, list) and all(isinstance(each, Window) for each in table[:1])
        return table if is_read else super().table_inputs(table, options)

    def check_inputs(self, batch: Any) -> list[Window]:
        return self.table_inputs(batch, ReadOptions(**self.reading()))

    def read_inputs(self, sources: Sequence[Source], options: ReadOptions) -> Iterator[list[Window]]:
        for source in sources or ["-"]:
            data = read_series("/dev/stdin" if isinstance(source, str) and source == "-" else source, options)
            for warning in data.warnings:
                say(warning)
            yield data.examples

    def predict(self, backend: Backend, inputs: Sequence[Window], decoding: ForecastDecoding) -> list[Any]:
        """Forecast the windows. With known columns, the intervals also follow the errors of the latest horizon.

        The network judges recent volatility by the values alone, and so cannot tell how much those columns explain.
        """
        factors, horizon = np.ones(len(inputs)), self.sizes.horizon
        if self.sizes.layout.known_width:
            earlier = [Window(each.series, max(each.origin - horizon, 0)) for each in inputs]
            actual = actual_values(earlier, horizon, [each.origin for each in inputs])
            factors = ensemble.stretches(actual, self._quantiles(backend, earlier))
        return self._forecasts(backend, inputs, factors)

    def _forecasts(self, backend: Backend, windows: Sequence[Window], factors: Array) -> list[Backtest]:
        size, results = max(_VALUES_AT_ONCE // (self.sizes.context * (1 + self.sizes.layout.width)), 32), []
        for part in (slice(start, start + size) for start in range(0, len(windows), size)):
            inputs = self.features.encode(windows[part])
            with backend.checking():
                results += self._combined(inputs, backend.predict(Batch(inputs, {}), ForecastDecoding()), factors[part])
        return results

    def _quantiles(self, backend: Backend, windows: Sequence[Window]) -> Array:
        return np.array([each.rows for each in self._forecasts(backend, windows, np.ones(len(windows)))])

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Forecast]:
        return self._combined(self.features.encode(tokenized.sequences), outputs, np.ones(len(tokenized.sequences)))

    def _members(self, inputs: WindowInputs, outputs: Outputs) -> Array:
        """Each member's forecast in scaled residuals, as (windows, members, horizon)."""
        ridge = ensemble.ridge_inputs(inputs) @ self.ridge.weights
        naive = np.nan_to_num(inputs.scaling.residuals(inputs.naive))
        theta = ensemble.theta(inputs, self.sizes.horizon)
        average = ensemble.seasonal_average(inputs, self.sizes.season, self.sizes.horizon)
        return np.stack([outputs["quantiles"][..., MEDIAN], ridge, theta, average, naive], 1)

    def _combined(self, inputs: WindowInputs, outputs: Outputs, factors: Array) -> list[Any]:
        """Put the network's calibrated intervals around the weighted mean of the members, and undo the scaling."""
        members, quantiles = self._members(inputs, outputs), outputs["quantiles"].transpose(0, 2, 1)
        widths = np.array([*self.widths, 0, *self.widths[::-1]], np.float32)[:, None]
        quantiles = (quantiles - quantiles[:, MEDIAN, None]) * (widths * factors[:, None, None].astype(np.float32))
        for step in range(1, MEDIAN):  # no interval may be narrower than one that it contains
            np.minimum(
                quantiles[:, MEDIAN - step - 1], quantiles[:, MEDIAN - step], out=quantiles[:, MEDIAN - step - 1]
            )
            np.maximum(
                quantiles[:, MEDIAN + step + 1], quantiles[:, MEDIAN + step], out=quantiles[:, MEDIAN + step + 1]
            )
        quantiles += (np.array(self.weights, np.float32) @ members)[:, None]
        members = inputs.scaling.values(members)
        members[:, MEMBERS.index("seasonal naive")] = inputs.naive
        quantiles = inputs.scaling.values(quantiles)
        quantiles[:, : MEDIAN + 1] *= (quantiles[:, MEDIAN] >= inputs.least)[:, None]
        return list(map(Backtest, quantiles, members, strict=True))

    @collector_paused()
    def returned(self, inputs: Sequence[Window], results: list[Any]) -> list[Forecast]:
        times, forecasts = views.FutureTimes(self.sizes), []
        for window, result in zip(inputs, results, strict=True):
            rows = result.rows.tolist()
            quantiles = dict(zip(LEVELS, rows, strict=True))
            forecasts.append(Forecast(window.series.id, times.of(window), rows[MEDIAN].copy(), quantiles))
        return forecasts

    def anomalies(self, backend: Backend, inputs: Sequence[Window]) -> list[Anomalies]:
        return find_anomalies([each.series for each in inputs], self.sizes, partial(self._quantiles, backend))

    def result_table(self, inputs: Sequence[Window], results: Sequence[Any]) -> Columns:
        return views.table(inputs, results)

    def picture(self, inputs: Sequence[Window], results: Sequence[Any]) -> bytes:
        return views.picture(inputs, results, self.sizes)

    # Scoring and reporting

    def scored(self, data: Any) -> Dataset[Window]:
        for warning in data.warnings:
            say(warning)
        windows = backtests.later_backtests(data, self.ends.indices, self.sizes.season, self.sizes.horizon)
        return replace(data, examples=windows)

    def scores(self, examples: Sequence[Window], results: Sequence[Any], interval: bool = True) -> Scores:
        scoring, quantiles = Scoring(examples, self.sizes.horizon), np.array([each.rows for each in results])
        if not interval:
            return scoring.errors(quantiles[:, MEDIAN])
        return scoring.scores(quantiles, np.array([each.members for each in results]), self.weights)

    def cost(self, example: Window, result: Any) -> tuple[float, str]:
        scoring = Scoring([example], self.sizes.horizon)
        return scoring.errors(result.rows[None, MEDIAN])["mase"] * (example.scale > 0), "MASE"

    def display(self, example: Window, result: Any) -> list[Block]:
        return [views.backtest_plot(example, result, self.sizes)]

    def plots(self, examples: Sequence[Window], results: Sequence[Any]) -> list[Plot]:
        return views.report_plots(examples, results, self.sizes)


def _ends(windows: Sequence[Window]) -> dict[str, int]:
    return {str(each.series.id): each.series.first + len(each.series.values) for each in windows}


def _batch_windows(sizes: Windowing) -> int:
    """The windows in a batch: as many as keep the work of an update about the same for any sizes."""
    work = sizes.horizon + sizes.context * (1 + sizes.layout.width) / 32 + 2 * sizes.context / sizes.patch
    return min(max(round(6000 / work), 8), 128)


def _fit_ridge(features: WindowFeatures, cuts: Sequence[Window]) -> Ridge:
    sizes = features.preprocessor
    count = min(_RIDGE_VALUES // (sizes.context + sizes.horizon), sum(map(len, cuts)), 20_000)
    source = backtests.TrainingWindows(features, cuts, count)
    items, along = source.drawn(count, np.random.default_rng(0))
    inputs, targets = [], []
    for part in np.array_split(items, count * sizes.context // _VALUES_AT_ONCE + 1):
        batch: Any = source.take(part)
        inputs.append(ensemble.ridge_inputs(batch.inputs))
        targets.append(np.where(batch.targets["weights"].values > 0, batch.targets["residuals"].values, np.nan))
    return Ridge(ensemble.fit_ridge(np.concatenate(inputs), np.concatenate(targets), along > 0.8))
