"""Reads a table into series on a regular grid of times."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rnnkit import limits
from rnnkit.batch import Array, starts_of
from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions, Source, collector_paused, show
from rnnkit.io.frequency import infer_frequency
from rnnkit.io.roles import flags
from rnnkit.io.table import Column
from rnnkit.io.timelines import combined_codes
from rnnkit.io.times import SECOND
from rnnkit.tasks.forecast import ForecastOptions
from rnnkit.tasks.forecast.rows import HISTORY, SortedRows, categories_in, column_of, table_in, with_columns
from rnnkit.tasks.forecast.series import Collection, Covariate, Layout, Series, Window

_MAX_CATEGORIES = 32
_FEW_REPEATS = 0.01  # as the share of rows that a change of the clocks or a logger's hiccup may repeat
_FEW_COLLISIONS = 0.1  # as the share of rows that irregular times may put in a step that has one already


@collector_paused()
def read_series(source: Source, options: ReadOptions, training: ForecastOptions | None = None) -> Collection:
    """Read every series of a table. Without `options.layout`, the layout follows from the table and `training`."""
    layout, training = options.layout, training or ForecastOptions()
    options = with_columns(options, layout) if layout else replace(options, known_column=training.known_column)
    records = table_in(source, HISTORY, options)
    rows = SortedRows(records, options.date_order or (layout and layout.date_order))
    layout = layout or _layout(rows, training)
    rows.check_kind(layout.frequency)
    indices = _indices(rows, layout)
    firsts = indices[rows.starts]
    steps = indices - firsts.repeat(rows.counts)
    lengths = steps[rows.starts + rows.counts - 1] + 1
    readings = np.array([rows.numbers(column) for column in rows.roles["label"]])
    values, covariates = (
        readings,
        rows.covariates(layout.covariates, [column_of(rows, each) for each in layout.covariates]),
    )
    total = filled = int(lengths.sum(dtype=float))
    if total != len(steps) or (steps[1:] == steps[:-1])[rows.follows[1:]].any():  # some step has no row, or several
        _check_gaps(rows, steps, lengths, layout)
        places = steps + starts_of(lengths).repeat(rows.counts)
        values = on_grid(readings.T, places, total, _combination(rows, readings.T, places, layout)).T.copy()
        covariates, filled = on_grid(covariates, places, total, "mean"), 1 + int(np.count_nonzero(np.diff(places)))
    names = [column.name.strip() or f"column {column.index + 1}" for column in rows.roles["label"]]
    spans = [pairwise([*starts_of(each).tolist(), int(each.sum())]) for each in (lengths, rows.counts)]
    present = np.add.reduceat(~np.isnan(values), starts_of(lengths), axis=1, dtype=np.int64)
    windows = []
    for key, first, counts, grid, span in zip(rows.keys(), firsts.tolist(), present.T.tolist(), *spans, strict=True):
        own, part = slice(*span), slice(*grid)
        times = rows.times.take(own)
        for at, name in enumerate(names):
            full = key if key and len(names) == 1 else key | {"series": name}
            if counts[at]:
                series = Series(full, values[at, part], covariates[part], first, times, steps[own], readings[at, own])
                windows.append(Window(series, len(series.values)))
            else:
                rows.warnings.append(f"the series {show('/'.join(map(str, full.values())))} has no values")
                records.skipped["no values"] += 1
    if not windows:
        raise DataError(f"{records.name}: every value is missing")
    notes = [*records.notes, *rows.warnings[:10], f"{len(windows):,} series, {layout.frequency}"]
    if missing := values.size - int(present.sum()):
        absent = len(names) * (total - filled)
        notes.append(
            f"{missing:,} of {values.size:,} steps have no value and are masked; {absent:,} of them have no row"
        )
    collection = Collection(windows, records.name, records.format, notes, records.skipped, "series", layout=layout)
    collection.warnings, collection.reading = rows.warnings[:10], {"layout": layout}
    return collection


def _layout(rows: SortedRows, options: ForecastOptions) -> Layout:
    frequency = infer_frequency(rows.times, rows.follows, options.frequency)
    if frequency is None:
        raise DataError(
            f"{rows.table.name}: the times have no regular step; give one as with --frequency "
            f"{'hour' if rows.times.are_dates else 1}, and say with --combine mean or sum how a step's rows combine"
        )
    covariates = []
    for column in (*rows.roles["known"], *rows.roles["feature"]):
        names = categories_in(column) if column.shape not in ("number", "") else None
        counts = Counter(names[code] for code in column.codes[0].tolist()) if names else Counter()
        categories = tuple(name for name, _ in counts.most_common(_MAX_CATEGORIES) if name) or None
        covariates.append(Covariate(_choice(column), column in rows.roles["known"], categories))
    ids, targets = (tuple(map(_choice, rows.roles[role])) for role in ("id", "label"))
    target = targets[0] if len(targets) == 1 and rows.roles["label"][0].key else None
    return Layout(frequency, tuple(covariates), ids, target, rows.times.order, options.combine)


def _choice(column: Column) -> str:
    return column.name.strip() if column.key and not column.key.isdecimal() else str(column.index + 1)


def _indices(rows: SortedRows, layout: Layout) -> Array:
    """Give each row its index on the grid, after dropping the rows at times when it is closed."""
    positions = layout.frequency.positions(rows.times)
    if max(positions.max(), -positions.min()) > 2**52:
        rows.refuse(int(np.abs(positions).argmax()), f"this time is too far from 0 for {layout.frequency}")
    indices, is_open = layout.frequency.indices(positions, positions[rows.starts], rows.counts)
    if not is_open.all():
        closed, problem = int(is_open.argmin()), f"not among the steps, which are {layout.frequency}"
        if is_open.mean() < 0.9:
            rows.refuse(closed, f"the time {rows.time(closed)} is {problem}; train with --frequency to include it")
        rows.warnings.append(f"skipped {(~is_open).sum():,} row(s), from {rows.place(closed)} on: {problem}")
        rows.keep(is_open)
        return indices[is_open]
    return indices


def _check_gaps(rows: SortedRows, steps: Array, lengths: Array, layout: Layout) -> None:
    """Refuse a table whose steps are wider than the model's, or whose gaps would fill the memory."""
    gaps = np.diff(steps, prepend=0) * rows.follows
    cells = float(lengths.sum(dtype=float)) * (len(rows.roles["label"]) + layout.width)
    if cells > limits.GAP_VALUES and lengths.sum(dtype=float) > limits.GAP_RATIO * len(steps):
        row = int(gaps.argmax())
        problem = f"the time {rows.time(row)} is {gaps[row]:,} steps after {rows.time(row - 1)}, and most steps"
        rows.refuse(row, f"{problem} have no row; correct it, or give a wider --frequency than {layout.frequency}")
    if np.count_nonzero(gaps) >= 5 and (narrowest := gaps[gaps > 0].min()) > 1:
        raise DataError(
            f"{rows.table.name}: expected rows {layout.frequency}, found them {narrowest} steps apart or more"
        )


def _combination(rows: SortedRows, readings: Array, places: Array, layout: Layout) -> str:
    """Decide how the rows of one step are combined, and tell the user. Raises if that is not clear."""
    later = np.flatnonzero(places[1:] == places[:-1]) + 1
    if layout.combine or not len(later):
        return layout.combine or "mean"
    instants, differs = rows.times.instants, (np.abs(readings[later] - readings[later - 1]) > 0).any(axis=1)
    is_repeat = instants[later] == instants[later - 1]
    row = int(later[differs.argmax()])
    problem = f"the time {rows.time(row)} repeats in one series"
    if instants[row] != instants[row - 1]:
        problem = f"the times {rows.time(row - 1)} and {rows.time(row)} fall in one step ({layout.frequency})"
    hour = 3600 * SECOND / layout.frequency.step * len(rows.counts)  # the rows that a change of the clocks repeats
    few_repeats = (differs & is_repeat).sum() <= max(_FEW_REPEATS * len(places), min(hour, 0.1 * len(places)), 1)
    few_collisions = layout.frequency.binned or (differs & ~is_repeat).sum() <= _FEW_COLLISIONS * len(places)
    if differs.any() and not (layout.frequency.is_within_day and few_repeats and few_collisions):
        ids = _separating(rows)
        advice = f"tell the series apart with {flags('id', *rows.roles['id'], ids[0])}, or " if ids else ""
        rows.refuse(row, f"{problem}, with different values; {advice}train with --combine sum, mean or last")
    rows.warnings.append(f"{rows.place(row)}: {problem}; {len(later):,} such row(s) are averaged with the one before")
    return "mean"


def _separating(rows: SortedRows) -> list[Column]:
    """The columns that, as a further id, would leave no time repeated."""
    used, count = [*rows.roles["id"], *rows.roles["time"]], len(rows.table.lines)
    found = [each for each in rows.table.columns if each not in used and 2 * len(each.codes[1]) <= count]
    found = [each for each in found if rows.roles["label"] != [each]]
    return sorted(
        (each for each in found if combined_codes([*used, each], count).max() + 1 == count),
        key=lambda each: len(each.codes[1]),
    )


def on_grid(cells: Array, places: Array, total: int, combination: str) -> Array:
    """Put the numbers of each row at its place. Places ascend, and those without a row get NaN."""
    firsts, present = np.flatnonzero(np.diff(places, prepend=-1)), ~np.isnan(cells)
    grid, counts = np.full((total, cells.shape[1]), np.nan), np.add.reduceat(present, firsts, dtype=np.int64)
    if combination == "last":
        latest = np.maximum.reduceat(np.arange(len(cells))[:, None] * present, firsts)
        combined = np.take_along_axis(cells, latest, axis=0)
    else:
        combined = np.add.reduceat(np.nan_to_num(cells), firsts) / (
            np.maximum(counts, 1) if combination == "mean" else 1
        )
    grid[places[firsts]] = np.where(counts > 0, combined, np.nan)
    return grid
