"""Options of `train`, as a benchmark's command line gives them."""

from collections.abc import Iterable
from typing import Any


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """From strings such as `layers=0` and `attention=false`."""
    return {key: _value(text) for key, _, text in (setting.partition("=") for setting in settings)}


def _value(text: str) -> Any:
    if text.replace(".", "", 1).isdecimal():
        return float(text) if "." in text else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
