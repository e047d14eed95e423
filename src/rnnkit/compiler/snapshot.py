"""Runs a stack of recurrent layers for inference: weights are packed once, and all layers run in one native call."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from rnnkit.compiler import passes, schedule
from rnnkit.compiler.assemble import Arrays, Assembly, ThreadPlan, bind_operands, plan_threads, weight_words
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.schedule import Loop
from rnnkit.kernels.launch import Program, threads
from rnnkit.kernels.memory import empty
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import host, use


class Layer(NamedTuple):
    graph: Graph
    operands: Sequence[Sequence[Tensor]]  # for each direction


class Snapshot:
    def __init__(self, layers: Sequence[Layer], precision: Precision, stacked: bool) -> None:
        """Pack the RNN layers' weights. If `stacked`, a state tensor spans all layers and directions."""
        self._stacked = stacked
        self.graphs = [layer.graph for layer in layers]
        self.directions = len(layers[0].operands)
        self._homes, self._widths = self._share_buffers()
        self._precision, self._target = precision, host()
        self._held: list[Tensor] = []
        self._arrays = [[self._pack(graph, operands) for operands in both] for graph, both in layers]
        self._programs: dict[tuple[tuple[ThreadPlan, ...], int], tuple[Program, int]] = {}

    def _pack(self, graph: Graph, operands: Sequence[Tensor]) -> Arrays:
        plan = schedule.inference(graph)
        # Vectors are read where they lie, so they are copied: a tensor's memory moves when it is resized or shared.
        operands = [each.detach().clone() if each.ndim == 1 else each.detach().contiguous() for each in operands]
        packed = empty(weight_words(plan, self._precision)[1])
        addresses = [operand.data_ptr() for operand in operands]
        arrays, tasks = bind_operands(graph, plan, addresses, self._precision, packed.data_ptr(), 1)
        Program(tasks)()
        self._held += [packed, *(each for each in operands if each.ndim == 1)]
        return arrays

    def _share_buffers(self) -> tuple[list[int], list[int]]:
        """Assign reusable output buffers to the RNN layers. Returns each layer's buffer index, and the buffers' widths.

        The last layer writes buffer 0. A one-directional layer whose input goes only into matmuls reads a row before it
        writes it, so it can work in place. Any other takes turns with the layer before it.
        """
        widths, homes = [self.directions * self.graphs[-1].states[0].width], [0]
        for graph in self.graphs[:0:-1]:
            stages = schedule.inference(graph).stages
            reads = [place for stage in stages if isinstance(stage, Loop) for place in stage.reads.values()]
            in_place = self.directions == 1 and ("input", 0) not in [place[:2] for place in reads]
            free = [at for at, width in enumerate(widths) if width == graph.inputs[0] and (in_place or at != homes[0])]
            homes.insert(0, free[0] if free else len(widths))
            widths += [] if free else [graph.inputs[0]]
        return homes, widths

    def output_shapes(self, positions: Sequence[int]) -> list[tuple[int, ...]]:
        """Return the shapes of the RNN's output and of the buffers between its layers, given their leading axes."""
        return [(*positions, width) for width in self._widths]

    def state_shapes(self, batch: int) -> list[tuple[int, ...]]:
        if self._stacked:
            return [(len(self.graphs) * self.directions, batch, state.width) for state in self.graphs[0].states]
        return [(batch, state.width) for graph in self.graphs for state in graph.states * self.directions]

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
        return [[first + 4 * at * batch * state.width for first, state in states] for at in range(len(graphs))]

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
                | passes.bind_inputs(graph, source + masks[direction])
                | passes.bind_outputs(graph, "output", output, direction, self.directions)
                | passes.bind_states(graph, "initial", next(initial))
                | passes.bind_states(graph, "final", next(final))
                for direction in directions
            ]
            descending = (False, True)[: self.directions]
            assembly.scan(schedule.inference(graph), bound, descending, self._precision, thread_plan, inner=depth > 0)
        return assembly.finish()
