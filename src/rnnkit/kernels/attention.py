"""Kernels for multi-head dot-product attention between two batches of unpadded, variable-length sequences.

A row of queries, keys or values is `heads` runs of `size` numbers, each of which fits in registers. The caller has
checked the lengths.
"""

from collections.abc import Iterator
from typing import NamedTuple

from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.softmax import exponentiate, largest
from rnnkit.kernels.values import Floats, Int, Ints, Value


class _Place(NamedTuple):
    """The memory offsets of one attention head of one query, and of the keys that this query attends to."""

    query: Value
    first_key: Value
    keys: Value
    stride: Value

    def rows(self) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over the keys that the query attends to, yielding each key's index and memory offset."""
        for key in self.keys.builder.range(self.keys):
            yield key, self.first_key + key * self.stride


def _places(
    query_lengths: Value, key_lengths: Value, batch: Value, heads: Value, size: int, part: Value, parts: Value
) -> Iterator[_Place]:
    """Emit a loop over this thread's (query, head) pairs. One thread owns a sequence's head, to avoid races."""
    b, stride = batch.builder, heads * size
    first_query, first_key = b.variable(0), b.variable(0)
    for sequence in b.range(batch):
        for head in b.range(heads):
            with b.when(((sequence + head * (batch < parts * 4).to("i64")) % parts).equals(part)):
                for query in b.range(first_query.get(), first_query.get() + query_lengths[sequence]):
                    at = head * size
                    yield _Place(query * stride + at, first_key.get() * stride + at, key_lengths[sequence], stride)
        first_query.add(query_lengths[sequence])
        first_key.add(key_lengths[sequence])


class _Head(NamedTuple):
    """Emits unrolled SIMD operations on the `size` features of one attention head."""

    b: Builder
    size: int

    def _spans(self) -> list[tuple[int, int | None]]:
        lanes = self.b.lanes
        return [(at, None if at + lanes <= self.size else self.size - at) for at in range(0, self.size, lanes)]

    def load(self, row: Value) -> list[Value]:
        return [self.b.load(row + at, count) for at, count in self._spans()]

    def store(self, row: Value, vectors: list[Value]) -> None:
        for (at, count), vector in zip(self._spans(), vectors, strict=True):
            self.b.store(row + at, vector, count)

    def products(self, results: Value, vectors: list[Value], matrix: Value, place: _Place) -> None:
        """Write to `results` the dot product of `vectors` with each key or value of the sequence in `matrix`."""
        for key, at in place.rows():
            first, *others = map(Value.__mul__, vectors, self.load(matrix + at), strict=True)
            results[key] = self.b.reduce(sum(others, first))

    def weigh(self, weights: Value, query: list[Value], keys: Value, place: _Place) -> Value:
        """Write a query's unnormalised attention weights, and return the factor that makes them sum to 1."""
        self.products(weights, query, keys, place)
        return 1.0 / self.b.max(exponentiate(weights, weights, place.keys, largest(weights, place.keys)), 1.0)

    def mix(self, weights: Value, matrix: Value, place: _Place) -> list[Value]:
        """Sum the sequence's keys or values in `matrix`, each multiplied by its entry in `weights`."""
        sums = [self.b.variable(self.b.splat(0.0)) for _ in self._spans()]
        for key, at in place.rows():
            for total, vector in zip(sums, self.load(matrix + at), strict=True):
                total.add(vector * weights[key])
        return [total.get() for total in sums]

    def scatter_add(self, matrix: Value, weights: Value, vectors: list[Value], place: _Place) -> None:
        """Add `vectors` times `weights[key]` to the row of each of the sequence's keys in the gradient `matrix`."""
        for key, at in place.rows():
            weight, row = weights[key], matrix + at
            self.store(row, [old + new * weight for old, new in zip(self.load(row), vectors, strict=True)])


@kernel
def attend(
    b: Builder, part: Int, parts: Int, results: Floats, queries: Floats, keys: Floats, values: Floats,
    query_lengths: Ints, key_lengths: Ints, batch: Int, heads: Int, workspace: Floats, longest: Int, *, size: int,
) -> None:  # fmt: skip
    """Compute scaled dot-product attention. `workspace` has `longest` floats per thread, at least one for each key."""
    head, weights = _Head(b, size), workspace + part * longest
    for place in _places(query_lengths, key_lengths, batch, heads, size, part, parts):
        factor = head.weigh(weights, [each * size**-0.5 for each in head.load(queries + place.query)], keys, place)
        head.store(results + place.query, [each * factor for each in head.mix(weights, values, place)])


@kernel
def gradients(
    b: Builder, part: Int, parts: Int, for_queries: Floats, for_keys: Floats, for_values: Floats, incoming: Floats,
    queries: Floats, keys: Floats, values: Floats, query_lengths: Ints, key_lengths: Ints, batch: Int, heads: Int,
    workspace: Floats, longest: Int, *, size: int,
) -> None:  # fmt: skip
    """Compute the gradients of attention's queries, keys and values, recomputing the attention weights.

    `for_keys` and `for_values` start at 0. `workspace` has `2 * longest` floats per thread.
    """
    head, weights = _Head(b, size), workspace + 2 * part * longest
    slopes = weights + longest
    for place in _places(query_lengths, key_lengths, batch, heads, size, part, parts):
        query = [each * size**-0.5 for each in head.load(queries + place.query)]
        factor = head.weigh(weights, query, keys, place)
        gradient = [each * factor for each in head.load(incoming + place.query)]
        head.products(slopes, gradient, values, place)
        head.scatter_add(for_values, weights, gradient, place)
        total = b.variable(b.splat(0.0))
        for at, count in b.vectors(place.keys):
            total.add(b.load(weights + at, count) * b.load(slopes + at, count))
        mean = b.reduce(total.get()) * factor
        for at, count in b.vectors(place.keys):
            b.store(slopes + at, b.load(weights + at, count) * (b.load(slopes + at, count) - mean), count)
        head.store(for_queries + place.query, [each * size**-0.5 for each in head.mix(slopes, keys, place)])
        head.scatter_add(for_keys, slopes, query, place)
