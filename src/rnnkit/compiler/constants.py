"""Turns a number in a step that changes between calls, such as an annealed temperature, into a run-time parameter.

Otherwise each new value would be a new graph, and would be compiled again.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from rnnkit.compiler.graph import Graph, Node, leaf, rewritten, walk
from rnnkit.compiler.trace import Trace

# For each structure of graph, the value that each of its constants has always had, or None if it has had several.
_history: dict[Hashable, list[Node | None]] = {}


@lru_cache(maxsize=64)
def _structure(graph: Graph) -> tuple[list[Node], list[Node | None]]:
    """Return a graph's constants, and the record of which have varied among otherwise identical graphs (None if so)."""
    numbers = {each: number for number, each in enumerate(walk(graph.results))}
    nodes = tuple(
        (each.op, tuple(map(numbers.get, each.args)), each.shape, each.op != "constant" and each.attr)
        for each in numbers
    )
    constants = [each for each in numbers if each.op == "constant"]
    return constants, _history.setdefault((*graph[:3], nodes), [*constants])


def with_changing_constants_as_operands(traced: Trace, like: Tensor) -> Trace:
    graph = traced.graph
    constants, history = _structure(graph)
    history[:] = [each if each is before else None for each, before in zip(constants, history, strict=True)]
    changing = [each for each, before in zip(constants, history, strict=True) if before is None]
    if not changing:
        return traced
    leaves = {each: leaf("parameter", number, 1) for number, each in enumerate(changing, len(traced.operands))}
    with torch.inference_mode(False):  # the trace may be cached, and used under autograd later
        values = [torch.full((1,), each.value, dtype=torch.float64).to(like) for each in changing]
    graph = graph.with_results(rewritten(graph.results, leaves))._replace(
        operands=(*graph.operands, *[1] * len(values))
    )
    gates = {name: replace(gate, node=rewritten([gate.node], leaves)[0]) for name, gate in traced.gates.items()}
    integers = tuple(rewritten(traced.integers, leaves))
    return traced._replace(graph=graph, operands=[*traced.operands, *values], gates=gates, integers=integers)
