"""Writes a table back with further columns, as CSV, TSV, JSONL or Parquet, one part at a time."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, count
from typing import Any, BinaryIO

from rnnkit.errors import DataError
from rnnkit.io.examples import show_all
from rnnkit.io.table import Table

type Columns = dict[str, Sequence[Any]]
"""The cells of each column, by its name."""

type Part = tuple[Table, Columns]
"""Some rows of a table, and the columns to add to them."""

_FORMULA = re.compile(r"(?![-+]?[\d.,]*\d[.,]?([eE][-+]?\d+)?$)'*[-=+@\t\r]")


def as_plain(value: Any) -> Any:
    """Convert a value for JSON: an array to lists, a result to a dict, and a date or the like to text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    names = getattr(value, "__dataclass_fields__", None)
    return str(value) if names is None else {name: getattr(value, name) for name in names}


_as_json = json.JSONEncoder(ensure_ascii=False, default=as_plain).encode


def _own_columns(table: Table) -> Columns:
    """Return a table's columns under distinct names."""
    columns: Columns = {}
    has_header = any(column.name for column in table.columns)
    for column in table.columns:
        name = column.name if has_header else f"column_{column.index + 1}"
        columns[_unused(name, columns)] = column.cells
    return columns


def _unused(name: str, taken: Iterable[str]) -> str:
    return next(each for each in chain([name], (f"{name}_{number}" for number in count(2))) if each not in taken)


def _joined(parts: Iterable[Part]) -> Iterator[tuple[Table, Columns, Columns]]:
    """Yield each part's own and added columns. All parts get the columns of the first, as a file has one header."""
    names: Mapping[str, Any] = {}
    for table, added in parts:
        own = _own_columns(table)
        names = names or dict.fromkeys(own)
        if others := [name for name in own if name not in names]:
            advice = "predict each file by itself, or write .jsonl"
            raise DataError(f"{table.name}: the first rows lack its column(s) {show_all(others)}; {advice}")
        own = {name: own.get(name, [None] * len(table.lines)) for name in names}
        yield table, own, {_unused(name, own): cells for name, cells in added.items()}


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _cell(value: Any) -> str:
    """Write a value as text that a spreadsheet shows and does not run: an apostrophe goes before a formula."""
    if value is None or _is_nan(value):
        return ""
    text = _as_json(value) if isinstance(value, list | dict) or hasattr(value, "tolist") else str(value)
    return f"'{text}" if _FORMULA.match(text) else text


def _delimited(delimiter: str) -> Callable[[BinaryIO, Iterable[Part]], None]:
    def write(file: BinaryIO, parts: Iterable[Part]) -> None:
        for number, (_, own, added) in enumerate(_joined(parts)):
            columns = [map(_cell, chain([name] * (not number), cells)) for name, cells in (own | added).items()]
            text, rows = io.StringIO(), zip(*columns, strict=True)
            csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
            file.write(text.getvalue().encode(errors="backslashreplace"))

    return write


def _jsonl(file: BinaryIO, parts: Iterable[Part]) -> None:
    for table, added in parts:
        own = _own_columns(table)
        cells = (zip(own, row, strict=True) for _, *row in zip(table.lines, *own.values(), strict=True))
        rows = table.objects or [{name: None if _is_nan(cell) else cell for name, cell in row} for row in cells]
        names, results = [_unused(name, own) for name in added], zip(*added.values(), strict=True)
        merged = ({**row, **dict(zip(names, new, strict=True))} for row, new in zip(rows, results, strict=True))
        file.write("".join(f"{_as_json(row)}\n" for row in merged).encode(errors="backslashreplace"))


def _parquet(file: BinaryIO, parts: Iterable[Part]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def array(cells: Sequence[Any]) -> Any:
        try:
            return pa.array([each.tolist() if hasattr(each, "tolist") else each for each in cells])
        except pa.ArrowException, OverflowError:  # the cells have several types
            return pa.array([each if each is None or isinstance(each, str) else _as_json(each) for each in cells])

    def stored(kind: Any) -> Any:  # a column that is empty in the first rows may have text later
        if pa.types.is_list(kind):
            return pa.list_(stored(kind.value_type))
        return pa.string() if pa.types.is_null(kind) else kind

    with ExitStack() as stack:
        writer = None
        for table, own, added in _joined(parts):
            arrays = {name: array(cells) for name, cells in own.items()} if table.arrow is None else table.arrow
            batch = pa.table(arrays)
            for name, cells in added.items():
                batch = batch.append_column(name, array(cells)) if batch.num_columns else pa.table({name: array(cells)})
            schema = pa.schema([each.with_type(stored(each.type)) for each in batch.schema], batch.schema.metadata)
            writer = writer or stack.enter_context(parquet.ParquetWriter(file, _marked(schema)))
            try:
                writer.write_table(batch.cast(writer.schema))
            except (pa.ArrowException, ValueError) as error:
                raise DataError(f"{table.place(0)}: a column changes its type from here on; write .jsonl") from error
        if writer is None:
            parquet.write_table(_marked(pa.schema([])).empty_table(), file)


def _marked(schema: Any) -> Any:
    """Add the mark by which a later run knows that it may replace this file."""
    return schema.with_metadata({**(schema.metadata or {}), b"written by": b"rnnkit predict"})


WRITERS = {".csv": _delimited(","), ".tsv": _delimited("\t"), ".jsonl": _jsonl, ".parquet": _parquet}
