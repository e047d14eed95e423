"""The geometry of a line chart, which the page draws as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rnnkit.batch import Array
from rnnkit.tasks.display import Line

_TICKS = 5
_MAX_DECADES = 12  # on a logarithmic axis; smaller values and zeros are drawn at its bottom


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False

    def place(self, values: ArrayLike) -> Array:
        """Map values to positions along the axis, from 0 to 1."""
        numbers = np.asarray(values, float)
        if self.log:
            numbers = np.log10(np.maximum(numbers, 10.0**self.low))
        return (numbers - self.low) / (self.high - self.low)

    def labels(self) -> list[tuple[float, str]]:
        return [((tick - self.low) / (self.high - self.low), label) for tick, label in self.ticks.items()]


def _tick_spacing(span: float, whole: bool) -> float:
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor * _TICKS >= span)
    return max(spacing, 1.0) if whole else spacing


def _axis(title: str, values: Array, *, whole: bool = False, log: bool = False) -> Axis:
    """Choose a chart axis's range and ticks for the values. `whole` gives integer ticks and an unrounded range."""
    values = values[np.isfinite(values) & ((values > 0) | (not log))]
    low, high = (float(values.min()), float(values.max())) if len(values) else (1.0, 1.0)
    if log:
        high = math.ceil(math.log10(high))
        low = min(max(math.floor(math.log10(low)), high - _MAX_DECADES), high - 1)
    elif low == high:
        margin = 1.0 if whole else abs(low) / 10 or 1.0
        low, high = low - margin, high + margin
    spacing = _tick_spacing(high - low, whole or log)
    if not whole and not log:
        low, high = math.floor(low / spacing) * spacing, math.ceil(high / spacing) * spacing
    ticks = [spacing * count for count in range(math.ceil(low / spacing - 1e-9), math.floor(high / spacing + 1e-9) + 1)]
    return Axis(title, low, high, {tick: f"{10**tick if log else tick:,.6g}" for tick in ticks}, log)


class Chart:
    def __init__(self, x: str, y: str, lines: Sequence[Line], log: bool = False) -> None:
        self.lines = lines
        x_values = np.concatenate([np.asarray(line.x, float) for line in lines])
        self.x = _axis(x, x_values, whole=not (x_values % 1).any())
        self.y = _axis(y, np.concatenate([np.asarray(line.y, float) for line in lines]), log=log)

    def points(self, line: Line, width: int, height: int) -> list[tuple[float, float]]:
        """Return a line's finite points in a plot area of this size, whose origin is its top left corner."""
        positions = np.stack([width * self.x.place(line.x), height * (1 - self.y.place(line.y))], axis=1)
        return [(x, y) for x, y in positions[np.isfinite(positions).all(axis=1)].round(1).tolist()]
