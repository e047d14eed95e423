"""The `.ts` format of the UEA and UCR archives: a series a line, its channels and its label separated by colons."""

import re

import numpy as np
from numpy.typing import NDArray

from rnnkit.data.arrays import as_series, missing_series
from rnnkit.data.examples import Dataset, show, show_all
from rnnkit.data.records import Layout, Record, Target
from rnnkit.errors import DataError

SUFFIX = ".ts"
_STAMPED = re.compile(r"\([^(),]*,([^(),]*)\)")


def uea_records(lines: list[str], name: str, layout: Layout) -> Dataset[Record]:
    """Time stamps are dropped, and a channel that is shorter than the others ends in missing values."""
    numbered = [
        (number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#", "%")
    ]
    start = next((index for index, (_, line) in enumerate(numbered) if line.casefold() == "@data"), None)
    if start is None:
        raise DataError(f"{name}: expected a line '@data', and after it series such as 1.5,2,3:0,0.5,1:walking")
    header = {key: values for key, *values in (line.casefold().split() for _, line in numbered[:start])}
    labelled = any(header.get(key, [])[:1] == ["true"] for key in ("@classlabel", "@targetlabel"))
    classes = header.get("@classlabel", [])[1:]
    if layout.target is Target.TAGS or not (labelled or layout.target is Target.NONE):
        found = "a label for each series" if labelled else "neither '@classLabel true' nor '@targetLabel true'"
        raise DataError(f"{name}: this task cannot read a .ts file with {found}\n{layout.expected}")
    records: list[Record] = []
    for number, line in numbered[start + 1 :]:
        place = f"{name}, line {number}"
        channels = (_STAMPED.sub(r"\1", line) if "(" in line else line).split(":")
        label = channels.pop().strip() if labelled else None
        if not channels or (classes and str(label).casefold() not in classes):
            among = f" among {show_all(classes)}" if classes else ""
            raise DataError(f"{place}: expected a colon and a label{among} at the end, found {show(label)}")
        if records and len(channels) != records[0].input.shape[1]:
            raise DataError(f"{place}: expected {records[0].input.shape[1]} channel(s) as above, found {len(channels)}")
        records.append(Record(place, _series(channels, place), label))
    return Dataset(records, name, "UEA .ts", kind="series")


def _series(channels: list[str], place: str) -> NDArray[np.float64]:
    columns = [as_series(channel.split(","), place)[:, 0] for channel in channels]
    series = missing_series(max(map(len, columns)), len(columns), place)
    for index, column in enumerate(columns):
        series[: len(column), index] = column
    return series
