"""The tasks by name."""

from typing import Any

from rnnkit.errors import OptionError
from rnnkit.tasks.base import Task
from rnnkit.tasks.classify import Classify
from rnnkit.tasks.keywords import Keywords
from rnnkit.tasks.lm import LanguageModel
from rnnkit.tasks.regress import Regress
from rnnkit.tasks.tag import Tag

TASKS: dict[str, type[Task[Any, Any]]] = {
    "tag": Tag,
    "classify": Classify,
    "regress": Regress,
    "keywords": Keywords,
    "lm": LanguageModel,
}


def task_named(name: str) -> type[Task[Any, Any]]:
    if not isinstance(name, str) or name not in TASKS:
        raise OptionError(f"there is no task {name!r}; the tasks are {', '.join(TASKS)}")
    return TASKS[name]
