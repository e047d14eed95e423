"""Evaluates the compiler's graphs with PyTorch operations: to check a trace, for higher derivatives, and for export.

Each value has a leading axis of rows, which is 1 for a value that all sequences share. The axes along which a view
broadcasts stay at size 1 until an operation needs them whole.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler.geometry import Geometry, concrete, contiguous
from rnnkit.compiler.graph import Graph, Node, dependencies, leaf, segments, walk
from rnnkit.compiler.plain import Step, Tensors
from rnnkit.compiler.primitives import PRIMITIVES


class _Custom(torch.autograd.Function):
    """Passes a value on, and gives the inputs after it the gradients that `rule` computes from that value's."""

    @staticmethod
    def forward(ctx: Any, rule: Callable[[Tensor], Tensors], value: Tensor, *inputs: Tensor) -> Tensor:
        ctx.rule = rule
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(gradient)


class Interpreter:
    """Computes nodes from the `values` of some others. `like` gives the dtype and the device of constants."""

    def __init__(self, values: Mapping[Node, Tensor], like: Tensor, length: int = 0) -> None:
        self.values, self._like, self._length = dict(values), like, length

    def __call__(self, roots: Iterable[Node], rows: Any = None) -> list[Tensor]:
        """Return each root as a (rows, size) tensor. Without `rows`, a value that all sequences share has one row."""
        self.compute(roots := list(roots))
        flat = list(map(self._flat, roots))
        return [each if rows is None else _with_rows(each, root, rows) for each, root in zip(flat, roots, strict=True)]

    def compute(self, roots: Iterable[Node]) -> None:
        for each in walk(roots, lambda each: () if each in self.values else dependencies(each)):
            if each not in self.values:
                self.values[each] = self._evaluate(each)

    def _shape(self, each: Node) -> list[int]:
        return [concrete(size, self._length) for size in each.shape]

    def _whole(self, each: Node) -> Tensor:
        return self.values[each].expand(-1, *self._shape(each)) if 0 in each.geometry.strides else self.values[each]

    def _flat(self, each: Node) -> Tensor:
        return self._shaped(self._whole(each), [each.size])

    def _shaped(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        sizes = [concrete(size, self._length) for size in shape]
        return rows if list(rows.shape[1:]) == sizes else rows.reshape(-1, *sizes)

    def _positions(self, geometry: Geometry) -> Any:
        return geometry.concrete(self._length).positions()

    def matrix(self, rows: Tensor) -> Tensor:
        """Return a weight matrix as a product uses it. An export overrides this, to store it."""
        return rows

    def _evaluate(self, each: Node) -> Tensor:
        match each.op:
            case "constant":
                return self._like.new_full((1,), each.value)
            case "view":
                return self._view(each)
            case "join":
                return self._shaped(self._join(each), each.shape)
            case "sum" | "max":
                reduction = torch.sum if each.op == "sum" else torch.amax
                return reduction(self._whole(each.args[0]), [axis + 1 for axis in each.attr])
            case "cumsum":
                value, axis = self._whole(each.args[0]), each.attr[0] + 1
                return value.flip(axis).cumsum(axis).flip(axis) if each.attr[1] else value.cumsum(axis)
            case "product":
                return self._shaped(self._product(each), each.shape)
            case "custom":
                return self._custom(each)
        return PRIMITIVES[each.op].reference(*(self.values[arg] for arg in each.args))

    def _picked(self, flat: Tensor, positions: Any) -> Tensor:
        return flat.index_select(1, torch.as_tensor(positions, device=self._like.device))

    def _view(self, each: Node) -> Tensor:
        flat, geometry = self._flat(each.base), each.geometry
        order = geometry.by_stride
        read = geometry.picked(order)
        if not read.is_contiguous:
            flat = self._picked(flat, self._positions(read))
        elif read.size < each.base.size:
            flat = flat[:, concrete(read.offset, self._length) : concrete(read.offset + read.size, self._length)]
        if list(order) != sorted(order):
            flat = self._shaped(flat, read.shape).permute(0, *(1 + order.index(axis) for axis in sorted(order)))
        shape = [size if stride else 1 for size, stride in zip(geometry.shape, geometry.strides, strict=True)]
        return self._shaped(flat, shape)

    def _join(self, each: Node) -> Tensor:
        pieces = list(map(self._flat, each.args))
        rows = next((flat.shape[0] for flat, arg in zip(pieces, each.args, strict=True) if not is_shared(arg)), 1)
        joined = torch.cat([_with_rows(*pair, rows) for pair in zip(pieces, each.args, strict=True)], 1)
        if len(segments(each)) > 1:
            return joined
        sources, start = self._positions(contiguous([each.size])), 0  # the pieces overwrite all of them
        for place in each.attr:
            sources[self._positions(place)] = self._positions(contiguous(place.shape, start))
            start += place.size
        return self._picked(joined, sources)

    def _product(self, each: Node) -> Tensor:
        (vectors, weights), (groups, depth, columns, _) = map(self._flat, each.args), each.attr
        matrix = self.matrix(weights.reshape(-1, depth))
        if each.args[1].size == depth * columns:
            return self._shaped(vectors, [depth]) @ matrix.T
        by_group = self._shaped(vectors, [groups, depth]).transpose(0, 1)
        return (by_group @ matrix.reshape(groups, columns, depth).transpose(1, 2)).transpose(0, 1)

    def _custom(self, each: Node) -> Tensor:
        value, *inputs = map(self._whole, dependencies(each))
        if not torch.is_grad_enabled():
            return value
        incoming, rules = leaf("cotangent", each.attr, each.size), each.args[1 + len(inputs) :]
        read = walk(rules, dependencies)
        self.compute(found for found in read if "cotangent" not in found.sources)
        known = {found: self.values[found] for found in read if found in self.values}
        like, length, shapes = self._like, self._length, list(map(self._shape, rules))

        def rule(gradient: Tensor) -> Tensors:
            backward = Interpreter(known | {incoming: as_leaf(gradient, incoming)}, like, length)
            return [
                flat.reshape(-1, *shape) for flat, shape in zip(backward(rules, len(gradient)), shapes, strict=True)
            ]

        rows = max(map(len, (value, *inputs)))
        return _Custom.apply(rule, value.expand(rows, *value.shape[1:]), *inputs)


def is_shared(each: Node) -> bool:
    """Tell whether a value is the same for all sequences and time steps."""
    return each.sources <= {"parameter"}


def _with_rows(flat: Tensor, each: Node, rows: Any) -> Tensor:
    return flat.expand(rows, -1) if is_shared(each) else flat


def as_leaf(rows: Tensor, each: Node) -> Tensor:
    """Give the rows of a tensor the flat shape of the leaf `each`."""
    return rows.reshape(-1) if not each.shape else rows if rows.ndim == 2 else rows[..., None].flatten(1)


def leaf_values(op: str, sizes: Sequence[int], tensors: Tensors) -> dict[Node, Tensor]:
    """Pair the leaves of one kind with their tensors. All but parameters have an axis of rows."""
    leaves = (leaf(op, number, size) for number, size in enumerate(sizes))
    return {
        each: as_leaf(rows[None] if op == "parameter" else rows, each)
        for each, rows in zip(leaves, tensors, strict=True)
    }


def interpreted(graph: Graph, operands: Tensors, length: int = 0) -> Step:
    """Turn a graph into a PyTorch function of one time step, whose results have flat rows."""
    parameters = leaf_values("parameter", graph.operands, operands)

    def step(inputs: Tensors, contexts: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        values = leaf_values("input", graph.inputs, inputs) | leaf_values("context", graph.contexts, contexts)
        values |= leaf_values("state", [each.size for each in graph.states], states)
        results = Interpreter(parameters | values, inputs[0], length)(graph.results, len(inputs[0]))
        return results[len(states) :], results[: len(states)]

    return step
