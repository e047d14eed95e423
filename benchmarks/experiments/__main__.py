"""python -m benchmarks.experiments [NAME ...]: rerun the experiments of docs/experiments.md."""

import argparse
from pathlib import Path

from benchmarks.experiments import designs, gradients, long_range

EXPERIMENTS = {
    "distance": gradients.distance,
    "agreement": long_range.agreement,
    "adding": long_range.adding,
    "recall": long_range.recall,
    "clipping": gradients.clipping,
    "teddy": designs.teddy,
    "depth": designs.depth,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experiments", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(EXPERIMENTS)}; by default all")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each setting (%(default)s)")
    parser.add_argument("--pictures", type=Path, help="a folder to draw the plots in; needs matplotlib")
    given = parser.parse_args()
    if unknown := set(given.names) - set(EXPERIMENTS):
        parser.error(f"no such experiment: {', '.join(sorted(unknown))}")
    for name in given.names or EXPERIMENTS:
        print(f"## {name}\n")
        EXPERIMENTS[name](given.seeds, given.pictures)


if __name__ == "__main__":
    main()
