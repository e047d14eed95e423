"""Reader of the UEA and UCR `.ts` format: one series per line, with colons between its channels and its label."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnkit.errors import DataError
from rnnkit.io.arrays import as_series, as_time, missing_series
from rnnkit.io.examples import show, show_all
from rnnkit.io.records import Record, Records
from rnnkit.io.table import TableSchema, TargetType

SUFFIX = ".ts"
_STAMPED = re.compile(r"\(([^(),]*),([^(),]*)\)")
_CHANNEL = re.compile(r"((?:\([^()]*\)|[^:])*+):")  # a colon inside parentheses belongs to a time stamp


def uea_records(lines: list[str], name: str, schema: TableSchema) -> Records:
    """Parse a `.ts` file. Channels are aligned by time stamp, or else at their start, and gaps become NaN."""
    stripped = enumerate(map(str.strip, lines), 1)
    numbered = [(number, line) for number, line in stripped if line[:1] not in ("", "#", "%")]
    start = next((index for index, (_, line) in enumerate(numbered) if line.casefold() == "@data"), None)
    if start is None:
        raise DataError(f"{name}: expected a line '@data', and after it series such as 1.5,2,3:0,0.5,1:walking")
    header = {key: values for key, *values in (line.casefold().split() for _, line in numbered[:start])}
    labelled = any(header.get(key, [])[:1] == ["true"] for key in ("@classlabel", "@targetlabel"))
    classes = header.get("@classlabel", [])[1:]
    if schema.target is TargetType.TAGS or not (labelled or schema.target is TargetType.NONE):
        found = "a label for each series" if labelled else "neither '@classLabel true' nor '@targetLabel true'"
        raise DataError(f"{name}: this task cannot read a .ts file with {found}\n{schema.expected}")
    records: list[Record] = []
    for number, line in numbered[start + 1 :]:
        place = f"{name}, line {number}"
        channels = _CHANNEL.findall(line + ":")
        label = channels.pop().strip() if labelled else None
        if not channels or (classes and str(label).casefold() not in classes):
            among = f" among {show_all(classes)}" if classes else ""
            raise DataError(f"{place}: expected a colon and a label{among} at the end, found {show(label)}")
        if records and len(channels) != records[0].input.shape[1]:
            raise DataError(f"{place}: expected {records[0].input.shape[1]} channel(s) as above, found {len(channels)}")
        records.append(Record(place, _series(channels, place), label))
    return Records(records, name, "UEA .ts", kind="series")


def _series(channels: list[str], place: str) -> NDArray[np.float64]:
    columns = [as_series(_STAMPED.sub(r"\2", channel).split(","), place)[:, 0] for channel in channels]
    stamps = [[stamp.strip() for stamp, _ in _STAMPED.findall(channel)] for channel in channels]
    if any(stamps):
        columns = [
            column[: len(own)] if np.isnan(column).all() else column
            for column, own in zip(columns, stamps, strict=True)
        ]
        if list(map(len, stamps)) != list(map(len, columns)):
            raise DataError(f"{place}: expected a time stamp with every value, as in (0,1.5),(1,2), or with none")
    times = _times(stamps, place) if any(stamps) else [np.arange(len(column)) for column in columns]
    steps = np.unique(np.concatenate(times))
    series = missing_series(len(steps), len(columns), place)
    for index, (own, column) in enumerate(zip(times, columns, strict=True)):
        series[np.searchsorted(steps, own), index] = column
    return series


def _times(stamps: list[list[str]], place: str) -> list[NDArray[Any]]:
    """Parse each channel's time stamps to numbers. Bad or repeated ones become indices if all channels agree."""
    try:
        times = [np.array([as_time(stamp, place) for stamp in own]) for own in stamps]
        if any(len(np.unique(own)) < len(own) for own in times):
            raise DataError(f"{place}: a channel repeats a time stamp, so it cannot be aligned with the others")
    except DataError:
        if any(own != stamps[0] for own in stamps):
            raise
        return [np.arange(len(own)) for own in stamps]
    return times
