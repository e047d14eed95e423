"""Chooses what the backward pass gets from the forward pass, and what it computes again.

Small activations are saved at every step, on the tape. *Large* values, such as a matrix state, never are: the backward
pass recomputes them from small ones and from the old large states. Those it replays from a checkpoint, which is saved
every `SEGMENT` steps.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from rnnkit.compiler.geometry import is_free
from rnnkit.compiler.graph import Graph, Node, distinct, segments, walk
from rnnkit.compiler.primitives import PRIMITIVES

SEGMENT = 32

_ALWAYS_THERE = "input", "context", "parameter", "constant"


def largest_small_size(graph: Graph) -> int:
    """Return the size above which a value is large: twice that of anything that is stored for each position anyway."""
    products = [each for each in walk(graph.results) if each.op == "product"]
    stored = [*graph.outputs, *products, *(each.args[0] for each in products)]
    return 2 * max((size for size in (*graph.inputs, *(each.size for each in stored)) if not is_free(size)), default=1)


def _source(value: Node) -> Node:
    """Return what must be in memory for a value to be read: for a view, its base or the part of it that it covers."""
    while value.op == "view":
        if (part := distinct(value)).size < value.base.size:
            return part
        value = value.base
    return value


def _reached(roots: Iterable[Node], inside: set[Node]) -> list[Node]:
    return walk(map(_source, roots), lambda each: [*map(_source, each.args)] if each in inside else ())


def _inside(roots: Iterable[Node], inside: set[Node]) -> list[Node]:
    return [each for each in _reached(roots, inside) if each in inside]


def _frontier(roots: Iterable[Node], inside: set[Node]) -> list[Node]:
    """List the values that `roots` are computed from, looking through the nodes `inside`."""
    return [each for each in _reached(roots, inside) if each not in inside]


def _all_sources(roots: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(map(_source, walk(roots))))


def _large(roots: Iterable[Node], limit: int) -> set[Node]:
    """Return the large values that are computed on the way to `roots`."""
    return {each for each in _all_sources(roots) if each.size > limit and each.args}


def replay_needs(graph: Graph, values: Sequence[Node], limit: int) -> tuple[list[Node], list[Node]]:
    """Return the large old states that must be replayed to compute `values`, and the small values that this reads."""
    large = _large([*values, *graph.states], limit)
    states: list[Node] = []
    while True:
        found = _frontier([*values, *(graph.states[each.attr] for each in states)], large)
        needed = [each for each in found if each.op == "state" and each.size > limit]
        if len(needed) == len(states):
            return states, [each for each in found if each.size <= limit]
        states = needed


def history(graph: Graph, used: Sequence[Node], limit: int) -> list[Node]:
    """Choose the large values that the backward pass takes from a replay: states, and what is costly on their way."""
    states = replay_needs(graph, used, limit)[0]
    large = _large([*used, *graph.states], limit)
    on_the_way = _inside((graph.states[each.attr] for each in states), large)
    costly = [each for each in _inside(used, large) if each.is_elementwise and not PRIMITIVES[each.op].cheap]
    return [*states, *(each for each in costly if each in on_the_way)]


def forward_values(roots: Sequence[Node]) -> list[Node]:
    """List the values of the forward pass that the backward graph `roots` reads."""
    backward = {each for each in _all_sources(roots) if each.sources & {"gradient", "carry"}}
    return _frontier(roots, backward)


def worth_saving(used: Sequence[Node], required: Sequence[Node], limit: int) -> list[Node]:
    """Choose few small values to save, `required` among them, from which the values `used` are cheap to recompute."""
    order = _all_sources(used)
    # Beside the work on a large state, any formula on small values is cheap to recompute.
    sparing = any(each.op == "state" and each.size > limit for each in order)
    wanted = set(_frontier(used, _large(used, limit)))
    saved = dict.fromkeys(required)
    at_hand = {*required, *(piece for each in required for _, piece in segments(each))}

    def is_cheap(each: Node) -> bool:
        base = each.base
        is_formula = base.is_elementwise and (sparing or PRIMITIVES[base.op].cheap)
        small_formula = base.size <= limit and (base.op == "join" or is_formula)
        return small_formula and each not in at_hand and base not in at_hand

    def is_missing(each: Node) -> bool:
        there = each in at_hand or each.base in at_hand or each.base.op in _ALWAYS_THERE
        return not there and each.size <= limit

    for each in order:
        if each in wanted:
            missing = list(filter(is_missing, _frontier([each], set(filter(is_cheap, order)))))
            # Saving the sources costs about as much as saving the value, and they may serve again.
            for choice in missing if sum(source.size for source in missing) < 2 * each.size else [each]:
                saved[choice] = None
                at_hand.update([choice, *(piece for _, piece in segments(choice))])
    covered = Counter[Node]()
    for each in saved:
        covered[each.base] += each.size
    # A product whose parts are all needed is written straight to the tape, and not copied there.
    whole = [base for base, size in covered.items() if size >= base.size and base.op == "product"]
    return [*whole, *(each for each in saved if each in required or each.base not in whole)]
