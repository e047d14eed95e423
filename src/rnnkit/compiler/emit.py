"""Generates the kernel that runs a recurrence over one chunk of time steps, for the forward or the backward pass.

Each pass of the schedule runs over the whole chunk before the next one starts. `driver` makes the chunks.
"""

from collections.abc import Iterator, Sequence

from rnnkit.compiler.checkpoints import SEGMENT
from rnnkit.compiler.driver import Chunk
from rnnkit.compiler.geometry import concrete, is_free
from rnnkit.compiler.loops import emit_cumsum, emit_loop
from rnnkit.compiler.stages import Cumsum, Loop, Pass, Place, Product, Schedule, Stage, Tile, places_of
from rnnkit.compiler.workspace import own_areas, second_buffer, state_stride
from rnnkit.kernels import tiles, work_sharing
from rnnkit.kernels.builder import Builder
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
        self, schedule: Schedule, chunk: Chunk, workspace: Value, block: Value, length: Value, reverse: Value,
        multiplier: Sequence[Value],
    ) -> None:  # fmt: skip
        b = length.builder
        self.b, self.schedule, self.length, self.reverse, self.multiplier = b, schedule, length, reverse, multiplier
        self.arrays = {
            array: (b.further_arguments[2 * at].pointing_to("float"), b.further_arguments[2 * at + 1])
            for at, array in enumerate(schedule.arrays)
        }
        self.chunk = chunk
        self.done, self.steps, self.tokens, self.segment, self.size = chunk.description()
        areas = own_areas(schedule, block, length)[0]
        self.own = {key: (workspace + start, stride) for key, (start, stride) in areas.items()}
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

    def _prefetch(self, stages: Sequence[Stage], row: Value) -> None:
        """Prefetch what a later `row` of the chunk uses of the batch's arrays, whose rows lie far apart."""
        spans = {}
        for access in (each for stage in stages if isinstance(stage, Loop) for each in stage.accesses):
            (area, *_), (shape, strides, offset), per_tile = access
            span = sum(stride * (size - 1) for size, stride in zip(shape, strides, strict=True)) + 1
            if _ROW_LISTS.get(area, "sequences") != "sequences" and 0 < span <= _MAX_PREFETCHED and not is_free(offset):
                spans[access.place.shifted(offset), per_tile] = span
        for (place, per_tile), span in spans.items():
            first = self._row(place, row) + (0 if self.tile is None else self.tile * per_tile)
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

    def _stages(self, stages: Sequence[Stage], rows: Value, prefetch_list: Value | int = 0, cold: bool = False) -> None:
        """Emit stages for some rows. If those are `cold`, no product has prefetched them, so each loop does."""
        for stage in stages:
            if isinstance(stage, Product):
                self._product(stage, rows, prefetch_list)
                continue
            for row in self.b.range(rows):
                if cold:
                    self._prefetch([stage], self.b.min(row + _PREFETCH_STEPS, rows - 1))
                if isinstance(stage, Cumsum):
                    emit_cumsum(stage, self._row(stage.source, row), self._row(stage.result, row), self.length)
                else:
                    emit_loop(stage, {each: self._row(each, row) for each in places_of(stage)}, self.length, self.tile)

    def _go_to(self, work: Pass, step: Value, group: Value) -> None:
        """Point at the rows of one step of the chunk, for the `group` of sequences that are being run."""
        self.token, self.odd = self.chunk.firsts[step] + self.sequence, (self.done + step) & 1
        later = self.chunk.firsts[self.b.min(step + _PREFETCH_STEPS, self.steps - 1)] + self.sequence
        self.ahead = self.b.min(later, self.tokens - 1) - self.token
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
            saved = checkpoints + (self.chunk.checkpoint_rows[self.sequence + row] + self.segment) * stride
            local = self._row(Place(area, number), row) + (
                self._tile_offset(work, number, tile) if area == "state" else 0
            )
            for whole, part, run in _runs(self.length, size, work.layouts.get((area, number)), tile):
                ends = saved + concrete(self.schedule.checkpoints[number], self.length) + whole, local + part
                b.copy(*(ends if area == "state" else ends[::-1]), run)

    def _prefetch_checkpoints(self, work: Pass, step: Value) -> None:
        """Prefetch this step's share of the next sequence's checkpoints, so that copying them does not wait."""
        b, (checkpoints, stride) = self.b, self.arrays["checkpoints", 0]
        row = self.chunk.checkpoint_rows[b.min(self.sequence + 1, self.size - 1)] + self.segment
        for number in self.schedule.checkpoints.keys() & (work.replayed or work.states):
            size, start = self.schedule.sizes[number], self.schedule.checkpoints[number]
            if not is_free(size + start):
                share = -(-size // (work.tiles * SEGMENT * tiles.LINE)) * tiles.LINE
                first = (
                    checkpoints
                    + row * stride
                    + start
                    + (step + (0 if self.tile is None else self.tile) * SEGMENT) * share
                )
                for line in b.range(0, share, tiles.LINE):
                    b.prefetch(first + line, level=2)

    def _in_time(self, work: Pass, group: Value) -> None:
        b, chunk = self.b, self.chunk

        def active(step: Value) -> Value:
            return b.min(b.max(chunk.counts[step] - self.sequence, 0), group)

        for index in b.range(self.steps) if work.replayed else ():  # in the order of the forward pass
            self._go_to(work, step := self.steps - 1 - index, group)
            for number in self.schedule.checkpoints.keys() & work.replayed:
                self._checkpoint(work, "history", number, active(step + 1), active(step))
            self._prefetch([*work.replay, *work.stages], self.ahead) if work.by_sequence else None
            self._stages(work.replay, active(step))
        for step in b.range(self.steps):
            rows = active(step)
            with b.when(rows > 0):
                self._go_to(work, step, group)
                for number in work.states if self.schedule.saves_checkpoints else ():
                    if number in self.schedule.checkpoints:
                        self._checkpoint(work, "state", number, active(step - 1), rows)
                self._prefetch(work.stages, self.ahead) if work.by_sequence else None
                if work.by_sequence and self.schedule.checkpoints:
                    self._prefetch_checkpoints(work, step)
                multiplies = any(isinstance(stage, Product) for stage in work.stages)
                self._stages(work.stages, rows, self._prefetch_list(rows) if multiplies else 0)

    def run(self, work: Pass) -> None:
        """Emit one pass over the chunk."""
        b = self.b
        self.token = self.odd = self.sequence = b.value(0)
        self.tile = None
        if not work.phase.in_time:
            self._stages(work.stages, self.tokens, cold=self.schedule.segmented)
        elif not work.by_sequence:
            self._in_time(work, self.size)
        else:
            for sequence in b.range(b.max(self.chunk.counts[0], self.chunk.counts[self.steps - 1])):
                for tile in b.range(work.tiles) if work.tiles > 1 else [None]:
                    self.sequence, self.tile = sequence, tile
                    self._in_time(work, b.value(1))


@kernel
def run_chunk(
    b: Builder, chunk: Ints, descending: Int, block_size: Int, length: Int, workspace: Floats, multiply: Int,
    multiply_workspace: Floats, work_queue: Ints, workers: Int, min_work: Int, *, schedule: Schedule,
) -> None:  # fmt: skip
    """Run all passes of a schedule over a `Chunk`.

    The further arguments are the address and stride of each of `schedule.arrays`. `length` is the size of the free
    axis. `multiply` is the address of a product kernel, which gets one of the `workers` for each `min_work`
    multiply-adds.
    """
    multiplier = multiply, multiply_workspace, work_queue, workers, min_work
    emitter = _Emitter(schedule, Chunk(chunk), workspace, block_size, length, descending.differs(0), multiplier)
    for work in schedule.passes:
        emitter.run(work)
