"""Working memory for kernels.

The C allocator hands large blocks back to the system at once, so that each training step would fault in every page
of its buffers again, at about the cost of the arithmetic. Large blocks are kept here instead, up to a limit.
"""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_SMALL = 64 * 1024  # bytes: the allocator reuses blocks below this size itself
_HUGE_PAGE = 2 * 1024**2
_KEPT = 256 * 1024**2

_free: deque[mmap.mmap] = deque()  # its append and remove are atomic, so threads and finalisers need no lock


def _release(block: mmap.mmap) -> None:
    if len(block) <= _KEPT:
        _free.append(block)
    with suppress(IndexError):
        while sum(map(len, _free.copy())) > _KEPT:
            _free.popleft()


def _acquire(size: int) -> mmap.mmap:
    for block in sorted(_free.copy(), key=len):
        if size <= len(block) <= 3 * size:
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


def scratch(size: int) -> Tensor:
    """`size` uninitialised float32 values, aligned to a cache line. They are reused once the tensor is freed."""
    if 4 * size < _SMALL:
        return torch.empty(size, dtype=torch.float32, device="cpu")
    block = _acquire(4 * size)
    lease = np.frombuffer(block, np.float32, size)
    weakref.finalize(lease, _release, block).atexit = False
    return torch.from_numpy(lease)


class Arena:
    """Deals out places in a buffer that does not exist yet, in float32 values, each at the start of a cache line."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = self.size
        self.size += -(-size // 16) * 16
        return start

    def stride(self) -> int:
        """The size as that of a row in a matrix: an odd number of cache lines, so that rows fall in different sets."""
        return self.size | 16
