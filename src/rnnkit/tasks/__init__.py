"""The registry of the built-in tasks.

Each task is a package. Its `__init__` declares its options and imports little, so that the command line starts quickly.
Its module `task` has the `Task` subclass and uses only NumPy; the PyTorch parts are imported when a network is built.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from rnnkit.errors import OptionError

if TYPE_CHECKING:
    from rnnkit.tasks.base import AnyTask

TASKS = {
    "tag": "Tag",
    "classify": "Classify",
    "regress": "Regress",
    "forecast": "Forecaster",
    "keywords": "Keywords",
    "lm": "LanguageModel",
    "translate": "Translate",
    "embed": "Embed",
    "answer": "Answer",
    "transcribe": "Transcribe",
    "music": "Music",
}
"""Maps each built-in task's name, which is also its package's name, to the name of its `Task` class."""


def task_named(name: str) -> type[AnyTask]:
    """Import the class of a built-in task."""
    if not isinstance(name, str) or name not in TASKS:
        raise OptionError(f"there is no task {name!r}; the tasks are {', '.join(TASKS)}")
    return resolve_name(f"rnnkit.tasks.{name}.task:{TASKS[name]}")


def tasks_where(condition: Callable[[type[AnyTask]], bool]) -> str:
    """List the built-in tasks that meet a condition, for an error message."""
    return ", ".join(name for name in TASKS if condition(task_named(name)))
