"""The geometry of a line chart, which the page draws as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rnnkit.batch import Array

_TICKS = 5
_DECADES = 12  # a logarithmic axis shows no more; smaller values, and zeros, lie on its floor


class Line(NamedTuple):
    """`style` is a class in the style sheet. A line without a name is left out of the legend."""

    name: str
    style: str
    x: ArrayLike
    y: ArrayLike


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False

    def place(self, values: ArrayLike) -> Array:
        """Where values fall, from 0 to 1."""
        numbers = np.asarray(values, float)
        if self.log:
            numbers = np.log10(np.maximum(numbers, 10.0**self.low))
        return (numbers - self.low) / (self.high - self.low)

    def labels(self) -> list[tuple[float, str]]:
        return [((tick - self.low) / (self.high - self.low), label) for tick, label in self.ticks.items()]


def _round_step(span: float, whole: bool) -> float:
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * _TICKS >= span)
    return max(step, 1.0) if whole else step


def _axis(title: str, values: Array, *, whole: bool = False, log: bool = False) -> Axis:
    """Counts (`whole`) fill the axis; other values get one that ends on round numbers."""
    values = values[np.isfinite(values) & ((values > 0) | (not log))]
    low, high = (float(values.min()), float(values.max())) if len(values) else (1.0, 1.0)
    if log:
        high = math.ceil(math.log10(high))
        low = min(max(math.floor(math.log10(low)), high - _DECADES), high - 1)
    elif low == high:
        margin = 1.0 if whole else abs(low) / 10 or 1.0
        low, high = low - margin, high + margin
    step = _round_step(high - low, whole or log)
    if not whole and not log:
        low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    ticks = [step * count for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    return Axis(title, low, high, {tick: f"{10**tick if log else tick:,.6g}" for tick in ticks}, log)


class Chart:
    def __init__(self, x: str, y: str, lines: Sequence[Line], log: bool = False) -> None:
        self.lines = lines
        across = np.concatenate([np.asarray(line.x, float) for line in lines])
        self.x = _axis(x, across, whole=not (across % 1).any())
        self.y = _axis(y, np.concatenate([np.asarray(line.y, float) for line in lines]), log=log)

    def points(self, line: Line, width: int, height: int) -> list[tuple[float, float]]:
        """In a plot area whose origin is its top left corner."""
        places = np.stack([width * self.x.place(line.x), height * (1 - self.y.place(line.y))], axis=1)
        return [(x, y) for x, y in places[np.isfinite(places).all(axis=1)].round(1).tolist()]
