"""The short way from tensors to one kernel whose work is shared among threads."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from rnnkit.kernels.kernel import Argument, Kernel
from rnnkit.kernels.launch import Program, slot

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
            lazy = ordinary and (each.is_nested or each._is_zerotensor() or each.is_neg())  # memory is not its values
            if lazy or not (ordinary and each.dtype is dtype and each.is_cpu):
                return False
    return True


@cache
def _launcher(kernel: Kernel, parts: int, *arguments: type) -> tuple[Program, list[Callable[[Any], int]]]:
    slots = [slot(index) for index in range(len(arguments))]
    program = Program([[[kernel.address, 2 + len(slots), part, parts, *slots]] for part in range(parts)])
    return program, kernel.converters(int, int, *arguments)[2:]


def spread(kernel: Kernel, parts: int, *arguments: Argument) -> None:
    """Run, in parallel, every part of a kernel whose first two parameters are `part` and `parts`."""
    program, converters = _launcher(kernel, parts, *map(type, arguments))
    program(*map(operator.call, converters, arguments))
