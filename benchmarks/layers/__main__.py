"""python -m benchmarks.layers [SUITE ...]: rnnkit's layers beside torch.nn, JAX and ONNX Runtime."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args
from unittest import mock

import torch

from benchmarks.layers import cells, chart, processes
from benchmarks.layers.cases import Settings
from benchmarks.layers.comparisons import COMPARISONS
from benchmarks.layers.peak import has_instructions, peak
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import host

_AVX2 = {
    "RNNKIT_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def _avx2(settings: Settings) -> None:
    print("With", *(f"{name}={value}" for name, value in _AVX2.items()), flush=True)
    with mock.patch.dict(os.environ, _AVX2):
        processes.in_new_process(COMPARISONS["ragged"], settings)


def _quick(settings: Settings) -> None:
    settings = replace(settings, hidden=settings.hidden or (64, 200), seconds=settings.seconds / 2)
    for name in ("ragged", "equal", "lstm", "frozen", "int8"):
        COMPARISONS[name](settings)
        print()
    cells.single_step(replace(settings, hidden=()))


SUITES: dict[str, Callable[[Settings], Any]] = {
    **COMPARISONS,
    "avx2": _avx2,
    "step": cells.single_step,
    "cells": cells.against_loops,
    "errors": cells.errors,
    "memory": processes.memory,
    "compile": processes.compilation,
    "quick": _quick,
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default all but quick")
    parser.add_argument("--cell", nargs="+", default=(), choices=cells.ALL_CELLS, help="only these cells")
    for name in ("hidden", "batch", "steps"):
        parser.add_argument(f"--{name}", nargs="+", type=int, default=(), help="in place of the suite's own")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each contender in each row (%(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="the turns that this time is split into (%(default)s)")
    parser.add_argument("--chart", type=Path, help=f"draw the README's chart here; needs {', '.join(chart.SUITES)}")
    arguments = parser.parse_args()
    arguments.suites = arguments.suites or [name for name in SUITES if name != "quick"]
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if arguments.chart and not set(chart.SUITES) <= set(arguments.suites):
        parser.error(f"--chart needs the suites {', '.join(chart.SUITES)}")
    return arguments


def main() -> None:
    given = _arguments()
    settings = Settings(given.seconds, given.rounds, given.cell, given.hidden, given.batch, given.steps)
    machine = f"{torch.get_num_threads()} threads of {host().cpu}"
    print(f"{machine};", ", ".join(f"{name} {version(name)}" for name in ("rnnkit", "torch", "jax", "onnxruntime")))
    peaks = [f"{each} {peak(each) / 1e9:.0f}" for each in get_args(Precision) if has_instructions(each)]
    print("Measured peak, in 10^9 operations a second:", ", ".join(peaks))
    results = {}
    for name in given.suites:
        print(f"\n== {name}")
        results[name] = SUITES[name](settings)
    if given.chart:
        chart.draw(results, machine, given.chart)


if __name__ == "__main__":
    main()
