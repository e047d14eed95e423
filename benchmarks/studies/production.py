"""Exported and int8 models beside the models that they came from."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import rnnkit
from benchmarks.studies.run import Run

_REPEATS = 7
_LINE = "play the new album by miles davis on spotify\n"


def snips(run: Run) -> dict[str, Any]:
    """The tagger in each form, and the time from starting the command to the first result."""
    figures = _forms(run, "tag", "snips", "conll", "tags")
    predict = ["-m", "rnnkit", "predict", str(run.folder("production") / "snips.onnx")]
    pairs = [(_seconds(predict), _seconds(["-c", "import torch"])) for _ in range(_REPEATS)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return figures | {"one_line_seconds": ours, "import_torch_seconds": theirs, "share_of_import": ours / theirs}


def sst2(run: Run) -> dict[str, Any]:
    return _forms(run, "classify", "sst2", "tsv", "label")


def _forms(run: Run, task: str, name: str, suffix: str, field: str) -> dict[str, Any]:
    """For each form: its size, its scores, and the test items whose `field` differs from the original's."""
    train, valid, test = (next((run.data / name).glob(f"{split}.{suffix}*")) for split in ("train", "valid", "test"))
    model = run.train(task, train, valid=valid)
    small, folder = model.quantize(), run.folder("production")
    writers = {".rnn": model.save, "-int8.rnn": small.save, ".onnx": model.export, "-int8.onnx": small.export}
    inputs = list(map(model.task.input_of, model.examples(test)))
    expected, figures = [getattr(result, field) for result in model.predict(inputs)], {}
    for ending, write in writers.items():
        write(path := folder / f"{name}{ending}")
        loaded = rnnkit.load(path)
        found = [getattr(result, field) for result in loaded.predict(inputs)]
        figures[path.name] = {
            "bytes": path.stat().st_size,
            "times_smaller": _original(path).stat().st_size / path.stat().st_size,
            "valid": loaded.evaluate(valid)[model.task.metric],
            "test": loaded.evaluate(test)[model.task.metric],
            "items_that_differ": sum(ours != theirs for ours, theirs in zip(found, expected, strict=True)),
            "items_a_second": len(inputs) / _quickest(loaded, inputs),
            "seconds_for_one": statistics.median(_quickest(loaded, [each]) for each in inputs[:50]),
        }
    return figures


def _original(path: Path) -> Path:
    return path.with_name(path.name.replace("-int8", ""))


def _quickest(model: rnnkit.Model, inputs: list[Any]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        model.predict(inputs)
        times.append(time.perf_counter() - start)
    return min(times)


def _seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], input=_LINE, text=True, capture_output=True, check=True)
    return time.perf_counter() - start
