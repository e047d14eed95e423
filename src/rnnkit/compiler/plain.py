"""Runs an RNN cell over sequences in ordinary PyTorch: for other devices and dtypes, higher derivatives, and tests."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rnnkit.compiler.graph import Graph, Node, walk
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.primitives import PRIMITIVES

# (inputs, states) -> (outputs, new states)
PlainStep = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def interpreted(graph: Graph, operands: Sequence[Tensor]) -> PlainStep:
    """Turn a cell's traced graph into a PyTorch function `(inputs, states) -> (outputs, new states)`."""
    nodes = walk([*graph.outputs, *graph.states])

    def step(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows = inputs[0].shape[0]

        def evaluate(each: Node, *args: Tensor) -> Tensor:
            match each.op:
                case "input" | "state":
                    return (inputs if each.op == "input" else states)[each.attr]
                case "parameter":
                    return operands[each.attr].expand(rows, -1)
                case "constant":
                    return inputs[0].new_full((rows, 1), each.value)
                case "broadcast":
                    return args[0].expand(-1, each.width)
                case "slice":
                    return args[0].narrow(1, each.start, each.width)
                case "concat":
                    return torch.cat(args, 1)
                case "sum":
                    return args[0].sum(1, keepdim=True)
                case "product":
                    return args[0] @ operands[each.attr.operand].narrow(1, each.attr.start, each.args[0].width).t()
            return PRIMITIVES[each.op].reference(*args)

        values: dict[Node, Tensor] = {}
        for each in nodes:
            values[each] = evaluate(each, *(values[arg] for arg in each.args))
        return [values[each] for each in graph.outputs], [values[each] for each in graph.states]

    return step


def _on_whole_batch(step: PlainStep, sequences: Tensor, batch: int) -> PlainStep:
    """Wrap an RNN time step so that it always gets `batch` rows. Inactive sequences get a copy of an active row."""
    source = sequences.new_zeros(batch).index_copy(0, sequences, torch.arange(len(sequences), device=sequences.device))

    def filled(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs, new = step([each[source] for each in inputs], [each[source] for each in states])
        return [each[sequences] for each in outputs], [each[sequences] for each in new]

    return filled


def loop(
    step: PlainStep,
    inputs: Sequence[Tensor],
    per_sequence: frozenset[int],
    initial: Sequence[Tensor],
    layout: Layout,
    reverse: bool,
    whole_batch: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run an RNN cell over time in a Python loop. Returns outputs laid out like `inputs[0]`, and the final states.

    `step` gets the sequences that have not ended, in the caller's order. With `whole_batch` it always gets a row for
    every sequence, so that it may use a tensor of its own that has one too.
    """
    x, order = inputs[0], layout.order
    steps = layout.steps() or [order[:0]]  # an empty step still tells the outputs' widths
    sizes = [len(rows) for rows in steps]
    ranks = {size: order[:size].argsort() for size in set(sizes)}
    active = {size: torch.tensor(order[rank], device=x.device) for size, rank in ranks.items()}
    rows = torch.tensor(np.concatenate([each[ranks[len(each)]] for each in steps]), device=x.device)
    by_step = [
        [each[active[size]] for size in sizes] if number in per_sequence else each.flatten(0, -2)[rows].split(sizes)
        for number, each in enumerate(inputs)
    ]
    states = [state.clone() for state in initial]  # a step may change its arguments in place
    outputs = []
    for time in range(len(steps))[:: -1 if reverse else 1]:
        given, sequences = [each[time] for each in by_step], active[sizes[time]]
        if len(sequences) == layout.batch:
            output, new = step(given, states)
            states = list(new)
        else:
            partial = _on_whole_batch(step, sequences, layout.batch) if whole_batch and len(sequences) else step
            output, new = partial(given, [state[sequences] for state in states])
            states = [old.to(now.dtype).index_copy(0, sequences, now) for now, old in zip(new, states, strict=True)]
        outputs.append(output)

    def laid_out(pieces: Sequence[Tensor]) -> Tensor:
        values = torch.cat(list(pieces))
        blank = values.new_zeros(x.shape[:-1].numel(), values.shape[1])
        return blank.index_copy(0, rows, values).view(*x.shape[:-1], values.shape[1])

    in_time = zip(*outputs[:: -1 if reverse else 1], strict=True)
    return [laid_out(pieces) for pieces in in_time], states
