"""The error that says why a step cannot be compiled, where in the user's code, and what to do about it."""

import sys
from collections.abc import Iterable
from types import FrameType

REWRITE = "Write it with the operations that docs/scan.md lists, or move it out of the step"


class UnsupportedError(Exception):
    """Raised when a step does something that cannot be compiled. The message names what it does."""

    def __init__(self, reason: str = "", remedy: str = REWRITE, place: str = "") -> None:
        super().__init__(reason)
        self.remedy, self.place = remedy, place

    def explanation(self) -> str:
        """Return the reason, the place and the remedy, as a text that follows "it uses"."""
        return f"{self}{f' ({self.place})' * bool(self.place)}. {self.remedy}."


def is_library(module: object) -> bool:
    """Tell whether a module is part of Python, NumPy, PyTorch or rnnkit. The built-in cells count as users' code."""
    package = str(module).partition(".")[0]
    known = package in sys.stdlib_module_names or package in ("numpy", "torch", "rnnkit")
    return known and not str(module).startswith("rnnkit.cells.")


def place_in(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return the file and line of the first of these frames that runs the user's code."""
    own = (each for each in frames if not is_library(each[0].f_globals.get("__name__")))
    return next((f"{frame.f_code.co_filename}, line {line}" for frame, line in own), "")
