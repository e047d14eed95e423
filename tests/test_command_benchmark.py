"""The benchmark of the commands stays in step with the readers, the options and the command line."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest

import rnnkit
from benchmarks.commands import jobs
from benchmarks.commands.synthetic import WORKLOADS
from rnnkit.cli import main
from rnnkit.tasks import TASKS


@pytest.mark.parametrize("task", TASKS)
def test_both_ways_train_the_same_model(task, tmp_path, monkeypatch):
    monkeypatch.setitem(jobs.SIZES, "small", 0.01)
    job, thresholds = jobs.Job(tmp_path, task, size="small"), gc.get_threshold()
    job.call()
    from_python = rnnkit.load(job.model)
    main(list(map(str, job.arguments()[1:])))
    from_shell = rnnkit.load(job.model)
    assert from_shell.options == from_python.options
    assert from_shell.history.best.score == from_python.history.best.score
    assert len(from_shell.examples(job.data)) == job.items
    assert gc.get_threshold() == thresholds


def test_the_vocabulary_grows_with_the_data(tmp_path):
    few, many = (set(WORKLOADS["lm"].write(tmp_path, "lm", count, 0).read_text().split()) for count in (100, 1000))
    assert 3 < len(many) / len(few) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_piece_prints_its_table():
    piece = ["commands", "--tasks", "classify", "--commands", "predict", "--sizes", "small", "--ways", "python"]
    command = [sys.executable, "-m", "benchmarks.commands", *piece]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert "| `predict` | usual items | Python, small | ratios |" in printed
    assert "| classify | 1,000 | " in printed
