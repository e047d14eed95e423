"""Kernels for max pooling over time in a batch of concatenated sequences. The caller has checked the lengths."""

import math
from collections.abc import Iterator

from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Floats, Int, Ints, Value


def sequences(lengths: Value, batch: Value, tokens: Value, part: Value, parts: Value) -> Iterator[tuple[Value, ...]]:
    """Emit a loop over the sequences assigned to thread `part` of `parts`, yielding (index, first token, length)."""
    b = lengths.builder
    first, stop = b.share(tokens + 1, part, parts)
    start = b.variable(0)
    for sequence in b.range(batch):
        with b.when((start.get() >= first) & (start.get() < stop)):
            yield sequence, start.get(), lengths[sequence]
        start.add(lengths[sequence])


@kernel
def maxima(
    b: Builder, part: Int, parts: Int, results: Floats, data: Floats, tokens: Int, width: Int, lengths: Ints, batch: Int
) -> None:
    """Max-pool each sequence. NaN counts as the largest value, and an empty sequence gives 0."""
    for sequence, first, length in sequences(lengths, batch, tokens, part, parts):
        for at, count in b.vectors(width):
            highest = b.variable(b.splat(b.select(length > 0, -math.inf, 0.0)))
            for token in b.range(first, first + length):
                values = b.load(data + token * width + at, count)
                highest.set(b.select(values.differs(values), values, b.max(highest.get(), values)))
            b.store(results + sequence * width + at, highest.get(), count)


@kernel
def gradients(
    b: Builder, part: Int, parts: Int, results: Floats, data: Floats, tokens: Int, width: Int, lengths: Ints,
    batch: Int, pooled: Floats, incoming: Floats,
) -> None:  # fmt: skip
    """Backpropagate max pooling: route each `incoming` gradient to the first token that has the `pooled` maximum."""
    for sequence, first, length in sequences(lengths, batch, tokens, part, parts):
        for at, count in b.vectors(width):
            highest = b.load(pooled + sequence * width + at, count)
            left = b.variable(b.load(incoming + sequence * width + at, count))
            for token in b.range(first, first + length):
                values = b.load(data + token * width + at, count)
                reached = values.equals(highest) | values.differs(values)
                b.store(results + token * width + at, b.select(reached, left.get(), 0.0), count)
                left.set(b.select(reached, 0.0, left.get()))
