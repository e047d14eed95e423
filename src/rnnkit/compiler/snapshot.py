"""Runs a stack of recurrent layers for inference: weights are packed once, and all layers run in one native call."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler import passes, schedule
from rnnkit.compiler.assemble import Arrays, Assembly, ThreadPlan, bind_operands, plan_threads, weight_words
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.lowering import lower
from rnnkit.compiler.signature import Spec
from rnnkit.compiler.stages import Schedule, places_of
from rnnkit.compiler.trace import FLOAT32
from rnnkit.kernels.launch import Program, threads
from rnnkit.kernels.memory import empty
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import host, use


class Layer(NamedTuple):
    graph: Graph  # lowered
    operands: Sequence[Sequence[Tensor]]  # for each direction
    states: Sequence[Spec]


def snapshot_layer(graph: Graph, operands: Sequence[Sequence[Tensor]], states: Sequence[Spec]) -> Layer:
    """Lower a traced layer. Its states keep the caller's layout, since a snapshot is often called for one step."""
    lowered = lower(graph, choose_layouts=False)
    return Layer(lowered.graph, [lowered.tensors((), each, FLOAT32) for each in operands], states)


def _reads_before_it_writes(plan: Schedule) -> bool:
    """Tell whether all passes that read a step's input come before the first that writes its output."""
    written = False
    for work in plan.passes:
        areas = {place.area for stage in work.stages for place in places_of(stage)}
        written |= "output" in areas
        if written and "input" in areas:
            return False
    return True


class Snapshot:
    def __init__(self, layers: Sequence[Layer], precision: Precision, stacked: bool) -> None:
        """Pack the RNN layers' weights. If `stacked`, a state tensor spans all layers and directions."""
        self._stacked = stacked
        self.graphs = [layer.graph for layer in layers]
        self.directions = len(layers[0].operands)
        self._homes, self._widths = self._share_buffers()
        self._precision, self._target = precision, host()
        self._held: list[Tensor] = []
        self._arrays = [[self._pack(graph, operands) for operands in both] for graph, both, _ in layers]
        self._shapes = [[each.shape for each in layer.states] for layer in layers]
        self._programs: dict[tuple[tuple[ThreadPlan, ...], int], tuple[Program, int]] = {}

    def _pack(self, graph: Graph, operands: Sequence[Tensor]) -> Arrays:
        plan = schedule.inference(graph)
        # All but matrices are read where they lie, so they are copied: memory moves when it is resized or shared.
        matrices = {weight.operand for weight, _, _ in plan.weights.values()}
        operands = [
            each.detach().contiguous() if at in matrices else each.detach().clone(memory_format=torch.contiguous_format)
            for at, each in enumerate(operands)
        ]
        packed = empty(weight_words(plan, self._precision)[1])
        addresses = [operand.data_ptr() for operand in operands]
        arrays, tasks = bind_operands(plan, addresses, self._precision, packed.data_ptr(), 1)
        Program(tasks)()
        self._held += [packed, *(each for at, each in enumerate(operands) if at not in matrices)]
        return arrays

    def _share_buffers(self) -> tuple[list[int], list[int]]:
        """Assign reusable output buffers to the RNN layers. Returns each layer's buffer index, and the buffers' widths.

        The last layer writes buffer 0. A one-directional layer that reads a row before it writes it can work in place.
        Any other takes turns with the layer before it.
        """
        widths, homes = [self.directions * self.graphs[-1].outputs[0].size], [0]
        for graph in self.graphs[:0:-1]:
            in_place = self.directions == 1 and _reads_before_it_writes(schedule.inference(graph))
            free = [at for at, width in enumerate(widths) if width == graph.inputs[0] and (in_place or at != homes[0])]
            homes.insert(0, free[0] if free else len(widths))
            widths += [] if free else [graph.inputs[0]]
        return homes, widths

    def output_shapes(self, positions: Sequence[int]) -> list[tuple[int, ...]]:
        """Return the shapes of the RNN's output and of the buffers between its layers, given their leading axes."""
        return [(*positions, width) for width in self._widths]

    def state_shapes(self, batch: int) -> list[tuple[int, ...]]:
        if self._stacked:
            return [(len(self.graphs) * self.directions, batch, state.size) for state in self.graphs[0].states]
        return [(batch, *shape) for shapes in self._shapes for shape in shapes * self.directions]

    def program(self, layout: Layout) -> tuple[Program, int]:
        """Return the cached program that runs all the RNN's layers on a batch of this size, and its scratch size.

        It takes the input, the initial states, the output, the final states, the buffers between layers, and
        each direction's masks.
        """
        sizes = layout.size, self.directions, self._precision, threads()
        thread_plans = tuple(plan_threads(schedule.inference(graph), *sizes) for graph in self.graphs)
        key = thread_plans, layout.batch if self._stacked else 0
        if key not in self._programs:
            with use(self._target):
                self._programs.setdefault(key, self._assemble(*key))  # another thread's may be in use by now
        return self._programs[key]

    def _state_slots(self, assembly: Assembly, batch: int) -> list[list[int]]:
        """Reserve program arguments for the RNN's states, and return their placeholders by layer and direction."""
        graphs = [graph for graph in self.graphs for _ in range(self.directions)]
        if not self._stacked:
            return [assembly.slots(len(graph.states)) for graph in graphs]
        states = list(zip(assembly.slots(len(graphs[0].states)), graphs[0].states, strict=True))
        return [[first + 4 * at * batch * state.size for first, state in states] for at in range(len(graphs))]

    def _assemble(self, thread_plans: Sequence[ThreadPlan], batch: int) -> tuple[Program, int]:
        assembly, directions = Assembly(), range(self.directions)
        x, initial = assembly.slots(1), iter(self._state_slots(assembly, batch))
        last, final = assembly.slots(1), iter(self._state_slots(assembly, batch))
        buffers = last + assembly.slots(len(self._widths) - 1)
        outputs = [buffers[home] for home in self._homes]
        masks = [assembly.slots(len(self.graphs[0].inputs) - 1) for _ in directions]
        for depth, (graph, thread_plan) in enumerate(zip(self.graphs, thread_plans, strict=True)):
            source, output = outputs[depth - 1 : depth] or x, outputs[depth : depth + 1]
            bound = [
                self._arrays[depth][direction]
                | passes.bind_rows("input", source + masks[direction], graph.inputs)
                | passes.bind_outputs(graph, "output", output, direction, self.directions)
                | passes.bind_states(graph, "initial", next(initial))
                | passes.bind_states(graph, "final", next(final))
                for direction in directions
            ]
            descending = (False, True)[: self.directions]
            assembly.scan(schedule.inference(graph), bound, descending, self._precision, thread_plan, inner=depth > 0)
        return assembly.finish()
