"""Readers of numeric series from long-format tables (one frame per row) and from NumPy files."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import DataError
from rnnkit.io.arrays import (
    ARRAY_SUFFIXES,
    as_series,
    as_time,
    is_number,
    load_array,
    load_arrays,
    main_array,
    missing_series,
    with_names,
)
from rnnkit.io.columns import Row, column_number
from rnnkit.io.examples import DEFAULT_OPTIONS, Dataset, Media, ReadOptions, show, show_all
from rnnkit.io.files import extension, read_lines
from rnnkit.io.media import MEDIA_KINDS, kind_of, suffix_of, wanted_kinds
from rnnkit.io.records import Record, TableSchema, TargetType
from rnnkit.io.rows import Table, read_table
from rnnkit.io.values import as_label

_ITEM = re.compile(r"(series|sequence|seq|item|case|sample|recording|trial|instance|segment|window)([ _]?id)?|id")
_TIMES = ("time", "t", "step", "timestamp", "timestep", "time_step", "date", "datetime", "frame")
_CHANNELS = ("channel", "variable", "dimension", "sensor", "feature")
_LABELS = ("label", "tag", "tags", "labels", "class", "target", "activity", "state", "category", "y")
_ROW_NUMBERS = ("", "index", "unnamed: 0")
_ARRAY_LABELS = ("y", "labels", "label", "tags")
_PIECE_FRAMES = 256  # frames per example, when one long tagged series is cut up
_ONE_SERIES = TableSchema(
    TargetType.NONE, (), (), "Expected a table of numbers with one time step per row.", ("series",)
)


class _Roles(NamedTuple):
    """The indices of a long-format table's columns, by role."""

    item: int | None
    time: int | None
    label: int | None
    channel: int | None  # where a row has one value, this column names its channel
    values: list[int]
    others: list[int]  # non-numeric columns, which are ignored


def load_series(input: Media, encoding: str = "utf-8") -> NDArray[np.float64]:
    """Load one series as (frames, channels) from an array, a NumPy file or a table."""
    if not isinstance(input, Path):
        return as_series(input, show(input))
    if suffix_of(input) in ARRAY_SUFFIXES:
        return as_series(load_array(input), str(input))
    table = read_table(read_lines(input, encoding), str(input), extension(input), _ONE_SERIES, DEFAULT_OPTIONS)
    dataset = long_records(table, _ONE_SERIES, DEFAULT_OPTIONS)
    if dataset is None or len(dataset.examples) != 1:
        raise DataError(f"{input}: expected one series, as a table of numbers with one time step per row")
    return as_series(dataset.examples[0].input, str(input))


def decoded(record: Record, encoding: str) -> Record:
    """Replace a record's path to a CSV or TSV series with the array, read in the user's text `encoding`.

    The preprocessor does not know that encoding. An unreadable table stays a path, for the preprocessor to report.
    """
    if isinstance(record.input, Path) and suffix_of(record.input) not in ARRAY_SUFFIXES:
        with suppress(DataError):
            return record._replace(input=load_series(record.input, encoding))
    return record


def names_a_label(line: str) -> bool:
    """Whether a tab-separated line names a label column, so that it may be a table's header and not a CoNLL token."""
    return any(cell.strip(' "').casefold() in _LABELS for cell in line.split("\t"))


def array_records(path: Path, layout: TableSchema) -> Dataset[Record]:
    """Read series along the first axis of the array `x`, with labels in `y`. Trailing all-NaN frames are padding."""
    arrays = load_arrays(path)
    labels = next((arrays.pop(name) for name in _ARRAY_LABELS if name in arrays and len(arrays) > 1), None)
    items = main_array(arrays, path)
    if labels is None and layout.target is not TargetType.NONE:
        raise DataError(
            f"{path}: expected a .npz file with series in an array 'x' and labels in 'y'\n{layout.expected}"
        )
    if labels is None and items.ndim < 3:
        items = items[None]
    axes = 2 if layout.target is TargetType.TAGS else 1
    if labels is not None and layout.target is not TargetType.NONE:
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
        steps = np.flatnonzero(~np.isnan(series).all(axis=1)).max(initial=-1) + 1
        target = None if labels is None or layout.target is TargetType.NONE else labels[index].tolist()
        records.append(Record(place, series[:steps], target[:steps] if isinstance(target, list) else target))
    return Dataset(records, str(path), "NumPy array of (series, steps, channels)", kind="series")


def long_records(table: Table, layout: TableSchema, options: ReadOptions) -> Dataset[Record] | None:
    """Parse a long-format table (one frame per row) into series, or return None if it is not such a table."""
    kinds = wanted_kinds(layout.kinds, options)
    rows = [row for row in table.rows if row.filled]
    if "series" not in kinds or options.text_column is not None or not rows:
        return None
    titles = next((index for index, row in enumerate(rows[:20]) if len(row.filled) > 1), 0)
    first, width = rows[titles], rows[titles].width
    has_header = not all(map(is_number, first.cells))
    names = [first.cell(index).casefold() if has_header else "" for index in range(width)]
    body = [row for row in rows[titles + has_header :] if not has_header or row.cells != first.cells]
    roles = _roles(names, body, table, layout, options)
    if roles is None or not (list(kinds) == ["series"] or _has_steps(roles, body, layout)):
        return None
    if roles.label is None and layout.target is not TargetType.NONE:
        raise DataError(f"{table.name}: expected a column 'label' beside the series; pick one with --label-column")
    if roles.item is None and layout.target not in (TargetType.NONE, TargetType.TAGS):
        raise DataError(f"{table.name}: expected a column 'id' that tells the series apart, found {show_all(names)}")
    groups = defaultdict(list)
    for row in body:
        table.check_width(row, width if has_header else len(first.cells))
        groups["" if roles.item is None else row.cell(roles.item)].append(row)
    channels = [names[index] for index in roles.values]
    if roles.channel is not None:
        channels = list(dict.fromkeys(row.cell(roles.channel).casefold() for row in body))
    records = [_record(group, roles, channels, table, layout) for group in groups.values()]
    dataset = Dataset(records, table.name, f"{table.format} with one time step per row", kind="series")
    used = {"series by": roles.item, "in order of": roles.time, "target in": roles.label}
    described = [f"{role} {show(names[index])}" for role, index in used.items() if index is not None]
    dataset.notes.append("; ".join([*described, f"channels: {show_all(channels) if has_header else len(channels)}"]))
    if layout.target is TargetType.TAGS and len(records) == 1 and len(records[0].input) > 2 * _PIECE_FRAMES:
        place, series, tags, *_ = records[0]
        starts = range(0, len(series), _PIECE_FRAMES)
        dataset.examples = [
            Record(place, series[at : at + _PIECE_FRAMES], tags[at : at + _PIECE_FRAMES]) for at in starts
        ]
        dataset.notes.append(f"one long series, cut into pieces of {_PIECE_FRAMES} steps")
    return dataset


def _roles(names: list[str], body: list[Row], table: Table, layout: TableSchema, options: ReadOptions) -> _Roles | None:
    """Decide which columns are the id, time, label and values of a series. None if the table is not of that form."""
    sample = [[row.cell(index) for row in body[:: len(body) // 500 + 1]] for index in range(len(names))]
    numeric = {index for index, cells in enumerate(sample) if _is_numeric(cells, table)}
    folder = Path(table.name).parent
    for index, (name, cells) in enumerate(zip(names, sample, strict=True)):
        if index not in numeric and (name in layout.input_names or kind_of(name, cells, MEDIA_KINDS, folder) != "text"):
            return None

    def named(usual: tuple[str, ...]) -> int | None:
        return next((names.index(name) for name in usual if name in names), None)

    item = next((index for index, name in enumerate(names) if _ITEM.fullmatch(name)), None)
    label = named(_LABELS[:-1] if "x" in names else _LABELS)
    if (choice := options.label_column) is not None and (
        layout.target is not TargetType.NONE or choice.casefold() in names
    ):
        label = column_number(choice, names, "--label-column", table.name)
    time, channel = named(_TIMES), named(_CHANNELS) if "value" in names else None
    counters = [index for index, name in enumerate(names) if name in _ROW_NUMBERS] if any(names) else []
    values = sorted(numeric - {item, time, label, *counters})
    others = sorted(set(range(len(names))) - {time, label, channel, *numeric})
    if channel is not None:
        values = [names.index("value")]
    return _Roles(item, time, label, channel, values, others) if values else None


def _is_numeric(cells: list[str], table: Table) -> bool:
    """Whether a column is numeric: at least half of its filled cells are numbers, so a typo does not drop it."""
    filled = list(filter(None, cells))
    return 2 * sum(is_number(table.with_points(cell)) for cell in filled) >= len(filled)


def _has_steps(roles: _Roles, body: list[Row], layout: TableSchema) -> bool:
    """Whether a table looks like time series with one frame per row: ids repeat, and only numbers vary within one."""
    if roles.item is None and (layout.target is not TargetType.TAGS or roles.label is None):
        return False
    items = ["" if roles.item is None else row.cell(roles.item) for row in body]
    notes = {tuple(row.cell(index) for index in roles.others) for row in body[:1000]}
    return 2 * len(set(items)) <= len(items) and len(notes) <= len(set(items[:1000]))


def _record(rows: list[Row], roles: _Roles, channels: list[str], table: Table, layout: TableSchema) -> Record:
    place = f"{table.name}, line {rows[0].line}"
    if roles.time is not None:
        time = roles.time
        rows = sorted(
            rows, key=lambda row: as_time(table.with_points(row.cell(time)), f"{table.name}, line {row.line}")
        )
    cells = [[table.with_points(row.cells[index]) for index in roles.values] for row in rows]
    try:
        series = as_series(cells, place)
    except DataError:
        for row, step in zip(rows, cells, strict=True):
            as_series([step], f"{table.name}, line {row.line}")  # raises, with the line
        raise
    if roles.channel is not None:
        rows, series = _pivot(rows, series[:, 0], roles, channels, table)
    series = with_names(series, channels) if all(channels) else series
    if roles.label is None or layout.target is TargetType.NONE:
        return Record(place, series)
    labels = [row.cell(roles.label) for row in rows]
    if layout.target is TargetType.TAGS:
        return Record(place, series, labels)
    if len(distinct := list(dict.fromkeys(as_label(label, place) for label in dict.fromkeys(labels) if label))) > 1:
        raise DataError(
            f"{place}: expected one label for this series, found {show_all(distinct, 4)}; for one per step, use `tag`"
        )
    return Record(place, series, next(iter(distinct), None))


def _pivot(
    rows: list[Row], values: NDArray[np.float64], roles: _Roles, channels: list[str], table: Table
) -> tuple[list[Row], NDArray[np.float64]]:
    """Pivot rows of (time, channel, value) into (frames, channels). Also returns the first table row of each frame."""
    assert roles.channel is not None
    steps: dict[Any, tuple[Row, dict[str, float]]] = {}
    counts: dict[str, int] = defaultdict(int)
    for row, value in zip(rows, values.tolist(), strict=True):
        channel = row.cell(roles.channel).casefold()
        counts[channel] += 1
        _, step = steps.setdefault(counts[channel] if roles.time is None else row.cell(roles.time), (row, {}))
        if channel in step:
            raise DataError(f"{table.name}, line {row.line}: expected one value of {show(channel)} at this time")
        step[channel] = value
    series = missing_series(len(steps), len(channels), f"{table.name}, line {rows[0].line}")
    columns = {channel: index for index, channel in enumerate(channels)}
    for index, (_, step) in enumerate(steps.values()):
        series[index, [columns[channel] for channel in step]] = list(step.values())
    return [row for row, _ in steps.values()], series
