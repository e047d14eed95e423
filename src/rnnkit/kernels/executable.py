"""Makes linked machine code executable in a process that may not execute memory that it has written.

systemd's MemoryDenyWriteExecute and Linux's PR_SET_MDWE refuse the `mprotect` that LLVM asks for, and LLVM does not
report that. Both allow a read-only mapping of a file to be executed, as a shared library's is.
"""

import ctypes
import mmap
import os
from ctypes import c_int, c_long, c_size_t, c_void_p

import llvmlite.binding as llvm
import torch

from rnnkit.errors import Error

_MAP_FIXED = 0x10


def is_denied() -> bool:
    """Tell whether this process is forbidden to execute memory that it wrote. If so, also turn off PyTorch's oneDNN.

    oneDNN generates code too, so that every convolution would fail. PyTorch has kernels of its own for them.
    """
    try:
        llvm.check_jit_execution()
    except OSError:
        torch._C._set_mkldnn_enabled(False)
        return True
    return False


is_denied()  # a network may run a convolution before it loads a kernel


def remap(start: int, size: int) -> None:
    """Replace the pages of JIT code at `start` by an executable file mapping of the same bytes, at the same address."""
    first = start - start % mmap.PAGESIZE
    pages = ctypes.string_at(first, -(-(start + size - first) // mmap.PAGESIZE) * mmap.PAGESIZE)
    signature = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long, use_errno=True)
    map_file = signature(("mmap", ctypes.CDLL(None)))  # Python's own mmap cannot choose the address
    with open(ctypes.CDLL(None).memfd_create(b"rnnkit", 0), "wb") as file:  # not every Python has os.memfd_create
        file.write(pages)
        file.flush()
        protection, flags = mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE | _MAP_FIXED
        if map_file(first, len(pages), protection, flags, file.fileno(), 0) != first:
            raise Error(
                f"this system does not let rnnkit run the code that it compiles ({os.strerror(ctypes.get_errno())}); "
                "a model that was exported to ONNX needs no compiled code"
            )
