"""Prints messages for the user. All of rnnkit's output on standard error goes through here."""

import re
import sys
from contextlib import suppress

from rnnkit.io.examples import printable


def escaped(text: str) -> str:
    """Escape the control characters in a text, except for line feeds and tabs."""
    return re.sub(r"[^\n\t]+", lambda part: printable(part[0]), text)


def say(message: str) -> None:
    """Print a message on standard error. If that is full or closed, the message is dropped and the work goes on."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            print(escaped(message), file=sys.stderr, flush=True)
