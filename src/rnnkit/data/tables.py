"""Tables with an example a row."""

from rnnkit.data.columns import Row, find_columns
from rnnkit.data.examples import Dataset, ReadOptions, show
from rnnkit.data.records import Layout, Record, with_kind
from rnnkit.data.rows import Table
from rnnkit.errors import DataError


def table_records(table: Table, layout: Layout, options: ReadOptions) -> Dataset[Record]:
    """Blank rows are passed over; any other row has the table's number of columns."""
    name = table.name
    rows = [row for row in table.rows if row.filled]
    if not rows:
        raise DataError(f"{name}: every cell is empty\n{layout.expected}")
    columns = find_columns(rows, name, layout, options)
    dataset: Dataset[Record] = Dataset([], name, table.format)
    if columns.titles:
        dataset.notes.append(f"passed over {columns.titles} line(s) above the table, from {show(rows[0].filled[0])}")
    if columns.width == 1:  # a blank row is then an empty text, which `predict` must answer
        rows = [Row(row.line, row.cells or [""]) for row in table.rows]
    header = columns.header or []
    extras = {extra: header.index(cell) for extra, cell in layout.extras_among(header).items()}
    for row in rows:
        if row.line < columns.first_line:
            continue
        if row.cells == columns.header and columns.width > 1:
            dataset.skipped["repeated header"] += 1
            continue
        table.check_width(row, columns.width)
        target = None if columns.target is None else row.cells[columns.target]
        record = Record(f"{name}, line {row.line}", row.cells[columns.text], target)
        if extras:
            record = record._replace(extras={extra: row.cells[index] for extra, index in extras.items()})
        dataset.examples.append(record)
    dataset = with_kind(dataset, header[columns.text] if header else "", layout, options)
    dataset.format += f" ({columns.describe(dataset.kind)})"
    return dataset
