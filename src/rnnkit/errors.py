"""The errors that a user can cause. The command line prints their message and exits with 2."""

from importlib import import_module
from typing import Any


class Error(Exception):
    """Base of every error that is the caller's to fix."""


class OptionError(Error, ValueError):
    """An option or argument has a value that cannot be used."""


class DataError(Error, ValueError):
    """A data file or an example is not what the task expects."""


class ModelFileError(Error):
    """A model file cannot be read or written."""


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str) -> Any:
    """Import a module that comes with one of rnnkit's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs the package {module}, which is part of the extra {extra!r}: "
            f"in rnnkit's folder, run pip install '.[{extra}]'"
        ) from error
