"""Converts the contents of a model file of format version 1 to the current version. No other module knows version 1."""

from typing import Any


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """The saved state of a model, an exported model or a checkpoint, as the current version would hold it."""
    _add_token_fields(state)
    return state


def _add_token_fields(state: dict[str, Any]) -> None:
    """Version 1 kept the words that occurred once: no tokenizer spelled them, and a transcriber listed them all."""
    if {"whole", "subwords"} <= state.keys():
        state["known"] = None
    elif {"alphabet", "counts"} <= state.keys():
        state["singletons"] = 0
    for value in state.values():
        if isinstance(value, dict):
            _add_token_fields(value)
