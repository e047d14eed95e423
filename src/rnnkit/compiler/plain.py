"""The same computation in ordinary PyTorch: for other devices and types, higher derivatives, and as the reference."""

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
    """A graph as a function of tensors."""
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


def loop(
    step: PlainStep,
    inputs: Sequence[Tensor],
    per_sequence: frozenset[int],
    initial: Sequence[Tensor],
    layout: Layout,
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run one direction. Gives the outputs, laid out as `inputs[0]` is, and the final (batch, size) states."""
    x = inputs[0]
    steps = layout.steps() or [layout.order[:0]]  # an empty step still tells the outputs' widths
    sizes = [len(rows) for rows in steps]
    rows, order = (torch.tensor(each, device=x.device) for each in (np.concatenate(steps), layout.order))
    by_step = [
        [each[order[:size]] for size in sizes] if number in per_sequence else each.flatten(0, -2)[rows].split(sizes)
        for number, each in enumerate(inputs)
    ]
    states = [state[order] for state in initial]
    outputs = []
    for time in range(len(steps))[:: -1 if reverse else 1]:
        size = sizes[time]
        whole = size == layout.batch
        output, new = step([each[time] for each in by_step], states if whole else [state[:size] for state in states])
        states = list(new) if whole else [torch.cat([now, old[size:]]) for now, old in zip(new, states, strict=True)]
        outputs.append(output)

    def laid_out(pieces: Sequence[Tensor]) -> Tensor:
        values = torch.cat(list(pieces))
        blank = values.new_zeros(x.shape[:-1].numel(), values.shape[1])
        return blank.index_copy(0, rows, values).view(*x.shape[:-1], values.shape[1])

    in_time = zip(*outputs[:: -1 if reverse else 1], strict=True)
    return [laid_out(pieces) for pieces in in_time], [state[order.argsort()] for state in states]
