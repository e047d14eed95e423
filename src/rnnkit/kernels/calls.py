"""Calls a single kernel on tensors: checks that it can read them, and divides its work among threads."""

import operator
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from rnnkit.errors import OptionError
from rnnkit.kernels.kernel import Argument, Kernel
from rnnkit.kernels.launch import Program, slot

_ORDINARY = Tensor, torch.nn.Parameter


def is_tracing() -> bool:
    """Tell whether a JIT tracer, dispatch mode or functorch transform is active, which would miss a native kernel."""
    return bool(_is_tracing() or _len_torch_dispatch_stack() or _are_functorch_transforms_active())


def in_memory(tensors: Iterable[Tensor | None], dtype: torch.dtype = torch.float32) -> bool:
    """Tell whether each tensor is a plain CPU tensor of `dtype` whose values can be read through its data pointer."""
    size = dtype.itemsize
    for each in tensors:
        if each is None:
            continue
        if type(each) not in _ORDINARY or each.dtype is not dtype or not each.is_cpu or each.is_nested:
            return False
        try:
            stored = each.untyped_storage().nbytes()
        except NotImplementedError:  # it is sparse, or a transform's wrapper
            return False
        if each._is_zerotensor() or each.is_neg():
            return False
        if stored < each.storage_offset() * size + each.nbytes:
            _require_storage(each, stored)
    return True


def _require_storage(tensor: Tensor, stored: int) -> None:
    """Raise OptionError if a tensor reaches past its storage. An expanded one may have fewer bytes than values."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and stored < (tensor.storage_offset() + last + 1) * tensor.itemsize:
        raise OptionError(f"the storage of a tensor of shape {tuple(tensor.shape)} was resized to {stored} bytes")


def can_use_kernel(*tensors: Tensor | None, dtype: torch.dtype = torch.float32) -> bool:
    """Tell whether native code may read these tensors: they are dense, on the CPU, of `dtype`, and not being traced."""
    transformed = torch.compiler.is_compiling() or forward_ad._current_level >= 0 or is_tracing()
    return not transformed and in_memory(tensors, dtype)


def as_buffer(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert a tensor to contiguous CPU memory of `dtype`, for a kernel that has no PyTorch fallback."""
    if in_memory([tensor], dtype):
        return tensor.contiguous()
    copy = torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor.detach().cpu().to_dense())
    if not in_memory([copy], dtype):
        raise OptionError("this compiled operation needs real tensors, and cannot be traced or transformed")
    return copy


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Save tensors for the backward pass, along with their shapes, which `saved` checks."""
    ctx.save_for_backward(*tensors)
    ctx.shapes = [each if each is None else each.shape for each in tensors]


def saved(ctx: Any) -> tuple[Any, ...]:
    """Return the tensors saved for the backward pass, after checking that their shapes have not changed.

    Autograd notices no change that is made through `.data`, through NumPy or by a hook on saved tensors.
    """
    tensors = ctx.saved_tensors
    if [each if each is None else each.shape for each in tensors] != ctx.shapes:
        raise OptionError("a tensor changed its shape between the forward and the backward pass")
    return tensors


@cache
def _launcher(kernel: Kernel, parts: int, *arguments: type) -> tuple[Program, list[Callable[[Any], int]]]:
    slots = [slot(index) for index in range(len(arguments))]
    program = Program([[[kernel.address, 2 + len(slots), part, parts, *slots]] for part in range(parts)])
    return program, kernel.converters(int, int, *arguments)[2:]


def launch_parallel(kernel: Kernel, parts: int, *arguments: Argument) -> None:
    """Run a kernel as `parts` parallel tasks. Each gets its index, the number of tasks, and then `arguments`."""
    program, converters = _launcher(kernel, parts, *map(type, arguments))
    program(*map(operator.call, converters, arguments, strict=True))
