"""Lists the published recurrences."""

from benchmarks.recurrences import matrices, others, vectors
from benchmarks.recurrences.base import Recurrence

GROUPS: dict[str, list[type[Recurrence]]] = {
    module.__name__.rpartition(".")[2]: [
        each for each in Recurrence.__subclasses__() if each.__module__ == module.__name__
    ]
    for module in (vectors, matrices, others)
}
RECURRENCES = {each.__name__: each for group in GROUPS.values() for each in group}
