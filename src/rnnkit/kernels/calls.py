"""The short way from tensors to one kernel whose work is shared among threads."""

from functools import cache

import torch
from torch import Tensor

from rnnkit.kernels.kernel import Argument, Kernel
from rnnkit.kernels.launch import Program, slot
from rnnkit.kernels.memory import scratch


def readable(*tensors: Tensor | None, dtype: torch.dtype = torch.float32) -> bool:
    """Whether these are ordinary tensors in main memory, and nothing is tracing or transforming them."""
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.dtype is dtype
            and tensor.is_cpu
            and tensor.layout is torch.strided
        ):
            return False
    return not (torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling() or torch._C._is_tracing())


def matrix(rows: int, columns: int) -> Tensor:
    """An uninitialised float32 matrix."""
    return scratch(rows * columns).resize_(rows, columns)


@cache
def _program(kernel: Kernel, parts: int, arguments: int) -> Program:
    slots = [slot(index) for index in range(arguments)]
    return Program([[[kernel.address, 2 + arguments, part, parts, *slots]] for part in range(parts)])


def spread(kernel: Kernel, parts: int, *arguments: Argument) -> None:
    """Run, in parallel, every part of a kernel whose first two parameters are `part` and `parts`."""
    words = kernel.call(0, parts, *arguments)
    _program(kernel, parts, len(arguments))(*words[-len(arguments) :])
