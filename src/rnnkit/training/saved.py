"""A trained model as plain data, to and from its file. No PyTorch is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple, Self

import numpy as np

from rnnkit.data.examples import FilePath
from rnnkit.data.modelfile import read_model, write_model
from rnnkit.errors import ModelFileError
from rnnkit.features.batch import Array, State
from rnnkit.options import Options
from rnnkit.tasks.base import Task
from rnnkit.tasks.registry import task_named
from rnnkit.training.history import History


class Saved(NamedTuple):
    task: Task[Any, Any]
    options: Options
    history: History
    weights: dict[str, Array]

    def write(self, path: FilePath) -> None:
        state = {
            "name": self.task.name,
            "options": asdict(self.options),
            "task": self.task.state(),
            "history": self.history.state(),
            "weights": self.weights,
        }
        arrays: dict[str, Array] = {}
        write_model(path, arrays, _without_arrays(state, arrays))

    @classmethod
    def read(cls, path: FilePath) -> Self:
        arrays, state = read_model(path)
        with understood(path):
            for name, array in arrays.items():
                *parents, key = name.split("/")
                holder = state
                for parent in parents:
                    holder = holder[parent]
                holder[key] = array
            task = task_named(state["name"]).from_state(state["task"])
            return cls(task, Options(**state["options"]), History.from_state(state["history"]), state["weights"])


@contextmanager
def understood(path: FilePath) -> Iterator[None]:
    """Blames the file for whatever goes wrong while its contents are put together."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ModelFileError(f"{path}: not a model that this version of rnnkit can use ({error!r})") from error


def _without_arrays(state: State, arrays: dict[str, Array], prefix: str = "") -> State:
    """The JSON part of a state. Its arrays go to `arrays`, each named by its path."""
    rest = {}
    for key, value in state.items():
        if isinstance(value, np.ndarray):
            arrays[prefix + key] = value
        else:
            rest[key] = _without_arrays(value, arrays, f"{prefix}{key}/") if isinstance(value, dict) else value
    return rest
