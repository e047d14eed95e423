"""The resident memory of this process, as Linux counts it."""

import re
from pathlib import Path


def megabytes(field: str) -> float:
    """`VmRSS` is the memory now, and `VmHWM` its peak."""
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024 / 1e6


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
