"""A kernel is a Python function that writes a native one.

    @kernel
    def scale(b: Builder, values: Floats, size: Int, factor: Float, *, square: bool) -> None:
        for at, count in b.vectors(size):
            vector = b.load(values + at, count) * factor
            b.store(values + at, vector * vector if square else vector, count)

    task = [scale(square=True).call(tensor, tensor.numel(), 0.5)]
    Program([task])()

Positional parameters are given when the code runs. Keyword-only ones are fixed when it is compiled.
Compiled code checks nothing: whoever hands over a tensor has checked its device, type, shape and strides.
"""

import inspect
import operator
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from types import NoneType
from typing import Any, get_args

import numpy as np
from torch import Tensor

from rnnkit.kernels import jit
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.target import Target, host
from rnnkit.kernels.values import Operand, Type, Value

Argument = int | float | Tensor | np.ndarray | None
Call = list[int]  # the address of a kernel, the number of its arguments, and the arguments as 64-bit words

_WORDS = Type("i64", pointer=True)


class Kernel:
    """One function for one target. Natively it takes a single pointer to its arguments, a word for each."""

    def __init__(self, body: Callable[..., None], fixed: dict[str, Hashable], target: Target) -> None:
        self._body, self._fixed, self.target = body, fixed, target
        _, *parameters = inspect.signature(body).parameters.values()
        self._types: list[Type] = [get_args(p.annotation)[1] for p in parameters if p.kind is not p.KEYWORD_ONLY]

    def _entry(self, b: Builder, words: Value) -> None:
        arguments = []
        for index, kind in enumerate(self._types):
            word = words[index]
            if kind.pointer:
                word = word.pointing_to(kind.scalar)
            arguments.append(word.to("i32").view("float") if kind.floating else word)
        b.further_arguments = words + len(arguments)
        self._body(b, *arguments, **self._fixed)

    @cached_property
    def _module(self) -> tuple[str, dict[str, Callable[[], int]]]:
        builder = Builder(self.target)
        builder.define(jit.ENTRY, self._entry, [_WORDS], linkage="external")
        return builder.text(), builder.imports

    @property
    def text(self) -> str:
        """The LLVM text."""
        return self._module[0]

    @cached_property
    def address(self) -> int:
        text, imports = self._module
        return jit.load(text, self.target, {symbol: load() for symbol, load in imports.items()})

    def converters(self, *arguments: type) -> list[Callable[[Any], int]]:
        """For arguments of these types, the functions that convert each to a 64-bit word."""
        return [_converter(argument, kind) for argument, kind in zip(arguments, self._types, strict=True)]

    def call(self, *arguments: Argument, further: Sequence[int] = ()) -> Call:
        """Encode a call for a `Program`. It holds addresses only, so the caller keeps the arrays alive."""
        words = list(map(operator.call, self.converters(*map(type, arguments)), arguments, strict=True))
        return [self.address, len(words) + len(further), *words, *further]

    def invoke(self, b: Builder, *arguments: Operand) -> None:
        """Call this kernel from the one that `b` is writing."""
        assert len(arguments) == len(self._types)
        symbol = "rnnkit_" + jit.fingerprint(self.text, self.target)
        b.imports[symbol] = lambda: self.address
        words = b.array("i64", len(arguments))
        write_arguments(words, arguments)
        b.intrinsic(symbol, Type("void"), words)


def kernel(body: Callable[..., None]) -> Callable[..., Kernel]:
    """Decorate a function that writes a kernel. The result takes the fixed parameters, and optionally `target`."""

    @cache
    def specialise(target: Target, fixed: tuple[tuple[str, Hashable], ...]) -> Kernel:
        return Kernel(body, dict(fixed), target)

    return lambda target=None, **fixed: specialise(target or host(), tuple(fixed.items()))


def _converter(argument: type, kind: Type) -> Callable[[Any], int]:
    """Choose a converter by parameter type, so that a number given as a tensor is passed by value."""
    if kind.floating:
        return lambda number: int.from_bytes(struct.pack("<f", number), "little")
    if kind.pointer and issubclass(argument, Tensor):
        return Tensor.data_ptr
    if kind.pointer and issubclass(argument, np.ndarray):
        return lambda array: array.__array_interface__["data"][0]
    return bool if argument is NoneType else int


def write_arguments(words: Value, arguments: Sequence[Operand]) -> None:
    for index, argument in enumerate(arguments):
        value = words.builder.value(argument)
        words[index] = value.view("i32").to("i64", unsigned=True) if value.type.floating else value.to("i64")


def invoke_at(address: Value, words: Value) -> None:
    """Call the kernel at an address that is known only when the code runs."""
    address.builder.write(f"call void {address.pointing_to('i8').name}({words})")


def invoke_with(address: Value, arguments: Sequence[Operand]) -> None:
    words = address.builder.array("i64", len(arguments))
    write_arguments(words, arguments)
    invoke_at(address, words)
