"""python -m benchmarks.commands [SUITE ...]: the time and memory of each command, on synthetic data."""

import argparse
import compileall
import inspect
import os
import tempfile
from pathlib import Path

import rnnkit
from benchmarks.commands.jobs import COMMANDS, SIZES
from benchmarks.commands.suites import SUITES, Settings
from benchmarks.commands.synthetic import WORKLOADS

_PIECES = {"tasks": list(WORKLOADS), "commands": list(COMMANDS), "sizes": list(SIZES), "ways": ["python", "cli"]}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default all")
    for name, choices in _PIECES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices, help="only these")
    parser.add_argument("--repeats", type=int, default=2, help="of each start-up (%(default)s)")
    parser.add_argument("--work", type=Path, help="keep data and models here, and use those that are there")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    return arguments


def main() -> None:
    given = _arguments()
    compileall.compile_dir(Path(rnnkit.__file__).parent, quiet=1)  # as pip does, unless the install is editable
    print(f"{len(os.sched_getaffinity(0))} cores. A cost is wall seconds / CPU seconds / peak resident MB.\n")
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.work or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(folder, given.tasks, given.commands, given.sizes, given.ways, given.repeats)
        for name in given.suites or SUITES:
            print(f"{inspect.getdoc(SUITES[name])}\n", flush=True)
            SUITES[name](settings)


if __name__ == "__main__":
    main()
