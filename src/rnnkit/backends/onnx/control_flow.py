"""ONNX loops and branches, whose bodies are Python functions traced into subgraphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import helper

from rnnkit.backends.onnx.builder import Graph, Value, current, node, type_proto


def _subgraph(function: Callable[..., Sequence[Value]], like: Sequence[Value]) -> tuple[Any, Sequence[Value]]:
    """Trace `function` into an ONNX subgraph, on arguments typed and shaped as `like`. Return it and its outputs."""
    outer = current.get()
    inner = Graph(outer.int8, outer)
    with inner.building():
        given = [Value(inner.fresh_name("argument"), each.dtype, each.dims) for each in like]
        inner.inputs = [helper.make_value_info(each.name, type_proto(each.dtype, each.dims)) for each in given]
        results = function(*given)
        for each in results:
            inner.output(inner.fresh_name("result"), each, each.dims)
    return inner.proto(), results


def scan(
    step: Callable[..., Sequence[Value]], states: Sequence[Value], sequences: Sequence[Value], reverse: bool = False
) -> list[Value]:
    """Add an ONNX Scan over the first axis of `sequences`. `step(*states, *slices)` returns new states, then outputs.

    The results are the last states, then the outputs in the sequences' order.
    """
    body, results = _subgraph(step, [*states, *(Value("", each.dtype, each.dims[1:]) for each in sequences)])
    stacked = [Value("", each.dtype, (None, *each.dims)) for each in results[len(states) :]]
    attributes = {"num_scan_inputs": len(sequences), "scan_input_directions": [int(reverse)] * len(sequences)}
    attributes["scan_output_directions"] = [int(reverse)] * len(stacked)
    return node("Scan", *states, *sequences, outputs=[*states, *stacked], body=body, **attributes)


def branch(name: str, given: Callable[[], Sequence[Value]], missing: Callable[[], Sequence[Value]]) -> list[Value]:
    """Add an ONNX If node that runs `given` when the optional graph input `name` is fed, and `missing` otherwise."""
    (first, results), (second, _) = _subgraph(given, ()), _subgraph(missing, ())
    flag = Value(name, torch.bool, ())
    (test,) = node("OptionalHasElement", flag, outputs=[flag])
    return node("If", test, outputs=results, then_branch=first, else_branch=second)
