"""Runs kernels on PyTorch's threads.

A program is a list of phases that run one after another. A phase is a list of tasks that run in parallel, and a task
is a list of calls. However much it holds, running a program is one call from Python.
"""

import ctypes
import os
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch

from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import Call, invoke_at, kernel
from rnnkit.kernels.target import Target, host
from rnnkit.kernels.values import Int, Ints, Type, Value

Task = Sequence[Call]
Phase = Sequence[Task]

MAX_ARGUMENTS = 8192
_SLOT_SHIFT = 50


def slot(index: int) -> int:
    """Return a placeholder that a `Program` replaces by its run-time argument `index`. Offsets may be added to it."""
    return (index + 1) << _SLOT_SHIFT


@contextmanager
def _denormals_flushed(b: Builder) -> Iterator[None]:
    """Flush denormals to zero: vanishing gradients produce them, and they can be a hundred times slower."""
    void = Type("void")
    if b.target.arm:
        saved = b.intrinsic("llvm.aarch64.get.fpcr", Type("i64"))
        b.intrinsic("llvm.aarch64.set.fpcr", void, saved | 1 << 24)
        yield
        b.intrinsic("llvm.aarch64.set.fpcr", void, saved)
    else:
        saved, flushing = b.array("i32", 1), b.array("i32", 1)
        b.intrinsic("llvm.x86.sse.stmxcsr", void, saved)
        flushing[0] = saved[0] | 0x8040
        b.intrinsic("llvm.x86.sse.ldmxcsr", void, flushing)
        yield
        b.intrinsic("llvm.x86.sse.ldmxcsr", void, saved)


def _run_tasks(b: Builder, first: Value, stop: Value, context: Value) -> None:
    phase, slots = context[0].pointing_to("i64"), context[1].pointing_to("i64")
    words = b.array("i64", MAX_ARGUMENTS)
    with _denormals_flushed(b):
        for task in b.range(first, stop):
            call = b.variable(phase + phase[task + 2])
            with b.repeat(lambda call=call: call.get()[0].differs(0)):  # type: ignore[misc]
                for index in b.range(call.get()[1]):
                    word = words[index] = call.get()[index + 2]
                    with b.when(word >= slot(0)):
                        words[index] = slots[(word >> _SLOT_SHIFT) - 1] + (word & slot(0) - 1)
                invoke_at(call.get()[0], words)
                call.add(call.get()[1] + 2)


@kernel
def dispatch(b: Builder, parallel_for: Int, phases: Int, program: Ints) -> None:
    """Interpret an encoded `Program`: run its phases in order, and each phase's tasks on PyTorch's thread pool.

    A phase is encoded as its size in words, its number of tasks, their offsets, and each one's calls, ended by a zero.
    """
    context = b.array("i64", 2)
    context[1] = b.further_arguments.to("i64")  # the slots
    phase = b.variable(program)
    for _ in b.range(phases):
        context[0] = phase.get().to("i64")
        tasks = phase.get()[1]
        for parallel in b.either((tasks > 1) & parallel_for.differs(0)):
            if parallel:
                function = parallel_for.pointing_to("i8").name
                b.emit(Type("i32"), f"call i32 {function}(i64 0, {tasks}, i64 1, ptr @tasks, {context})")
            else:
                b.subroutine("tasks", _run_tasks, b.value(0), tasks, context)
        phase.add(phase.get()[0])


@cache
def _entry(target: Target) -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(dispatch(target).address)


@cache
def _packer(slots: int) -> Callable[..., bytes]:
    return struct.Struct(f"{slots + 3}q").pack


class _Threads:
    """Holds the address of PyTorch's `torch_parallel_for`, or 0 in a forked child, which must run serially."""

    parallel_for = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value or 0


def _use_one_thread() -> None:
    """Switch a forked child to one thread, as a DataLoader does, since the parent's thread pool is gone."""
    _Threads.parallel_for = 0
    torch.set_num_threads(1)


os.register_at_fork(after_in_child=_use_one_thread)


def threads() -> int:
    """Return the number of threads that kernels may use: PyTorch's setting, or 1 in a forked child."""
    return torch.get_num_threads() if _Threads.parallel_for else 1


class Program:
    """A reusable list of kernel calls, grouped into sequential phases of parallel tasks, and run by one native call."""

    def __init__(self, *phases: Phase) -> None:
        self._words = array("q")
        self._phases = 0
        for phase in filter(None, phases):
            starts: list[int] = []
            calls: list[int] = []
            for task in phase:
                starts.append(2 + len(phase) + len(calls))
                for call in task:
                    assert call[1] <= MAX_ARGUMENTS
                    calls += call
                calls.append(0)
            self._words.extend([2 + len(phase) + len(calls), len(phase), *starts, *calls])
            self._phases += 1
        self._address = self._words.buffer_info()[0]
        self._target = host()
        self._run = _entry(self._target)

    def __call__(self, *slots: int) -> None:
        self._run(_packer(len(slots))(_Threads.parallel_for, self._phases, self._address, *slots))

    def bind(self, *slots: int, more: int) -> tuple[Callable[[bytes], None], Callable[..., bytes]]:
        """Fix the leading arguments. Returns `run, pack`: `run(pack(*rest))` is a faster `self(*slots, *rest)`."""
        pack = _packer(len(slots) + more)
        return self._run, partial(pack, _Threads.parallel_for, self._phases, self._address, *slots)

    def call(self, *slots: int) -> Call:
        """Encode a run of this program as a call that a kernel can make. The caller keeps the program alive."""
        return dispatch(self._target).call(_Threads.parallel_for, self._phases, self._address, further=slots)


def parts_for(work: float, grain: float) -> int:
    """Choose the number of threads for an amount of `work`, such that each gets at least `grain` of it."""
    return max(1, min(threads(), int(work / grain)))
