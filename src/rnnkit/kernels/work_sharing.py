"""Lets idle threads help with an RNN's matrix multiplications, when there are fewer sequences than threads.

The leader thread posts a slice of each call to a work queue, does its own, then takes back any that is unclaimed.
So it never waits for a thread that has not started. The leader's task must precede its workers' in a phase.
"""

from collections.abc import Sequence

from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import invoke_at, kernel, write_arguments
from rnnkit.kernels.values import Int, Ints, Operand, Type, Value

_IDLE, _POSTED, _CLAIMED, _DISMISSED = range(4)
_ENTRY = 32  # words per worker: its status, a kernel's address, and that kernel's arguments


def queue_size(workers: int) -> int:
    """Return the size, in floats, of the work queue through which `workers` threads divide a kernel call."""
    return 2 * _ENTRY * workers


def _status(entry: Value) -> Value:
    return entry.builder.emit(Type("i64"), f"load atomic i64, {entry} acquire, align 8")


def _set_status(entry: Value, status: int) -> None:
    entry.builder.write(f"store atomic i64 {status}, {entry} release, align 8")


def _do_if_posted(entry: Value) -> None:
    b = entry.builder
    for line in range(8, _ENTRY, 8):  # the arguments cross between cores while the claim does
        b.prefetch(entry + line)
    exchange = b.emit(Type("{ i64, i1 }"), f"cmpxchg {entry}, i64 {_POSTED}, i64 {_CLAIMED} acquire monotonic")
    with b.when(b.emit(Type("i1"), f"extractvalue {exchange}, 1")):
        invoke_at(entry[1], entry + 2)
        _set_status(entry, _IDLE)


def _pause(b: Builder) -> None:
    if b.target.arm:
        b.intrinsic("llvm.aarch64.hint", Type("void"), b.value(1, Type("i32")))
    else:
        b.intrinsic("llvm.x86.sse2.pause", Type("void"))


@kernel
def _share(b: Builder, work_queue: Ints, workers: Int, address: Int, words: Ints, size: Int) -> None:
    for worker in b.range(1, workers):
        entry = work_queue + worker * _ENTRY
        entry[1], entry[2] = address, worker
        for word in b.range(1, size):
            entry[word + 2] = words[word]
        _set_status(entry, _POSTED)
    invoke_at(address, words)
    for worker in b.range(1, workers):
        entry = work_queue + worker * _ENTRY
        with b.when(_status(entry).equals(_POSTED)):
            _do_if_posted(entry)
        with b.repeat(lambda entry=entry: _status(entry).differs(_IDLE)):  # type: ignore[misc]
            _pause(b)


def share(work_queue: Value, workers: Value, address: Value, arguments: Sequence[Operand]) -> None:
    """Emit a call of the kernel at `address` that is split among `workers` threads, and wait for all of it."""
    b, size = work_queue.builder, len(arguments) + 2
    assert size <= _ENTRY - 2
    words = b.array("i64", size)
    write_arguments(words, [0, workers, *arguments])
    for alone in b.either(workers.equals(1)):
        invoke_at(address, words) if alone else _share(b.target).invoke(b, work_queue, workers, address, words, size)


@kernel
def prepare(b: Builder, work_queue: Ints, workers: Int) -> None:
    """Mark every worker thread's entry in the work queue as idle. This must run before the workers start."""
    for worker in b.range(workers):
        work_queue[worker * _ENTRY] = _IDLE


@kernel
def assist(b: Builder, work_queue: Ints, worker: Int) -> None:
    """Run a worker thread: spin on its entry in the work queue and execute each posted call, until dismissed."""
    entry = work_queue + worker * _ENTRY
    status = b.variable(_IDLE)
    with b.repeat(lambda: status.get().differs(_DISMISSED)):
        status.set(_status(entry))
        for posted in b.either(status.get().equals(_POSTED)):
            _do_if_posted(entry) if posted else _pause(b)


@kernel
def dismiss(b: Builder, work_queue: Ints, workers: Int) -> None:
    """Tell the worker threads that spin on the work queue to exit. The leader thread calls this last."""
    for worker in b.range(1, workers):
        _set_status(work_queue + worker * _ENTRY, _DISMISSED)
