"""The layer benchmark runs, at a tiny size. It stops if a peer computes something else; no time is checked."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.layers.cases import Settings
from benchmarks.recurrences import suites


@pytest.mark.skipif(not all(map(find_spec, ("jax", "onnx", "onnxruntime"))), reason="the peers are not installed")
def test_the_peers_agree():
    names = ["ragged", "expert", "frozen", "int8", "cells", "step"]
    tiny = "--cell lstm gru --hidden 12 --batch 3 --steps 5 --seconds 0.001 --rounds 1"
    command = [sys.executable, "-m", "benchmarks.layers", *names, *tiny.split()]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("geometric mean") == 11


@pytest.mark.parametrize("name", ["GLA", "LRU"])
def test_a_recurrence_agrees_with_its_loop_in_the_benchmark(name, capsys):
    suites.against_loops(Settings(0.001, 1, [name], [8], [2], [3]))
    assert "geometric mean" in capsys.readouterr().out
