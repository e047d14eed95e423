"""Formats results, scores and models as lines of text. Control characters in users' text never reach the terminal."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.cells import cell_len

from rnnkit.errors import Error
from rnnkit.io.examples import printable
from rnnkit.io.messages import escaped
from rnnkit.io.writing import as_plain
from rnnkit.options import flag
from rnnkit.saved import SavedModel
from rnnkit.tasks.base import AnyTask, Scores

_MAX_MATRIX_ROWS = 12


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=as_plain)


def write(lines: Iterable[str]) -> None:
    """Write lines to standard output and flush it. A failed write raises an `Error`."""
    text = escaped("".join(f"{line}\n" for line in lines))
    try:
        # Unbuffered, Python ignores a write that a full disk cuts short. A second write exposes the error.
        sys.stdout.writelines([text[:-1], text[-1:]])
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"standard output cannot be written: {error.strerror}") from error


def as_json(value: Any) -> str:
    return printable(_ENCODER.encode(value))


def result_line(task: AnyTask, result: Any) -> str:
    """Format a result as one line of tab-separated fields."""
    return "\t".join(map(printable, task.printed(result)))


def top_line(result: Any) -> str:
    """Format a result's labels and their probabilities as one tab-separated line, for `predict --top`."""
    return "\t".join(
        f"{printable(str(label))}\t{probability:.4f}" for label, probability in result.probabilities.items()
    )


def score_lines(scores: Scores) -> Iterator[str]:
    interval = scores.get("interval") or {}
    rows = []
    for name, value in scores.items():
        if isinstance(value, int | float):
            span = ""
            if name == interval.get("metric"):
                span = f"{interval['level']:.0%} interval {_cell(interval['low'])} to {_cell(interval['high'])}"
            rows.append([name, value, span])
    yield from _table(rows)
    for named in filter(None, map(scores.get, ("per_label", "members"))):
        columns = list(next(iter(named.values())))
        yield ""
        yield from _table([["", *columns], *([name, *row.values()] for name, row in named.items())])
    if confusion := scores.get("confusion"):
        yield ""
        yield from _confusion_lines(confusion["labels"], confusion["counts"])
    for reason, count in scores.get("skipped", {}).items():
        yield f"\nskipped {count:,} ({reason})"
    for change, count in scores.get("changed", {}).items():
        yield f"\n{count:,} {change}"
    if unseen := scores.get("unseen_labels"):
        yield ""
        yield printable(f"labels that training lacked, counted as errors: {', '.join(unseen)}")


def _confusion_lines(labels: Sequence[str], counts: Sequence[Sequence[int]]) -> Iterator[str]:
    """Format the confusion matrix if it fits a terminal, and otherwise list the most frequent errors."""
    rows = list(zip(labels, counts, strict=True))
    if len(labels) <= _MAX_MATRIX_ROWS:
        return _table([["true \\ predicted", *labels], *([label, *row] for label, row in rows)])
    cells = ([true, guess, count] for true, row in rows for guess, count in zip(labels, row, strict=True) if count)
    errors: list[list[Any]] = [cell for cell in cells if cell[0] != cell[1]]
    return _table([["true", "predicted", "count"], *sorted(errors, key=lambda cell: -cell[2])[:_MAX_MATRIX_ROWS]])


def info_lines(saved: SavedModel) -> Iterator[str]:
    task, options, history, weights = saved.task, saved.options, saved.history, saved.weights
    facts: dict[str, Any] = {"task": task.name, "network": options.architecture()}
    if weights:  # an exported model keeps them in its graph
        facts["weights"] = sum(array.size for array in weights.values())
    if saved.int8:
        facts["stored as"] = "int8"
    yield from (
        printable(f"{name}: {_cell(value)}")
        for name, value in (facts | task.features.describe() | task.describe()).items()
    )
    yield ""
    yield from (printable(f"{flag(name)} {value}") for name, value in asdict(options).items() if value is not None)
    yield ""
    header = ["epoch", "updates", "seconds", "train loss", "valid loss", history.metric]
    yield from _table([header, *(list(asdict(epoch).values()) for epoch in history.epochs)])
    yield printable(f"kept epoch {history.best_epoch:.4g}; {history.stopped}")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 0.01 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _table(rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    """Format rows as aligned columns. The first column is aligned left, and the others right."""
    cells = [list(map(_cell, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        first, *others = ((text, " " * (width - cell_len(text))) for text, width in zip(row, widths, strict=True))
        yield "  ".join(["".join(first), *(padding + text for text, padding in others)]).rstrip()
