"""What a study is given."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rnnkit


@dataclass
class Run:
    data: Path  # a folder for each set
    work: Path  # for unpacked and converted data, and for models
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)  # of `train`, over the study's own
    seconds: float = 0.0  # spent in `train`: reading, features, compiling and validation are all in it

    def train(self, task: str, data: Any, **options: Any) -> Any:
        start = time.perf_counter()
        model = rnnkit.train(task, data, **{"seed": self.seed} | options | self.options)
        self.seconds += time.perf_counter() - start
        return model

    def folder(self, name: str) -> Path:
        """A folder under `work`, made if it is not there."""
        (self.work / name).mkdir(parents=True, exist_ok=True)
        return self.work / name
