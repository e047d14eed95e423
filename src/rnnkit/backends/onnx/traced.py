"""Translates any step to an ONNX `Scan`, by interpreting the graph that the compiler traced on symbolic values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnkit.backends.onnx.builder import Value, as_value, op, vector, weight
from rnnkit.backends.onnx.control_flow import scan
from rnnkit.backends.onnx.shapes import arange
from rnnkit.compiler.differentiate import without_gradient_rules
from rnnkit.compiler.geometry import Geometry, concrete, is_free
from rnnkit.compiler.graph import Graph, Node, walk
from rnnkit.compiler.interpreter import Interpreter, leaf_values
from rnnkit.compiler.running import Direction
from rnnkit.compiler.signature import flattened
from rnnkit.compiler.trace import FLOAT32


class _Exporting(Interpreter):
    """An interpreter whose values, and the size of the free axis, may be symbolic."""

    def matrix(self, rows: Tensor) -> Any:
        return weight(rows)

    def _shaped(self, rows: Any, shape: Sequence[int]) -> Any:
        known = rows.dims if isinstance(rows, Value) else rows.shape
        same = list(known[1:]) == list(shape)
        return rows if same else rows.reshape(-1, *(concrete(size, self._length) for size in shape))

    def _positions(self, geometry: Geometry) -> Any:
        is_fixed = not any(map(is_free, (*geometry.shape, *geometry.strides, geometry.offset)))
        if is_fixed or not isinstance(self._length, Value):
            return super()._positions(geometry)
        shape, strides, offset = geometry.concrete(self._length)
        found = vector(offset)
        for size, stride in zip(shape, strides, strict=True):
            found = (found[:, None] + arange(size) * stride).flatten()
        return found


def _is_steady(each: Node) -> bool:
    """Tell whether a value is the same at every time step."""
    return each.sources <= {"parameter", "context"}


def _before_the_loop(graph: Graph) -> set[Node]:
    """Choose what is computed once: steady values, and those of the inputs alone that are not much larger than they."""
    nodes = walk(graph.results)
    sizes = (each.size for each in nodes if each.op in ("product", "input") or each in graph.outputs)
    limit, early = 2 * max((size for size in sizes if not is_free(size)), default=0), set[Node]()
    for each in nodes:
        small = each.size <= limit and 0 not in each.geometry.strides
        if _is_steady(each) or (each.sources <= {"parameter", "input"} and early.issuperset(each.args) and small):
            early.add(each)
    return early


def scanned(
    graph: Graph, operands: Sequence[Tensor], direction: Direction, mask: Value | None, length: Any = 0
) -> tuple[list[Any], list[Any]]:
    """Add an ONNX Scan that runs a traced step over time. Returns its outputs and final states, with flat rows.

    Inputs are (time, batch, ...), and `mask` (time, batch, 1) is false where a state stays as it is. `length` is the
    size of the graph's free axis.
    """
    graph, (steps, batch) = without_gradient_rules(graph), direction.inputs[0].shape[:2]
    inputs, contexts, initial = (
        flattened(some, leading, torch.float32) for some, leading in zip(direction[:3], (2, 1, 1), strict=True)
    )
    early = _before_the_loop(graph)
    late = (each for each in walk(graph.results) if each not in early)
    read = [
        each for each in dict.fromkeys([*(arg for each in late for arg in each.args), *graph.results]) if each in early
    ]
    leaves = leaf_values("parameter", graph.operands, operands) | leaf_values("context", graph.contexts, contexts)
    leaves |= leaf_values("input", graph.inputs, [each.flatten(0, 1) for each in inputs])
    before = _Exporting(leaves, FLOAT32, length)
    before.compute(read)
    steady = {each: value for each, value in before.values.items() if _is_steady(each)}
    sliced = [each for each in read if each not in steady]

    def step(*given: Any) -> list[Value]:
        states, (valid, *slices) = given[: len(initial)], given[len(initial) :]
        values = leaf_values("state", [each.size for each in graph.states], states)
        values |= steady | dict(zip(sliced, slices, strict=True))
        results = list(map(as_value, _Exporting(values, FLOAT32, length)(graph.results, batch)))
        if mask is not None:
            results[: len(states)] = (op.Where(valid, *pair) for pair in zip(results, states, strict=False))
        return results

    clock = arange(steps) if mask is None else mask  # a Scan needs a sequence, even if the step reads none
    sequences: list[Any] = [clock, *(before.values[each].reshape(steps, batch, *each.shape) for each in sliced)]
    results = scan(step, list(map(as_value, initial)), sequences, direction.reverse)
    return results[len(initial) :], results[: len(initial)]
