"""Converts tables with one example per row to records."""

from collections.abc import Iterable, Iterator

from rnnkit.errors import DataError
from rnnkit.io.columns import Columns, Row, find_columns
from rnnkit.io.examples import Dataset, ReadOptions, show
from rnnkit.io.records import Record, TableSchema, with_kind
from rnnkit.io.rows import Table


def table_records(parts: Iterable[Table], layout: TableSchema, options: ReadOptions) -> Iterator[Dataset[Record]]:
    """Yield the records of each chunk of a table. The first chunk decides the columns."""
    columns = None
    for table in parts:
        if columns is None:
            if not (rows := [row for row in table.rows if row.filled]):
                raise DataError(f"{table.name}: every cell is empty\n{layout.expected}")
            columns = find_columns(rows, table.name, layout, options)
        yield _records(table, columns, layout, options)


def _records(table: Table, columns: Columns, layout: TableSchema, options: ReadOptions) -> Dataset[Record]:
    """Convert rows to records, skipping blank rows and checking the width of the others."""
    dataset: Dataset[Record] = Dataset([], table.name, table.format)
    rows = [row for row in table.rows if row.filled]
    if columns.titles and rows:
        dataset.notes.append(f"skipped {columns.titles} line(s) above the table, from {show(rows[0].filled[0])}")
    if columns.width == 1:  # a blank row is then an empty text, which `predict` must answer
        rows = [Row(row.line, row.cells or [""]) for row in table.rows]
    header = columns.header or []
    extras = {extra: header.index(cell) for extra, cell in layout.extras_among(header[: columns.width]).items()}
    for row in rows:
        if row.line < columns.first_line:
            continue
        if row.cells == columns.header and columns.width > 1:
            dataset.skipped["repeated header"] += 1
            continue
        table.check_width(row, columns.width)
        target = None if columns.target is None else row.cells[columns.target]
        record = Record(f"{table.name}, line {row.line}", row.cells[columns.text], target)
        if extras:
            record = record._replace(extras={extra: row.cells[index] for extra, index in extras.items()})
        dataset.examples.append(record)
    dataset = with_kind(dataset, header[columns.text] if header else "", layout, options)
    dataset.format += f" ({columns.describe(dataset.kind)})"
    return dataset
