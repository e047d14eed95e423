"""Orders the work of a time step into passes of matrix products and fused loops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import count

from rnnkit.compiler import checkpoints
from rnnkit.compiler.differentiate import without_gradient_rules
from rnnkit.compiler.geometry import Shape, contiguous
from rnnkit.compiler.graph import Graph, Node, leaf, walk
from rnnkit.compiler.phases import REPLAY, Phase
from rnnkit.compiler.placement import Job, Placement
from rnnkit.compiler.primitives import PRIMITIVES
from rnnkit.compiler.stages import ACCUMULATED_AREAS, LOCAL_AREAS, Access, Loop, Pass, Place, Schedule, Stage, Write
from rnnkit.compiler.tiling import split_into_tiles
from rnnkit.kernels.memory import Arena


def _fused(jobs: Sequence[Job], shape: Shape) -> Iterator[tuple[int, Loop]]:
    """Gather writes of one shape into as few loops as their levels allow. Yields each loop with its level."""
    while jobs:
        deadline = min(job.latest for job in jobs)
        ready = [job for job in jobs if job.earliest <= deadline]
        jobs = [job for job in jobs if job.earliest > deadline]
        yield (
            max(job.earliest for job in ready),
            Loop(shape, [job.work for job in ready if isinstance(job.work, Write)]),
        )


class _Reader:
    """Goes through the loops in order, and decides what each one reads from memory and what it computes."""

    def __init__(self, placement: Placement, limit: int) -> None:
        self._placement, self._limit = placement, limit
        self._written: dict[Node, list[tuple[Place, Phase]]] = defaultdict(list)
        self._computed: dict[Node, tuple[Loop, Phase]] = {}

    def _earlier(self, value: Node, phase: Phase) -> Place | None:
        """Return where an earlier loop has left a value, and have it do so if that beats computing it again."""
        for place, own in self._written[value]:
            if own == phase or place.area not in LOCAL_AREAS:
                return place
        loop, own = self._computed.get(value, (None, phase))
        costly = not PRIMITIVES[value.op].cheap or (own == phase and value.size <= self._limit)
        if loop and costly and (own == phase or not own.in_time):
            place = self._placement.scratch(value, lasting=not own.in_time)
            loop.writes.append(Write(value, Access(place, contiguous(value.shape))))
            self._written[value].append((place, own))
            return place
        return None

    def visit(self, loop: Loop, phase: Phase) -> None:
        def below(value: Node) -> Sequence[Node]:
            if access := self._placement.access(value, phase):
                loop.reads[value] = access
            elif value.sources and (place := self._earlier(value, phase)):
                loop.reads[value] = Access(place, contiguous(value.shape))
            return value.args if value.sources and value not in loop.reads else ()

        for value in walk((each.value for each in loop.writes), below):
            if value not in loop.reads:
                self._computed[value] = loop, phase
        for value, (place, geometry, _), reduction in loop.writes:
            whole = geometry == contiguous(value.shape) and self._placement.holds(place, value)
            if whole and not reduction and place.area not in ACCUMULATED_AREAS:
                self._written[value].append((place, phase))


def _stages(placement: Placement, limit: int) -> dict[Phase, list[Stage]]:
    writes: defaultdict[tuple[Phase, Shape], list[Job]] = defaultdict(list)
    timed: list[tuple[Phase, int, Stage]] = []
    for job in placement.jobs():
        if isinstance(job.work, Write):
            writes[job.phase, job.work.value.shape].append(job)
        else:
            timed.append((job.phase, job.earliest, job.work))
    timed += [(phase, *each) for (phase, shape), jobs in writes.items() for each in _fused(jobs, shape)]
    stages: defaultdict[Phase, list[Stage]] = defaultdict(list)
    reader = _Reader(placement, limit)
    for phase, _, stage in sorted(timed, key=lambda each: each[:2]):
        stages[phase].append(stage)
        if isinstance(stage, Loop):
            reader.visit(stage, phase)
    return stages


def _replay(
    graph: Graph, values: Mapping[int, Node], known: Mapping[Node, Place], arenas: Mapping[str, Arena], limit: int
) -> list[Stage]:
    """Schedule the part of the forward step that gives the large `values` of the history, from small `known` ones."""
    given = {each: place for each, place in known.items() if not (each.args and place.area == "history")}
    writes = [
        (value, Place("history", number)) if value.args else (graph.states[number], Place("following", number))
        for number, value in values.items()
    ]
    return _stages(Placement(given, writes, arenas, limit), limit)[REPLAY]


def schedule(
    graph: Graph,
    writes: Iterable[tuple[Node, Place]],
    history: Sequence[Node] = (),
    carries: Sequence[Node] | None = None,
    given: Mapping[Node, Place] = {},
) -> Schedule:
    """Schedule a forward time step that also does `writes`, and saves checkpoints of the states among `history`.

    With `carries`, the gradients of the old states, it schedules the backward step. That finds the values `given` in
    memory, and replays the forward pass to get the large values `history`.
    """
    limit, forward = checkpoints.largest_small_size(graph), carries is None
    old = [leaf("state" if forward else "carry", number, each.size) for number, each in enumerate(graph.states)]
    # In the history, a state has its own number, and other values follow the states.
    spare = count(len(old))
    numbers = {each: next(spare) if each.args else each.attr for each in history}
    sizes = [each.size for each in (*old, *(each for each in history if each.args))]
    known = {**given, **{each: Place("history", number) for each, number in numbers.items() if not forward}}
    for op, leaves in ("input", graph.inputs), ("context", graph.contexts), ("parameter", graph.operands):
        known |= {leaf(op, number, size): Place(op, number) for number, size in enumerate(leaves)}
    known |= {each: Place("state", each.attr) for each in old}
    states = dict(zip(old, graph.states if carries is None else carries, strict=True))
    writes = [*((new, Place("next", each.attr)) for each, new in states.items()), *writes]

    arenas = {"chunk": Arena(), "work": Arena(), "checkpoints": Arena()}
    kept = [] if forward else checkpoints.replay_needs(graph, history, limit)[1]
    placement = Placement(known, writes, arenas, limit, states, kept)
    known = known | {each: place for each, place in placement.homes.items() if not placement.phases[each].in_time}
    passes = []
    for phase, stages in _stages(placement, limit).items():
        work = Pass(phase, stages, [each.attr for each in old if placement.phases[each] == phase])
        if read := [each for each in history if not forward and placement.phases[each] == phase]:
            values = {numbers[each]: each for each in (*read, *checkpoints.replay_needs(graph, read, limit)[0])}
            work.replayed, work.replay = list(values), _replay(graph, values, known, arenas, limit)
        split_into_tiles(work, sizes)
        passes.append(work)
    offsets = {each.attr: arenas["checkpoints"].take(each.size) for each in history if not each.args}
    strides = {area: each.stride() for area, each in arenas.items()}
    return Schedule(passes, sizes, len(old), strides, max(sizes, default=0) > limit, offsets, forward)


def outputs(graph: Graph) -> list[tuple[Node, Place]]:
    return [(output, Place("output", number)) for number, output in enumerate(graph.outputs)]


@cache
def inference(graph: Graph) -> Schedule:
    """Schedule a forward time step for inference, which saves nothing for a backward pass."""
    graph = without_gradient_rules(graph)
    return schedule(graph, outputs(graph))
