"""Runs an RNN cell over sequences in ordinary PyTorch: for other devices and dtypes, higher derivatives, and tests."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rnnkit.compiler.layout import Layout

Tensors = Sequence[Tensor]
# (inputs, contexts, states) -> (outputs, new states)
Step = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]


def _on_whole_batch(step: Step, sequences: Tensor, batch: int) -> Step:
    """Wrap a time step so that it always gets `batch` rows. Inactive sequences get a copy of an active row."""
    source = sequences.new_zeros(batch).index_copy(0, sequences, torch.arange(len(sequences), device=sequences.device))

    def filled(*arguments: Tensors) -> tuple[Tensors, Tensors]:
        outputs, new = step(*([each[source] for each in tensors] for tensors in arguments))
        return [each[sequences] for each in outputs], [each[sequences] for each in new]

    return filled


def loop(
    step: Step,
    inputs: Tensors,
    contexts: Tensors,
    initial: Tensors,
    layout: Layout,
    positions: Sequence[int],
    reverse: bool,
    whole_batch: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run a step over time in a Python loop. Returns the outputs, whose leading axes are `positions`, and final states.

    `step` gets the sequences that have not ended, in the caller's order. With `whole_batch` it always gets a row for
    every sequence, so that it may use a tensor of its own that has one too.
    """
    device, order = inputs[0].device, layout.order
    steps = layout.steps() or [order[:0]]  # an empty step still tells the outputs' shapes
    sizes = [len(rows) for rows in steps]
    ranks = {size: order[:size].argsort() for size in set(sizes)}
    active = {size: torch.tensor(order[rank], device=device) for size, rank in ranks.items()}
    rows = torch.tensor(np.concatenate([each[ranks[len(each)]] for each in steps]), device=device)
    by_step = [each.flatten(0, len(positions) - 1)[rows].split(sizes) for each in inputs]
    by_size = {size: [each[sequences] for each in contexts] for size, sequences in active.items()}
    states = [state.clone() for state in initial]  # a step may change its arguments in place
    outputs = []
    for time in range(len(steps))[:: -1 if reverse else 1]:
        given, sequences = [each[time] for each in by_step], active[sizes[time]]
        if len(sequences) == layout.batch:
            output, new = step(given, by_size[sizes[time]], states)
            states = list(new)
        else:
            partial = _on_whole_batch(step, sequences, layout.batch) if whole_batch and len(sequences) else step
            output, new = partial(given, by_size[sizes[time]], [state[sequences] for state in states])
            states = [old.to(now.dtype).index_copy(0, sequences, now) for now, old in zip(new, states, strict=True)]
        outputs.append(output)

    def laid_out(pieces: Tensors) -> Tensor:
        values = torch.cat(list(pieces))
        blank = values.new_zeros(math.prod(positions), *values.shape[1:])
        return blank.index_copy(0, rows, values).view(*positions, *values.shape[1:])

    in_time = zip(*outputs[:: -1 if reverse else 1], strict=True)
    return [laid_out(pieces) for pieces in in_time], states
