"""The errors that a user can cause. The command line prints their message and exits with 2."""


class Error(Exception):
    """Base of every error that is the caller's to fix."""


class OptionError(Error, ValueError):
    """An option or argument has a value that cannot be used."""


class DataError(Error, ValueError):
    """A data file or an example is not what the task expects."""


class ModelFileError(Error):
    """A model file cannot be read or written."""
