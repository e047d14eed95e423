"""Joins the known columns of the future to the series that are to be forecast."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions, Source, show
from rnnkit.io.values import cell_text
from rnnkit.tasks.forecast.reader import on_grid
from rnnkit.tasks.forecast.rows import HISTORY, SortedRows, column_of, table_in, with_columns
from rnnkit.tasks.forecast.series import Layout, Window, time_text

_FUTURE = replace(HISTORY, target_names=())


def with_future(windows: Sequence[Window], future: Source | None, options: ReadOptions, horizon: int) -> list[Window]:
    """Give each window the known columns for its horizon, or raise an error that names the first that is missing.

    They come from `future`. Without that, they come from the rows after a series' last value, which it then starts at.
    """
    layout: Layout = options.layout
    known = [each for each in layout.covariates if each.known]
    if not known:
        if future is not None:
            raise DataError("the model was trained without a --known-column, so it cannot use --future")
        return list(windows)
    name, advice = "the future is missing", "; give the rows to forecast with --future"
    if future is None:
        windows = [Window(each.series, int(each.series.present[-1]) + 1) for each in windows]
    else:
        options = replace(with_columns(options, layout), label_column=None)
        rows = SortedRows(table_in(future, _FUTURE, options), options.date_order or layout.date_order)
        windows, name, advice = _joined(windows, rows, layout, horizon), rows.table.name, ""
    owners = [number for number, each in enumerate(known) for _ in range(each.width)]
    for window in windows:
        missing = np.ones((horizon, len(owners)), bool)
        cells = window.series.covariates[window.origin :][:horizon, : len(owners)]
        missing[: len(cells)] = np.isnan(cells)
        if missing.any():
            step, column = np.argwhere(missing)[0]
            (time,) = window.series.times_of(np.array([window.origin + step]), layout.frequency).listed()
            raise DataError(
                f"{name}: expected the known column {show(known[owners[column]].name)} for the series "
                f"{show(window.series.id)} at {time_text(time)}; {missing.any(axis=1).sum()} of its next {horizon} "
                f"steps lack a row or a value{advice}"
            )
    return list(windows)


def _joined(windows: Sequence[Window], rows: SortedRows, layout: Layout, horizon: int) -> list[Window]:
    """Append the future's rows to each series. Rows without an id hold for all, and those without a time follow on."""
    known = [each for each in layout.covariates if each.known]
    cells = rows.covariates(known, [column_of(rows, each) for each in known])
    if rows.roles["time"]:
        rows.check_kind(layout.frequency)
        positions = layout.frequency.positions(rows.times)
    keys = list(map(_as_text, rows.keys()))
    bounds = zip(keys, rows.starts.tolist(), rows.counts.tolist(), strict=True)
    spans, joined = {tuple(key.values()): np.arange(start, start + count) for key, start, count in bounds}, []
    for series, origin in ((window.series, window.origin) for window in windows):
        key = _as_text(series.key)
        own = spans.get(tuple(key.get(name, key.get("series", "")) for name in keys[0]), np.arange(0))
        steps = np.arange(len(own))
        if rows.roles["time"]:
            anchor = layout.frequency.positions(series.times.take(slice(1)))
            indices, is_open = layout.frequency.indices(positions[own], anchor, len(own))
            steps = np.where(is_open, indices - series.first - origin, -1)
        own, steps = (each[(steps >= 0) & (steps < horizon)] for each in (own, steps))
        repeats = own[1:][(np.diff(steps) == 0) & (np.abs(np.diff(cells[own], axis=0)) > 0).any(axis=1)]
        is_clock_change = layout.frequency.is_within_day and 10 * len(repeats) <= max(len(own), 10)
        if len(repeats) and not (layout.combine or is_clock_change):
            rows.refuse(row := int(repeats[0]), f"the time {rows.time(row)} repeats with different values")
        added = np.full((horizon, layout.width), np.nan)
        if len(own):
            added[:, : cells.shape[1]] = on_grid(cells[own], steps, horizon, "mean")
        joined.append(Window(replace(series, covariates=np.concatenate([series.covariates, added])), origin))
    return joined


def _as_text(key: dict[str, Any]) -> dict[str, str]:
    """Spell the id of a series so that it is the same in a data frame and in a file."""
    return {name.casefold(): cell_text(cell) for name, cell in key.items()}
