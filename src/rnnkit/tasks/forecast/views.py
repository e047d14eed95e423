"""Shows forecasts and anomalies: as the columns of a table, as a picture, and as plots in the report."""

import io
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from rnnkit.batch import Array
from rnnkit.io.examples import printable, show
from rnnkit.io.writing import Columns
from rnnkit.tasks.display import Line, Plot
from rnnkit.tasks.forecast.anomalies import Anomalies
from rnnkit.tasks.forecast.ensemble import LEVELS, MEDIAN, MEMBERS
from rnnkit.tasks.forecast.features import Windowing
from rnnkit.tasks.forecast.scoring import Scoring
from rnnkit.tasks.forecast.series import Backtest, Forecast, Window, time_text, with_none

_MAX_PANELS = 8
_REPORTED_BACKTESTS = 4
_BLUE, _ORANGE, _INK = "#2f6fb3", "#d9632a", "#1c232b"


class FutureTimes:
    """Lists the times of each window's horizon. Many series end at one time, so those are computed once."""

    def __init__(self, sizes: Windowing) -> None:
        self._sizes, self._known = sizes, dict[Any, list[Any]]()

    def of(self, window: Window) -> list[Any]:
        series, times = window.series, window.series.times
        key = series.first + window.origin, times.values.item(-1), times.offsets is None or times.offsets.item(-1)
        if key not in self._known:
            steps = window.origin + np.arange(self._sizes.horizon)
            self._known[key] = series.times_of(steps, self._sizes.layout.frequency).listed()
        return self._known[key].copy()


def table(windows: Sequence[Window], results: Sequence[Forecast] | Sequence[Anomalies]) -> Columns:
    """Make a row for each time of each result, which starts with the series' id."""
    rows: Sequence[Any] = results
    lengths = [len(result.times) for result in rows]
    columns: Columns = {
        name: np.array([window.series.key[name] for window in windows], object).repeat(lengths).tolist()
        for name in windows[0].series.key
    }
    times = list(chain.from_iterable(result.times for result in rows))
    if all(str(time).endswith(" 00:00:00") for time in set(times)):
        times = [time.date() for time in times]
    added: Columns = {"time": times}
    if isinstance(rows[0], Anomalies):
        added["value"] = list(chain.from_iterable(result.values for result in rows))
        lists = {"prediction": [each.expected for each in rows], "score": [each.scores for each in rows]}
    else:
        lists = {f"q{level}": [each.quantiles[level] for each in rows] for level in LEVELS}
        lists = {"prediction": lists.pop("q0.5")} | lists
    added |= {name: _rounded(list(chain.from_iterable(own))) for name, own in lists.items()}
    return {f"{name}_id" if name in added else name: cells for name, cells in columns.items()} | added


def _rounded(numbers: list[float | None]) -> list[float | None]:
    """Keep seven significant digits, and any before the decimal point."""
    values = np.array(numbers, float)
    factors = 10.0 ** (6 - np.floor(np.log10(np.nan_to_num(np.abs(values)).clip(1e-15, 1e6))))
    return with_none((values * factors).round() / factors)


def _shown_history(sizes: Windowing) -> int:
    return min(max(4 * sizes.horizon, 3 * sizes.season, 30), max(sizes.context, 2 * sizes.horizon))


def picture(windows: Sequence[Window], results: Sequence[Any], sizes: Windowing) -> bytes:
    """Draw the first few series as a PNG image: each with its forecast and intervals, or with its anomalies."""
    from matplotlib import dates
    from matplotlib.figure import Figure

    count = min(len(results), _MAX_PANELS)
    figure = Figure(figsize=(10, 0.8 + 2.4 * count), layout="constrained")
    for axes, window, result in zip(figure.subplots(count, squeeze=False)[:, 0], windows, results, strict=False):
        if isinstance(result, Anomalies):
            _draw_anomalies(axes, result)
        else:
            steps = np.arange(max(window.origin - _shown_history(sizes), 0), window.origin)
            _draw_forecast(
                axes,
                window.series.times_of(steps, sizes.layout.frequency).listed(),
                window.series.values[steps],
                result,
            )
        if window.series.times.are_dates:
            zone = result.times[0].tzinfo
            axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(zone))
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))
        axes.set_title(printable(str(result.id))[:80], loc="left", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    if count < len(results):
        figure.suptitle(f"The first {count} of {len(results):,} series")
    figure.savefig(file := io.BytesIO(), format="png", metadata={"Software": "rnnkit"})
    return file.getvalue()


def _draw_forecast(axes: Any, times: list[Any], history: Array, result: Forecast) -> None:
    axes.plot(times, history, color=_INK, linewidth=1, marker="." if len(times) < 60 else "", label="history")
    axes.plot(result.times, result.values, color=_BLUE, marker="." if len(result.times) < 15 else "", label="forecast")
    for low, high, opacity in (0.1, 0.9, 0.3), (0.025, 0.975, 0.12):
        bounds, label = (result.quantiles[low], result.quantiles[high]), f"{high - low:.0%} interval"
        axes.fill_between(
            result.times, *bounds, color=_BLUE, alpha=opacity, linewidth=len(result.times) == 1, label=label
        )


def _draw_anomalies(axes: Any, result: Anomalies) -> None:
    axes.plot(result.times, np.array(result.expected, float), color=_BLUE, linewidth=0.6, alpha=0.6, label="expected")
    axes.plot(result.times, np.array(result.values, float), color=_INK, linewidth=0.6, label="value")
    for number, span in enumerate(sorted(result.spans, key=lambda span: -span.score)[:500]):
        axes.axvspan(span.start, span.end, color=_ORANGE, alpha=0.4, linewidth=2, label=None if number else "anomaly")


def backtest_plot(window: Window, result: Backtest, sizes: Windowing) -> Plot:
    """Plot one forecast and its 80% interval against the true values."""
    series, ahead = window.series, np.arange(sizes.horizon)
    steps = np.arange(
        max(window.origin - _shown_history(sizes), 0), min(window.origin + sizes.horizon, len(series.values))
    )
    low, high = result.rows[LEVELS.index(0.1)], result.rows[LEVELS.index(0.9)]
    lines = [
        Line("", "first band", np.concatenate([ahead, ahead[::-1]]) + 1, np.concatenate([low, high[::-1]])),
        Line("true", "kept thin", steps - window.origin + 1, series.values[steps]),
        Line("forecast, with its 80% interval", "first", ahead + 1, result.rows[MEDIAN]),
    ]
    (time,) = series.times_of(np.array([window.origin]), sizes.layout.frequency).listed()
    return Plot("steps ahead", "value", lines, f"The backtest of {show(series.id)} from {time_text(time)} on.")


def report_plots(windows: Sequence[Window], results: Sequence[Backtest], sizes: Windowing) -> list[Plot]:
    """Plot the error and the coverage at each step of the horizon, and a few backtests from all over the data."""
    scoring, ahead = Scoring(windows, sizes.horizon), np.arange(1, sizes.horizon + 1)
    quantiles = np.array([each.rows for each in results])
    naive = np.array([each.members[MEMBERS.index("seasonal naive")] for each in results])

    def by_step(values: Array) -> Array:
        counts = (~np.isnan(values)).sum(axis=0)
        return np.nansum(values, axis=0) / np.where(counts, counts, np.nan)

    errors = [
        Line("model", "first", ahead, by_step(scoring.scaled_errors(quantiles[:, MEDIAN]))),
        Line("seasonal naive", "second", ahead, by_step(scoring.scaled_errors(naive))),
    ]
    covered = [
        Line("80% interval", "first", ahead, by_step(scoring.covered(quantiles, 0.1))),
        Line("its aim", "limit", [1, sizes.horizon], [0.8, 0.8]),
    ]
    chosen = np.unique(np.linspace(0, len(windows) - 1, _REPORTED_BACKTESTS).round().astype(int)).tolist()
    return [
        Plot("steps ahead", "MASE", errors, f"The error by horizon, over {len(windows):,} backtest(s)."),
        Plot("steps ahead", "coverage", covered, "The share of the true values that lie inside the interval."),
        *(backtest_plot(windows[at], results[at], sizes) for at in chosen),
    ]
