"""Symbolic values for generating kernels: scalars, SIMD vectors and pointers whose operators emit LLVM IR."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from rnnkit.kernels.builder import Builder


class Type(NamedTuple):
    """An LLVM type: a scalar, a vector of `lanes` scalars, or a pointer to scalars."""

    scalar: str
    lanes: int = 1
    pointer: bool = False

    def __str__(self) -> str:
        return "ptr" if self.pointer else self.scalar if self.lanes == 1 else f"<{self.lanes} x {self.scalar}>"

    @property
    def floating(self) -> bool:
        return self.scalar in ("float", "double") and not self.pointer

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the name of an LLVM intrinsic, such as "v8f32"."""
        scalar = {"float": "f32", "double": "f64", "bfloat": "bf16"}.get(self.scalar, self.scalar)
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def literal(self, number: float) -> str:
        if self.floating:
            with np.errstate(over="ignore"):
                rounded = float(np.float32(number)) if self.scalar == "float" else number
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            text = str(int(number))
        return text if self.lanes == 1 else f"splat ({self.scalar} {text})"


def _operator(integer: str, floating: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    """Make a binary operator method for `Value` that emits the given LLVM instruction for integers or for floats."""

    def method(self: Value, other: Operand) -> Value:
        left, right = self.builder.unify(self, other)[:: -1 if swap else 1]
        instruction = floating if left.type.floating else integer
        result = Type("i1", left.type.lanes) if "cmp" in instruction else left.type
        return self.builder.emit(result, f"{instruction} {left}, {right.name}")

    return method


_add, _subtract = _operator("add", "fadd contract"), _operator("sub", "fsub contract")
_multiply = _operator("mul", "fmul contract")


@dataclass(slots=True, eq=False)
class Value:
    """An LLVM value whose Python operators emit instructions. Numbers and scalars are broadcast to match vectors.

    Integers are signed and `>>` shifts zeros in. On a pointer, `+` and `[]` count in elements.
    """

    builder: Builder
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only when it runs: use Builder.when or Builder.select")

    def __add__(self, other: Operand) -> Value:
        if other == 0 and not self.type.floating:  # addresses have many such terms, and LLVM's time grows with its text
            return self
        if self.type.pointer:
            offset = self.builder.value(other)
            return self.builder.emit(self.type, f"getelementptr {self.type.scalar}, {self}, {offset}")
        return _add(self, other)

    def __sub__(self, other: Operand) -> Value:
        return self + -other if self.type.pointer else _subtract(self, other)

    def __neg__(self) -> Value:
        return self.builder.emit(self.type, f"fneg {self}") if self.type.floating else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__
    __rsub__ = _operator("sub", "fsub contract", swap=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", swap=True)
    __floordiv__ = _operator("sdiv")
    __mod__ = _operator("srem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    signed_shift = _operator("ashr")  # to the right, keeping the sign
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")
    differs = _operator("icmp ne", "fcmp une")

    def __getitem__(self, index: Operand) -> Value:
        return self.builder.load(self + index, lanes=1)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.builder.store(self + index, self.builder.value(value, Type(self.type.scalar)))

    def to(self, scalar: str, unsigned: bool = False) -> Value:
        """Convert each lane to another scalar type; a pointer converts to its address."""
        source, result = self.type, Type(scalar, self.type.lanes)
        if source == result:
            return self
        if source.pointer:
            instruction = "ptrtoint"
        elif source.floating and scalar.startswith("i"):
            saturating = f"llvm.fptosi.sat.{result.suffix}.{source.suffix}"
            return self.builder.intrinsic(saturating, result, self)
        elif source.floating:
            instruction = "fpext" if scalar == "double" else "fptrunc"
        elif result.floating:
            instruction = "uitofp" if unsigned or source.scalar == "i1" else "sitofp"
        elif int(scalar[1:]) < int(source.scalar[1:]):
            instruction = "trunc"
        else:
            instruction = "zext" if unsigned or source.scalar == "i1" else "sext"
        return self.builder.emit(result, f"{instruction} {self} to {result}")

    def view(self, scalar: str, lanes: int | None = None) -> Value:
        """Reinterpret this value's bits as another scalar or vector type (a bitcast)."""
        result = Type(scalar, lanes or self.type.lanes)
        return self.builder.emit(result, f"bitcast {self} to {result}")

    def pointing_to(self, scalar: str) -> Value:
        """Cast this pointer or integer address to a pointer to the type `scalar`."""
        result = Type(scalar, pointer=True)
        if self.type.pointer:
            return Value(self.builder, result, self.name)
        return self.builder.emit(result, f"inttoptr {self} to ptr")

    @property
    def given(self) -> Value:
        """A run-time boolean that is true if this pointer is not null."""
        return self.to("i64").differs(0)


Operand = Value | float

# The types that a kernel's parameters are annotated with.
Int = Annotated[Value, Type("i64")]
Float = Annotated[Value, Type("float")]
Ints = Annotated[Value, Type("i64", pointer=True)]
Floats = Annotated[Value, Type("float", pointer=True)]
