"""A trained model as plain data, to and from its file. No PyTorch is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple, Self

import numpy as np

from rnnkit.data.examples import FilePath, printable
from rnnkit.data.int8 import Int8, to_int8
from rnnkit.data.modelfile import read_state, write_state
from rnnkit.errors import Error, ModelFileError
from rnnkit.features.batch import Array, State
from rnnkit.features.index import shortened
from rnnkit.options import Options
from rnnkit.tasks.base import Task
from rnnkit.tasks.registry import task_named
from rnnkit.training.history import History
from rnnkit.training.soundness import check, check_options, is_finite

_LONGEST_REASON = 300


class Saved(NamedTuple):
    task: Task[Any, Any]
    options: Options
    history: History
    weights: dict[str, Array]
    int8: bool = False
    """Whether the file rounds matrices to 8 bits. Here they are always float32."""

    def state(self) -> State:
        state = {
            "name": self.task.name,
            "options": asdict(self.options),
            "task": self.task.state(),
            "history": self.history.state(),
            "weights": self.weights,
            "int8": self.int8,
        }
        return _shrunk(state) if self.int8 else state

    @classmethod
    def from_state(cls, state: State) -> Self:
        int8 = bool(state.get("int8"))
        state = _expanded(state) if int8 else state
        task = task_named(state["name"]).from_state(state["task"])
        options, history = Options(**state["options"]), History.from_state(state["history"])
        check_options(options)
        check(task, "task")
        task.describe()  # works out whatever the task derives from its fields
        check(history, "history")
        for name, array in state["weights"].items():
            if not is_finite(array):
                raise ValueError(f"the weights {name} are not finite numbers")
        return cls(task, options, history, state["weights"], int8)

    def write(self, path: FilePath) -> None:
        write_state(path, self.state())

    @classmethod
    def read(cls, path: FilePath) -> Self:
        state = read_state(path)
        with understood(path):
            return cls.from_state(state)


@contextmanager
def understood(path: FilePath, kind: str = "model", passing: type[Error] = ModelFileError) -> Iterator[None]:
    """Blames the file for whatever goes wrong while its contents are put together, but for the errors of `passing`."""
    try:
        yield
    except passing:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError, RuntimeError) as error:
        reason = printable(" ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_REASON])
        raise ModelFileError(f"{path}: not a {kind} that this version of rnnkit can use ({reason})") from error


def _shrunk(state: State, name: str = "") -> State:
    """With the weights and the pretrained vectors in int8, and the feature indexes in their short form."""
    if name == "index" and "keys" in state:
        return shortened(state)
    smaller = dict(state)
    for key, value in state.items():
        if isinstance(value, dict):
            smaller[key] = _shrunk(value, key)
        elif name in ("weights", "vectors") and isinstance(value, np.ndarray) and (rounded := to_int8(value)):
            smaller[key] = rounded._asdict()
    return smaller


def _expanded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if set(value) == set(Int8._fields):
        return Int8(**value).values()
    return {key: _expanded(each) for key, each in value.items()}
