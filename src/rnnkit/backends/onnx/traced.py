"""Translates any step to an ONNX `Scan`, by interpreting the graph that the compiler traced on symbolic values."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rnnkit.backends.onnx.builder import Value, as_value, op, weight
from rnnkit.backends.onnx.control_flow import scan
from rnnkit.compiler.differentiate import without_gradient_rules
from rnnkit.compiler.graph import Graph, walk
from rnnkit.compiler.interpreter import Interpreter, is_shared, leaf_values
from rnnkit.compiler.trace import FLOAT32


class _Exporting(Interpreter):
    def matrix(self, rows: Tensor) -> Any:
        return weight(rows)


def scanned(
    graph: Graph, operands: Sequence[Tensor], x: Any, mask: Value, initial: Sequence[Any], reverse: bool
) -> tuple[Value, list[Value]]:
    """Add an ONNX Scan that runs a traced cell over time in one direction. Returns its outputs and final states.

    `x` is (time, batch, features) and `mask` (time, batch, 1). States have flat rows. Whatever does not depend on a
    state is computed before the loop, for all time steps at once, unless it is larger than what it is computed from.
    """
    graph, (steps, batch, _) = without_gradient_rules(graph), x.shape
    nodes = walk(graph.results)
    limit = 2 * max(each.size for each in nodes if each.op in ("product", "input") or each in graph.outputs)
    early = {each for each in nodes if is_shared(each)}
    for each in nodes:
        if (
            "state" not in each.sources
            and early.issuperset(each.args)
            and each.size <= limit
            and 0 not in each.geometry.strides
        ):
            early.add(each)
    read = dict.fromkeys([*(arg for each in nodes if each not in early for arg in each.args), *graph.results])
    before = _Exporting(
        leaf_values("parameter", graph.operands, operands) | leaf_values("input", graph.inputs, [x.flatten(0, 1)]),
        FLOAT32,
    )
    before.compute(each for each in read if each in early)
    fixed = {each: value for each, value in before.values.items() if is_shared(each)}
    sliced = [each for each in read if each in early and each not in fixed]

    def step(*given: Any) -> list[Value]:
        states, (valid, *slices) = given[: len(initial)], given[len(initial) :]
        values = leaf_values("state", [each.size for each in graph.states], states) | dict(
            zip(sliced, slices, strict=True)
        )
        *new, output = _Exporting(fixed | values, FLOAT32)(graph.results, batch)
        return [*(op.Where(valid, *pair) for pair in zip(new, states, strict=True)), as_value(output)]

    sequences: list[Any] = [before.values[each].reshape(steps, batch, *each.shape) for each in sliced]
    *final, outputs = scan(step, initial, [mask, *sequences], reverse)
    return outputs, final
