"""A builder that generates one module of LLVM IR (loops, branches, SIMD vectors, memory) from Python-like code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rnnkit.kernels.target import Target
from rnnkit.kernels.values import Operand, Type, Value

# How many lanes of a vector lie inside the data: None for all of them.
Count = Value | int | None


@dataclass(slots=True)
class Variable:
    """A mutable variable in generated code. It is allocated on the stack, and LLVM promotes it to a register."""

    slot: Value
    type: Type

    def get(self) -> Value:
        return self.slot.builder.emit(self.type, f"load {self.type}, {self.slot}")

    def set(self, value: Operand) -> None:
        builder = self.slot.builder
        builder.write(f"store {builder.value(value, self.type)}, {self.slot}")

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)


class Builder:
    """Generates LLVM IR as text. `for i in b.range(n)` emits a loop and `with b.when(c)` a branch, around the body."""

    further_arguments: Value  # the words that a call passed after the kernel's declared parameters

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        self.imports: dict[str, Callable[[], int]] = {}  # symbol -> what loads it and gives its address
        self._definitions: dict[str, str] = {}
        self._body: list[str] = []
        self._slots: list[str] = []
        self._names = 0

    def text(self) -> str:
        attributes = 'attributes #0 = { nounwind noinline "no-builtins" "min-legal-vector-width"="512" }'
        return "\n".join([*self._definitions.values(), attributes])

    # Instructions and functions

    def write(self, instruction: str) -> None:
        self._body.append(instruction)

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def emit(self, result: Type, instruction: str) -> Value:
        name = "%" + self._name()
        self._body.append(f"{name} = {instruction}")
        return Value(self, result, name)

    def define(self, name: str, body: Callable[..., None], types: Sequence[Type], linkage: str = "internal") -> None:
        """Define the LLVM function `name`, whose instructions are emitted by calling `body(builder, *parameters)`."""
        self._definitions[name] = ""  # a function precedes those that it calls, so the entry comes first
        outer = self._body, self._slots
        self._body, self._slots = [], []
        parameters = [Value(self, each, "%" + self._name()) for each in types]
        body(self, *parameters)
        head = f"define {linkage} void @{name}({', '.join(map(str, parameters))}) #0 {{"
        self._definitions[name] = "\n  ".join([head, *self._slots, *self._body, "ret void\n}"])
        self._body, self._slots = outer

    def subroutine(self, name: str, body: Callable[..., None], *arguments: Value) -> None:
        """Emit a call to the internal LLVM function `name`, and define it from `body` on first use."""
        if name not in self._definitions:
            self.define(name, body, [argument.type for argument in arguments])
        self.write(f"call void @{name}({', '.join(map(str, arguments))})")

    def declare(self, name: str, result: Type, types: Sequence[Type]) -> None:
        self._definitions.setdefault(name, f"declare {result} @{name}({', '.join(map(str, types))})")

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        self.declare(name, result, [argument.type for argument in arguments])
        call = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result.scalar != "void":
            return self.emit(result, call)
        self.write(call)
        return Value(self, result, "")

    # Values

    def value(self, operand: Operand, like: Type | None = None) -> Value:
        """Convert a Python number to an IR constant of type `like` (default i64 or float), or broadcast a scalar."""
        if not isinstance(operand, Value):
            like = like or Type("float" if isinstance(operand, float) else "i64")
            return Value(self, like, like.literal(operand))
        return self.splat(operand, like.lanes) if like and like.lanes > operand.type.lanes else operand

    def unify(self, first: Operand, second: Operand) -> tuple[Value, Value]:
        types = [each.type for each in (first, second) if isinstance(each, Value)]
        like = max(types, key=lambda each: each.lanes, default=None)
        return self.value(first, like), self.value(second, like)

    def splat(self, operand: Operand, lanes: int | None = None) -> Value:
        """Broadcast a scalar to every lane of a SIMD vector."""
        lanes = lanes or self.lanes
        if not isinstance(operand, Value):
            return self.value(operand, Type("float" if isinstance(operand, float) else "i32", lanes))
        if operand.type.lanes == lanes:
            return operand
        vector = Type(operand.type.scalar, lanes)
        first = self.emit(vector, f"insertelement {vector} poison, {operand}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def iota(self, lanes: int | None = None) -> Value:
        """Return the constant i32 vector of lane indices: 0, 1, 2, ..."""
        lanes = lanes or self.lanes
        return Value(self, Type("i32", lanes), "<" + ", ".join(f"i32 {lane}" for lane in range(lanes)) + ">")

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Build a vector from the given lanes of the concatenation of `first` and `second`."""
        picks = ", ".join(f"i32 {lane}" for lane in lanes)
        result = Type(first.type.scalar, len(lanes))
        return self.emit(result, f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{picks}>")

    def lane(self, vector: Value, index: Operand) -> Value:
        return self.emit(Type(vector.type.scalar), f"extractelement {vector}, {self.value(index)}")

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        first, second = self.unify(yes, no)
        if condition.type.lanes > first.type.lanes:
            first, second = self.splat(first, condition.type.lanes), self.splat(second, condition.type.lanes)
        return self.emit(first.type, f"select {condition}, {first}, {second}")

    def min(self, value: Operand, limit: Operand) -> Value:
        """Emit the elementwise minimum of two values. The result is `value` if either is NaN."""
        value, limit = self.unify(value, limit)
        return self.select(limit < value, limit, value)

    def max(self, value: Operand, limit: Operand) -> Value:
        """Emit the elementwise maximum of two values. The result is `value` if either is NaN."""
        value, limit = self.unify(value, limit)
        return self.select(limit > value, limit, value)

    def apply(self, name: str, *arguments: Value) -> Value:
        """Emit a call to an LLVM intrinsic whose arguments and result have one type, such as sqrt or fabs."""
        return self.intrinsic(f"llvm.{name}.{arguments[0].type.suffix}", arguments[0].type, *arguments)

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
        """Reduce the lanes of a SIMD vector to one scalar with `combine`, by default addition."""
        while (half := vector.type.lanes // 2) > 1:
            low, high = (self.shuffle(vector, vector, range(start, start + half)) for start in (0, half))
            vector = combine(low, high)
        return combine(self.lane(vector, 0), self.lane(vector, 1))

    def reduce_each(self, vectors: list[Value], combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
        """Reduce each vector's lanes, and return the results as one vector. Their number is a power of two."""
        count = len(vectors)
        while len(vectors) > 1 or vectors[0].type.lanes > count:
            pairs = list(zip(vectors[::2], vectors[1::2] or vectors, strict=True))
            lanes = vectors[0].type.lanes * min(2, len(vectors))
            vectors = [combine(*(self.shuffle(*pair, range(odd, lanes, 2)) for odd in (0, 1))) for pair in pairs]
        return vectors[0]

    def variable(self, initial: Operand) -> Variable:
        value = self.value(initial)
        variable = Variable(self.array(str(value.type), 1), value.type)
        variable.set(value)
        return variable

    # Memory

    def array(self, scalar: str, size: int) -> Value:
        """Allocate an array on the stack, which lives until the function returns."""
        name = "%" + self._name()
        self._slots.append(f"{name} = alloca " + (scalar if size == 1 else f"[{size} x {scalar}], align 64"))
        return Value(self, Type(scalar, pointer=True), name)

    def mask(self, count: Value | int, lanes: int | None = None) -> Value:
        """Build a SIMD mask that is true in the first `count` lanes. `count` may be negative or exceed `lanes`."""
        lanes = lanes or self.lanes
        if isinstance(count, int):
            return self.iota(lanes) < max(min(count, lanes), 0)
        return self.iota(lanes) < self.max(self.min(count, lanes), 0).to("i32")

    def load(self, pointer: Value, count: Count = None, lanes: int | None = None, fill: float = 0) -> Value:
        """Emit a load of a SIMD vector from memory. Lanes past `count` are not read, and hold `fill`."""
        result = Type(pointer.type.scalar, lanes or self.lanes)
        if count is None:
            return self.emit(result, f"load {result}, {pointer}, align 1")
        mask = self.mask(count, result.lanes)
        return self.intrinsic(f"llvm.masked.load.{result.suffix}.p0", result, pointer, mask, self.value(fill, result))

    def store(self, pointer: Value, value: Value, count: Count = None) -> None:
        """Emit a store of a scalar or a SIMD vector to memory. Lanes past `count` are not written."""
        if count is None:
            self.write(f"store {value}, {pointer}, align 1")
        else:
            mask = self.mask(count, value.type.lanes)
            self.intrinsic(f"llvm.masked.store.{value.type.suffix}.p0", Type("void"), value, pointer, mask)

    def _strided(self, pointer: Value, stride: Operand, count: Count, lanes: int) -> tuple[Value, Value]:
        offsets = self.iota(lanes).to("i64") * stride
        pointers = self.emit(Type("ptr", lanes), f"getelementptr {pointer.type.scalar}, {pointer}, {offsets}")
        return pointers, self.mask(lanes if count is None else count, lanes)

    def gather(self, pointer: Value, stride: Operand, count: Count, lanes: int) -> Value:
        """Emit a load of a SIMD vector whose elements lie `stride` apart. Lanes past `count` are zero."""
        result = Type(pointer.type.scalar, lanes)
        arguments = *self._strided(pointer, stride, count, lanes), self.value(0, result)
        return self.intrinsic(f"llvm.masked.gather.{result.suffix}.v{lanes}p0", result, *arguments)

    def scatter(self, pointer: Value, stride: Operand, value: Value, count: Count) -> None:
        """Emit a store of a SIMD vector to elements that lie `stride` apart. Lanes past `count` are not written."""
        name = f"llvm.masked.scatter.{value.type.suffix}.v{value.type.lanes}p0"
        self.intrinsic(name, Type("void"), value, *self._strided(pointer, stride, count, value.type.lanes))

    def copy(self, destination: Value, source: Value | None, size: Value | int) -> None:
        """Copy `size` elements, or write zeros if there is no source."""
        zeros = self.value(0, Type(destination.type.scalar, self.lanes))
        for at, count in self.vectors(size):
            self.store(destination + at, zeros if source is None else self.load(source + at, count), count)

    def prefetch(self, pointer: Value, level: int = 1) -> None:
        """Prefetch a line into the cache of the given level. Any address is allowed."""
        flags = (self.value(flag, Type("i32")) for flag in (0, 4 - level, 1))
        self.intrinsic("llvm.prefetch.p0", Type("void"), pointer, *flags)

    # Control

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._name(), self._name()
        self.write(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.write(f"br label %{after}\n{after}:")

    def either(self, condition: Value) -> Iterator[bool]:
        """Emit an if/else. `for holds in b.either(c)` runs its body once per branch, with True and then False."""
        then, otherwise, after = self._name(), self._name(), self._name()
        self.write(f"br {condition}, label %{then}, label %{otherwise}\n{then}:")
        yield True
        self.write(f"br label %{after}\n{otherwise}:")
        yield False
        self.write(f"br label %{after}\n{after}:")

    def switch(self, value: Value, cases: Sequence[int]) -> Iterator[int]:
        """Emit a switch on `value`. `for case in b.switch(value, cases)` runs its body once to emit each case."""
        labels, after = {case: self._name() for case in cases}, self._name()
        table = " ".join(f"{value.type} {case}, label %{label}" for case, label in labels.items())
        self.write(f"switch {value}, label %{after} [{table}]")
        for case, label in labels.items():
            self.write(f"{label}:")
            yield case
            self.write(f"br label %{after}")
        self.write(f"{after}:")

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit a while loop around the body of a `with` block. `condition` emits the loop's test."""
        test, body, after = self._name(), self._name(), self._name()
        self.write(f"br label %{test}\n{test}:")
        self.write(f"br {condition()}, label %{body}, label %{after}\n{body}:")
        yield
        self.write(f"br label %{test}\n{after}:")

    def range(self, start: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Value]:
        """Emit a counted loop like Python's `range`, yielding its index. `step` must be positive."""
        if stop is None:
            start, stop = 0, start
        counter = self.variable(start)
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def vectors(self, size: Value | int, lanes: int | None = None) -> Iterator[tuple[Value, Count]]:
        """Emit a SIMD loop over `size` elements. Yields (offset, None) for full vectors, (offset, count) for a tail."""
        lanes = lanes or self.lanes
        rest = size % lanes
        whole = size - rest
        if isinstance(whole, Value) or whole:
            for at in self.range(0, whole, lanes):
                yield at, None
        if isinstance(rest, Value):
            with self.when(rest > 0):
                yield self.value(whole), rest
        elif rest:
            yield self.value(whole), rest

    def share(self, size: Operand, part: Value, parts: Value) -> tuple[Value, Value]:
        """Split `size` items into `parts` near-equal ranges, and return the start and stop of range number `part`."""
        return part * size // parts, (part + 1) * size // parts
