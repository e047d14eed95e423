"""Differentiates the graph of a time step in reverse mode."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnnkit.compiler.geometry import Geometry, Shape, contiguous, overlap
from rnnkit.compiler.graph import (
    Graph,
    Node,
    Piece,
    add_all,
    apply,
    filled,
    join,
    leaf,
    node,
    permute,
    product,
    reduce,
    reshape,
    rewritten,
    unreduced,
    view,
    walk,
)
from rnnkit.compiler.primitives import PRIMITIVES


class Gradients(NamedTuple):
    """The backward graph of one time step. It refers to the nodes of `without_gradient_rules(graph)`."""

    states: tuple[Node, ...]
    leaves: dict[Node, Node]  # of inputs, contexts and parameters, except through products that read them directly
    products: list[tuple[Node, Node]]  # each product and the gradient of its result, from which its weights' follows


def reads_input(value: Node) -> bool:
    """Tell whether a product multiplies a run of an input as it lies. That gradient is computed after the time loop."""
    return value.attr.groups == 1 and value.args[0].base.op == "input" and value.args[0].geometry.is_contiguous


def _assembled(pieces: Sequence[Piece], shape: Shape) -> Node:
    """Add up contributions to parts of a gradient. Those that do not overlap are joined, not added."""
    by_place: defaultdict[Geometry, list[Node]] = defaultdict(list)
    for piece, place in pieces:
        by_place[place].append(piece)
    layers: list[list[Piece]] = []
    for place, terms in by_place.items():
        free = (layer for layer in layers if not any(overlap(place, other) for _, other in layer))
        if (layer := next(free, None)) is None:
            layers.append(layer := [])
        layer.append((add_all(terms), place))
    return add_all([join(shape, layer) for layer in layers]) if layers else filled(0, shape)


def _through_view(place: Geometry, gradient: Node) -> Piece:
    gradient = reduce("sum", gradient, [axis for axis, stride in enumerate(place.strides) if not stride])
    place = place.picked(sorted(place.by_stride))
    for axis, (size, stride) in enumerate(zip(place.shape, place.strides, strict=True)):
        if stride < 0:
            gradient = view(gradient, contiguous(gradient.shape).narrowed(axis, size - 1, size, -1))
            place = place.narrowed(axis, size - 1, size, -1)
    return permute(gradient, place.by_stride), place.picked(place.by_stride)


def _passed_on(result: Node, gradient: Node) -> Iterable[tuple[Node, Node | None]]:
    """Backpropagate through a node that is not a view. Returns arguments, each with its share of the gradient."""
    first = result.args[0]
    match result.op:
        case "join":
            shares = [view(gradient, place) for place in result.attr]
            if result.has_background:
                shares[0] = join(result.shape, [(filled(0, place.shape), place) for place in result.attr[1:]], gradient)
            return zip(result.args, shares, strict=True)
        case "sum":
            return [(first, unreduced(gradient, result))]
        case "max":  # as in `torch.amax`, ties share the gradient evenly
            largest = apply("eq", first, unreduced(result, result))
            return [(first, largest * unreduced(gradient / reduce("sum", largest, result.attr), result))]
        case "cumsum":
            axis, from_end = result.attr
            return [(first, node("cumsum", (gradient,), result.shape, (axis, not from_end)))]
        case "product":
            sizes = result.attr._replace(depth=result.attr.columns, columns=result.attr.depth, backward=True)
            back = reshape(product(gradient, result.args[1], sizes), first.shape)
            return [] if reads_input(result) else [(first, back)]
        case "custom":
            count, incoming = len(result.args) // 2, leaf("cotangent", result.attr, result.size)
            shares = rewritten(result.args[1 + count :], {incoming: reshape(gradient, incoming.shape)})
            return zip(result.args[1:], shares, strict=False)
    derivative = PRIMITIVES[result.op].derivative
    return zip(result.args, derivative(gradient, result, *result.args) if derivative else (), strict=False)


def _plain(roots: Iterable[Node]) -> list[Node]:
    return rewritten(roots, {}, lambda each: each.args[0] if each.op in ("custom", "detach", "cancelling") else each)


def without_gradient_rules(graph: Graph) -> Graph:
    """Remove the nodes that matter only to differentiation, which would otherwise stand in the way of fusion."""
    return graph.with_results(_plain(graph.results))


def differentiate(graph: Graph) -> Gradients:
    """Build the backward graph of one time step by reverse-mode automatic differentiation."""
    pieces: defaultdict[Node, list[Piece]] = defaultdict(list)
    for kind, results in (("gradient", graph.outputs), ("carry", graph.states)):
        for number, result in enumerate(results):
            pieces[result].append((reshape(leaf(kind, number, result.size), result.shape), contiguous(result.shape)))
    gradients = {}
    for each in reversed(walk(graph.results)):
        if pieces[each] and each.sources:
            gradient = gradients[each] = _assembled(pieces[each], each.shape)
            if each.op == "view":
                pieces[each.base].append(_through_view(each.attr, gradient))
            elif each.args:
                for arg, share in _passed_on(each, gradient):
                    pieces[arg] += [(share, contiguous(arg.shape))] if share else []

    old_states = [leaf("state", number, new.size) for number, new in enumerate(graph.states)]
    states = _plain(gradients.get(old) or filled(0, old.shape) for old in old_states)
    leaves = [each for each in gradients if each.op in ("input", "context", "parameter")]
    products = [each for each in gradients if each.op == "product"]
    return Gradients(
        tuple(states),
        dict(zip(leaves, _plain(map(gradients.__getitem__, leaves)), strict=True)),
        list(zip(_plain(products), _plain(map(gradients.__getitem__, products)), strict=True)),
    )
