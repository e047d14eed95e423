"""Lines up the results of `predict` with the rows of the table that they were read from."""

from pathlib import Path
from typing import Any

from rnnkit.io.examples import Segment, show
from rnnkit.io.inputs import Chunk
from rnnkit.io.table import Table
from rnnkit.io.writing import Part
from rnnkit.tasks.base import AnyTask


def with_results(task: AnyTask, inputs: list[Any], results: list[Any], probabilities: bool) -> Part:
    """Return the table of some inputs, and a column for each field of their results."""
    table, steps = (inputs.records.table, inputs.records.steps) if isinstance(inputs, Chunk) else (None, None)
    if table is None or (table.typed and table.columns and not table.columns[0].name):
        name = "text" if task.features.preprocessor.kind == "text" else task.features.preprocessor.kind
        cells = [task.input_path(each) or each for each in inputs]
        cells = [
            each if isinstance(each, str | list) else str(each) if isinstance(each, Path | Segment) else show(each)
            for each in cells
        ]
        name = "tokens" if cells and isinstance(cells[0], list) else name
        table = Table("the input", "").filled([(name, cells)], range(1, len(cells) + 1))
    if steps is None:
        rows = list(map(task.cells, inputs, results, strict=True))
    else:
        by_step = list(map(task.step_cells, inputs, results, strict=True))
        rows = [by_step[item][step] for item, step in steps.tolist()]
    if probabilities and steps is None:
        rows = [row | {"probabilities": result.probabilities} for row, result in zip(rows, results, strict=True)]
    return table, {name: [row[name] for row in rows] for name in (rows[0] if rows else ("prediction", "confidence"))}
