"""A stack of layers whose weights are fixed: packed once, and run as one program."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler import passes, schedule
from rnnkit.compiler.assemble import Arrays, Assembly, Split, bind_operands, choose_split, weight_words
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Layout
from rnnkit.kernels.kernel import Call
from rnnkit.kernels.launch import Program, threads
from rnnkit.kernels.memory import scratch
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import host, use


class Layer(NamedTuple):
    graph: Graph
    operands: Sequence[Sequence[Tensor]]  # for each direction; nobody may change them afterwards


class Runner:
    """Runs a stack's program, with working memory of its own for each thread that is in here at once."""

    def __init__(self, program: Program, size: int) -> None:
        self._program, self._size = program, size
        self._rooms: list[tuple[int, Tensor]] = []

    def __call__(self, layout: Layout, *addresses: int) -> None:
        try:
            room = self._rooms.pop()
        except IndexError:
            memory = torch.empty(self._size, dtype=torch.float32, device="cpu")
            room = memory.data_ptr(), memory
        self._program(layout.address, layout.batch, layout.total, room[0], *addresses)
        self._rooms.append(room)

    def call(self, layout: Layout, *addresses: int) -> tuple[Call, Tensor]:
        """The same run as a call that a kernel can make, and the working memory that must outlive it."""
        room = scratch(self._size)
        return self._program.call(layout.address, layout.batch, layout.total, room.data_ptr(), *addresses), room


class Snapshot:
    def __init__(self, layers: Sequence[Layer], precision: Precision) -> None:
        self.graphs = [layer.graph for layer in layers]
        self.directions = len(layers[0].operands)
        self._precision, self._target = precision, host()
        self._held: list[Tensor] = []
        self._arrays = [[self._pack(graph, operands) for operands in both] for graph, both in layers]
        self._runners: dict[tuple[Split, ...], Runner] = {}

    def _pack(self, graph: Graph, operands: Sequence[Tensor]) -> Arrays:
        plan = schedule.inference(graph)
        operands = [operand.detach().contiguous() for operand in operands]
        packed = scratch(weight_words(plan, self._precision)[1])
        addresses = [operand.data_ptr() for operand in operands]
        arrays, tasks = bind_operands(graph, plan, addresses, self._precision, packed.data_ptr(), 1)
        Program(tasks)()
        self._held += [packed, *operands]
        return arrays

    def runner(self, layout: Layout) -> Runner:
        """A function that runs the stack on a layout of this size, from any thread.

        It takes the layout and then addresses: the input; each direction's masks; each layer's output; the initial
        states, which may be null, by layer, direction and state; and the final states likewise.
        """
        splits = tuple(
            choose_split(schedule.inference(graph), layout.size, self.directions, self._precision, threads()) for graph in self.graphs
        )
        if splits not in self._runners:
            with use(self._target):
                self._runners[splits] = self._assemble(splits)
        return self._runners[splits]

    def _assemble(self, splits: Sequence[Split]) -> Runner:
        assembly, directions = Assembly(), range(self.directions)
        x = assembly.slots(1)
        masks = [assembly.slots(len(self.graphs[0].inputs) - 1) for _ in directions]
        outputs = assembly.slots(len(self.graphs))
        states = {
            end: [[assembly.slots(len(graph.states)) for _ in directions] for graph in self.graphs]
            for end in ("initial", "final")
        }
        for depth, (graph, split) in enumerate(zip(self.graphs, splits, strict=True)):
            source, output = outputs[depth - 1 : depth] or x, outputs[depth : depth + 1]
            bound = [
                self._arrays[depth][direction]
                | passes.bind_inputs(graph, source + masks[direction])
                | passes.bind_outputs(graph, "output", output, direction, self.directions)
                | passes.bind_states(graph, "initial", states["initial"][depth][direction])
                | passes.bind_states(graph, "final", states["final"][depth][direction])
                for direction in directions
            ]
            assembly.scan(schedule.inference(graph), bound, (False, True)[: self.directions], self._precision, split)
        return Runner(*assembly.finish())
