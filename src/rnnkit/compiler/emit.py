"""Generates the kernel that runs a recurrent layer over all time steps, for both the forward and the backward pass.

A thread takes its sequences through all their steps, in blocks of up to 64, with no barrier. A block's sequences are
sorted by length, so those that are active at a step are always its first.
"""

from collections.abc import Iterator

from rnnkit.compiler.graph import Node, walk
from rnnkit.compiler.primitives import PRIMITIVES
from rnnkit.compiler.schedule import OWN_AREAS, Loop, Place, Product, Schedule, computed, weight_array
from rnnkit.kernels import summation, tiles, work_sharing
from rnnkit.kernels.builder import Builder, Count, Variable
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Floats, Int, Ints, Value

_BLOCK = 64  # sequences that a thread runs together
_CHUNK = 96  # tokens whose input matmuls are done in one call

Rows = tuple[Value, Value, Value | None]  # the first row, the stride, and an index that picks rows


def _rows_of(area: str) -> int:
    return _CHUNK if area == "hoisted" else _BLOCK


def scan_workspace_size(schedule: Schedule) -> int:
    return sum(schedule.strides[area] * _rows_of(area) for area in OWN_AREAS)


class _StepEmitter:
    """Emits the elementwise loops of one RNN time step, and tracks the addresses of the buffers that the step uses."""

    def __init__(self, b: Builder, schedule: Schedule, workspace: Value) -> None:
        self.b = b
        self.arrays = {
            array: (b.further_arguments[2 * at].pointing_to("float"), b.further_arguments[2 * at + 1])
            for at, array in enumerate(schedule.arrays)
        }
        self.strides = schedule.strides
        self.own: dict[str, Value] = {}
        for area in OWN_AREAS:
            self.own[area] = workspace
            workspace += schedule.strides[area] * _rows_of(area)
        # Set for each step: the caller's rows for its inputs, outputs and sequences, and its first row on the tape.
        self.inputs = self.outputs = self.sequences = self.taped = b.value(0)

    def rows(self, place: Place) -> Rows:
        if place.area in OWN_AREAS:
            return self.own[place.area] + place.offset, self.b.value(self.strides[place.area]), None
        first, stride = self.arrays[place.area, place.number]
        if place.area in ("tape", "deltas"):
            return first + self.taped * stride + place.offset, stride, None
        if place.area in ("parameter", "sums"):
            return first + place.offset, self.b.value(0), None
        index = {"mask": self.sequences, "input": self.inputs}.get(place.area, self.outputs)
        return first + place.offset, stride, index

    def prefetch_list(self, rows: Value, reverse: Value) -> Value | int:
        """List the rows of saved activations and gradients needed next, for this time step's matmuls to prefetch.

        The forward pass writes them after its products. The backward pass reads them before those of its next step.
        """
        areas = [area for area in ("tape", "deltas") if (area, 0) in self.arrays]
        ahead = self.b.select(reverse, -rows, rows) if "deltas" in areas else 0
        runs = [self.rows(Place(area))[:2] for area in areas]
        lines = [(first + ahead * stride, tiles.LINE, rows * stride // tiles.LINE) for first, stride in runs]
        return tiles.make_prefetch_list(self.b, lines) if lines else 0

    def _row(self, place: Place, row: Value) -> Value:
        first, stride, index = self.rows(place)
        return first + (row if index is None else index[row]) * stride

    def _evaluate(self, values: dict[Node, Value], nodes: list[Node], reads: dict[Node, Value], count: Count) -> None:
        b = self.b
        for each in nodes:
            if each in reads:
                values[each] = b.splat(reads[each][0]) if each.width == 1 else b.load(reads[each], count)
            elif each.op == "constant":
                values[each] = b.splat(each.value)
            elif each.op == "broadcast":
                values[each] = values[each.args[0]]
            else:
                values[each] = PRIMITIVES[each.op].emit(*(values[arg] for arg in each.args))

    def loop(self, loop: Loop, rows: Value) -> None:
        b = self.b
        nodes = walk([computed(value) for value, _ in loop.writes], loop.reads.__contains__)
        for row in b.range(rows):
            reads = {value: self._row(place, row) for value, place in loop.reads.items()}
            writes = [(value, place.area, self._row(place, row)) for value, place in loop.writes]
            totals = {value: b.variable(b.splat(0.0)) for value, _ in loop.writes if value.op == "sum"}
            values: dict[Node, Value] = {}
            self._evaluate(values, [each for each in nodes if each.width == 1], reads, None)
            for at, count in b.vectors(loop.width):
                along = {value: pointer + at for value, pointer in reads.items()}
                self._evaluate(values, [each for each in nodes if each.width > 1], along, count)
                for value, area, pointer in writes:
                    result = values[computed(value)]
                    if value.op == "sum":
                        totals[value].add(result if count is None else b.select(b.mask(count), result, 0.0))
                    else:
                        b.store(pointer + at, result + b.load(pointer + at, count) if area == "sums" else result, count)
            for value, _, pointer in writes:
                if value.op == "sum":
                    pointer[0] = b.reduce(totals[value].get())


def _own_sequences(b: Builder, lengths: Value, batch: Value, total: Value, part: Value, parts: Value) -> list[Variable]:
    """Divide sequences among threads by token count. Returns this one's first, the tokens before it, and its stop."""
    first, before, stop, seen = (b.variable(0) for _ in range(4))
    for sequence in b.range(batch):
        # A sequence belongs to the task whose equal share of the positions holds its middle.
        owner = b.min((seen.get() * 2 + lengths[sequence]) * parts // (total * 2), parts - 1)
        seen.add(lengths[sequence])
        with b.when(owner < part):
            first.set(sequence + 1)
            before.set(seen.get())
        with b.when(owner <= part):
            stop.set(sequence + 1)
    return [first, before, stop]


def _chunks(
    b: Builder, lengths: Value, layouts: list[tuple[Value, Value]], size: Value, reverse: Value
) -> Iterator[tuple[Value, Value, Value, Value, list[Value]]]:
    """Emit a loop over the time steps of `size` sequences, in chunks of consecutive steps with at most 96 tokens.

    Yields the number of earlier steps, the chunk's number of steps, the number of active sequences at each, its number
    of tokens, and those tokens' row indices in each of `layouts`, which are pairs of sequence and time offsets.
    """
    counts, positions = b.array("i64", _CHUNK), [b.array("i64", _CHUNK) for _ in layouts]
    longest, done, active = lengths[0], b.variable(0), b.variable(1)
    with b.repeat(lambda: done.get() < longest):
        before, filled, full = done.get(), b.variable(0), b.variable(0)
        with b.repeat(lambda: (done.get() < longest) & full.get().equals(0)):
            time = b.select(reverse, longest - 1 - done.get(), done.get())
            with b.repeat(lambda: (active.get() < size) & (lengths[b.min(active.get(), size - 1)] > time)):
                active.add(1)
            with b.repeat(lambda: lengths[active.get() - 1] <= time):
                active.add(-1)
            full.set((filled.get() + active.get() > _CHUNK).to("i64"))
            with b.when(full.get().equals(0)):
                for row in b.range(active.get()):
                    for rows, (starts, times) in zip(positions, layouts, strict=True):
                        rows[filled.get() + row] = times[time] + starts[row]
                counts[done.get() - before] = active.get()
                filled.add(active.get())
                done.add(1)
        yield before, done.get() - before, counts, filled.get(), positions


@kernel
def scan(
    b: Builder, part: Int, parts: Int, layout: Ints, output_layout: Ints, batch: Int, total: Int, descending: Int,
    workspace: Floats, multiply: Int, multiply_workspace: Floats, work_queue: Ints, workers: Int, min_work: Int,
    visited: Ints, *, schedule: Schedule,
) -> None:  # fmt: skip
    """Run one direction of a recurrent layer over all time steps, for the sequences of thread `part` of `parts`.

    The further arguments are the address and stride of each of `schedule.arrays`; "initial" ones may be null. `layout`
    is the `Layout.table` of the inputs, and `output_layout` that of the outputs or their gradients. `multiply` is the
    address of a product kernel, which gets one of the `workers` for each `min_work` multiply-adds. `visited`, unless
    null, receives the input's row for each row of the tape.
    """
    step = _StepEmitter(b, schedule, workspace)
    buffers, hoisted = (step.own["state"], step.own["next"]), step.own["hoisted"]
    order, lengths = layout, layout + batch
    reverse = descending.differs(0)

    def product(each: Product, rows: Value, backwards: Value | int, prefetch_list: Value | int) -> None:
        depth, columns = each.shape
        (source, stride, index), (result, result_stride, picked) = step.rows(each.source), step.rows(each.result)
        left = source, stride, 0 if index is None else index, rows, depth
        results = result, result_stride, 0 if picked is None else picked, 0
        joining = b.max(b.min(rows * (depth * columns) // min_work, workers), 1)
        right = *step.arrays[weight_array(each)], columns
        arguments = *left, *right, *results, backwards, multiply_workspace, prefetch_list
        work_sharing.share(work_queue, joining, multiply, arguments)

    def state_rows(end: str, block: Value, size: Value) -> Iterator[tuple[Value, Value, Value, Value, int]]:
        for row in b.range(size):
            for number, (offset, width) in enumerate(schedule.states):
                given, stride = step.arrays[end, number]
                yield row, given, given + order[block + row] * stride, row * schedule.strides["state"] + offset, width

    # A row of "sums" is one third partial sums, and two thirds their totals.
    sums = [(row, row + size // 3, size // 3) for (area, _), (row, size) in step.arrays.items() if area == "sums"]
    first, taped, stop = _own_sequences(b, lengths, batch, total, part, parts)
    sequences = stop.get() - first.get()
    blocks = (sequences + (_BLOCK - 1)) // _BLOCK
    for number in b.range(blocks):
        start, end = b.share(sequences, number, blocks)
        block, size = first.get() + start, end - start
        step.sequences = order + block
        for _, given, initial, at, width in state_rows("initial", block, size):
            for present in b.either(given.given):
                b.copy(buffers[0] + at, initial if present else None, width)
            b.copy(buffers[1] + at, buffers[0] + at, width)  # a sequence may join at an odd step

        tape_row = b.variable(taped.get())
        for row in b.range(size):
            taped.add(lengths[block + row])
        tape_row.set(b.select(reverse, taped.get(), tape_row.get()))

        layouts = [(table + 2 * batch + block, table + 3 * batch) for table in (layout, output_layout)]
        for done, steps, counts, filled, positions in _chunks(b, lengths + block, layouts, size, reverse):
            step.own["hoisted"], (step.inputs, step.outputs) = hoisted, positions
            for each in schedule.hoisted:
                product(each, filled, 0, 0)
            chunk_row = b.variable(0)
            for index in b.range(steps):
                rows, odd = counts[index], (done + index) & 1
                step.own["state"] = b.select(odd.equals(0), *buffers)
                step.own["next"] = b.select(odd.equals(1), *buffers)
                step.own["hoisted"] = hoisted + chunk_row.get() * schedule.strides["hoisted"]
                step.inputs, step.outputs = (each + chunk_row.get() for each in positions)
                step.taped = tape_row.get() - b.select(reverse, rows, 0)
                prefetch_list = step.prefetch_list(rows, reverse)
                for stage in schedule.stages:
                    product(stage, rows, odd, prefetch_list) if isinstance(stage, Product) else step.loop(stage, rows)
                with b.when(visited.given):
                    for row in b.range(rows):
                        visited[step.taped + row] = step.inputs[row]
                tape_row.add(b.select(reverse, -rows, rows))
                chunk_row.add(rows)
            for summed in sums:
                summation.flush(*summed)

        for row, _, final, at, width in state_rows("final", block, size):
            swaps = lengths[b.select(reverse, block, block + row)]
            b.copy(final, b.select((swaps & 1).equals(0), *buffers) + at, width)
    for summed in sums:
        summation.finish(*summed)
