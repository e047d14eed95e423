"""Converts the contents of a model file of format version 1 to the current version. No other module knows version 1."""

from typing import Any


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """The saved state of a model, an exported model or a checkpoint, as the current version would hold it."""
    return state
