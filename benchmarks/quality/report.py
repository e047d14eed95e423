"""The results as Markdown tables. Where a run was repeated, the last one counts."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.quality.sets import SETS

Result = dict[str, Any]


def report(path: Path) -> str:
    results = [json.loads(line) for line in path.read_text().splitlines()]
    results.sort(key=lambda result: list(SETS).index(result["set"]))
    quality = [result for result in results if result["kind"] == "quality"]
    speed = [result for result in results if result["kind"] == "speed"]
    return f"{_quality_table(quality)}\n\n{_speed_table(speed)}"


def _quality_table(results: list[Result]) -> str:
    seeds: dict[tuple[str, str], dict[int, Result]] = defaultdict(dict)
    for result in results:
        seeds[result["set"], result["tool"]][result["seed"]] = result
    rows = []
    for (name, tool), by_seed in seeds.items():
        runs, metric = by_seed.values(), SETS[name].metric
        tests = [run["test"] for run in runs]
        spread = f"{_score(min(tests), metric)} to {_score(max(tests), metric)}" if len(tests) > 1 else ""
        costs = [f"{mean(run[cost] for run in runs):.1f}" for cost in ("seconds", "megabytes")]
        rows.append([name, metric, tool, _score(mean(tests), metric), str(len(tests)), spread, *costs])
    return _table(["set", "metric", "tool", "test", "seeds", "range", "train s", "MB"], rows)


def _speed_table(results: list[Result]) -> str:
    last = {(result["set"], result["what"], result["peer"]): (result["rnnkit"], result["theirs"]) for result in results}
    rows = [[*key, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.2f}x"] for key, (ours, theirs) in last.items()]
    return _table(["set", "measure", "peer", "peer's rate", "rnnkit's", "ratio"], rows)


def _score(value: float, metric: str) -> str:
    if metric in ("f1", "accuracy"):
        return f"{100 * value:.1f}"
    return f"{value:.1f}" if metric == "perplexity" else f"{value:.3f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])
