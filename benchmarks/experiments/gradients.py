"""Gradients that vanish or explode with distance, and what clipping does about the second."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import rnnkit.nn
from benchmarks.experiments import problems
from benchmarks.experiments.output import Curve, each, plot, table
from rnnkit.cells import CellFactory, Elman

_STEPS = 101


def _reach(cell: str | CellFactory, seed: int) -> Curve:
    """In a new layer, the size of the last output's gradient at each earlier input, relative to that at the last."""
    torch.manual_seed(seed)
    layer = rnnkit.nn.Recurrent(cell, problems.HIDDEN, problems.HIDDEN)
    x = (0.5 * torch.randn(_STEPS, problems.BATCH, problems.HIDDEN)).requires_grad_()
    last = layer(x)[0][-1]
    (gradient,) = torch.autograd.grad(last, x, torch.randn_like(last))
    norms = gradient.double().norm(dim=(1, 2)).flip(0)
    return dict(enumerate((norms / norms[0]).tolist()))


def distance(seeds: int, pictures: Path | None) -> None:
    groups: dict[str, dict[str, str | CellFactory]] = {
        "tanh RNN, by the scale of its matrix": {
            f"rnn, gain {gain}": partial(Elman, gain=gain) for gain in (0.8, 1, 3)
        },
        "Other cells, as they start": {name: name for name in ("irnn", "gru", "lstm")},
    }
    panels = {
        title: {name: [_reach(cell, seed) for seed in range(seeds)] for name, cell in cells.items()}
        for title, cells in groups.items()
    }
    backs = (10, 50, 100)
    rows = (
        [name, *(f"{geometric_mean(curve[back] for curve in curves):.1e}" for back in backs)]
        for named in panels.values()
        for name, curves in named.items()
    )
    table(["cell", *(f"{back} steps back" for back in backs)], rows)
    if pictures:
        plot(pictures / "gradients.png", panels, "steps back", "relative gradient norm", log=True)


def _descend(steps: int, rate: float, clip: float, seed: int, updates: int = 3000) -> tuple[float, float]:
    """Plain gradient descent on an IRNN: the test error at the end, NaN if it diverged, and the largest finite norm."""
    learner = problems.Learner("irnn", problems.adding(steps), seed)
    optimizer, largest = torch.optim.SGD(learner.parameters(), lr=rate), 0.0
    for _ in range(updates):
        optimizer.zero_grad()
        learner.loss_on_new_batch().backward()
        norm = float(torch.nn.utils.clip_grad_norm_(learner.parameters(), clip))
        if not math.isfinite(norm):
            return math.nan, largest
        largest = max(largest, norm)
        optimizer.step()
    return learner.test_error(), largest


def clipping(seeds: int, pictures: Path | None) -> None:
    def rows() -> Iterator[list[object]]:
        for steps, rate in ((20, 0.01), (20, 0.1), (30, 0.1), (50, 0.1)):
            for clip in (math.inf, 1.0):
                errors, norms = zip(*(_descend(steps, rate, clip, seed) for seed in range(seeds)), strict=True)
                ends = each(errors, ".3f").replace("nan", "diverged")
                yield [steps, rate, "none" if clip == math.inf else clip, ends, each(norms, ".0e")]

    table(["steps", "learning rate", "clipping", "last error", "largest finite gradient norm"], rows())
