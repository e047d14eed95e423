"""Benchmarks `rnnkit.scan` on published recurrences."""

import argparse
import os
from importlib.metadata import version

import torch

from benchmarks.layers.cases import Settings
from benchmarks.recurrences import suites
from benchmarks.recurrences.catalogue import RECURRENCES
from rnnkit.kernels.target import host

SUITES = {
    "loops": suites.against_loops,
    "peers": suites.against_peers,
    "memory": suites.peak_memory,
    "compile": suites.compilation,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recurrences", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="by default all")
    parser.add_argument("--cell", nargs="+", default=(), choices=RECURRENCES, help="only these recurrences")
    for name in ("hidden", "batch", "steps"):
        parser.add_argument(f"--{name}", nargs="+", type=int, default=(), help="in place of the suite's own")
    parser.add_argument("--threads", type=int, default=1, help="the cores that everyone may use (%(default)s)")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contender in each row (%(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="the turns that this time is split into (%(default)s)")
    given = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: given.threads])  # JAX sizes its thread pool by this
    torch.set_num_threads(given.threads)
    print(f"{given.threads} threads of {host().cpu}; rnnkit {version('rnnkit')}, torch {version('torch')}")
    for name in given.suites or SUITES:
        print(f"\n== {name}")
        SUITES[name](Settings(given.seconds, given.rounds, given.cell, given.hidden, given.batch, given.steps))


if __name__ == "__main__":
    main()
