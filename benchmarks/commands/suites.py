"""The tables."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.commands.costs import RNNKIT, Cost, in_new_process, of_calls, of_program
from benchmarks.commands.jobs import SIZES, Job
from benchmarks.commands.synthetic import WORKLOADS
from benchmarks.experiments.output import table

_IMPORT_TORCH = [sys.executable, "-c", "import torch"]
_LEAST_MEGABYTES = 5  # a smaller rise is mostly what the allocator happened to have spare
_LINES = 10_000, 1_000_000


@dataclass(frozen=True)
class Settings:
    folder: Path
    tasks: Sequence[str]
    commands: Sequence[str]
    sizes: Sequence[str]
    ways: Sequence[str]
    repeats: int


def start(settings: Settings) -> None:
    """Start-up. Each is the quickest of several runs, and `import torch` is run between the others.

    `predict` reads one item, with a default network that was trained for one epoch at the usual size.
    """
    programs = {"`rnnkit --help`": ([RNNKIT, "--help"], 0.25)}
    for task in settings.tasks:
        job = Job(settings.folder, task, "predict", narrow=False)
        item = WORKLOADS[task].write(settings.folder, task, 1, seed=1)
        in_new_process(job.prepare)
        programs[f"`predict`, {task}"] = [RNNKIT, "predict", job.model, item], 1.4
    costs: dict[str, list[Cost]] = {name: [] for name in programs}
    imports = []
    for _, (number, name) in product(range(settings.repeats), enumerate(programs)):
        if number % 4 == 0:
            imports.append(of_program(_IMPORT_TORCH))
        costs[name].append(of_program(programs[name][0]))
    torch = min(imports)
    rows = [["`import torch`", torch, "", "", ""]]
    for name, (_, most) in programs.items():
        best = min(costs[name])
        rows.append([name, best, f"{best.wall / torch.wall:.2f}", f"{best.cpu / torch.cpu:.2f}", most])
    table(["program", "cost", "wall time over `import torch`", "CPU time over it", "at most"], rows)


def commands(settings: Settings) -> None:
    """Each command at a twentieth of the usual size, at the usual size and at ten times that. `train` is one epoch.

    The defaults widen a network as its data grows, so here its design is fixed: one layer of 32 units.
    The command line is timed from start to exit. Python is timed once its code is loaded, and its memory is the rise
    in the peak. The ratios are Python's large over its usual: at most 12 for the time of an epoch, and 10 for memory.
    """
    in_python = [size for size in SIZES if size in settings.sizes and "python" in settings.ways]
    in_shell = [size for size in ("small", "large") if size in settings.sizes and "cli" in settings.ways]
    headings = [*(f"Python, {size}" for size in in_python), *(f"command line, {size}" for size in in_shell)]
    for command in settings.commands:
        if jobs := [job for task in settings.tasks if (job := Job(settings.folder, task, command)).exists]:
            rows = (_row(job, in_python, in_shell) for job in jobs)
            table([f"`{command}`", "usual items", *headings, "ratios"], rows)


def _row(usual: Job, in_python: Sequence[str], in_shell: Sequence[str]) -> list[Any]:
    jobs = {size: replace(usual, size=size) for size in ("small", *in_python, *in_shell)}
    in_new_process(_prepare, *jobs.values())
    calls = dict(zip(in_python, of_calls([jobs[size].call for size in in_python], jobs["small"].call), strict=True))
    programs = [of_program(jobs[size].arguments()) for size in in_shell]
    ratios = ""
    if (before := calls.get("usual")) and (after := calls.get("large")):
        memory = f"{after.megabytes / before.megabytes:.1f}" if before.megabytes >= _LEAST_MEGABYTES else "-"
        ratios = f"{after.wall / before.wall:.1f} / {after.cpu / before.cpu:.1f} / {memory}"
    return [usual.task, f"{usual.items:,}", *calls.values(), *programs, ratios]


def _prepare(*jobs: Job) -> None:
    for job in jobs:
        job.prepare()


def streaming(settings: Settings) -> None:
    """`predict` with a narrow classifier on a file of ten thousand lines, and on one of a million."""
    job = Job(settings.folder, "classify", "predict")
    in_new_process(job.prepare)

    def rows() -> Iterator[list[Any]]:
        for name, workload in {"text": WORKLOADS["lm"], "TSV": WORKLOADS["classify"]}.items():
            files = [in_new_process(workload.write, settings.folder, name, count, 1) for count in _LINES]
            few, many = (of_program([RNNKIT, "predict", job.model, file]) for file in files)
            yield [name, few, many, f"{many.megabytes / few.megabytes:.2f}"]

    table(["format", *(f"{count:,} lines" for count in _LINES), "ratio of memory"], rows())


SUITES = {"start": start, "commands": commands, "streaming": streaming}
