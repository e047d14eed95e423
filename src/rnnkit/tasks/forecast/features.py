"""Turns windows into the arrays that the network reads: scaled values, other columns and the calendar."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from msgspec import Meta

from rnnkit import limits
from rnnkit.batch import Array
from rnnkit.errors import OptionError
from rnnkit.inputs.base import Features, Preprocessor
from rnnkit.storage.schema import expect, expect_array
from rnnkit.tasks.forecast.scaling import STATISTICS, Scaling, scaled
from rnnkit.tasks.forecast.series import Collection, Layout, Window, gathered

if TYPE_CHECKING:
    from rnnkit.network.base import Encoder

_MIN_SEASONS = 8
_LONG_SEASONS = 3
_HORIZONS = 4
_MIN_STEPS, _MAX_STEPS = 24, 4096  # of a default context, unless two seasons are longer
_MAX_RECURRENT_STEPS = 24
_HARMONICS = {"hour": 1, "day": 2, "week": 3, "year": 2}
_MAX_DEVIATIONS = 6.0


class Windowing(Preprocessor, tag="windows"):
    """How a table is read, and the sizes of the windows that are cut from its series, in steps."""

    layout: Layout
    horizon: Annotated[int, Meta(ge=1, le=limits.HORIZON)]
    seasons: Annotated[tuple[Annotated[int, Meta(ge=1, le=limits.CONTEXT)], ...], Meta(min_length=1, max_length=2)]
    """The main season, which is 1 if there is none, and perhaps a multiple of it."""
    context: Annotated[int, Meta(ge=1, le=2 * limits.CONTEXT)]
    patch: Annotated[int, Meta(ge=1)]
    """How many steps the recurrent layers read at once: a whole number of seasons."""
    cycles: list[str]
    """The cycles of the calendar that the network is told about."""

    kind = "series"
    unit = "step"

    def __post_init__(self) -> None:
        expect(not (self.context % self.patch or self.patch % self.season), "a context of patches of whole seasons")
        expect(set(self.cycles) <= self.layout.frequency.cycles().keys(), "cycles that the calendar has")

    @classmethod
    def fit(cls, data: Collection, context: int | None) -> Self:
        season, longest = data.seasons[0], int(np.quantile([len(each.series.values) for each in data.examples], 0.9))
        if context is None:
            context = max(_MIN_SEASONS * season, _HORIZONS * data.horizon, _MIN_STEPS)
            context = max(context, min(_LONG_SEASONS * data.seasons[-1], data.seasons[-1] + 16 * season))
            context = max(min(context, longest, _MAX_STEPS), 2 * season)
        elif context < season:
            raise OptionError(f"--context must be at least the season, {season}; for no season, give --season 1")
        patch = season * math.ceil(context / season / _MAX_RECURRENT_STEPS)
        cycles = [name for name, steps in data.layout.frequency.cycles().items() if 2 * steps <= longest]
        return cls(data.layout, data.horizon, data.seasons, patch * math.ceil(context / patch), patch, cycles)

    @property
    def season(self) -> int:
        return self.seasons[0]

    @cached_property
    def wavelengths(self) -> Array:
        """The length in steps of each wave that describes the calendar."""
        steps = self.layout.frequency.cycles()
        waves = [steps[name] / number for name in self.cycles for number in range(1, _HARMONICS[name] + 1)]
        return np.array([length for length in waves if length >= 2])

    def split_all(self, inputs: Sequence[Window], broken: dict[int, str] | None = None) -> Sequence[Window]:
        return inputs

    def reading(self) -> dict[str, Any]:
        return super().reading() | {"layout": self.layout}

    def step_labels(self, sequence: Window, count: int) -> Iterable[str]:
        return map(str, range(-self.context, 0, self.patch))


@dataclass
class WindowInputs:
    """Windows as the network reads them. Every array has a row for each window."""

    residuals: Array
    observed: Array
    summary: Array
    past_columns: Array
    """(windows, context, columns): every other column, standardised within the window."""
    future_columns: Array
    """(windows, horizon, features): the known columns and the calendar."""
    lengths: Array
    naive: Array
    """The seasonal naive forecast, not scaled."""
    least: Array
    """In a window of mostly zeros and counts, a median below this is 0. It is -inf in any other."""
    scaling: Scaling

    def take(self, items: Array) -> WindowInputs:
        *arrays, scaling = vars(self).values()
        return WindowInputs(*(each[items] for each in arrays), Scaling(*(each[items] for each in scaling)))  # type: ignore[call-arg]


class WindowFeatures(Features, tag="windows"):
    """The windowing, and the mean and standard deviation of the other columns in the training data."""

    preprocessor: Windowing
    mean: Array
    deviation: Array

    def __post_init__(self) -> None:
        expect_array(self.mean, np.float64, self.preprocessor.layout.width, low=-np.inf, high=np.inf)
        expect_array(self.deviation, np.float64, self.preprocessor.layout.width, low=1e-300, high=np.inf)

    @classmethod
    def fit(cls, preprocessor: Windowing, windows: Sequence[Window]) -> Self:
        cells = np.concatenate([each.series.covariates[: each.origin] for each in windows])
        counts = np.maximum((~np.isnan(cells)).sum(axis=0), 1)
        mean = np.nansum(cells, axis=0) / counts
        deviation = np.sqrt(np.nansum((cells - mean) ** 2, axis=0) / counts)
        is_flag = ((cells == 0) | (cells == 1) | np.isnan(cells)).all(axis=0)  # a rare flag would become huge
        deviation = np.where(is_flag, 0.5, np.where(deviation > 1e-12 * np.abs(mean) + 1e-30, deviation, np.inf))
        return cls(preprocessor, mean, deviation.clip(max=1e300))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape for one window of each array that the network reads and that is not empty."""
        sizes, layout = self.preprocessor, self.preprocessor.layout
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("residuals", "observed"), (sizes.context,))
        shapes |= {"summary": (sizes.season + STATISTICS,), "past_columns": (sizes.context, layout.width)}
        shapes["future_columns"] = sizes.horizon, 3 * layout.known_width + 2 * len(sizes.wavelengths)
        return {name: shape for name, shape in shapes.items() if all(shape)}

    def encode(self, sequences: Sequence[Window]) -> WindowInputs:
        sizes, origins = self.preprocessor, [each.origin for each in sequences]
        starts = [origin - sizes.context for origin in origins]
        past = gathered([each.series.values for each in sequences], starts, origins, sizes.context)
        for row in np.flatnonzero(np.isnan(past).all(axis=1)).tolist():  # after a long gap, start from the last value
            past[row, 0] = _last_value(sequences[row])
        is_positive = np.array([each.origin <= each.series.first_negative for each in sequences])
        residuals, observed, summary, scaling = scaled(
            past, is_positive, sizes.season, sizes.horizon, len(sizes.seasons) > 1
        )
        lengths = np.full(len(sequences), sizes.context // sizes.patch)
        naive = _seasonal_naive(past, sizes.season, sizes.horizon)
        return WindowInputs(
            residuals,
            observed,
            summary,
            *self._columns(sequences, starts),
            lengths,
            naive,
            _least(past, is_positive),
            scaling,
        )

    def _columns(self, windows: Sequence[Window], starts: list[int]) -> tuple[Array, Array]:
        """Return the other columns for the past, and the known columns and the calendar for the future."""
        sizes, known = self.preprocessor, self.preprocessor.layout.known_width
        turns = np.array([each.series.first + each.origin for each in windows])[:, None, None] / sizes.wavelengths % 1
        angles = (2 * np.pi * (turns + np.arange(sizes.horizon)[:, None] / sizes.wavelengths)).astype(np.float32)
        future = [np.sin(angles), np.cos(angles)]
        past = np.zeros((len(windows), sizes.context, 0), np.float32)
        if sizes.layout.width:
            arrays, length = [each.series.covariates for each in windows], sizes.context + sizes.horizon
            cells = gathered(arrays, starts, list(map(len, arrays)), length).transpose(0, 2, 1)
            cells = ((cells - self.mean[:, None]) / self.deviation[:, None]).clip(-1e6, 1e6).astype(np.float32, "C")
            present = ~np.isnan(cells)
            cells[~present] = 0
            counts = np.maximum(present[..., : sizes.context].sum(axis=2, keepdims=True, dtype=np.float32), 1)
            local = (cells - cells[..., : sizes.context].sum(axis=2, keepdims=True) / counts) * present
            squares = np.vecdot(local[..., : sizes.context], local[..., : sizes.context])[..., None]
            local /= np.sqrt(squares / counts) + np.float32(0.25)
            past, ahead = local[..., : sizes.context], local[:, :known, sizes.context :]
            usual = (
                past[:, :known].reshape(len(windows), known, sizes.context // sizes.season, sizes.season).mean(axis=2)
            )
            parts = (
                cells[:, :known, sizes.context :],
                ahead,
                ahead - usual[..., np.arange(sizes.horizon) % sizes.season],
            )
            future += [each.transpose(0, 2, 1) for each in parts]
            past = past.transpose(0, 2, 1)
        bounds = -_MAX_DEVIATIONS, _MAX_DEVIATIONS
        return np.ascontiguousarray(past.clip(*bounds)), np.concatenate(future, axis=2).clip(*bounds)

    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        from rnnkit.tasks.forecast.head import WindowEncoder

        return WindowEncoder(self, size)

    def graph_inputs(self, inputs: WindowInputs) -> dict[str, Array]:
        return {name: getattr(inputs, name) for name in self.shapes}


def _seasonal_naive(past: Array, season: int, horizon: int) -> Array:
    """Repeat the latest value that each place in the season has had, or else the latest value of all."""

    def latest(values: Array) -> Array:
        return np.take_along_axis(values, -1 - (~np.isnan(values))[:, ::-1].argmax(axis=1, keepdims=True), axis=1)

    last = past[:, -season:].copy()
    if len(rows := np.flatnonzero(np.isnan(last).any(axis=1))):
        filled = latest(past[rows].reshape(len(rows), -1, season))[:, 0]
        last[rows] = np.where(np.isnan(filled), latest(past[rows]), filled)
    return last[:, np.arange(horizon) % season]


def _least(past: Array, is_positive: Array) -> Array:
    """Half of the smallest positive value, for each window of which a third or more is zeros."""
    least = np.full((len(past), 1), -np.inf)
    rows = np.flatnonzero(is_positive & (2 * (past == 0).sum(axis=1) > (past > 0).sum(axis=1)))
    least[rows, 0] = np.where(past[rows] > 0, past[rows], np.inf).min(axis=1) / 2
    return least


def _last_value(window: Window) -> float:
    """The last value before a window's origin, or NaN if there is none."""
    series = window.series
    count = series.present.searchsorted(window.origin)
    return float(series.values[series.present[count - 1]]) if count else math.nan


def actual_values(windows: Sequence[Window], horizon: int, ends: Sequence[int] | None = None) -> Array:
    """Return the values (windows, horizon) that follow each window, with NaN past its series' end or past `ends`."""
    arrays = [each.series.values for each in windows]
    return gathered(arrays, [each.origin for each in windows], ends or list(map(len, arrays)), horizon)
