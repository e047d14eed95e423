"""Lines up the results of `predict` with the rows of the table that they were read from."""

from itertools import chain
from pathlib import Path
from typing import Any

from rnnkit.errors import OptionError
from rnnkit.io.examples import printable, show
from rnnkit.io.files import WORKBOOK_SUFFIXES
from rnnkit.io.inputs import Chunk
from rnnkit.io.table import Table
from rnnkit.io.writing import Part
from rnnkit.storage.outputs import FileKind
from rnnkit.tasks.base import AnyTask


def output_kind(output: str, suffix: str) -> FileKind:
    """The kind of file that results are written as, by its suffix."""
    if suffix in WORKBOOK_SUFFIXES:
        raise OptionError(f"-o {output}: workbooks are read but not written; write a .csv file")
    if suffix in (".jpg", ".jpeg", ".svg", ".pdf"):
        raise OptionError(f"-o {output}: plots are written as .png files")
    return {".npy": FileKind.ARRAY, ".parquet": FileKind.PARQUET, ".png": FileKind.PICTURE}.get(suffix, FileKind.TEXT)


def with_results(task: AnyTask, inputs: list[Any], results: list[Any], probabilities: bool) -> Part:
    """Return the table of some inputs, and a column for each field of their results."""
    if inputs and (own := task.result_table(inputs, results)):
        return Table("the results", "", lines=range(len(own["prediction"]))), own
    table, steps = (inputs.records.table, inputs.records.steps) if isinstance(inputs, Chunk) else (None, None)
    if table is None or table.is_tuples:
        table = _as_table(task, inputs)
    if steps is not None:
        by_step = list(map(task.step_cells, inputs, results, strict=True))
        rows = [by_step[item][step] for item, step in steps.tolist()]
    else:
        rows = list(map(task.cells, inputs, results, strict=True))
    if probabilities:
        owners = results if steps is None else [results[item] for item in steps[:, 0]]
        rows = [row | {"probabilities": result.probabilities} for row, result in zip(rows, owners, strict=True)]
    return table, {name: [row[name] for row in rows] for name in (rows[0] if rows else ["prediction"])}


def table_lines(task: AnyTask, inputs: list[Any], results: list[Any], header: bool) -> list[str] | None:
    """Format the task's own table of results as tab-separated lines, or return None if it has none."""
    if not (inputs and (columns := task.result_table(inputs, results))):
        return None
    rows = chain([columns] * header, zip(*columns.values(), strict=True))
    return ["\t".join(printable(cell) if isinstance(cell, str) else str(cell) for cell in row) for row in rows]


def _as_table(task: AnyTask, inputs: list[Any]) -> Table:
    """Make a table of one column for inputs that came from none, such as plain lines or media files."""
    name = "tokens" if inputs and isinstance(inputs[0], list) else task.features.preprocessor.kind
    values = [task.input_path(input) or input for input in inputs]
    cells = [
        each if isinstance(each, str | list) else str(each) if isinstance(each, Path) else show(each) for each in values
    ]
    return Table("the input", "").filled([(name, cells)], range(1, len(cells) + 1))
