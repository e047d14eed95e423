"""Builds the programs of kernel calls for an RNN layer's forward and backward passes, which repack weights each run.

A program depends on the graph and on how the work is split, but not on the batch, so it is built once. Each function
lists, in order, the addresses that its program is run with after the five of `assemble`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from rnnkit.compiler.assemble import TOTAL, Arrays, Assembly, ThreadPlan, Weights
from rnnkit.compiler.geometry import concrete
from rnnkit.compiler.graph import Graph, segments
from rnnkit.compiler.schedule import inference
from rnnkit.compiler.stages import Place
from rnnkit.compiler.training import Term, Training
from rnnkit.kernels import packing, products, tiles
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import Call, invoke_with, kernel
from rnnkit.kernels.launch import Program
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import Target, use
from rnnkit.kernels.values import Floats, Int, Ints

_ROWS = 48  # gradient rows that are multiplied while the next ones are prefetched


class Setting(NamedTuple):
    """The configuration that an RNN layer's forward and backward programs are built for, and their cache key."""

    graph: Graph
    reverse: tuple[bool, ...]  # for each direction
    weights: Weights
    thread_plan: ThreadPlan
    length: int  # of the free axis
    target: Target


def bind_rows(area: str, addresses: Sequence[int], sizes: Iterable[int], length: int = 0) -> Arrays:
    """Return the address and row stride of each of an area's arrays, whose rows are contiguous and have `sizes`."""
    pairs = enumerate(zip(addresses, sizes, strict=True))
    return {(area, number): (address, concrete(size, length)) for number, (address, size) in pairs}


def bind_outputs(
    graph: Graph, area: str, addresses: list[int], direction: int, directions: int, length: int = 0
) -> Arrays:
    """Return the address and row stride of one RNN direction's columns in each output, which holds all directions."""
    rows = bind_rows(area, addresses, (output.size for output in graph.outputs), length)
    return {key: (address + 4 * direction * size, directions * size) for key, (address, size) in rows.items()}


def bind_states(graph: Graph, area: str, addresses: list[int], length: int = 0) -> Arrays:
    return bind_rows(area, addresses, (state.size for state in graph.states), length)


def _bind(
    assembly: Assembly, setting: Setting, area: str, training: Training | None
) -> tuple[list[Arrays], list[list[int]]]:
    """Reserve the run-time arguments common to the forward and backward programs, and return their places.

    They are the outputs and the first input; then each direction's other inputs, contexts and parameters; then each
    direction's tape, its checkpoints, and its initial and final states.
    """
    graph, directions = setting.graph, len(setting.reverse)
    outputs, x = assembly.slots(len(graph.outputs)), assembly.slots(1)
    bound, operands = [], []
    for direction in range(directions):
        arrays = bind_rows("input", x + assembly.slots(len(graph.inputs) - 1), graph.inputs, setting.length)
        arrays |= bind_rows("context", assembly.slots(len(graph.contexts)), graph.contexts, setting.length)
        bound.append(arrays | bind_outputs(graph, area, outputs, direction, directions, setting.length))
        operands.append(assembly.slots(len(graph.operands)))
    strides = (
        (training.tape_stride, concrete(training.forward.strides["checkpoints"], setting.length))
        if training
        else (0, 0)
    )
    for arrays in bound:
        arrays["tape", 0], arrays["checkpoints", 0] = zip(assembly.slots(2), strides, strict=True)
        for end in ("initial", "final"):
            arrays |= bind_states(graph, end, assembly.slots(len(graph.states)), setting.length)
    return bound, operands


@lru_cache(maxsize=512)
def forward(setting: Setting, training: Training | None) -> tuple[Program, int]:
    """Build the forward program, and return it with its scratch size. For `training`, it saves activations."""
    graph, reverse, weights, thread_plan, length, _ = setting
    schedule = training.forward if training else inference(graph)
    assembly = Assembly()
    bound, operands = _bind(assembly, setting, "output", training)
    packed = assembly.with_operands(schedule, operands, weights, thread_plan)
    for arrays, more in zip(bound, packed, strict=True):
        arrays |= more
    assembly.scan(schedule, bound, reverse, weights, thread_plan, length)
    return assembly.finish()


@kernel
def _add_rows(b: Builder, result: Floats, rows: Floats, stride: Int, count: Int, width: Int) -> None:
    """Write the sum of `count` rows of a matrix to the vector `result`. With no rows, this fills it with zeros."""
    for at, lanes in b.vectors(width):
        total = b.variable(b.splat(0.0))
        for row in b.range(count):
            total.add(b.load(rows + row * stride + at, lanes))
        b.store(result + at, total.get(), lanes)


@kernel
def _multiply_share(
    b: Builder, part: Int, parts: Int, multiply: Int, deltas: Floats, stride: Int, rows: Int, depth: Int,
    weights: Floats, weight_stride: Int, columns: Int, results: Floats, result_stride: Int, visited: Ints,
    accumulate: Int, workspace: Floats,
) -> None:  # fmt: skip
    """Compute an RNN's input gradient: multiply this thread's rows of `deltas` by `weights`, into rows `visited`."""
    first, stop = b.share(rows, part, parts)
    for row in b.range(first, stop, _ROWS):
        height = b.min(stop - row, _ROWS)
        lines = b.min(stop - row - height, _ROWS) * stride // tiles.LINE
        coming = deltas + (row + height) * stride, tiles.LINE, b.select(depth * 2 > stride, lines, 0)
        left, right = (deltas + row * stride, stride, 0, height, depth), (weights, weight_stride, columns)
        result = results, result_stride, visited + row, accumulate
        invoke_with(multiply, [0, 1, *left, *right, *result, 0, workspace, tiles.make_prefetch_list(b, [coming])])


class _Backward:
    """Assembles the backward pass: the loop over time, then matmuls for the gradients of weights and inputs."""

    def __init__(self, setting: Setting, training: Training, wanted: tuple[bool, ...]) -> None:
        graph, reverse, self.weights, self.plan, length, _ = setting
        self.precision: Precision = "float32" if self.weights == "unpacked" else self.weights
        self.training = training
        self.assembly = assembly = Assembly()
        bound, operands = _bind(assembly, setting, "gradient", training)
        (self.visited,) = assembly.slots(1)
        self.tasks: list[list[Call]] = [[] for _ in range(self.plan.threads * len(reverse))]
        self.packers: list[list[Call]] = [[] for _ in self.tasks]
        self.started: set[tuple[int, int]] = set()  # the inputs' gradients that an earlier product has written

        sums_size, flags = training.sums_stride * self.plan.groups, iter(wanted)
        clearing = []
        for direction, arrays in enumerate(bound):
            arrays["deltas", 0] = assembly.slots(1)[0], training.deltas_stride
            arrays["sums", 0] = assembly.workspace(sums_size), training.sums_stride
            clearing.append(_add_rows().call(arrays["sums", 0][0], 0, 0, 0, sums_size))
            inputs, contexts, results = (assembly.slots(len(sizes)) for sizes in graph[:3])
            arrays |= bind_rows("input gradient", inputs, graph.inputs, length)
            arrays |= bind_rows("context gradient", contexts, graph.contexts, length)
            of_inputs, _, of_operands = ([next(flags) for _ in sizes] for sizes in graph[:3])
            self._operand_gradients(direction, arrays, {n: each for n, each in enumerate(results) if of_operands[n]})
            for term in training.terms:
                if term.factor.area == "input" and of_inputs[term.factor.number]:
                    self._input_gradient(arrays, operands[direction], term, inputs[term.factor.number], direction)

        assembly.phase([clearing], parallel=False)
        packed = assembly.with_operands(training.backward, operands, self.weights, self.plan, self.packers)
        bound = [arrays | more for arrays, more in zip(bound, packed, strict=True)]
        descending = [not each for each in reverse]
        assembly.scan(training.backward, bound, descending, self.weights, self.plan, length, self.visited)
        assembly.phase(self.tasks, self.plan.parallel)

    def _operand_gradients(self, direction: int, arrays: Arrays, results: dict[int, int]) -> None:
        training, parts = self.training, self.plan.threads
        tasks = self.tasks[direction * parts :][:parts]
        for number, gradient in training.parameters.items():
            for at, piece in segments(gradient) if number in results else ():
                sums, stride = arrays["sums", 0]
                rows = sums + 4 * training.sums[piece].offset, stride, self.plan.groups
                tasks[0].append(_add_rows().call(results[number] + 4 * at, *rows, piece.size))
        terms = [each for each in training.terms if each.weight.operand in results]
        size = products.gradient_workspace_size(max((each.depth for each in terms), default=0), self.precision)
        workspaces = [self.assembly.workspace(size) for _ in tasks]
        # Each thread packs the factors for itself, so those of one size are dealt out whole where that is even.
        work = Counter[tuple[Place, int]]()
        for term in terms:
            work[term.factor, term.depth] += term.columns * term.depth
        apart = len(set(work.values())) == 1 and (parts % len(work) == 0 or len(work) % parts == 0)
        for (operand, start, stride, _), columns, depth, delta, factor in terms:
            (source, source_stride), (deltas, deltas_stride) = arrays[factor.area, factor.number], arrays["deltas", 0]
            inputs = source + 4 * factor.offset, source_stride, self.visited if factor.area == "input" else 0
            arguments = deltas + 4 * delta, deltas_stride, columns, *inputs, TOTAL, depth, results[operand] + 4 * start
            workers = range(list(work).index((factor, depth)) % parts, parts, len(work)) if apart else range(parts)
            accumulate = operand not in training.covered
            if accumulate:  # terms that add to the same numbers must be shared alike, or else done by one thread
                spans = {
                    (each.weight.start // stride, each.columns) for each in terms if each.weight.operand == operand
                }
                workers = range(parts if len(spans) == 1 else 1)
            for part, worker in enumerate(workers):
                call = products.weight_gradient(precision=self.precision).call
                tasks[worker].append(call(part, len(workers), *arguments, stride, accumulate, workspaces[worker]))

    def _input_gradient(self, arrays: Arrays, operands: list[int], term: Term, gradient: int, direction: int) -> None:
        ((operand, start, stride, _), columns, depth, delta, factor), parts = term, len(self.tasks)
        right = operands[operand] + 4 * start, stride
        if self.weights != "unpacked":
            packed = self.assembly.workspace(packing.packed_size(columns, depth, self.weights))
            call = packing.pack(precision=self.weights).call
            for part, task in enumerate(self.packers):
                task.append(call(part, parts, packed, *right, None, columns, depth))
            right = packed, 0
        multiply, size = self.assembly.multiplier(self.weights, columns, backward=True)
        left = arrays["deltas", 0][0] + 4 * delta, self.training.deltas_stride, TOTAL, columns
        result = gradient + 4 * factor.offset, arrays["input", factor.number][1], self.visited
        key = factor.number, direction if factor.number else 0  # the first input may be shared
        accumulate = key in self.started or factor.number not in self.training.set_by_products
        for part, task in enumerate(self.tasks):
            arguments = *left, *right, depth, *result, accumulate, self.assembly.workspace(size)
            task.append(_multiply_share().call(part, parts, multiply, *arguments))
        self.started.add(key)


@lru_cache(maxsize=512)
def backward(setting: Setting, training: Training, wanted: tuple[bool, ...]) -> tuple[Program, int]:
    """Build the program of kernel calls for the backward pass, and return it with its scratch size.

    `wanted` flags the gradients to compute: for each direction, those of its inputs, contexts and parameters. The
    program takes the arguments that `_bind` lists, with gradients for outputs and states; scratch for an int64 per
    token; then, for each direction, a buffer for its products' gradients, and the gradients that `wanted` flags. Both
    directions may be given the same gradient of the first input, if only products add to it.
    """
    with use(setting.target):  # autograd may be on another thread
        return _Backward(setting, training, wanted).assembly.finish()
