"""What a program or a Python call costs, each in a new process. Linux only.

This process must stay small, because the peak memory of a program counts that of the one that started it.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchmarks.memory import forget_peak, megabytes

Result = TypeVar("Result")

RNNKIT = str(Path(sys.executable).with_name("rnnkit"))

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch", "rnnkit.model", "rnnkit.training.run"])


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.wall:.2f} / {self.cpu:.2f} / {self.megabytes:.0f}"


def of_program(arguments: Sequence[Any]) -> Cost:
    """From its start to its exit, with its peak resident memory."""
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"{process.args} failed:\n{errors.read()}")
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """The process has imported PyTorch already."""
    with ProcessPoolExecutor(1, _FORKS) as pool:
        return pool.submit(function, *arguments).result()


def of_calls(calls: Sequence[Callable[[], Any]], rehearsal: Callable[[], Any]) -> list[Cost]:
    """Calls of growing size, after a rehearsal that loads their code. The memory is the peak over what that left."""
    return in_new_process(_measured, calls, rehearsal)


def _measured(calls: Sequence[Callable[[], Any]], rehearsal: Callable[[], Any]) -> list[Cost]:
    rehearsal()
    costs, memory = [], megabytes("VmRSS")
    for call in calls:
        gc.collect()
        forget_peak()
        cpu, wall = time.process_time(), time.perf_counter()
        call()
        costs.append(Cost(time.perf_counter() - wall, time.process_time() - cpu, max(megabytes("VmHWM") - memory, 0)))
    return costs
