"""Run studies. Each result is printed and appended to WORK/studies.jsonl.

python -m benchmarks.studies translation.multi30k --data DATA --set minutes=10
python -m benchmarks.studies signals.splice music.chorales --data DATA --seeds 0 1 2
"""

import argparse
import json
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.settings import parse_settings
from benchmarks.studies.run import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", metavar="MODULE.FUNCTION")
    parser.add_argument("--data", type=Path, required=True, help="the folder with a folder for each set")
    parser.add_argument("--work", type=Path, default=Path("build/studies"), help="for models and results")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--set", nargs="+", default=[], metavar="OPTION=VALUE", help="options of train")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.studies:
        study = resolve_name(f"benchmarks.studies.{name}")
        for seed in arguments.seeds:
            run = Run(arguments.data.resolve(), arguments.work.resolve(), seed, parse_settings(arguments.set))
            figures = study(run)
            line = json.dumps({"study": name, "seed": seed, **run.options, "seconds": run.seconds, **figures})
            print(line, flush=True)
            with (arguments.work / "studies.jsonl").open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
