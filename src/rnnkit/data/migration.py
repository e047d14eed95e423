"""Converts the contents of a model file of format version 1 to the current version. No other module knows version 1."""

from typing import Any

from rnnkit import limits


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """The saved state of a model, an exported model or a checkpoint, as the current version would hold it."""
    _add_token_fields(state)
    _add_framer_fields(state)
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


def _add_framer_fields(state: dict[str, Any]) -> None:
    """Version 1 passed series on unchanged, and kept the high byte of every 16-bit picture."""
    match state:
        case {"class": "Series", "state": {"channels": int(channels)}} if channels <= limits.SERIES_CHANNELS:
            state["state"] |= {name: [0.0] * max(channels, 0) for name in ("centres", "radii", "bounds")}
        case {"class": "Pictures" | "Clips", "state": dict(framer)}:
            framer["bits"] = 16
    for value in state.values():
        if isinstance(value, dict):
            _add_framer_fields(value)
