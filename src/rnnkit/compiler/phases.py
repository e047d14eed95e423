"""Splits a time step into phases, so that only what is truly recurrent runs inside a loop over time.

The graph, with an edge from each new state back to the old one, falls into strongly connected components. A matrix
product that lies on no cycle is done for many time steps at once, before, between or after the time loops. Large values
stay in the cache of the time loop that makes them, so whatever touches them joins one component, which runs alone.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rnnkit.compiler.graph import Node

_AT_ONCE, _IN_TIME, _LARGE = range(3)  # the phases cycle through these kinds


class Phase(NamedTuple):
    """Identifies a part of a time step. Phases run in the order in which they sort."""

    number: int = 0
    component: int = 0

    @property
    def in_time(self) -> bool:
        """Whether it runs step by step, and not for a chunk of steps at once."""
        return self.number % 3 != _AT_ONCE

    @property
    def is_large(self) -> bool:
        return self.number % 3 == _LARGE


REPLAY = Phase(_LARGE)


def assign_phases(reads: Mapping[Node, Sequence[Node]], limit: int) -> dict[Node, Phase]:
    """Give each node a phase. `reads` has the nodes that each one reads, where an old state reads its new value."""
    nodes = list(reads)
    bit = {each: 1 << at for at, each in enumerate(nodes)}
    large = {each for each in nodes if each.size > limit}
    edges = {each: list(args) for each, args in reads.items()}
    for each in nodes:
        for arg in large.intersection(reads[each]):
            edges[arg].append(each)

    ancestors, changed = dict(bit), True  # as bit sets
    while changed:
        changed = False
        for each in nodes:
            before = ancestors[each]
            for arg in edges[each]:
                ancestors[each] |= ancestors[arg]
            changed |= ancestors[each] != before
    components: dict[int, list[Node]] = {}
    for each in nodes:
        components.setdefault(ancestors[each], []).append(each)

    phases: dict[Node, Phase] = {}
    for index, key in enumerate(sorted(components, key=int.bit_count)):
        members = components[key]
        earlier = [phases[arg] for each in members for arg in reads[each] if ancestors[arg] != key]
        number = max((each.number + each.is_large for each in earlier), default=0)
        if large.intersection(members):
            phase = Phase(number + (_LARGE - number) % 3, index)
        elif any(not each.args for each in members):
            phase = Phase(number + (_IN_TIME - number) % 3)
        else:
            phase = Phase(number + (_AT_ONCE - number) % 3 * (members[0].op == "product"))
        phases |= dict.fromkeys(members, phase)
    return phases
