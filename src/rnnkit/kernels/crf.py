"""Kernels for a linear-chain CRF: the forward-backward algorithm, the loss and its gradients, and Viterbi decoding.

The states are the tags and then a boundary, so that a sequence of n tokens is a path of n + 1 steps from the boundary
back to it. Rows over the states are padded to `width`, with -inf for scores and 0 for probabilities.

Forward scores stay logarithms, but a step sums probabilities: one product of a vector with exp(transitions). A sum
so small that terms may have underflowed is done again with logarithms, so the result holds for any scores.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from rnnkit.kernels import maths, products, summation
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.pooling import sequences
from rnnkit.kernels.softmax import exponentiate, largest
from rnnkit.kernels.target import host
from rnnkit.kernels.values import Float, Floats, Int, Ints, Value

_SUMMED_POSITIONS = 256  # tokens whose transition counts are summed in float32 before joining the float64 totals
_TINY = 1e-25  # a sum above this has lost nothing that matters to terms below 1e-38
_MAX_VECTORS = 8  # SIMD vectors of a row that are summed in registers at a time


def layout(tags: int) -> tuple[int, int]:
    """Return the padded width of a row of CRF state scores, and how many SIMD vectors of it are summed at a time."""
    lanes = host().lanes
    blocks = math.ceil((tags + 1) / (lanes * _MAX_VECTORS))
    vectors = math.ceil((tags + 1) / (lanes * blocks))
    return blocks * vectors * lanes, vectors


def tables_size(width: int) -> int:
    return 4 * width * width + 16


def workspace_size(width: int, longest: int) -> int:
    """Return the scratch floats that one thread needs to run the CRF on sequences of up to `longest` tokens."""
    return (3 * (longest + 2) + 3) * width


@dataclass
class _Tables:
    """Pointers to a CRF's transition matrix in four forms: log scores or their exponentials, by source or by target."""

    tags: Value
    width: Value
    start: Value

    def __post_init__(self) -> None:
        tables = [self.start + index * self.width * self.width for index in range(5)]
        self.scores_from, self.scores_to, self.weights_from, self.weights_to, self.shift = tables


@kernel
def prepare(
    b: Builder, part: Int, parts: Int, start: Floats, tags: Int, width: Int, transitions: Floats, allowed: Floats
) -> None:
    """Precompute the CRF's transition tables at `start`: scores with -inf where not allowed, and exp(scores - max).

    `transitions` and the byte mask `allowed` are both (tags + 1, tags + 1).
    """
    tables, states = _Tables(tags, width, start), tags + 1
    for source in b.range(states):
        for at in b.range(0, width, b.lanes):
            first, count = source * states + at, states - at
            legal = b.load(allowed.pointing_to("i8") + first, count).differs(0)
            scores = b.select(legal, b.load(transitions + first, count), -math.inf)
            b.store(tables.scores_from + source * width + at, scores)
    for target in b.range(states):
        b.copy(tables.scores_to + target * width, tables.scores_from + target * width, width)  # for the padding
        for source in b.range(states):
            tables.scores_to[target * width + source] = tables.scores_from[source * width + target]
    tables.scores_from[tags * width + tags] = tables.scores_to[tags * width + tags] = 0.0  # the empty sequence
    shift = tables.shift[0] = largest(tables.scores_from, states * width)
    exponentiate(tables.weights_from, tables.scores_from, states * width, shift)
    exponentiate(tables.weights_to, tables.scores_to, states * width, shift)


class _Chain:
    """Emits the CRF's forward, backward and Viterbi loops for one sequence. Steps 0 and `length + 1` are its ends."""

    def __init__(self, tables: _Tables, vectors: int, emissions: Value, length: Value, workspace: Value) -> None:
        self.b, self.vectors, self.emissions, self.length = workspace.builder, vectors, emissions, length
        self.tables, self.tags, self.width = tables, tables.tags, tables.width
        self.emitted, self.spare, self.marginals = (workspace + index * self.width for index in range(3))
        self._steps = workspace + 3 * self.width

    def scores(self, step: Value) -> Value:
        """Return a pointer to the CRF's forward log scores (log alpha) at a time step, up to a constant."""
        return self._steps + 3 * step * self.width

    def probabilities(self, step: Value) -> Value:
        """Return a pointer to the CRF's scaled forward probabilities at a time step: exp(scores - their maximum)."""
        return self.scores(step) + self.width

    def sums(self, step: Value) -> Value:
        """Return a pointer to the scaled probability of entering each CRF state at a time step, before its emission.

        `backward` overwrites each with the state's marginal divided by it.
        """
        return self.scores(step) + 2 * self.width

    def _row(self) -> Iterator[Value]:
        return self.b.range(0, self.width, self.b.lanes)

    def _only_boundary(self, row: Value, there: float, elsewhere: float) -> None:
        b = self.b
        for at in self._row():
            b.store(row + at, b.select(b.iota().equals((self.tags - at).to("i32")), there, elsewhere))

    def _emit(self, step: Value) -> None:
        b = self.b
        for inside in b.either(step <= self.length):
            if inside:
                for at in self._row():
                    source = self.emissions + (step - 1) * self.tags + at
                    b.store(self.emitted + at, b.load(source, self.tags - at, fill=-math.inf))
            else:
                self._only_boundary(self.emitted, 0.0, -math.inf)

    def _product(self, result: Value, row: Value, table: Value, best: bool = False) -> None:
        """Multiply a vector over the CRF's states by a transition matrix; if `best`, in the max-plus semiring."""
        b = self.b
        for block in b.range(0, self.width, self.vectors * b.lanes):
            totals = [b.variable(b.splat(-math.inf if best else 0.0)) for _ in range(self.vectors)]
            for state in b.range(self.tags + 1):
                factor, source = b.splat(row[state]), table + (state * self.width + block)
                for index, total in enumerate(totals):
                    entry = b.load(source + index * b.lanes)
                    total.set(b.max(total.get(), factor + entry) if best else total.get() + factor * entry)
            for index, total in enumerate(totals):
                b.store(result + block + index * b.lanes, total.get())

    def _arrivals(self, step: Value, state: Value) -> Value:
        """Write to `spare` the score of entering `state` at `step` from each previous state, and return the best."""
        b, transitions = self.b, self.tables.scores_to + state * self.width
        for at in self._row():
            b.store(self.spare + at, b.load(self.scores(step - 1) + at) + b.load(transitions + at))
        return largest(self.spare, self.width)

    def _unsafe_states(self, sums: Value, relevant: Value, floor: float) -> Iterator[Value]:
        """Emit a loop over the CRF states whose `sums` may have underflowed and whose `relevant` exceeds `floor`."""
        b = self.b
        for at in self._row():
            unsafe = (b.load(sums + at) < _TINY) & (b.load(relevant + at) > floor)
            with b.when(unsafe.view(f"i{b.lanes}", 1).differs(0)):
                for state in b.range(at, at + b.lanes):
                    with b.when((sums[state] < _TINY) & (relevant[state] > floor)):
                        yield state

    def _normalise(self, scores: Value) -> Value:
        b, shift = self.b, largest(scores, self.width)
        for at in self._row():
            b.store(scores + at, b.load(scores + at) - shift)
        return shift

    def forward(self) -> Value:
        """Run the CRF's forward algorithm, and return the log partition function in float64."""
        b, shift = self.b, self.tables.shift[0]
        total = b.variable(b.value(0.0).to("double"))
        self._only_boundary(self.scores(b.value(0)), 0.0, -math.inf)
        for step in b.range(1, self.length + 2):
            scores, sums = self.scores(step), self.sums(step)
            exponentiate(self.probabilities(step - 1), self.scores(step - 1), self.width, b.value(0.0))
            self._product(sums, self.probabilities(step - 1), self.tables.weights_from)
            self._emit(step)
            for at in self._row():
                b.store(scores + at, maths.log(b.load(sums + at)) + shift + b.load(self.emitted + at))
            for state in self._unsafe_states(sums, self.emitted, -math.inf):
                highest = self._arrivals(step, state)
                arriving = maths.log(exponentiate(None, self.spare, self.width, highest)) + highest
                scores[state] = arriving + self.emitted[state]
            total.add(self._normalise(scores).to("double"))
        return total.get() + self.scores(self.length + 1)[self.tags].to("double")

    def backward(self, counts: Value | None = None) -> Iterator[Value]:
        """Run the CRF's backward algorithm after `forward`. Yields token indices, last first, with `marginals` set.

        A transition's expected count is its weight times the sum over steps of `probabilities(step - 1)[source]`
        times `sums(step)[target]`, plus what is added here to `counts[target, source]` for the unsafe sums.
        """
        b, marginals, earlier = self.b, self.marginals, self.emitted
        self._only_boundary(marginals, 1.0, 0.0)
        for done in b.range(self.length + 1):
            step = self.length + 1 - done
            sums = self.sums(step)
            b.copy(earlier, None, self.width)
            for state in self._unsafe_states(sums, marginals, 0.0):
                share = marginals[state] / exponentiate(self.spare, self.spare, self.width, self._arrivals(step, state))
                for at in self._row():
                    arrived = b.load(self.spare + at) * share
                    for row in [earlier] if counts is None else [earlier, counts + state * self.width]:
                        b.store(row + at, b.load(row + at) + arrived)
            for at in self._row():
                total = b.load(sums + at)
                b.store(sums + at, b.select(total < _TINY, 0.0, b.load(marginals + at) / total))
            with b.when(step > 1):
                self._product(marginals, sums, self.tables.weights_to)
                mass = b.variable(b.splat(0.0))
                for at in self._row():
                    values = b.load(marginals + at) * b.load(self.probabilities(step - 1) + at) + b.load(earlier + at)
                    b.store(marginals + at, values)
                    mass.add(values)
                whole = b.reduce(mass.get())  # 1 but for rounding, which would build up along a long sequence
                for at in self._row():
                    b.store(marginals + at, b.load(marginals + at) / whole)
                yield step - 2

    def viterbi(self, path: Value) -> None:
        """Write the Viterbi path's tags to `path`. Backtracking recomputes each choice, without backpointers."""
        b = self.b
        self._only_boundary(self.scores(b.value(0)), 0.0, -math.inf)
        for step in b.range(1, self.length + 1):
            scores = self.scores(step)
            self._product(scores, self.scores(step - 1), self.tables.scores_from, best=True)
            self._emit(step)
            for at in self._row():
                b.store(scores + at, b.load(scores + at) + b.load(self.emitted + at))
            self._normalise(scores)
        state = b.variable(self.tags)
        for done in b.range(self.length):
            step = self.length - done
            highest = self._arrivals(step + 1, state.get())
            first = b.variable(b.splat((self.tags - 1).to("i32")))  # a tag, even if every score is NaN
            for at in self._row():
                reached = b.load(self.spare + at) >= highest
                first.set(b.select(reached, b.min(first.get(), b.iota() + at.to("i32")), first.get()))
            state.set(b.reduce(first.get(), b.min).to("i64"))
            path[step - 1] = state.get()


@kernel
def infer(
    b: Builder, part: Int, parts: Int, start: Floats, tags: Int, width: Int, emissions: Floats, lengths: Ints,
    batch: Int, tokens: Int, workspace: Floats, size: Int, totals: Ints, results: Floats, paths: Ints, *, vectors: int,
) -> None:  # fmt: skip
    """Decode with a CRF: write the Viterbi tags to `paths` and their marginal probabilities to `results`.

    If `paths` is null, `results` gets every tag's marginal. `totals` gets each sequence's log partition, in float64.
    """
    tables = _Tables(tags, width, start)
    for sequence, first, length in sequences(lengths, batch, tokens, part, parts):
        chain = _Chain(tables, vectors, emissions + first * tags, length, workspace + part * size)
        with b.when(paths.given):
            chain.viterbi(paths + first)
        totals.pointing_to("double")[sequence] = chain.forward()
        for position in chain.backward():
            token = first + position
            for chosen in b.either(paths.given):
                if chosen:
                    results[token] = chain.marginals[paths[token]]
                else:
                    b.copy(results + token * tags, chain.marginals, tags)


@kernel
def likelihood(
    b: Builder, part: Int, parts: Int, start: Floats, tags: Int, width: Int, emissions: Floats, lengths: Ints,
    batch: Int, tokens: Int, workspace: Floats, size: Int, losses: Ints, paths: Ints,
    gradients: Floats, counts: Floats, product_workspace: Floats, product_size: Int, *, vectors: int,
) -> None:  # fmt: skip
    """Compute each sequence's CRF negative log-likelihood in float64 and, unless `gradients` is null, the gradients.

    `gradients` is for the emissions. `counts` is (threads, 4, width, width): the sum over threads of its first
    matrices, transposed, is the gradient of the transitions, and the others are scratch.
    """
    tables, square = _Tables(tags, width, start), width * width
    counts = counts + 4 * part * square
    b.copy(counts, None, 4 * square)
    sums, pending = (counts, counts + 2 * square, (tags + 1) * width), b.variable(0)

    def add_expected_counts() -> None:
        for at in b.range(0, (tags + 1) * width, b.lanes):
            b.store(counts + at, b.load(counts + at) + b.load(counts + square + at) * b.load(tables.weights_to + at))
            b.store(counts + square + at, b.splat(0.0))

    for sequence, first, length in sequences(lengths, batch, tokens, part, parts):
        chain = _Chain(tables, vectors, emissions + first * tags, length, workspace + part * size)
        loss, source = b.variable(chain.forward()), b.variable(tags)
        for position in b.range(length + 1):
            target = b.variable(tags)
            with b.when(position < length):
                target.set(paths[first + position])
                loss.add(-chain.emissions[position * tags + target.get()].to("double"))
            transition = target.get() * width + source.get()
            loss.add(-tables.scores_to[transition].to("double"))
            with b.when(gradients.given):
                counts[transition] = counts[transition] - 1.0
            source.set(target.get())
        losses.pointing_to("double")[sequence] = loss.get()
        with b.when(gradients.given):
            for position in chain.backward(counts):
                row, tag = gradients + (first + position) * tags, paths[first + position]
                b.copy(row, chain.marginals, tags)
                row[tag] = chain.marginals[tag] - 1.0
            products.weight_gradient(b.target, precision="float32").invoke(
                b, 0, 1, chain.sums(b.value(1)), 3 * width, tags + 1, chain.probabilities(b.value(0)), 3 * width, 0,
                length + 1, width, counts + square, width, 1, product_workspace + part * product_size,
            )  # fmt: skip
            pending.add(length + 1)
            with b.when(pending.get() >= _SUMMED_POSITIONS):
                add_expected_counts()
                summation.flush(*sums)
                pending.set(0)
    with b.when(gradients.given):
        add_expected_counts()
        summation.finish(*sums)


@kernel
def transition_gradient(
    b: Builder, part: Int, parts: Int, result: Floats, counts: Floats, shares: Int, states: Int, width: Int,
    factor: Float,
) -> None:  # fmt: skip
    """Sum the CRF transition gradients that `shares` threads left in `counts`, times `factor`, on one thread."""
    b.copy(result, None, states * states)
    for share in b.range(shares):
        for target in b.range(states):
            row = counts + (4 * share * width + target) * width
            for source in b.range(states):
                result[source * states + target] = result[source * states + target] + row[source] * factor
    result[states * states - 1] = 0.0  # the empty sequence has a fixed score
