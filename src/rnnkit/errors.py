"""The errors that a user can cause. The command line prints their message and exits with 2."""

import re
from importlib import import_module
from typing import Any

# How the C library, PyTorch's CPU and GPU allocators, C++ and the dynamic loader report a failed allocation.
_OUT_OF_MEMORY = re.compile("(?i)(cannot|can't) allocate memory|out of memory|bad_alloc|failed to map segment")


class Error(Exception):
    """Base class of every error that is the caller's to fix."""


class OptionError(Error, ValueError):
    """An option or argument has a value that cannot be used."""


class DataError(Error, ValueError):
    """A data file or an example is not what the task expects."""


class ModelFileError(Error):
    """A model file cannot be read or written."""


class FormatVersionError(ModelFileError):
    """A model file or checkpoint is from another version of rnnkit, in a format that this one cannot use."""


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, is a failed allocation. Few libraries raise MemoryError for that."""
    if error is None or isinstance(error, MemoryError):
        return error is not None
    reason = getattr(error, "strerror", None) or str(error)
    from_library = isinstance(error, OSError | RuntimeError | ImportError)
    return (from_library and _OUT_OF_MEMORY.search(reason) is not None) or is_out_of_memory(error.__cause__)


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise MissingExtraError with the pip extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs the package {module}, which is part of the extra {extra!r}: "
            f"in rnnkit's folder, run pip install '.[{extra}]'"
        ) from error
