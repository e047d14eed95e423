"""A work folder, which keeps the trained models and a line of JSON for each result."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.quality.sets import SETS, Data, Predict, write_word_order
from benchmarks.quality.tools import find_tool


@dataclass(frozen=True)
class Runs:
    data_folder: Path
    work_folder: Path

    @property
    def results_path(self) -> Path:
        return self.work_folder / "results.jsonl"

    def data(self, set_name: str) -> Data:
        if set_name == "word-order":
            write_word_order(self.work_folder / SETS[set_name].folder)
            return Data(SETS[set_name], self.work_folder)
        return Data(SETS[set_name], self.data_folder)

    def train(self, set_name: str, tool_name: str, seed: int) -> None:
        """Train a tool, load what it saved, and record its scores."""
        data, tool, path = self.data(set_name), find_tool(tool_name), self.model_path(set_name, tool_name, seed)
        seconds = tool.train(data, seed, path)
        predict = tool.load(data, path)
        valid, test = (data.score(predict, part) for part in ("valid", "test"))
        scores = {"valid": valid[data.set.metric], "test": test[data.set.metric], "interval": test.get("interval")}
        costs = {"seconds": seconds, "megabytes": path.stat().st_size / 1e6}
        self.record({"kind": "quality", "set": set_name, "tool": tool_name, "seed": seed, **scores, **costs})

    def trained(self, set_name: str, tool_name: str) -> Predict:
        """A tool as trained with seed 0: by an earlier run, or else now."""
        path = self.model_path(set_name, tool_name, 0)
        if not path.exists():
            self.train(set_name, tool_name, 0)
        return find_tool(tool_name).load(self.data(set_name), path)

    def model_path(self, set_name: str, tool_name: str, seed: int) -> Path:
        return self.work_folder / (re.sub(r"[^\w=,]+", "-", f"{set_name},{tool_name},{seed}") + ".model")

    def record(self, result: dict[str, Any]) -> None:
        line = json.dumps(result)
        print(line, flush=True)
        with self.results_path.open("a") as file:
            print(line, file=file)
