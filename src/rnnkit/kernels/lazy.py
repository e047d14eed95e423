"""A cached property that is safe to fork."""

from collections.abc import Callable
from typing import Any


class Lazy[Result]:
    """`functools.cached_property` without the lock that it has in Python 3.11, which all instances share.

    A child that was forked while another thread compiled would wait for that lock for ever. Two threads may both
    compute the value; the first to finish gives it to both.
    """

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, _: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
