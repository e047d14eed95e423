"""Generates the machine code of one fused loop nest, for one sequence and one time step.

Vectors run along the axis where that costs least. One more axis, the *inner* one, is looped over with a strip of a few
vectors held in registers. Sums along the inner axis stay in those registers. Sums along the vector axis are finished
for a block of inner indices at once, by transposing. Any other axes are plain loops around all that.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from rnnkit.compiler.geometry import Geometry, coalesced, concrete, is_free
from rnnkit.compiler.graph import Node
from rnnkit.compiler.primitives import PRIMITIVES, emitter_of
from rnnkit.compiler.stages import ACCUMULATED_AREAS, LOCAL_AREAS, TYPICAL_LENGTH, Access, Cumsum, Loop, Place, Write
from rnnkit.kernels.builder import Builder, Count, Variable
from rnnkit.kernels.values import Value

_REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (Value.__add__, 0.0),
    "max": (PRIMITIVES["maximum"].emit, -math.inf),
}
# Costs in vector operations, for a typical number of lanes.
_LANES = 16
_GATHER_COST = 32
_HORIZONTAL_COST = 6


class Nest(NamedTuple):
    """The order of a loop's axes. Each access has its geometry over (*outer axes, inner axis, vector axis)."""

    geometries: dict[Access, Geometry]
    cost: float


def _cost(loop: Loop, geometries: Mapping[Access, Geometry]) -> float:
    *outer, inner, width = (concrete(size, TYPICAL_LENGTH) for size in next(iter(geometries.values())).shape)
    vectors, cost = -(-width // _LANES), float(len(loop.nodes()))
    for access in loop.accesses:
        *_, along_inner, along_vector = geometries[access].strides
        cost += _GATHER_COST * (along_vector not in (0, 1)) / (1 if along_inner else inner)
    cost += _HORIZONTAL_COST / vectors * sum(not geometries[each.access].strides[-1] for each in loop.writes)
    return cost * vectors * inner * math.prod(outer)


def nest_of(loop: Loop) -> Nest:
    accesses = list(dict.fromkeys(loop.accesses))
    merged = coalesced(*(each.geometry for each in accesses))
    missing = max(2 - len(merged[0].shape), 0)
    merged = [Geometry((1,) * missing + each.shape, (0,) * missing + each.strides, each.offset) for each in merged]
    axes, nests = range(len(merged[0].shape)), []
    for vector in axes[-1:] if missing else axes[::-1]:
        order = [*(axis for axis in axes if axis != vector), vector]
        geometries = {access: each.picked(order) for access, each in zip(accesses, merged, strict=True)}
        nests.append(Nest(geometries, _cost(loop, geometries)))
    return min(nests, key=lambda each: each.cost)


def _number(value: Node) -> float:
    """Evaluate a node that depends on nothing but constants."""
    if value.base.op == "constant":
        return value.base.value
    args = (torch.tensor(_number(arg), dtype=torch.float32, device="cpu") for arg in value.base.args)
    return float(PRIMITIVES[value.base.op].reference(*args))


Pointers = dict[Access, Value]
Starts = dict[Access, Value]  # for each reduction, whether nothing has been written to its result yet


class _Emitter:
    def __init__(self, b: Builder, loop: Loop, length: Value) -> None:
        self.b, self.loop, self.length = b, loop, length
        self.geometries, self.nodes = nest_of(loop).geometries, loop.nodes()
        *self.outer, self.inner, self.width = next(iter(self.geometries.values())).shape
        self.lanes = min(b.lanes, 1 << (self.width - 1).bit_length())
        self.block = min(self.lanes, 1 << (self.inner - 1).bit_length())
        reductions = [each for each in loop.writes if each.reduction]
        # Reductions by the axes that they run along: the vector axis, the inner one, or both.
        self.across = [each for each in reductions if self._moves(each.access) == (True, False)]
        self.down = [each for each in reductions if self._moves(each.access) == (False, True)]
        self.whole = [each for each in reductions if self._moves(each.access) == (False, False)]
        held = len(self.down) + sum(self._moves(each) == (False, True) for each in loop.reads.values())
        work = sum(
            1 if each.is_elementwise and PRIMITIVES[each.op].cheap else 4 * each.is_elementwise for each in self.nodes
        )
        registers = 8 * b.target.tile_vectors
        fitting = (n for n in (4, 2) if n * (held + 1) < registers - 4 and n * work <= 100)
        self.strip = next(fitting, 1) if self.inner > 1 else 1
        self.is_one_strip = (
            self.width <= self.strip * self.lanes and not is_free(self.inner) and not self.inner % self.block
        )

    def _moves(self, access: Access) -> tuple[bool, bool]:
        """Tell whether an access moves along the inner axis, and along the vector axis."""
        *_, inner, vector = self.geometries[access].strides
        return bool(inner), bool(vector)

    def _size(self, size: int) -> Value | int:
        return concrete(size, self.length)

    def _advanced(self, pointers: Pointers, axis: int, index: Value | int) -> Pointers:
        strides = {access: self.geometries[access].strides[axis] for access in pointers}
        return {each: at + index * self._size(strides[each]) if strides[each] else at for each, at in pointers.items()}

    def _load(self, pointer: Value, stride: int, count: Count, lanes: int) -> Value:
        if stride == 0 or lanes == 1:
            return self.b.splat(pointer[0], lanes)
        if stride == 1:
            return self.b.load(pointer, count, lanes)
        return self.b.gather(pointer, self._size(stride), count, lanes)

    def _store(
        self, write: Write, pointer: Value, stride: int, value: Value, count: Count, start: Value | None
    ) -> None:
        """Write a value, or combine it with what is there if the write accumulates or continues a reduction."""
        lanes = value.type.lanes
        if write.access.place.area in ACCUMULATED_AREAS:
            value = value + self._load(pointer, stride, count, lanes)
        elif write.reduction and start is not None:
            combined = _REDUCTIONS[write.reduction][0](self._load(pointer, stride, count, lanes), value)
            value = self.b.select(start, value, combined)
        if stride == 1 or lanes == 1:
            self.b.store(pointer, value, count)
        else:
            self.b.scatter(pointer, self._size(stride), value, count)

    def emit(self, pointers: Pointers, starts: Starts, axis: int = 0) -> None:
        if axis == len(self.outer):
            self._plane(pointers, starts)
            return
        for index in self.b.range(self._size(self.outer[axis])):
            self.emit(self._advanced(pointers, axis, index), self._continued(starts, axis, index), axis + 1)

    def _continued(self, starts: Starts, axis: int, index: Value) -> Starts:
        """Note that the reductions along `axis` start only where its `index` is 0."""
        along = [
            each.access
            for each in self.loop.writes
            if each.reduction and not self.geometries[each.access].strides[axis]
        ]
        return starts | {each: starts[each] & index.equals(0) if each in starts else index.equals(0) for each in along}

    def _empty(self, write: Write) -> Value:
        return self.b.splat(_REDUCTIONS[write.reduction][1], self.lanes)

    def _plane(self, pointers: Pointers, starts: Starts) -> None:
        b, inner = self.b, self._size(self.inner)
        totals = {each: b.variable(self._empty(each)) for each in self.whole}
        partials = {each: b.array("float", self.block * self.lanes) for each in self.across}
        blocked = bool(self.across) and self.inner > self.block
        for first in b.range(0, inner, self.block) if blocked else [b.value(0)]:
            height = self.block if blocked else inner
            if blocked and (is_free(self.inner) or self.inner % self.block):
                height = b.min(inner - first, self.block)
            here = self._advanced(pointers, -2, first)
            continued = self._continued(starts, -2, first) if blocked else starts
            for write, partial in partials.items():  # a single strip overwrites every row
                for row in range(0 if self.is_one_strip else self.block):
                    b.store(partial + row * self.lanes, self._empty(write))
            for at, counts in self._strips():
                self._strip(self._advanced(here, -1, at), counts, height, continued, totals, partials)
            for write, partial in partials.items():
                rows = [b.load(partial + row * self.lanes, lanes=self.lanes) for row in range(self.block)]
                results = b.reduce_each(rows, _REDUCTIONS[write.reduction][0])
                count = None if isinstance(height, int) and height == self.block else height
                stride = self.geometries[write.access].strides[-2]
                self._store(write, here[write.access], stride, results, count, starts.get(write.access))
        for write, total in totals.items():
            result = b.reduce(total.get(), _REDUCTIONS[write.reduction][0]) if self.lanes > 1 else total.get()
            self._store(write, pointers[write.access], 0, result, None, starts.get(write.access))

    def _strips(self) -> Iterator[tuple[Value, list[Count]]]:
        """Emit a loop along the vector axis. Yields each strip's offset, and the lanes in use in its vectors."""
        b, width, step = self.b, self._size(self.width), self.strip * self.lanes
        rest = width % step
        if isinstance(width, Value) or width >= step:
            for at in b.range(0, width - rest, step):
                yield at, [None] * self.strip
        if isinstance(rest, Value):
            for at, count in b.vectors(rest, self.lanes):
                yield at + (width - rest), [count]
        elif rest:
            whole, last = divmod(rest, self.lanes)
            yield b.value(width - rest), [*[None] * whole, *[last] * bool(last)]

    def _read(self, pointers: Pointers, counts: Sequence[Count], along_inner: bool) -> dict[Node, list[Value]]:
        """Load a strip of each value that moves along the inner axis, or of each that does not."""
        values = {}
        for value, access in self.loop.reads.items():
            if self._moves(access)[0] == along_inner:
                stride = self.geometries[access].strides[-1]
                used = counts if stride else counts[:1]
                loaded = [
                    self._load(self._vector(pointers, access, at), stride, n, self.lanes) for at, n in enumerate(used)
                ]
                values[value] = loaded * (len(counts) // len(used))
        return values

    def _vector(self, pointers: Pointers, access: Access, at: int) -> Value:
        stride = self.geometries[access].strides[-1]
        return pointers[access] + self._size(at * self.lanes * stride) if at else pointers[access]

    def _write(
        self, write: Write, pointers: Pointers, values: Sequence[Value], counts: Sequence[Count], starts: Starts
    ) -> None:
        stride = self.geometries[write.access].strides[-1]
        for at, (value, count) in enumerate(zip(values, counts, strict=True)):
            self._store(write, self._vector(pointers, write.access, at), stride, value, count, starts.get(write.access))

    def _strip(
        self,
        pointers: Pointers,
        counts: Sequence[Count],
        height: Value | int,
        starts: Starts,
        totals: Mapping[Write, Variable],
        partials: Mapping[Write, Value],
    ) -> None:
        b, fixed = self.b, self._read(pointers, counts, along_inner=False)
        columns = {each: [b.variable(self._empty(each)) for _ in counts] for each in self.down}
        for row in b.range(height) if self.inner > 1 else [b.value(0)]:
            here = self._advanced(pointers, -2, row)
            values = fixed | self._read(here, counts, along_inner=True)
            for each in self.nodes:
                if not each.sources:
                    values[each] = [b.splat(_number(each), self.lanes)] * len(counts)
                elif each not in values:
                    values[each] = list(map(emitter_of(each), *(values[arg] for arg in each.args), strict=True))
            for write in self.loop.writes:
                results = values[write.value]
                if write in columns:
                    for column, result in zip(columns[write], results, strict=True):
                        column.set(_REDUCTIONS[write.reduction][0](column.get(), result))
                elif write in totals:
                    totals[write].set(
                        _REDUCTIONS[write.reduction][0](totals[write].get(), self._folded(write, results, counts))
                    )
                elif write in partials:
                    partial = partials[write] + row * self.lanes
                    earlier = [] if self.is_one_strip else [b.load(partial, lanes=self.lanes)]
                    b.store(partial, self._folded(write, [*earlier, *results], [*[None] * len(earlier), *counts]))
                else:
                    self._write(write, here, results, counts, starts)
        for write, variables in columns.items():
            self._write(write, pointers, [each.get() for each in variables], counts, starts)

    def _folded(self, write: Write, vectors: Sequence[Value], counts: Sequence[Count]) -> Value:
        """Combine the vectors of a strip into one, leaving out the lanes past the end."""
        b, (combine, empty) = self.b, _REDUCTIONS[write.reduction]
        pairs = zip(vectors, counts, strict=True)
        total, *others = (
            each if count is None else b.select(b.mask(count, self.lanes), each, empty) for each, count in pairs
        )
        for each in others:
            total = combine(total, each)
        return total


def emit_loop(loop: Loop, rows: Mapping[Place, Value], length: Value, tile: Value | None) -> None:
    """Emit a loop nest, given the address of each of its places. `tile` is the tile's index, if the pass has tiles."""
    pointers = {each: rows[each.place] + concrete(each.geometry.offset, length) for each in loop.accesses}
    starts = {}
    if tile is not None:
        pointers = {each: at + tile * each.per_tile for each, at in pointers.items()}
        across = (each.access for each in loop.writes if each.reduction and each.access.place.area not in LOCAL_AREAS)
        starts = {each: tile.equals(0) for each in across if not each.per_tile}
    _Emitter(length.builder, loop, length).emit(pointers, starts)


def emit_cumsum(stage: Cumsum, source: Value, result: Value, length: Value) -> None:
    b, (outer, size, inner) = length.builder, (concrete(each, length) for each in stage.shape)
    lanes = 1 if stage.shape[2] == 1 else b.lanes
    for first in b.range(outer):
        for offset, count in b.vectors(inner, lanes):
            total = b.variable(b.splat(0.0, lanes))
            for index in b.range(size):
                at = (first * size + (size - 1 - index if stage.from_end else index)) * inner + offset
                total.add(b.load(source + at, count, lanes))
                b.store(result + at, total.get(), count)
