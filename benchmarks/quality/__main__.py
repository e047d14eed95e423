"""Run the benchmark, whole or in pieces. Results are appended to WORK/results.jsonl.

python -m benchmarks.quality train DATA --sets sst2 --tools svm rnnkit rnnkit,layers=0
python -m benchmarks.quality speed DATA
python -m benchmarks.quality report
"""

import argparse
from pathlib import Path

from benchmarks.quality import speed
from benchmarks.quality.report import report
from benchmarks.quality.runs import Runs
from benchmarks.quality.sets import SETS
from benchmarks.quality.tools import find_tool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["train", "speed", "report"])
    parser.add_argument("data", type=Path, nargs="?", default=Path(), help="the folder with a folder for each set")
    parser.add_argument("--work", type=Path, default=Path("build/quality"), help="for models and results")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--tools", nargs="+", help="default: those that sets.py lists for each set")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    runs = Runs(arguments.data, arguments.work)

    if arguments.command == "report":
        print(report(runs.results_path))
        return
    for name in arguments.sets:
        if arguments.command == "speed":
            speed.measure(runs, name)
            continue
        for tool in arguments.tools or [*SETS[name].peers, *SETS[name].ours]:
            for seed in arguments.seeds if find_tool(tool).seeded else arguments.seeds[:1]:
                runs.train(name, tool, seed)


if __name__ == "__main__":
    main()
