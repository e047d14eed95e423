"""The kernel that takes any recurrence through a batch, forward or backward. It is compiled once for all of them.

A thread takes its sequences through all their steps, in blocks, with no barrier. A block's sequences are sorted by
length, so those that are active at a step are always its first. The steps are taken in chunks, and for each chunk the
driver calls the recurrence's own kernel, which `emit` generates.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rnnkit.compiler.checkpoints import SEGMENT
from rnnkit.compiler.workspace import MAX_CHUNK
from rnnkit.kernels import summation
from rnnkit.kernels.builder import Builder, Variable
from rnnkit.kernels.kernel import invoke_at, kernel, write_arguments
from rnnkit.kernels.values import Floats, Int, Ints, Value


class Chunk:
    """Consecutive time steps of one block, in the order of work, with the rows that hold their tokens."""

    _LIST = MAX_CHUNK + 8
    WORDS = 8 * _LIST

    def __init__(self, memory: Value) -> None:
        self._numbers, inputs, outputs, sequences, tape, firsts, counts, checkpoints = (
            memory + at for at in range(0, self.WORDS, self._LIST)
        )
        self.rows = {"inputs": inputs, "outputs": outputs, "sequences": sequences, "tape": tape}
        self.firsts = firsts  # the first token of each step
        self.counts = counts + 1  # the active sequences at each step, between two zeros
        self.checkpoint_rows = checkpoints  # of each sequence of the block, for its first segment

    def describe(self, *numbers: Value) -> None:
        write_arguments(self._numbers, numbers)

    def description(self) -> list[Value]:
        """Load the number of steps before this chunk, its steps, its tokens, its segment, and the block's size."""
        return [self._numbers[at] for at in range(5)]


class State[Word](NamedTuple):
    """Where the driver finds a state: in the caller's arrays before and after a pass, and in the workspace during it.

    There it lies tile by tile. Tile t holds the elements from t * `run` to (t + 1) * `run` of each `period`.
    """

    initial: Word  # may be null, for zeros
    final: Word
    size: Word
    inner: Word
    inner_stride: Word
    second_buffer: Word
    period: Word
    run: Word


def _exchange(states: Value, count: Value, sequence: Value, row: Value, parity: Value, *, entering: bool) -> None:
    """Copy a sequence's states from the caller's arrays to a row of the workspace, or back."""
    b, fields = states.builder, len(State._fields)
    for number in b.range(count):
        state = State(*(states[number * fields + at] for at in range(fields)))
        given = (state.initial if entering else state.final).pointing_to("float")
        inner = b.variable(state.inner.pointing_to("float") + row * state.inner_stride + parity * state.second_buffer)
        for tile in b.range(0, state.period, state.run):
            for start in b.range(tile, state.size, state.period):
                outer = given + sequence * state.size + start
                for present in b.either(given.given) if entering else ():
                    b.copy(inner.get(), outer if present else None, state.run)
                if not entering:
                    b.copy(outer, inner.get(), state.run)
                inner.add(state.run)


def _chunks(
    chunk: Chunk, layouts: Sequence[Value], batch: Value, block: Value, size: Value, tape_row: Variable,
    reverse: Value, capacity: Value, segmented: Value,
) -> Iterator[Value]:  # fmt: skip
    """Emit a loop over the steps of the `size` sequences from number `block` on. Fills `chunk`; yields its tokens."""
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
            at_checkpoint = segmented & (filled.get() > 0) & ((time + reverse.to("i64")) % SEGMENT).equals(0)
            stops = at_checkpoint | (filled.get() + active.get() > capacity)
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
        steps, segment = done.get() - before, b.select(reverse, longest - 1 - before, before) // SEGMENT
        chunk.describe(before, steps, filled.get(), segment, size)
        chunk.counts[-1] = chunk.counts[steps] = 0
        yield filled.get()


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
def drive(
    b: Builder, part: Int, parts: Int, layout: Ints, output_layout: Ints, batch: Int, total: Int, descending: Int,
    block_size: Int, capacity: Int, segmented: Int, visited: Ints, sums: Floats, sums_size: Int, states: Int,
) -> None:  # fmt: skip
    """Run one direction of a recurrence over all time steps, for the sequences of thread `part` of `parts`.

    `layout` is the `Layout.table` of the inputs, and `output_layout` that of the outputs or their gradients. A chunk
    has up to `capacity` tokens, and ends at each checkpoint if `segmented`. `visited`, unless null, receives the
    input's row for each row of the tape. `sums` has `sums_size` partial sums, and then their totals.

    The further arguments are a `State` for each of the `states`, and then the encoded call of the recurrence's kernel,
    whose first argument becomes the `Chunk`.
    """
    order, lengths, reverse = layout, layout + batch, descending.differs(0)
    table, memory = b.further_arguments, b.array("i64", Chunk.WORDS)
    chunk, call = Chunk(memory), table + states * len(State._fields)
    call[2] = memory.to("i64")
    first, taped, stop = _own_sequences(b, lengths, batch, total, part, parts)
    sequences = stop.get() - first.get()
    blocks = (sequences + block_size - 1) // block_size
    for number in b.range(blocks):
        start, end = b.share(sequences, number, blocks)
        block, size, tape_row = first.get() + start, end - start, b.variable(taped.get())
        for row in b.range(size):
            joins_at = b.select(reverse, lengths[block] - lengths[block + row], 0)
            _exchange(table, states, order[block + row], row, joins_at & 1, entering=True)
            chunk.checkpoint_rows[row] = taped.get() // SEGMENT + block + row
            taped.add(lengths[block + row])
        tape_row.set(b.select(reverse, taped.get(), tape_row.get()))

        tables = layout, output_layout
        for tokens in _chunks(chunk, tables, batch, block, size, tape_row, reverse, capacity, segmented.differs(0)):
            invoke_at(call[0], call + 2)
            for token in b.range(b.select(visited.given, tokens, 0)):
                visited[chunk.rows["tape"][token]] = chunk.rows["inputs"][token]
            summation.flush(sums, sums + sums_size, sums_size)

        for row in b.range(size):
            steps = lengths[b.select(reverse, block, block + row)]
            _exchange(table, states, order[block + row], row, steps & 1, entering=False)
    summation.finish(sums, sums + sums_size, sums_size)
