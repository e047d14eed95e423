"""Generates the kernel that runs a recurrence over all time steps, for both the forward and the backward pass.

A thread takes its sequences through all their steps, in blocks, with no barrier. A block's sequences are sorted by
length, so those that are active at a step are always its first. The steps are taken in chunks, and each pass of the
schedule runs over a whole chunk before the next one starts.
"""

from collections.abc import Iterator, Sequence

from rnnkit.compiler.checkpoints import SEGMENT
from rnnkit.compiler.geometry import concrete, is_free
from rnnkit.compiler.loops import emit_cumsum, emit_loop
from rnnkit.compiler.stages import Cumsum, Loop, Pass, Place, Product, Schedule, Stage, Tile, places_of
from rnnkit.compiler.workspace import chunk_capacity, own_areas, second_buffer, state_stride
from rnnkit.kernels import summation, tiles, work_sharing
from rnnkit.kernels.builder import Builder, Variable
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Floats, Int, Ints, Operand, Value

_PREFETCH_STEPS = 3
_MAX_PREFETCHED = 1024  # floats of one value

# For each area that has a row for each token or sequence of the batch, the list that picks the rows of a chunk.
_ROW_LISTS = {
    **dict.fromkeys(("input", "input gradient"), "inputs"),
    **dict.fromkeys(("output", "gradient"), "outputs"),
    **dict.fromkeys(("context", "context gradient"), "sequences"),
    **dict.fromkeys(("tape", "deltas"), "tape"),
}

Rows = tuple[Value, Value | int, Value | None]  # the first row, the stride, and an index that picks rows


class _Chunk:
    """Consecutive time steps of one block, in the order of work, with the rows that hold their tokens."""

    def __init__(self, b: Builder, capacity: int) -> None:
        self.capacity = capacity
        self.rows = {name: b.array("i64", capacity) for name in dict.fromkeys(_ROW_LISTS.values())}
        self.firsts = b.array("i64", capacity)  # the first token of each step
        self.counts = b.array("i64", capacity + 2) + 1  # the active sequences at each step, between two zeros
        self.done = self.steps = self.tokens = self.segment = b.value(0)  # `done` counts the steps before this chunk


def _chunks(
    chunk: _Chunk, layouts: Sequence[Value], batch: Value, block: Value, size: Value, tape_row: Variable,
    reverse: Value, segmented: bool,
) -> Iterator[None]:  # fmt: skip
    """Emit a loop over the time steps of the `size` sequences from number `block` on, which fills in `chunk`."""
    b, order, lengths = batch.builder, layouts[0] + block, layouts[0] + batch + block
    longest, done, active = lengths[0], b.variable(0), b.variable(1)
    with b.repeat(lambda: done.get() < longest):
        before, filled, full = done.get(), b.variable(0), b.variable(0)
        with b.repeat(lambda: (done.get() < longest) & full.get().equals(0)):
            time = b.select(reverse, longest - 1 - done.get(), done.get())
            with b.repeat(lambda: (active.get() < size) & (lengths[b.min(active.get(), size - 1)] > time)):
                active.add(1)
            with b.repeat(lambda: lengths[active.get() - 1] <= time):
                active.add(-1)
            stops = filled.get() + active.get() > chunk.capacity
            if segmented:
                stops |= (filled.get() > 0) & ((time + reverse.to("i64")) % SEGMENT).equals(0)
            full.set(stops.to("i64"))
            with b.when(~stops):
                taped = tape_row.get() - b.select(reverse, active.get(), 0)
                for row in b.range(active.get()):
                    token = filled.get() + row
                    for name, table in zip(("inputs", "outputs"), layouts, strict=True):
                        chunk.rows[name][token] = table[batch * 3 + time] + table[batch * 2 + block + row]
                    chunk.rows["sequences"][token], chunk.rows["tape"][token] = order[row], taped + row
                chunk.counts[done.get() - before], chunk.firsts[done.get() - before] = active.get(), filled.get()
                tape_row.add(b.select(reverse, -active.get(), active.get()))
                filled.add(active.get())
                done.add(1)
        chunk.done, chunk.steps, chunk.tokens = before, done.get() - before, filled.get()
        chunk.segment = b.select(reverse, longest - 1 - before, before) // SEGMENT
        chunk.counts[-1] = chunk.counts[chunk.steps] = 0
        yield


def _runs(
    length: Value, size: int, tile: Tile | None, index: Operand
) -> Iterator[tuple[Operand, Operand, Value | int]]:
    """Emit a loop over the runs that make up one tile of a state. Yields the run's offset in each, and its length."""
    if tile is None:
        yield 0, 0, concrete(size, length)
        return
    for number in length.builder.range(size // tile.period):
        yield number * tile.period + index * tile.run, number * tile.run, tile.run


class _Emitter:
    """Emits the passes of a schedule over one chunk, and tracks the addresses of the rows that they use."""

    def __init__(
        self, b: Builder, schedule: Schedule, workspace: Value, block: Value, length: Value, reverse: Value,
        multiplier: Sequence[Value],
    ) -> None:  # fmt: skip
        self.b, self.schedule, self.length, self.reverse, self.multiplier = b, schedule, length, reverse, multiplier
        self.arrays = {
            array: (b.further_arguments[2 * at].pointing_to("float"), b.further_arguments[2 * at + 1])
            for at, array in enumerate(schedule.arrays)
        }
        self.chunk = _Chunk(b, chunk_capacity(schedule))
        self.own: dict[tuple[str, int], tuple[Value, Value | int]] = {}  # the first row and the stride
        for key, (stride, rows, per_sequence) in own_areas(schedule).items():
            self.own[key] = workspace, concrete(stride, length)
            workspace += (block * per_sequence + rows) * self.own[key][1]
        self.checkpoint_rows = b.array(
            "i64", self.chunk.capacity
        )  # of each sequence of the block, for its first segment
        # Where the work is: the step's first token in the chunk, its parity, and the first of the block's sequences.
        self.token = self.odd = self.sequence = self.ahead = b.value(0)
        self.history: dict[tuple[str, int], tuple[Value, Value | int]] = {}
        self.tile: Value | None = None

    def state(self, number: int, parity: Value, sequence: Value) -> Value:
        """Return the address of a sequence's state in one of the two buffers that take turns."""
        first, stride = self.own["state", number]
        return first + sequence * stride + parity * concrete(second_buffer(self.schedule, number), self.length)

    def _rows(self, place: Place) -> Rows:
        key, offset = (place.area, place.number), concrete(place.offset, self.length)
        if place.area in ("state", "next"):
            parity = self.odd if place.area == "state" else 1 - self.odd
            return self.state(place.number, parity, self.sequence) + offset, self.own["state", place.number][1], None
        first, stride = self.history.get(key) or self.own.get(key) or self.arrays[key]
        if place.area in _ROW_LISTS:
            return first + offset, stride, self.chunk.rows[_ROW_LISTS[place.area]] + self.token
        if place.area == "chunk":
            return first + self.token * stride + offset, stride, None
        return first + offset, 0 if place.area in ("parameter", "sums") else stride, None

    def _row(self, place: Place, row: Value) -> Value:
        first, stride, index = self._rows(place)
        return first + (row if index is None else index[row]) * stride

    def _prefetch_list(self, rows: Value) -> Value | int:
        """List the rows of saved activations and gradients needed next, for this time step's matmuls to prefetch.

        The forward pass writes them after its products. The backward pass reads them before those of its next step.
        """
        areas = [area for area in ("tape", "deltas") if (area, 0) in self.arrays]
        row = self.chunk.rows["tape"][self.token] + (
            self.b.select(self.reverse, -rows, rows) if "deltas" in areas else 0
        )
        runs = [self.arrays[area, 0] for area in areas]
        lines = [(first + row * stride, tiles.LINE, rows * stride // tiles.LINE) for first, stride in runs]
        return tiles.make_prefetch_list(self.b, lines) if lines else 0

    def _prefetch(self, stages: Sequence[Stage]) -> None:
        """Prefetch what a later step of this sequence uses of the batch's arrays, whose rows lie far apart."""
        spans = {}
        for access in (each for stage in stages if isinstance(stage, Loop) for each in stage.accesses):
            (area, *_), (shape, strides, offset), per_tile = access
            span = sum(stride * (size - 1) for size, stride in zip(shape, strides, strict=True)) + 1
            if _ROW_LISTS.get(area, "sequences") != "sequences" and 0 < span <= _MAX_PREFETCHED and not is_free(offset):
                spans[access.place.shifted(offset), per_tile] = span
        for (place, per_tile), span in spans.items():
            first = self._row(place, self.ahead) + (0 if self.tile is None else self.tile * per_tile)
            for line in self.b.range(0, span, tiles.LINE):
                self.b.prefetch(first + line)

    def _product(self, each: Product, rows: Value, prefetch_list: Value | int) -> None:
        b, (depth, columns) = self.b, each.shape
        multiply, multiply_workspace, work_queue, workers, min_work = self.multiplier
        (source, stride, index), (result, result_stride, picked) = self._rows(each.source), self._rows(each.result)
        left = source, stride, 0 if index is None else index, rows, depth
        results = result, result_stride, 0 if picked is None else picked, 0
        joining = b.max(b.min(rows * (depth * columns) // min_work, workers), 1)
        arguments = *left, *self.arrays[each.array], columns, *results, self.odd, multiply_workspace, prefetch_list
        work_sharing.share(work_queue, joining, multiply, arguments)

    def _stages(self, stages: Sequence[Stage], rows: Value, prefetch_list: Value | int = 0) -> None:
        for stage in stages:
            if isinstance(stage, Product):
                self._product(stage, rows, prefetch_list)
                continue
            for row in self.b.range(rows):
                if isinstance(stage, Cumsum):
                    emit_cumsum(stage, self._row(stage.source, row), self._row(stage.result, row), self.length)
                else:
                    emit_loop(stage, {each: self._row(each, row) for each in places_of(stage)}, self.length, self.tile)

    def _go_to(self, work: Pass, step: Value, group: Value) -> None:
        """Point at the rows of one step of the chunk, for the `group` of sequences that are being run."""
        self.token, self.odd = self.chunk.firsts[step] + self.sequence, (self.chunk.done + step) & 1
        later = self.chunk.firsts[self.b.min(step + _PREFETCH_STEPS, self.chunk.steps - 1)] + self.sequence
        self.ahead = self.b.min(later, self.chunk.tokens - 1) - self.token
        sizes = [state_stride(self.schedule.sizes[number] // work.tiles) for number in work.replayed]
        stride = concrete(sum(sizes), self.length)
        for at, number in enumerate(work.replayed):
            first = self.own["history", 0][0] + (step + 1) * group * stride + concrete(sum(sizes[:at]), self.length)
            self.history["history", number] = first, stride
            self.history["following", number] = first - group * stride, stride

    def _tile_offset(self, work: Pass, number: int, tile: Operand) -> Operand:
        return tile * (self.schedule.sizes[number] // work.tiles) if work.tiles > 1 else 0

    def _checkpoint(self, work: Pass, area: str, number: int, first: Value, stop: Value) -> None:
        """Copy a tile of a state to its checkpoint, or from there to its history, in the rows `first` to `stop`."""
        b, size, tile = self.b, self.schedule.sizes[number], 0 if self.tile is None else self.tile
        checkpoints, stride = self.arrays["checkpoints", 0]
        for row in b.range(first, stop):
            saved = checkpoints + (self.checkpoint_rows[self.sequence + row] + self.chunk.segment) * stride
            local = self._row(Place(area, number), row) + (
                self._tile_offset(work, number, tile) if area == "state" else 0
            )
            for whole, part, run in _runs(self.length, size, work.layouts.get((area, number)), tile):
                ends = saved + concrete(self.schedule.checkpoints[number], self.length) + whole, local + part
                b.copy(*(ends if area == "state" else ends[::-1]), run)

    def _in_time(self, work: Pass, group: Value) -> None:
        b, chunk = self.b, self.chunk

        def active(step: Value) -> Value:
            return b.min(b.max(chunk.counts[step] - self.sequence, 0), group)

        for index in b.range(chunk.steps) if work.replayed else ():  # in the order of the forward pass
            self._go_to(work, step := chunk.steps - 1 - index, group)
            for number in self.schedule.checkpoints.keys() & work.replayed:
                self._checkpoint(work, "history", number, active(step + 1), active(step))
            self._prefetch([*work.replay, *work.stages]) if work.by_sequence else None
            self._stages(work.replay, active(step))
        for step in b.range(chunk.steps):
            rows = active(step)
            with b.when(rows > 0):
                self._go_to(work, step, group)
                for number in work.states if self.schedule.saves_checkpoints else ():
                    if number in self.schedule.checkpoints:
                        self._checkpoint(work, "state", number, active(step - 1), rows)
                self._prefetch(work.stages) if work.by_sequence else None
                multiplies = any(isinstance(stage, Product) for stage in work.stages)
                self._stages(work.stages, rows, self._prefetch_list(rows) if multiplies else 0)

    def run(self, work: Pass, size: Value) -> None:
        """Emit one pass over the current chunk of a block of `size` sequences."""
        b = self.b
        self.token = self.odd = self.sequence = b.value(0)
        self.tile = None
        if not work.phase.in_time:
            self._stages(work.stages, self.chunk.tokens)
        elif not work.by_sequence:
            self._in_time(work, size)
        else:
            for sequence in b.range(b.max(self.chunk.counts[0], self.chunk.counts[self.chunk.steps - 1])):
                for tile in b.range(work.tiles) if work.tiles > 1 else [None]:
                    self.sequence, self.tile = sequence, tile
                    self._in_time(work, b.value(1))

    def exchange_states(self, end: str, sequence: Value, row: Value, parity: Value) -> None:
        """Copy a sequence's states from the caller's "initial" arrays, which may be null, or to the "final" ones."""
        b = self.b
        for work, number in ((each, number) for each in self.schedule.passes for number in each.states):
            (given, stride), size = self.arrays[end, number], self.schedule.sizes[number]
            for tile in b.range(work.tiles) if work.tiles > 1 else [0]:
                for whole, part, run in _runs(self.length, size, work.layouts.get(("state", number)), tile):
                    outer = given + sequence * stride + whole
                    inner = self.state(number, parity, row) + self._tile_offset(work, number, tile) + part
                    if end == "final":
                        b.copy(outer, inner, run)
                    for present in b.either(given.given) if end == "initial" else ():
                        b.copy(inner, outer if present else None, run)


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


@kernel
def scan(
    b: Builder, part: Int, parts: Int, layout: Ints, output_layout: Ints, batch: Int, total: Int, descending: Int,
    block_size: Int, length: Int, workspace: Floats, multiply: Int, multiply_workspace: Floats, work_queue: Ints,
    workers: Int, min_work: Int, visited: Ints, *, schedule: Schedule,
) -> None:  # fmt: skip
    """Run one direction of a recurrence over all time steps, for the sequences of thread `part` of `parts`.

    The further arguments are the address and stride of each of `schedule.arrays`. `layout` is the `Layout.table` of the
    inputs, and `output_layout` that of the outputs or their gradients. `length` is the size of the free axis.
    `multiply` is the address of a product kernel, which gets one of the `workers` for each `min_work` multiply-adds.
    `visited`, unless null, receives the input's row for each row of the tape.
    """
    order, lengths, reverse = layout, layout + batch, descending.differs(0)
    multiplier = multiply, multiply_workspace, work_queue, workers, min_work
    emitter = _Emitter(b, schedule, workspace, block_size, length, reverse, multiplier)
    chunk = emitter.chunk
    # A row of "sums" is one third partial sums, and two thirds their totals.
    sums = [(row, row + size // 3, size // 3) for (area, _), (row, size) in emitter.arrays.items() if area == "sums"]
    first, taped, stop = _own_sequences(b, lengths, batch, total, part, parts)
    sequences = stop.get() - first.get()
    blocks = (sequences + block_size - 1) // block_size
    for number in b.range(blocks):
        start, end = b.share(sequences, number, blocks)
        block, size, tape_row = first.get() + start, end - start, b.variable(taped.get())
        for row in b.range(size):
            joins_at = b.select(reverse, lengths[block] - lengths[block + row], 0)
            emitter.exchange_states("initial", order[block + row], row, joins_at & 1)
            emitter.checkpoint_rows[row] = taped.get() // SEGMENT + block + row
            taped.add(lengths[block + row])
        tape_row.set(b.select(reverse, taped.get(), tape_row.get()))

        for _ in _chunks(chunk, (layout, output_layout), batch, block, size, tape_row, reverse, schedule.segmented):
            for work in schedule.passes:
                emitter.run(work, size)
            with b.when(visited.given):
                for token in b.range(chunk.tokens):
                    visited[chunk.rows["tape"][token]] = chunk.rows["inputs"][token]
            for summed in sums:
                summation.flush(*summed)

        for row in b.range(size):
            emitter.exchange_states(
                "final", order[block + row], row, lengths[b.select(reverse, block, block + row)] & 1
            )
    for summed in sums:
        summation.finish(*summed)
