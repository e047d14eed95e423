"""Measures the training of published recurrences: speed against their loops and peers, memory, and compile time."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import rnnkit
from benchmarks import memory
from benchmarks.layers.cases import Contender, Settings, check_agreement
from benchmarks.layers.timing import race
from benchmarks.recurrences import peers
from benchmarks.recurrences.base import loop
from benchmarks.recurrences.catalogue import GROUPS, RECURRENCES

compiled = partial(rnnkit.scan, strict=True)


class Problem:
    """A recurrence with its arguments. Training is the forward pass and the gradients of all floating tensors."""

    def __init__(self, name: str, size: int, batch: int, steps: int) -> None:
        torch.manual_seed(0)
        self.step = step = RECURRENCES[name](size)
        self.arguments = step.inputs(steps, batch), step.state(batch), step.context(batch)
        tensors = [each for each in tree_leaves(self.arguments) if each is not None and each.dtype is not torch.bool]
        self.sources = [*(each.requires_grad_() for each in tensors), *step.parameters()]
        self.gradients: list[Tensor] = []

    def train(self, forward: Callable[[], Any]) -> list[Tensor]:
        outputs = tree_leaves(forward())
        self.gradients = self.gradients or [torch.randn_like(each) for each in outputs]
        found = torch.autograd.grad(outputs, self.sources, self.gradients, allow_unused=True)
        return [*outputs, *(each for each in found if each is not None)]

    def training(self, scan: Callable[..., Any]) -> Callable[[], list[Tensor]]:
        return partial(self.train, lambda: scan(self.step, *self.arguments)[0])


def _problems(settings: Settings, names: list[str], size: int, batch: int, steps: int) -> Iterator[tuple[str, Problem]]:
    for name in settings.among(names):
        for width in settings.hidden or [size]:
            yield name, Problem(name, width, *(settings.batch or [batch])[:1], *(settings.steps or [steps])[:1])


def _real(results: list[Tensor]) -> list[Tensor]:
    return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]


def against_loops(settings: Settings) -> None:
    print("Training each recurrence, in its own Python loop and compiled. Milliseconds.")
    print(f"{'recurrence':18}size      loop  compiled   ratio")
    for title, groups in ("vectors", ["vectors"]), ("shaped values and more", ["matrices", "others"]):
        ratios = {}
        for name, problem in _problems(
            settings, [each.__name__ for group in groups for each in GROUPS[group]], 128, 16, 256
        ):
            runs = {"loop": problem.training(loop), "compiled": problem.training(compiled)}
            # A rectifier's derivative jumps where rounding moves its input across zero, and so does a spike.
            tolerance = np.inf if problem.step.is_random else 2e-2
            check_agreement({key: Contender(run, _real, tolerance) for key, run in runs.items()}, name)
            theirs, ours = race(runs, settings).values()
            ratios[name, problem.step.size] = theirs / ours
            print(
                f"{name:18}{problem.step.size:4} {1e3 * theirs:9.2f} {1e3 * ours:9.2f} {theirs / ours:6.1f}x",
                flush=True,
            )
        if ratios:
            print(f"{title}: geometric mean {geometric_mean(ratios.values()):.1f}x, worst {min(ratios.values()):.1f}x")


def against_peers(settings: Settings) -> None:
    print("Training a recurrence with a matrix state in each of its forms. Milliseconds, and the ratio to rnnkit's.")
    for name, problem in _problems(settings, list(peers.FORMS), 256, 16, 256):
        contenders = {key: Contender(problem.training(scan)) for key, scan in (("rnnkit", compiled), ("loop", loop))}
        for key, form in peers.FORMS[name].items():
            contenders[key] = Contender(partial(problem.train, partial(form, *problem.sources)))
        contenders["rnnkit"].run()
        for key, checkpoint in ("JAX", False), ("JAX, recomputing", True):
            run = peers.jax_training(name, problem.sources, problem.gradients[0], checkpoint)
            contenders[key] = Contender(run, lambda results: list(map(np.array, results)))
        check_agreement(contenders, name)
        times = race({key: each.run for key, each in contenders.items()}, settings)
        for key, seconds in times.items():
            print(f"{name:14}{problem.step.size:5}  {key:18}{1e3 * seconds:9.1f} {seconds / times['rnnkit']:6.1f}x")


def _in_new_process[Result](function: Callable[..., Result], *args: Any) -> Result:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), torch.set_num_threads, [torch.get_num_threads()]
    ) as pool:
        return pool.submit(function, *args).result()


def _memory(name: str, size: int, batch: int, steps: int) -> tuple[float, float, float]:
    Problem(name, size, batch, 40).training(compiled)()
    problem = Problem(name, size, batch, steps)
    problem.gradients = [
        torch.ones(steps, *each.shape[1:])
        for each in tree_leaves(compiled(problem.step, *Problem(name, size, batch, 2).arguments)[0])
    ]
    memory.forget_peak()
    before = memory.megabytes("VmRSS")
    results = problem.training(compiled)()
    states = steps * sum(each.nbytes for each in tree_leaves(problem.arguments[1]))
    return memory.megabytes("VmHWM") - before, sum(each.nbytes for each in results) / 1e6, states / 1e6


def peak_memory(settings: Settings) -> None:
    print("The rise in peak memory while training, in a new process. Megabytes.")
    print(f"{'recurrence':18}size      rise   of which results   every state   share")
    for name in settings.among(["SelectiveScan", "GLA", "MLSTM", "DeltaNet", "Mamba"]):
        for size in settings.hidden or [256]:
            rise, results, states = _in_new_process(
                _memory, name, size, *(settings.batch or [4])[:1], *(settings.steps or [4096])[:1]
            )
            print(f"{name:18}{size:4} {rise:9.0f} {results:18.0f} {states:13.0f} {rise / states:7.0%}", flush=True)


def _first_call(name: str, size: int) -> float:
    with tempfile.TemporaryDirectory() as os.environ["RNNKIT_CACHE"]:
        problem = Problem(name, size, 16, 8)
        problem.training(loop)()  # PyTorch's own start-up
        run, start = problem.training(compiled), time.perf_counter()
        run()
        return time.perf_counter() - start


def compilation(settings: Settings) -> None:
    print("The first training step in a new process with an empty cache. Seconds.")
    for name in settings.among(list(RECURRENCES)):
        for size in settings.hidden or [128]:
            print(f"{name:18}{size:4} {_in_new_process(_first_call, name, size):6.2f}", flush=True)
