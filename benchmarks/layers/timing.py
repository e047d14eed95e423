"""Times contenders in turns, so that a noisy machine and each other's idle threads affect them alike."""

import gc
import time
from collections.abc import Callable, Mapping
from itertools import pairwise, product
from statistics import median
from typing import Any

from benchmarks.layers.cases import Settings

_PAUSE = 0.011  # the kernel may account for other threads only every 10 ms
_SLOW = 0.5  # a call this long is timed once
_LONGEST_WAIT = 0.5


def settle() -> None:
    """Wait until no thread of this process is busy: OpenMP, XLA and ONNX Runtime spin for a while after their work."""
    deadline = time.perf_counter() + _LONGEST_WAIT
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 10:
            return


def _turn(run: Callable[[], Any], seconds: float) -> float:
    """The median time of calls made for `seconds`. The first call wakes the threads, and counts only if it is long."""
    settle()
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds or (len(marks) < 3 and marks[-1] - marks[0] < 0.05):
        run()
        marks.append(time.perf_counter())
    times = [later - earlier for earlier, later in pairwise(marks)]
    return median(times[1:] or times)


def race(runs: Mapping[str, Callable[[], Any]], settings: Settings) -> dict[str, float]:
    """Seconds a call for each, as the median over interleaved rounds. They have all been called before."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    gc.disable()
    try:
        for _, name in product(range(settings.rounds), runs):
            if min(times[name], default=0) < _SLOW:
                times[name].append(_turn(runs[name], settings.seconds / settings.rounds))
    finally:
        gc.enable()
    return {name: median(each) for name, each in times.items()}
