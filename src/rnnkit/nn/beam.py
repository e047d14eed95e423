"""Beam search over a batch, for any network that gives the next token's logits."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rnnkit import decoding
from rnnkit.batch import Array
from rnnkit.decoding import Beams, Hypotheses
from rnnkit.errors import OptionError
from rnnkit.kernels import beams
from rnnkit.kernels.calls import as_buffer, launch_parallel
from rnnkit.kernels.launch import parts_for

_GRAIN = 20_000  # the minimum number of logits per thread


def beam_search(
    step: Callable[[Beams], Tensor], limits: Tensor, width: int, end: int, barred: int = -1,
    length_penalty: float = 1.0, n_best: int | None = None,
) -> Hypotheses:  # fmt: skip
    """Run beam search with `width` hypotheses per item, ranked by log probability / (tokens + 1) ** `length_penalty`.

    `step` gives the logits (rows, classes) of the next token. A hypothesis that ends keeps its place in the beam, so
    the search narrows as it goes (Sutskever et al. 2014), and no item affects another. `limits` has each item's maximum
    length, after which only the end symbol may follow. The token `barred` is never chosen. With `n_best`, only
    that many hypotheses of each item are returned.
    """
    if width < 1 or limits.ndim != 1 or not len(limits):
        raise OptionError(f"expected a width of 1 or more and a limit for each item, got {width} and {limits}")

    width, end, barred, n_best = int(width), int(end), int(barred), int(n_best or width)  # they may be tensors

    def on_tensors(beams: Beams) -> Tensor:
        return step(Beams(beams.position, *(torch.as_tensor(each.copy()) for each in beams[1:])))

    found = decoding.beam_search(on_tensors, limits.cpu().numpy(), width, end, barred, length_penalty, n_best, _select)
    return Hypotheses._make(map(torch.as_tensor, found))


def _select(
    logits: Tensor, log_probs: Array, counts: Array, wanted: Array, closing: Array, width: int, end: int, barred: int
) -> tuple[Array, Array]:
    """Select each item's most probable one-token extensions of its beam: a compiled `decoding.best_continuations`."""
    logits, batch = as_buffer(logits), len(counts)
    best, choices = np.full((batch, width), -np.inf, np.float32), np.full((batch, width), -1, np.int64)
    launch_parallel(
        beams.continuations(), parts_for(logits.numel(), _GRAIN), best, choices, width, logits, *logits.shape,
        log_probs, counts, wanted, closing.astype(np.int64), batch, end, barred,
    )  # fmt: skip
    return best, choices
