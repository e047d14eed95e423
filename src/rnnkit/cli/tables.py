"""Lines up the results of `predict` with the rows of the table that they were read from."""

from pathlib import Path
from typing import Any

from rnnkit.io.examples import show
from rnnkit.io.inputs import Chunk
from rnnkit.io.table import Table
from rnnkit.io.writing import Part
from rnnkit.tasks.base import AnyTask


def with_results(task: AnyTask, inputs: list[Any], results: list[Any], probabilities: bool) -> Part:
    """Return the table of some inputs, and a column for each field of their results."""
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


def _as_table(task: AnyTask, inputs: list[Any]) -> Table:
    """Make a table of one column for inputs that came from none, such as plain lines or media files."""
    name = "tokens" if inputs and isinstance(inputs[0], list) else task.features.preprocessor.kind
    values = [task.input_path(input) or input for input in inputs]
    cells = [
        each if isinstance(each, str | list) else str(each) if isinstance(each, Path) else show(each) for each in values
    ]
    return Table("the input", "").filled([(name, cells)], range(1, len(cells) + 1))
