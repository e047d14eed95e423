"""Builds the programs of kernel calls for an RNN layer's forward and backward passes, which repack weights each run.

A program depends on the graph and on how the work is split, but not on the batch, so it is built once. Each function
lists, in order, the addresses that its program is run with after the five of `assemble`.
"""

from functools import lru_cache
from typing import NamedTuple

from rnnkit.compiler.assemble import TOTAL, Arrays, Assembly, ThreadPlan, Weights
from rnnkit.compiler.graph import Graph, Node, is_layer_input, segments
from rnnkit.compiler.schedule import inference
from rnnkit.compiler.training import Run, training_of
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
    target: Target


def bind_inputs(graph: Graph, addresses: list[int]) -> Arrays:
    return {
        ("mask" if number in graph.per_sequence else "input", number): (address, width)
        for number, (address, width) in enumerate(zip(addresses, graph.inputs, strict=True))
    }


def bind_outputs(graph: Graph, area: str, addresses: list[int], direction: int, directions: int) -> Arrays:
    """Return the address and row stride of one RNN direction's columns in each output, which holds all directions."""
    return {
        (area, number): (address + 4 * direction * output.width, directions * output.width)
        for number, (address, output) in enumerate(zip(addresses, graph.outputs, strict=True))
    }


def bind_states(graph: Graph, area: str, addresses: list[int]) -> Arrays:
    return {(area, number): (addresses[number], state.width) for number, state in enumerate(graph.states)}


def _bind(assembly: Assembly, setting: Setting, area: str) -> tuple[list[Arrays], list[list[int]]]:
    """Reserve the run-time arguments common to an RNN layer's forward and backward programs, and return their places.

    They are the outputs and the input; then each direction's masks and parameters; then each direction's saved
    activations and its initial and final states.
    """
    graph, directions = setting.graph, len(setting.reverse)
    outputs, x = assembly.slots(len(graph.outputs)), assembly.slots(1)
    bound, operands = [], []
    for direction in range(directions):
        arrays = bind_inputs(graph, x + assembly.slots(len(graph.inputs) - 1))
        bound.append(arrays | bind_outputs(graph, area, outputs, direction, directions))
        operands.append(assembly.slots(len(graph.operands)))
    for arrays in bound:
        arrays["tape", 0] = assembly.slots(1)[0], training_of(graph).tape_stride
        for end in ("initial", "final"):
            arrays |= bind_states(graph, end, assembly.slots(len(graph.states)))
    return bound, operands


@lru_cache(maxsize=512)
def forward(setting: Setting, taped: bool) -> tuple[Program, int]:
    """Build an RNN layer's forward program; return it and its scratch size. If `taped`, it saves activations."""
    graph, reverse, weights, thread_plan, _ = setting
    schedule = training_of(graph).forward if taped else inference(graph)
    assembly = Assembly()
    bound, operands = _bind(assembly, setting, "output")
    packed = assembly.with_operands(graph, schedule, operands, weights, thread_plan)
    for arrays, more in zip(bound, packed, strict=True):
        arrays |= more
    assembly.scan(schedule, bound, reverse, weights, thread_plan)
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
    """Assembles an RNN layer's backward pass: the loop over time, then matmuls for the weight and input gradients."""

    def __init__(self, setting: Setting, wanted: tuple[bool, ...]) -> None:
        self.graph, reverse, self.weights, self.plan, _ = setting
        self.precision: Precision = "float32" if self.weights == "unpacked" else self.weights
        self.training = training = training_of(self.graph)
        self.assembly = assembly = Assembly()
        bound, operands = _bind(assembly, setting, "gradient")
        self.visited, self.input_gradient = assembly.slots(2)
        self.tasks: list[list[Call]] = [[] for _ in range(self.plan.threads * len(reverse))]
        self.packers: list[list[Call]] = [[] for _ in self.tasks]
        self.input_written = False

        sums_size = training.sums_stride * self.plan.groups
        clearing = []
        for direction, arrays in enumerate(bound):
            arrays["deltas", 0] = assembly.slots(1)[0], training.deltas_stride
            arrays["sums", 0] = assembly.workspace(sums_size), training.sums_stride
            clearing.append(_add_rows().call(arrays["sums", 0][0], 0, 0, 0, sums_size))
            results = assembly.slots(len(self.graph.operands))
            mine = wanted[1 + direction * len(results) :]
            self._operand_gradients(direction, arrays, {n: each for n, each in enumerate(results) if mine[n]})
            for product in training.input_products if wanted[0] else ():
                for run in training.runs[product]:
                    self._input_gradient(arrays, operands[direction], product, run)

        assembly.phase([clearing], parallel=False)
        packed = assembly.with_operands(self.graph, training.backward, operands, self.weights, self.plan, self.packers)
        bound = [arrays | more for arrays, more in zip(bound, packed, strict=True)]
        assembly.scan(training.backward, bound, [not each for each in reverse], self.weights, self.plan, self.visited)
        assembly.phase(self.tasks, self.plan.parallel)

    def _operand_gradients(self, direction: int, arrays: Arrays, results: dict[int, int]) -> None:
        training, parts = self.training, self.plan.threads
        tasks = self.tasks[direction * parts :][:parts]
        for number, gradient in training.gradients.parameters.items():
            for at, piece in segments(gradient) if number in results else ():
                sums, stride = arrays["sums", 0]
                rows = sums + 4 * training.sums[piece].offset, stride, self.plan.groups
                tasks[0].append(_add_rows().call(results[number] + 4 * at, *rows, piece.width))
        chosen = [product for product in training.gradients.products if product.attr.operand in results]
        size = products.gradient_workspace_size(max((each.args[0].width for each in chosen), default=0), self.precision)
        workspaces = [self.assembly.workspace(size) for _ in tasks]
        # Products of one size are dealt out whole where that is even, since each thread packs the inputs for itself.
        # Products that add to the same numbers must be shared alike.
        sizes = {(each.width, each.args[0].width) for each in chosen}
        apart = len(sizes) == 1 and parts % len(chosen) == 0 and training.tiled.issuperset(results)
        for number, product in enumerate(chosen):
            workers = range(number, parts, len(chosen)) if apart else range(parts)
            factor, (operand, start, _) = product.args[0], product.attr
            if is_layer_input(factor):
                inputs = arrays["input", 0][0] + 4 * factor.start, self.graph.inputs[0], self.visited
            else:
                inputs = arrays["tape", 0][0] + 4 * training.tape[factor].offset, training.tape_stride, 0
            (deltas, stride), result_stride = arrays["deltas", 0], self.graph.operands[operand][1]
            call = products.weight_gradient(precision=self.precision).call
            for column, width, offset in training.runs[product]:
                result = results[operand] + 4 * (column * result_stride + start), result_stride
                arguments = deltas + 4 * offset, stride, width, *inputs, TOTAL, factor.width, *result
                accumulate = operand not in training.tiled
                for part, worker in enumerate(workers):
                    tasks[worker].append(call(part, len(workers), *arguments, accumulate, workspaces[worker]))

    def _input_gradient(self, arrays: Arrays, operands: list[int], product: Node, run: Run) -> None:
        factor, (operand, start, _), parts = product.args[0], product.attr, len(self.tasks)
        stride = self.graph.operands[operand][1]
        right = operands[operand] + 4 * (run.column * stride + start), stride
        if self.weights != "unpacked":
            packed = self.assembly.workspace(packing.packed_size(run.width, factor.width, self.weights))
            call = packing.pack(precision=self.weights).call
            for part, task in enumerate(self.packers):
                task.append(call(part, parts, packed, *right, None, run.width, factor.width))
            right = packed, 0
        multiply, size = self.assembly.multiplier(self.weights, run.width, backward=True)
        left = arrays["deltas", 0][0] + 4 * run.offset, self.training.deltas_stride, TOTAL, run.width
        result = self.input_gradient + 4 * factor.start, self.graph.inputs[0], self.visited
        accumulate = self.input_written or not self.training.input_covered
        for part, task in enumerate(self.tasks):
            arguments = *left, *right, factor.width, *result, accumulate, self.assembly.workspace(size)
            task.append(_multiply_share().call(part, parts, multiply, *arguments))
        self.input_written = True


@lru_cache(maxsize=512)
def backward(setting: Setting, wanted: tuple[bool, ...]) -> tuple[Program, int]:
    """Build the program of kernel calls for an RNN layer's backward pass, and return it with its scratch size.

    `wanted` flags the gradients to compute: the input's, then those of each direction's parameters. The program takes
    the arguments that `_bind` lists, with gradients for outputs and states; scratch for an int64 per token; the
    input's gradient; then, for each direction, a buffer for its matmuls' gradients and its parameters' gradients.
    """
    with use(setting.target):  # autograd may be on another thread
        return _Backward(setting, wanted).assembly.finish()
