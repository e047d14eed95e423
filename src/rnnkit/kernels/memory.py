"""Allocates the tensors and scratch memory that kernels use, from a pool that recycles large buffers.

The C allocator hands large blocks back to the system at once, so that each training update would fault in every page
of its buffers again, at about the cost of the arithmetic. Large blocks are kept here instead, up to a limit.
"""

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

_SMALL = 128 * 1024  # bytes: the allocator reuses blocks below this size itself
_HUGE_PAGE = 2 * 1024**2
_MAX_POOLED = 256 * 1024**2
_MAX_KEPT_WORKSPACE = 4 * 1024**2  # for each thread

_empty_strided: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

_free: deque[mmap.mmap] = deque()  # its append and remove are atomic, so threads and finalisers need no lock


def _release(block: mmap.mmap) -> None:
    if len(block) <= _MAX_POOLED:
        _free.append(block)
    with suppress(IndexError):
        while sum(map(len, _free.copy())) > _MAX_POOLED:
            _free.popleft()


def _acquire(size: int) -> mmap.mmap:
    for block in sorted(_free.copy(), key=len):
        if size <= len(block) <= 2 * size:
            with suppress(ValueError, IndexError):  # another thread took it
                _free.remove(block)
                return block
    # Sizes are rounded up so that the next batch, a little larger, fits too. Untouched pages cost nothing.
    unit = 1 << size.bit_length() - 2
    block = mmap.mmap(-1, -(-size // unit) * unit, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


@lru_cache(maxsize=1024)
def allocator(shape: tuple[int, ...], transposed: bool = False) -> Callable[[], Tensor]:
    """Return a function that allocates uninitialised, aligned float32 tensors of `shape`. Large ones are pooled.

    They are contiguous or, if `transposed`, would be contiguous with their first two axes swapped.
    """
    size, strides = math.prod(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if transposed:
        strides = strides[1], shape[0] * strides[1], *strides[2:]
    if 4 * size < _SMALL:  # what PyTorch's own generated code calls, with less overhead than torch.empty
        return partial(_empty_strided, shape, strides, torch.float32)
    byte_strides = [4 * stride for stride in strides]

    def leased() -> Tensor:
        block = _acquire(4 * size)
        lease = np.ndarray(shape, np.float32, block, 0, byte_strides)
        weakref.finalize(lease, _release, block).atexit = False
        return torch.from_numpy(lease)

    return leased


def empty(*shape: int) -> Tensor:
    return allocator(shape)()


class _Workspace(threading.local):
    size = -1
    held: tuple[int, object]


_workspace = _Workspace()


def workspace(size: int) -> tuple[int, object]:
    """Return the address of `size` floats of scratch, which this thread reuses, and the object that owns them."""
    if size > _workspace.size:
        memory = empty(size)
        if 4 * size > _MAX_KEPT_WORKSPACE:
            return memory.data_ptr(), memory
        vars(_workspace).update(size=size, held=(memory.data_ptr(), memory))
    return _workspace.held


class Arena:
    """Assigns offsets, in floats and aligned to cache lines, in a buffer that is allocated later."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = self.size
        self.size += -(-size // 16) * 16
        return start

    def stride(self) -> int:
        """Return the size rounded up to an odd number of cache lines, a row stride that avoids cache set conflicts."""
        return self.size | 16
