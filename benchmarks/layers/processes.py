"""The suites that need a fresh process for each measurement: memory, and the time to compile."""

import multiprocessing
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import torch

import rnnkit.nn
from benchmarks.layers import torch_contenders as layers
from benchmarks.layers.cases import CASE_HEADING, GATES, Case, Entry, Problem, Settings
from benchmarks.layers.cells import ALL_CELLS
from benchmarks.memory import forget_peak, megabytes

Result = TypeVar("Result")


def in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _footprint(entry: Entry, case: Case) -> tuple[float, float]:
    """How far two calls raise the peak resident memory, and the seconds that the faster took."""
    entry(Problem(replace(case, steps=min(case.steps, 5)))).run()  # loads the code and starts the threads
    problem = Problem(case)
    run = entry(problem).run
    forget_peak()
    before = megabytes("VmRSS")
    seconds = min(timeit.repeat(run, number=1, repeat=2))
    return megabytes("VmHWM") - before, seconds


def memory(settings: Settings) -> None:
    print("Training: the rise in peak resident memory, in MB, each in a new process.")
    print(CASE_HEADING, "   rnnkit     torch   ratio")
    for cell in settings.among(list(GATES)):
        for hidden in settings.hidden or (256,):
            for ragged in (False, True):
                case = Case(cell, hidden, (settings.batch or [32])[0], (settings.steps or [500])[0], ragged)
                ours, theirs = (
                    in_new_process(_footprint, entry, case)[0] for entry in (layers.rnnkit_layer, layers.torch_layer)
                )
                print(case, f"{ours:9.1f} {theirs:9.1f} {ours / max(theirs, 0.1):7.2f}", flush=True)

    print("\nrnnkit against length. Inference is shown as it is called, and frozen.")
    print(CASE_HEADING, "          us a step        MB  KB a step  output MB")
    works = [(True, layers.rnnkit_layer, ""), (False, layers.rnnkit_layer, ""), (False, layers.rnnkit_frozen, "frozen")]
    for training, entry, name in works:
        for steps in settings.steps or (1_000, 10_000, 100_000):
            cell, hidden = (settings.among(list(GATES)) or ["lstm"])[0], (settings.hidden or [64])[0]
            case = Case(cell, hidden, (settings.batch or [4])[0], steps, training=training)
            size, seconds = in_new_process(_footprint, entry, case)
            output = 4 * steps * case.batch * hidden / 1e6
            print(case, f"{name:7}{1e6 * seconds / steps:12.2f} {size:9.1f} {1e3 * size / steps:10.2f} {output:10.1f}")


def _first_calls(cache: str, cell: str, hidden: int) -> list[float]:
    """Seconds for the first training step, and then for the first call of the frozen layer."""
    os.environ["RNNKIT_CACHE"] = cache
    layer, x = rnnkit.nn.Recurrent(ALL_CELLS[cell], hidden, hidden), torch.randn(5, 32, hidden, requires_grad=True)
    start = time.perf_counter()
    layer(x)[0].sum().backward()
    trained = time.perf_counter()
    layer.freeze()(x)
    return [trained - start, time.perf_counter() - trained]


def compilation(settings: Settings) -> None:
    print("Seconds for a new process's first training step and then its first frozen call, by the state of the cache.")
    print(f"{'cell':15}size  train, empty  frozen, empty  train, warm  frozen, warm")
    for cell in settings.cells or ("rnn", "gru", "lstm", "lstm-norm", "MinimalGated"):
        for hidden in settings.hidden or (128,):
            with tempfile.TemporaryDirectory() as cache:
                seconds = [each for _ in range(2) for each in in_new_process(_first_calls, cache, cell, hidden)]
            print(f"{cell:14}{hidden:5}", *(f"{each:13.3f}" for each in seconds), flush=True)
