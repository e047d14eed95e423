"""Makes numeric series from tables, which have a time step or a series in each row, and from NumPy files."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import DataError
from rnnkit.io.arrays import as_series, load_arrays, main_array, missing_series, with_names
from rnnkit.io.examples import ReadOptions, show, show_all
from rnnkit.io.records import Record, Records, group_names, numbered, numbers_in, targets_in
from rnnkit.io.roles import Roles, by_channel, flags
from rnnkit.io.table import Table, TableSchema, TargetType, key_of
from rnnkit.io.times import times_in
from rnnkit.io.values import canonical, cell_text, is_missing

_ARRAY_LABELS = ("y", "labels", "label", "tags")
_PIECE_FRAMES = 256  # frames per example, when one long tagged series is cut up


def array_records(path: Path, schema: TableSchema) -> Records:
    """Read series along the first axis of the array `x`, with labels in `y`. Trailing all-NaN frames are padding."""
    arrays = load_arrays(path)
    labels = next((arrays.pop(name) for name in _ARRAY_LABELS if name in arrays and len(arrays) > 1), None)
    items = main_array(arrays, path)
    if labels is None and schema.target is not TargetType.NONE:
        raise DataError(
            f"{path}: expected a .npz file with series in an array 'x' and labels in 'y'\n{schema.expected}"
        )
    if labels is None and items.ndim < 3:
        items = items[None]
    has_steps = labels is not None and labels.shape[:2] == items.shape[:2] and items.shape[1:2] > (1,)
    axes = 2 if schema.target is TargetType.TAGS or (schema.target is TargetType.NUMBER and has_steps) else 1
    if labels is not None and schema.target is not TargetType.NONE:
        labels = labels[..., 0] if labels.shape[axes:] == (1,) else labels
        if labels.shape != items.shape[:axes]:
            raise DataError(f"{path}: expected labels of the shape {items.shape[:axes]}, found {labels.shape}")
        try:
            labels = np.strings.decode(labels) if labels.dtype.kind == "S" else labels
        except UnicodeError as error:
            raise DataError(f"{path}: expected labels that are numbers or UTF-8 text: {error}") from error
    records = []
    for index, item in enumerate(items):
        series = as_series(item, place := f"{path}, series {index + 1}")
        steps = len(_unpadded(series))
        target = None if labels is None or schema.target is TargetType.NONE else labels[index].tolist()
        records.append(Record(place, series[:steps], target[:steps] if isinstance(target, list) else target))
    return Records(records, str(path), "NumPy array of (series, steps, channels)", kind="series")


def wide_records(table: Table, roles: Roles, schema: TableSchema) -> Records:
    """Make a series from each row. Empty cells at its end are padding."""
    values = np.array([[numbers_in(table, column) for column in channel] for channel in by_channel(roles["feature"])])
    targets, records = targets_in(table, roles, schema), Records.of(table, roles, "series")
    for row, series in enumerate(values.T):
        records.examples.append(Record(place := table.place(row), _unpadded(as_series(series, place)), targets[row]))
    return records


def long_records(table: Table, roles: Roles, schema: TableSchema, options: ReadOptions) -> Records:
    """Gather the rows of each id into a series, in order of time. `channel` and `value` columns give a value a row."""
    records, names = Records.of(table, roles, "series"), [column.key for column in roles["feature"]]
    items = numbered([column.cells for column in (*roles["group"], *roles["id"])], len(table.lines))
    values = np.array([numbers_in(table, column) for column in roles["feature"]]).T
    channels = numbered([list(map(key_of, column.cells)) for column in roles["channel"]], len(items))
    times = _times(table, roles, numbered([items.tolist(), channels.tolist()], len(items)), options.date_order, records)
    order = np.lexsort((times, items))
    is_new = (np.diff(items[order], prepend=-1) != 0) | (np.diff(times[order], prepend=np.nan) != 0)
    is_new |= not roles["channel"]
    frames, firsts = np.empty_like(order), order[is_new]  # each row's frame, and each frame's first row
    frames[order] = is_new.cumsum() - 1
    if roles["channel"]:
        names = list(dict.fromkeys(map(key_of, roles["channel"][0].cells)))
        cells, values = values[:, 0], missing_series(len(firsts), len(names), table.place(0))
        values[frames, channels] = cells
    else:
        values = values[firsts]
    starts = np.flatnonzero(np.diff(items[firsts], prepend=-1))
    numbers = _step_numbers(table, roles, firsts, starts, options) if schema.target is TargetType.NUMBER else None
    is_cut = schema.target is TargetType.TAGS or (numbers is not None and options.kind is None)
    if is_cut and len(starts) == 1 and len(firsts) > 2 * _PIECE_FRAMES:
        starts, records.in_time_order = np.arange(0, len(firsts), _PIECE_FRAMES), True
        records.notes.append(f"one long series, cut into pieces of {_PIECE_FRAMES} steps")
    records.steps = np.stack([items, frames - starts[items]], axis=1)
    targets, groups = targets_in(table, roles, schema), group_names(roles)
    records.groups = groups and [groups[row] for row in firsts[starts]]
    for rows, series in zip(np.split(firsts, starts[1:]), np.split(values, starts[1:]), strict=True):
        series = with_names(as_series(series, place := table.place(rows.min())), names if all(names) else None)
        if numbers is not None:
            records.examples.append(Record(place, series, numbers[rows]))
            continue
        labels = [targets[row] for row in rows.tolist()]
        distinct = {canonical(cell_text(label).strip()): label for label in labels if not is_missing(label)}
        if len(distinct) > 1 and not schema.per_token:
            found = f"found {show_all(distinct, 4)}" + "; for one per step, use `tag`" * (
                schema.target is TargetType.CLASS
            )
            raise DataError(f"{place}: expected one label for this series, {found}")
        records.examples.append(
            Record(place, series, labels if schema.per_token else next(iter(distinct.values()), None))
        )
    return records


def _step_numbers(
    table: Table, roles: Roles, rows: NDArray[Any], starts: NDArray[Any], options: ReadOptions
) -> NDArray[np.float64] | None:
    """Return each row's label if there is one for each step, as a label that changes within a series shows."""
    if options.per_step is False:
        return None
    numbers = numbers_in(table, roles["label"][0])
    changes = np.fmax.reduceat(numbers[rows], starts) > np.fmin.reduceat(numbers[rows], starts)
    if 0 < 10 * changes.sum() < len(changes) and not options.per_step:  # more likely a slip, which the caller reports
        return None
    return numbers if options.per_step or changes.any() else None


def _times(table: Table, roles: Roles, tracks: NDArray[Any], date_order: str | None, records: Records) -> NDArray[Any]:
    """Rank the rows by time or, without a column for it, by position in their track: one channel of one series."""
    if not roles["time"]:
        order = tracks.argsort(kind="stable")
        return (np.arange(len(order)) - tracks[order].searchsorted(tracks[order]))[order.argsort()]
    column, instants = roles["time"][-1], times_in(table, roles["time"], date_order, records.notes).instants
    times = np.unique(instants, return_inverse=True)[1]
    _, firsts = np.unique(np.stack([tracks, times]), axis=1, return_index=True)
    if repeats := np.setdiff1d(np.arange(len(times)), firsts).tolist():
        problem = f"{table.place(repeats[0], column)}: the time {show(column.cells[repeats[0]])} repeats in one series"
        if roles["id"] and not roles["channel"]:
            records.notes.append(f"{problem}, as {len(repeats):,} in all do; add an --id-column if these are several")
            return times
        ids = [each for each in table.columns if each.is_repeated and each not in (*roles["time"], *roles["label"])]
        ids = [each for each in ids if numbered([each.cells, tracks, times], len(times)).max() + 1 == len(times)]
        ids.sort(key=lambda each: len(set(map(str, each.sample))))
        advice = f"tell the series apart with {flags('id', *roles['id'], ids[0])}, or " if ids else ""
        raise DataError(f"{problem}; {advice}keep the rows in their order with {flags('ignore', *roles['time'])}")
    return times


def _unpadded(series: NDArray[np.float64]) -> NDArray[np.float64]:
    return series[: np.flatnonzero(~np.isnan(series).all(axis=1)).max(initial=-1) + 1]
