"""Translates any cell to an ONNX `Scan`, from the graph that the compiler traced."""

from collections.abc import Callable, Sequence

from torch import Tensor

from rnnkit.backends.onnx.builder import Value, constant, op, weight
from rnnkit.backends.onnx.control_flow import scan
from rnnkit.compiler.graph import Graph, Node, walk

PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{name: getattr(op, name.title()) for name in ("add", "sub", "mul", "div", "neg", "abs")},
    **{name: getattr(op, name.title()) for name in ("sigmoid", "tanh", "exp", "log", "sqrt", "erf")},
    "maximum": op.Max,
    "minimum": op.Min,
    "detach": lambda a: a,
    "log1p": lambda a: op.Log(a + 1),
    "lt": lambda a, c: (a < c).float(),
    "le": lambda a, c: (a <= c).float(),
    "eq": lambda a, c: a.eq(c).float(),
    "where": lambda test, a, c: op.Where(test.eq(0), c, a),
}


def scanned(
    graph: Graph, operands: Sequence[Tensor], x: Value, mask: Value, initial: Sequence[Value], reverse: bool
) -> tuple[Value, list[Value]]:
    """Add an ONNX Scan that runs a traced cell over time in one direction. Returns its outputs and final states.

    `x` is (time, batch, features) and `mask` (time, batch, 1). Whatever does not depend on a state is computed before
    the loop, for all time steps at once.
    """
    nodes = walk(graph.states)
    looping, fixed = _depending_on("state", nodes), set(nodes) - _depending_on("input", nodes)
    fixed -= looping
    values: dict[Node, Value] = {}

    def compute(chosen: Sequence[Node], sources: Sequence[Value]) -> None:
        for each in chosen:
            if each.op in ("input", "state"):
                values[each] = sources[each.attr]
                continue
            args = [values[arg] for arg in each.args]
            if each.op == "concat" and each not in fixed:  # a parameter is one row, where the others have many
                rows = next(values[arg] for arg in each.args if arg not in fixed).shape[:-1]
                args = [values[arg].expand(*rows, -1) if arg in fixed else values[arg] for arg in each.args]
            values[each] = _value(each, args, operands)

    compute([each for each in nodes if each not in looping], [x])
    inside = [each for each in nodes if each in looping]
    read = dict.fromkeys([*(arg for each in inside for arg in each.args), *graph.states])
    sliced = [each for each in read if each not in looping and each not in fixed]

    def step(*given: Value) -> list[Value]:
        states, (valid, *slices) = given[: len(initial)], given[len(initial) :]
        values.update(zip(sliced, slices, strict=True))
        compute(inside, states)
        new = [op.Where(valid, values[each], old) for each, old in zip(graph.states, states, strict=True)]
        return [*new, new[0]]

    *final, outputs = scan(step, initial, [mask, *(values[each] for each in sliced)], reverse)
    return outputs, final


def _depending_on(source: str, nodes: Sequence[Node]) -> set[Node]:
    found: set[Node] = set()
    for each in nodes:
        if each.op == source or not found.isdisjoint(each.args):
            found.add(each)
    return found


def _value(node: Node, args: Sequence[Value], operands: Sequence[Tensor]) -> Value:
    match node.op:
        case "parameter":
            return weight(operands[node.attr])
        case "constant":
            return constant([node.value])
        case "broadcast":
            return args[0].expand(node.width)
        case "slice":
            return args[0][..., node.start : node.start + node.width]
        case "concat":
            return op.Concat(*args, axis=-1)
        case "sum":
            return args[0].sum(-1, keepdim=True)
        case "product":
            return args[0] @ weight(operands[node.attr.operand].narrow(1, node.attr.start, node.args[0].width)).T
    return PRIMITIVES[node.op](*args)
