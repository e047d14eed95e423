"""The tasks by name. Each is imported when it is asked for, which keeps a command's start short."""

from pkgutil import resolve_name
from typing import Any

from rnnkit.errors import OptionError
from rnnkit.tasks.base import Task

TASKS = {
    "tag": "Tag",
    "classify": "Classify",
    "regress": "Regress",
    "keywords": "Keywords",
    "lm": "LanguageModel",
    "translate": "Translate",
    "embed": "Embed",
    "answer": "Answer",
    "transcribe": "Transcribe",
    "music": "Music",
}
"""A task's name, which is also its module's, and its class."""


def task_named(name: str) -> type[Task[Any, Any]]:
    if not isinstance(name, str) or name not in TASKS:
        raise OptionError(f"there is no task {name!r}; the tasks are {', '.join(TASKS)}")
    return resolve_name(f"rnnkit.tasks.{name}:{TASKS[name]}")
