"""`SavedModel`, the contents of a model file as plain data, and how to read it without PyTorch."""

from typing import Any, Self

from msgspec.structs import replace

from rnnkit.batch import Array
from rnnkit.errors import OptionError
from rnnkit.io.examples import FilePath
from rnnkit.options import checked
from rnnkit.storage.history import History
from rnnkit.storage.int8 import stored_as_int8
from rnnkit.storage.modelfile import as_model_file_error, is_onnx, read_onnx, read_state
from rnnkit.storage.schema import Saved, State, from_state
from rnnkit.tasks import TASKS, task_named
from rnnkit.tasks.base import AnyTask


class SavedModel[T: AnyTask = AnyTask](Saved):
    """The schema of a model file. An exported model has no `weights` here, since they are in its graph."""

    name: str
    """The name of the task, which decides the schema of `task` and `options`."""
    task: T
    options: Any
    history: History
    weights: dict[str, Array]
    int8: bool
    """Whether the model file stores its matrices in int8. `weights` is always float32 in memory."""

    def int8_fields(self) -> State:
        return {"weights": {name: stored_as_int8(array) for name, array in self.weights.items()}}

    @classmethod
    def from_state(cls, state: State, task_class: type[AnyTask]) -> Self:
        saved = from_state(state, cls[task_class])  # type: ignore[index]
        saved.task.describe()  # fails now if the task cannot derive what it needs from its fields
        return replace(saved, options=task_class.options_class(**checked(task_class.options_class, saved.options)))

    @classmethod
    def read(cls, path: FilePath, task_class: type[AnyTask] | None = None) -> tuple[Self, bytes | None]:
        """Read a saved or an exported model. Returns it, and the ONNX graph if it has one."""
        graph, state = read_onnx(path) if is_onnx(path) else (None, read_state(path))
        with as_model_file_error(path, passing=OptionError):
            name = state["name"]
            if task_class is None and name not in TASKS:
                raise OptionError(f"{path} is for the custom task {name!r}: use rnnkit.load(path, task=TheClass)")
            if task_class is not None and task_class.name != name:
                raise OptionError(f"{path} is a model for {name}, not for {task_class.name}")
        with as_model_file_error(path):
            return cls.from_state(state, task_class or task_named(name)), graph
