"""One command of one task at one size, as arguments for the command line and as a Python call."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import rnnkit
from benchmarks.commands.costs import RNNKIT
from benchmarks.commands.synthetic import WORKLOADS
from rnnkit.options import flag

COMMANDS = "train", "test", "predict", "sample", "inspect", "export"
SIZES = {"small": 0.05, "usual": 1.0, "large": 10.0}  # as multiples of the task's usual number of items
_TEST_SHARE = 0.1
_SAMPLE_SHARE = {"lm": 0.1, "music": 0.05}


@dataclass(frozen=True)
class Job:
    folder: Path
    task: str
    command: str = "train"
    size: str = "usual"
    narrow: bool = True
    """Otherwise the network is the one that the defaults choose."""

    @property
    def exists(self) -> bool:
        return self.command != "sample" or self.task in _SAMPLE_SHARE

    @property
    def items(self) -> int:
        """How many it reads or writes. For `export`, how many the model was trained on."""
        share = {"train": 1, "export": 1, "sample": _SAMPLE_SHARE.get(self.task, 0)}.get(self.command, _TEST_SHARE)
        return max(round(WORKLOADS[self.task].usual * SIZES[self.size] * share), 1)

    @property
    def model(self) -> Path:
        return self.folder / f"{self.task}-{self.size}-{'narrow' if self.narrow else 'default'}.rnn"

    @property
    def data(self) -> Path:
        return WORKLOADS[self.task].write(self.folder, self.task, self.items, seed=int(self.command != "train"))

    @property
    def _output(self) -> Path:
        return self.model.with_suffix(".onnx" if self.command == "export" else ".html")

    @property
    def _options(self) -> dict[str, Any]:
        return {"epochs": 1} | (WORKLOADS[self.task].design if self.narrow else {})

    def prepare(self) -> None:
        """Write the data that it reads and train the model that it opens, unless they are there."""
        if self.command not in ("sample", "export"):
            _ = self.data
        if self.command != "train" and not self.model.exists():
            replace(self, command="train").call()

    def arguments(self) -> list[Any]:
        match self.command:
            case "train":
                flags = [flag(name) + f"={value}" * (value is not True) for name, value in self._options.items()]
                rest = [self.task, self.data, "-o", self.model, *flags]
            case "sample":
                rest = [self.model, "-n", self.items, "--seed", 0]
            case "inspect":
                rest = [self.model, self.data, "-o", self._output]
            case "export":
                rest = [self.model, "-o", self._output]
            case _:
                rest = [self.model, self.data]
        return [RNNKIT, self.command, *rest]

    def call(self) -> None:
        """The same work, opening and saving files included."""
        if self.command == "train":
            rnnkit.train(self.task, self.data, quiet=True, **self._options).save(self.model)
            return
        model = rnnkit.load(self.model)
        match self.command:
            case "test":
                model.evaluate(self.data)
            case "predict":
                chunks = model.task.read_inputs([self.data], model.read_options())
                model.predict([each for chunk in chunks for each in chunk])
            case "sample":
                model.sample(self.items, seed=0)
            case "inspect":
                rnnkit.inspect(model, self.data).save(self._output)
            case "export":
                model.export(self._output)
