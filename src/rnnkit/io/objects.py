"""Reads tables whose cells have types and may be nested: JSON, Parquet, data frames and examples in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from rnnkit.errors import DataError
from rnnkit.io.examples import MEMORY, ReadOptions, show
from rnnkit.io.table import ArrowCells, Column, Table, TableSchema, TargetType, key_of
from rnnkit.io.values import is_list, unwrapped

_MAX_DEPTH = 8
_MAX_NESTED_FIELDS = 200


def is_frame(value: object) -> bool:
    """Whether a value is a pandas or polars data frame."""
    return all(hasattr(value, name) for name in ("shape", "columns", "dtypes"))


def jsonl_table(lines: Sequence[str], name: str, schema: TableSchema, options: ReadOptions, start: int = 1) -> Table:
    """Parse lines of JSON objects. Where there is no target, a blank line is an empty row, so that it gets a result."""
    numbered = [each for each in enumerate(lines, start) if each[1].strip() or schema.target is TargetType.NONE]
    objects: list[Any] = [_parse(line, name, number) if line.strip() else {} for number, line in numbered]
    return _object_table(Table(name, "JSONL"), objects, [number for number, _ in numbered], schema, options)


def json_table(lines: Iterable[str], name: str, schema: TableSchema, options: ReadOptions) -> Table:
    """Parse one JSON document: an array of objects, columns as pandas writes them, or objects nested in others."""
    rows = _as_rows(_parse("\n".join(lines), name, 1), schema)
    table = Table(name, "JSON", unit="item")
    if rows and all(isinstance(row, list) and len(row) == 2 for row in rows):
        return table.filled((("", cells) for cells in zip(*rows, strict=True)), range(1, len(rows) + 1))
    for _ in range(_MAX_DEPTH):  # each round makes a row of every object in one nested list
        columns = _object_table(table, rows, range(1, len(rows) + 1), schema, options).columns
        missing = _missing_names({column.leaf for column in columns}, schema, options)
        lists = [each for each in columns if missing and _holds_records(each) and each.leaf not in schema.target_names]
        if not (lists := [each for each in lists if len(rows) == 1 or missing.intersection(_keys(each.sample))]):
            break
        nested = max(lists, key=lambda each: sum(map(len, each.sample)))
        table.skipped.update(f"nothing in {nested}" for cell in nested.cells if not cell)
        outer = [{each.name: each.cells[row] for each in columns if each is not nested} for row in range(len(rows))]
        rows = [own | {nested.name: item} for own, cell in zip(outer, nested.cells, strict=True) for item in cell or ()]
    return table


def parquet_tables(path: Path, schema: TableSchema, options: ReadOptions, size: int | None) -> Iterator[Table]:
    """Yield a Parquet file in parts of `size` rows, or whole if that is None."""
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            start = 1
            for batch in file.iter_batches(size) if size and file.metadata.num_rows else [file.read()]:
                table = Table(str(path), "Parquet", unit="row", arrow=batch)
                pairs = zip(batch.column_names, batch.columns, strict=True)
                cells = [(name, _typed_cells(each, schema) or each.to_pylist()) for name, each in pairs]
                yield table.filled(_flat(cells, schema, options), range(start, start := start + len(batch)))
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"{path}: cannot be read as Parquet: {error}") from error


def memory_table(examples: Any, schema: TableSchema, options: ReadOptions) -> Table:
    """Read a data frame, dicts, `(input, target)` pairs or, if there is no target, bare inputs."""
    if is_frame(examples):
        columns = _flat(_frame_columns(examples, schema), schema, options)
        return Table(MEMORY, "data frame", unit="row").filled(columns, range(1, len(examples) + 1))
    shape = "inputs" if schema.target is TargetType.NONE else f"(input, {schema.target.value}) pairs"
    if not isinstance(examples, Iterable) or isinstance(examples, Mapping | bytes):
        raise DataError(f"expected a path or a list of {shape}, found a {type(examples).__name__}")
    rows, table = list(examples), Table(MEMORY, shape, unit="example")
    numbers = range(1, len(rows) + 1)
    if rows and isinstance(rows[0], Mapping):
        return _object_table(Table(MEMORY, "dicts", unit="example"), rows, numbers, schema, options)
    if schema.target is TargetType.NONE:
        return table.filled([("", rows)], numbers)
    for number, row in enumerate(rows, 1):
        if not is_list(row) or not 2 <= len(row) <= 2 + schema.per_token:
            raise DataError(f"example {number}: expected one of a list of {shape}, found {show(row)}")
    if rows and all(isinstance(row[0], Mapping) for row in rows):
        name = [*options.listed("label_column"), *schema.target_names][0]
        return memory_table([{**row[0], name: row[1]} for row in rows], schema, options)
    cells = ([row[at] if at < len(row) else None for row in rows] for at in range(2 + schema.per_token))
    return table.filled((("", column) for column in cells), numbers)


def _frame_columns(frame: Any, schema: TableSchema) -> Iterator[tuple[Any, Sequence[Any]]]:
    if schema.timeline and hasattr(frame, "index") and (any(frame.index.names) or frame.index.dtype.kind in "MO"):
        frame = frame.reset_index(drop=set(frame.index.names) <= set(frame.columns), allow_duplicates=True)
    for name, cells in frame.items() if hasattr(frame, "items") else zip(frame.columns, frame, strict=True):
        if str(cells.dtype).startswith("period"):
            cells = cells.dt.start_time
        if (typed := _typed_cells(cells, schema)) is not None:
            yield name, typed
        else:  # pandas has several values for an empty cell
            yield (
                name,
                (cells.astype(object).where(cells.notna(), None) if hasattr(cells, "notna") else cells).to_list(),
            )


def _typed_cells(cells: Any, schema: TableSchema) -> ArrowCells | None:
    """Keep a timeline's column in Arrow if its cells are of one plain type, since it may have millions of rows."""
    if not schema.timeline:
        return None
    import pyarrow as pa

    with suppress(pa.ArrowException, ValueError, TypeError, OverflowError):
        array = cells if isinstance(cells, pa.ChunkedArray | pa.Array) else None
        if array is None:
            array = cells.to_arrow() if hasattr(cells, "to_arrow") else pa.array(cells)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        array = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
        return None if pa.types.is_nested(array.type) or pa.types.is_null(array.type) else ArrowCells(array)
    return None


def _parse(text: str, name: str, line: int) -> Any:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)  # several times faster, but it refuses NaN and control characters
    try:
        return json.loads(text, strict=False)
    except (RecursionError, ValueError) as error:
        place = f"{name}, line {line + getattr(error, 'lineno', 1) - 1}"
        reason = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
        raise DataError(f"{place}: expected one JSON object per line, or one JSON document; {reason}") from error


def _as_rows(document: Any, schema: TableSchema) -> list[Any]:
    """List the rows of a JSON document, which may hold a table column by column."""
    match document:
        case list():
            return document
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case dict() if all(map(str.isdecimal, document)):
            return list(document.values())
        case dict() if {type(cells) for cells in document.values()} in ({dict}, {list}):
            columns = [cells if isinstance(cells, dict) else dict(enumerate(cells)) for cells in document.values()]
            aligned = len(columns) > 1 and all(cells.keys() == columns[0].keys() for cells in columns)
            aligned = aligned and not all(isinstance(cell, dict) for cell in columns[0].values())
            if aligned and not (schema.per_token and isinstance(document.get("tokens", document.get("series")), list)):
                return [dict(zip(document, (cells[row] for cells in columns), strict=True)) for row in columns[0]]
    return [document]


def _missing_names(names: set[str], schema: TableSchema, options: ReadOptions) -> set[str]:
    """Return the names by which the columns that a table still lacks would be known."""
    needed = [{choice.rpartition(".")[2]} for choice in options.chosen if not choice.isdecimal()]
    if not options.text_column:
        needed.append({*schema.input_names, *schema.kinds})
    if schema.target is not TargetType.NONE and not options.label_column:
        needed.append(set(schema.target_names))
    if schema.extras and not schema.per_token:
        needed.append({schema.extras[0]})
    return {name for own in needed if own.isdisjoint(names) for name in own}


def _holds_records(column: Column) -> bool:
    lists = all(isinstance(cell, list) and all(isinstance(item, dict) for item in cell) for cell in column.sample)
    return lists and any(column.sample)


def _keys(value: Any, depth: int = 0) -> Iterator[str]:
    """Yield the field names at any depth of a JSON value."""
    yield from map(key_of, value if isinstance(value, dict) else ())
    if isinstance(value, dict | list) and depth < 2 * _MAX_DEPTH:
        for item in value.values() if isinstance(value, dict) else value[:20]:
            yield from _keys(item, depth + 1)


def _object_table(
    table: Table, objects: list[Any], lines: Sequence[int], schema: TableSchema, options: ReadOptions
) -> Table:
    """Fill a table with a column for each field of these objects."""
    for line, value in zip(lines, objects, strict=True):
        if type(value) is not dict and not isinstance(value, Mapping):
            found = f"found {show(value)}\n{schema.expected}"
            raise DataError(f"{table.row_prefix}{line}: expected an object with named fields, {found}")
    table.objects = objects
    columns = ((key, [each.get(key) for each in objects]) for key in dict.fromkeys(chain.from_iterable(objects)))
    return table.filled(_flat(columns, schema, options), lines)


def _flat(
    columns: Iterable[tuple[Any, Sequence[Any]]], schema: TableSchema, options: ReadOptions, depth: int = 0
) -> Iterator[tuple[Any, Sequence[Any]]]:
    """Replace each column of objects by their fields, with dotted names, unless the objects only wrap a target."""
    for name, cells in columns:
        keys: dict[Any, None] = {}
        if not isinstance(cells, ArrowCells) and set(map(type, cells)) - {type(None)} == {dict} and depth < _MAX_DEPTH:
            key, first = key_of(name), next(filter(None, cells), None)
            is_target = key in options.chosen or key.rpartition(".")[2] in schema.target_names
            if not is_target or unwrapped(first) is first or any(f".{key}." in f".{each}" for each in options.chosen):
                keys = dict.fromkeys(chain.from_iterable(filter(None, cells)))
        if 0 < len(keys) <= _MAX_NESTED_FIELDS:
            fields = [(f"{name}.{key}", [cell.get(key) if cell else None for cell in cells]) for key in keys]
            yield from _flat(fields, schema, options, depth + 1)
        else:
            yield name, cells
