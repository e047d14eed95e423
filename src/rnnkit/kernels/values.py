"""Values inside a kernel: numbers, vectors and pointers whose Python operators write LLVM instructions."""

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from rnnkit.kernels.builder import Builder


class Type(NamedTuple):
    """An LLVM scalar, a vector of `lanes` of them, or a pointer to them."""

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
        """The type as it is spelled in the name of an intrinsic."""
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


@dataclass(slots=True, eq=False)
class Value:
    """The result of an instruction. Python numbers and scalars are widened to the other operand's type.

    Integers are signed and `>>` shifts zeros in. On a pointer, `+` and `[]` count in elements.
    """

    builder: Builder
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only when it runs: use Builder.when or Builder.select")

    def _binary(self, other: Operand, integer: str, floating: str = "", swap: bool = False) -> Value:
        left, right = self.builder.unify(self, other)
        if swap:
            left, right = right, left
        instruction = floating if left.type.floating else integer
        result = Type("i1", left.type.lanes) if "cmp" in instruction else left.type
        return self.builder.emit(result, f"{instruction} {left}, {right.name}")

    def __add__(self, other: Operand) -> Value:
        if self.type.pointer:
            offset = self.builder.value(other)
            return self.builder.emit(self.type, f"getelementptr {self.type.scalar}, {self}, {offset}")
        return self._binary(other, "add", "fadd contract")

    def __radd__(self, other: Operand) -> Value:
        return self + other

    def __sub__(self, other: Operand) -> Value:
        return self + -other if self.type.pointer else self._binary(other, "sub", "fsub contract")

    def __rsub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", "fsub contract", swap=True)

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mul", "fmul contract")

    def __rmul__(self, other: Operand) -> Value:
        return self * other

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", "fdiv")

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary(other, "", "fdiv", swap=True)

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary(other, "sdiv")

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "srem")

    def __neg__(self) -> Value:
        return self.builder.emit(self.type, f"fneg {self}") if self.type.floating else 0 - self

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor")

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "lshr")

    def signed_shift(self, other: Operand) -> Value:
        """Shift right, keeping the sign."""
        return self._binary(other, "ashr")

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "icmp slt", "fcmp olt")

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sle", "fcmp ole")

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sgt", "fcmp ogt")

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sge", "fcmp oge")

    def equals(self, other: Operand) -> Value:
        return self._binary(other, "icmp eq", "fcmp oeq")

    def differs(self, other: Operand) -> Value:
        return self._binary(other, "icmp ne", "fcmp une")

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
        """The same bits as another type."""
        result = Type(scalar, lanes or self.type.lanes)
        return self.builder.emit(result, f"bitcast {self} to {result}")

    def pointing_to(self, scalar: str) -> Value:
        """This pointer, or this address, as a pointer to `scalar`."""
        result = Type(scalar, pointer=True)
        if self.type.pointer:
            return Value(self.builder, result, self.name)
        return self.builder.emit(result, f"inttoptr {self} to ptr")

    @property
    def given(self) -> Value:
        """Whether a pointer is not null."""
        return self.to("i64").differs(0)


Operand = Value | float

# The types that a kernel's parameters are annotated with.
Int = Annotated[Value, Type("i64")]
Float = Annotated[Value, Type("float")]
Ints = Annotated[Value, Type("i64", pointer=True)]
Floats = Annotated[Value, Type("float", pointer=True)]
