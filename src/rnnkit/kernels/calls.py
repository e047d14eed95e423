"""The short way from tensors to one kernel whose work is shared among threads."""

from functools import cache

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from rnnkit.kernels.kernel import Argument, Kernel
from rnnkit.kernels.launch import Program, slot
from rnnkit.kernels.memory import empty

_ORDINARY = Tensor, torch.nn.Parameter


def watched() -> bool:
    """Whether something is tracing or transforming PyTorch's operations, and would miss a kernel's work."""
    return bool(_is_tracing() or _len_torch_dispatch_stack() or _are_functorch_transforms_active())


def readable(*tensors: Tensor | None, dtype: torch.dtype = torch.float32) -> bool:
    """Whether these are real, dense tensors on the CPU, and nothing is watching the operations done on them."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0 or watched():
        return False
    for each in tensors:
        if each is not None:
            ordinary = type(each) in _ORDINARY and _has_storage(each)
            if not (ordinary and each.dtype is dtype and each.is_cpu and not each.is_nested):
                return False
    return True


def matrix(rows: int, columns: int) -> Tensor:
    """An uninitialised float32 matrix."""
    return empty(rows, columns)


@cache
def _program(kernel: Kernel, parts: int, arguments: int) -> Program:
    slots = [slot(index) for index in range(arguments)]
    return Program([[[kernel.address, 2 + arguments, part, parts, *slots]] for part in range(parts)])


def spread(kernel: Kernel, parts: int, *arguments: Argument) -> None:
    """Run, in parallel, every part of a kernel whose first two parameters are `part` and `parts`."""
    words = kernel.call(0, parts, *arguments)
    _program(kernel, parts, len(arguments))(*words[-len(arguments) :])
