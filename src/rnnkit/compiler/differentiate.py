"""Differentiates the graph of a cell's time step in reverse mode, and chooses the activations to save for that."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from rnnkit.compiler.graph import (
    Graph,
    Node,
    add_all,
    concat,
    constant,
    cut,
    is_layer_input,
    node,
    segments,
    total,
    walk,
    widen,
)
from rnnkit.compiler.primitives import PRIMITIVES

Piece = tuple[int, Node]  # a contribution to some columns of a gradient, and the first of those columns


class Gradients(NamedTuple):
    """The backward graph of one RNN time step: the gradients that it computes, and the activations that it needs."""

    states: tuple[Node, ...]
    parameters: dict[int, Node]  # by operand; to be summed over all positions
    products: dict[Node, Node]  # the gradient of each product's result, from which its weight's follows
    input: Node | None  # of the layer's input, except through the products that take it directly
    saved: tuple[Node, ...]


def _assembled(pieces: Sequence[Piece], width: int) -> Node:
    edges = sorted({0, width} | {edge for at, piece in pieces for edge in (at, at + piece.width)})
    columns = []
    for start, stop in pairwise(edges):
        terms = [cut(piece, start - at, stop - at) for at, piece in pieces if at <= start < at + piece.width]
        columns.append(add_all(terms) if terms else widen(constant(0), stop - start))
    return concat(columns)


def _passed_on(result: Node, gradient: Node) -> list[tuple[Node, Piece]]:
    """Backpropagate through one graph node. Returns each argument with (first column, gradient contribution)."""
    first = result.args[0]
    match result.op:
        case "slice":
            return [(first, (result.start, gradient))]
        case "concat":
            return [(piece, (0, cut(gradient, at, at + piece.width))) for at, piece in segments(result)]
        case "sum":
            return [(first, (0, widen(gradient, first.width)))]
        case "broadcast":
            return [(first, (0, total(gradient)))]
        case "product":
            back = node("product", (gradient,), first.width, result.attr._replace(backward=True))
            return [] if is_layer_input(first) else [(first, (0, back))]
    derivative = PRIMITIVES[result.op].derivative
    terms = zip(result.args, derivative(gradient, result, *result.args) if derivative else (), strict=False)
    return [(arg, (0, term if arg.width == result.width else total(term))) for arg, term in terms if term]


def _worth_saving(roots: Sequence[Node], required: Sequence[Node]) -> tuple[Node, ...]:
    """Choose few activations to save for the backward pass, from which it can cheaply recompute the others."""
    backward: set[Node] = set()
    order = walk(roots)
    for each in order:
        if each.op in ("gradient", "carry") or backward.intersection(each.args):
            backward.add(each)
    used = {arg for each in backward for arg in each.args} | set(roots)
    saved = dict.fromkeys(required)
    at_hand = {piece for each in required for _, piece in segments(each)}

    def recomputed(each: Node) -> bool:
        cheap = each.op in ("broadcast", "concat") or (each.op in PRIMITIVES and PRIMITIVES[each.op].cheap)
        return cheap and each not in at_hand

    for each in order:
        if each in used and each not in backward:
            sources = [source for source in walk([each], lambda n: not recomputed(n)) if not recomputed(source)]
            free = ("input", "parameter", "constant")
            missing = [s for s in sources if s not in at_hand and s.base not in at_hand and s.base.op not in free]
            # Saving the sources costs no more than saving the value, and they may serve again.
            for choice in missing if sum(source.width > 1 for source in missing) <= 1 else [each]:
                saved[choice] = None
                at_hand.update(piece for _, piece in segments(choice))
    return tuple(saved)


def differentiate(graph: Graph) -> Gradients:
    """Build the backward graph of one RNN time step by reverse-mode automatic differentiation."""
    pieces: defaultdict[Node, list[Piece]] = defaultdict(list)
    for kind, results in (("gradient", graph.outputs), ("carry", graph.states)):
        for number, result in enumerate(results):
            pieces[result].append((0, node(kind, (), result.width, number)))
    gradients = {}
    for each in reversed(walk([*graph.outputs, *graph.states])):
        if pieces[each]:
            gradients[each] = _assembled(pieces[each], each.width)
            for arg, piece in _passed_on(each, gradients[each]) if each.args else ():
                pieces[arg].append(piece)

    old_states = [node("state", (), new.width, number) for number, new in enumerate(graph.states)]
    states = tuple(gradients.get(old) or _assembled([], old.width) for old in old_states)
    parameters = {each.attr: gradient for each, gradient in gradients.items() if each.op == "parameter"}
    products = {each: gradient for each, gradient in gradients.items() if each.op == "product"}
    direct = gradients.get(node("input", (), graph.inputs[0], 0))
    roots = [*states, *parameters.values(), *products.values(), *([direct] if direct else [])]
    factors = [product.args[0] for product in products if not is_layer_input(product.args[0])]
    return Gradients(states, parameters, products, direct, _worth_saving(roots, factors))
