"""Puts every buffer that a kernel is given against a page that cannot be touched, so that an overrun is a fault."""

import ctypes
import math
import mmap
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from rnnkit.compiler import assemble, engine, layout, passes
from rnnkit.kernels import calls, launch, memory

SIDES = "before", "after"

_GUARD = 256 * mmap.PAGESIZE  # wide enough that a stray row does not leap it
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Fence:
    """Makes tensors whose first byte follows a guard, or whose last byte precedes one. They stay until it goes."""

    def __init__(self, side):
        self._side, self._blocks = side, {}

    def empty(self, shape, dtype=torch.float32):
        """Every bit is set, so a float that is read before it is written is NaN."""
        size = math.prod(shape) * dtype.itemsize
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        block = torch.frombuffer(mmap.mmap(-1, pages + 2 * _GUARD, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        for guard in 0, _GUARD + pages:
            assert _mprotect(block.data_ptr() + guard, _GUARD, 0) == 0
        start = _GUARD + (pages - size if self._side == "after" else 0)
        inside = torch.from_numpy(block.numpy()[start : start + size]).fill_(255)
        tensor = inside.view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
        self._blocks[tensor.data_ptr(), size] = block
        return tensor

    def __call__(self, tensor):
        """A fenced copy, or the tensor itself if it is fenced."""
        if (tensor.data_ptr(), tensor.nbytes) in self._blocks:
            return tensor
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor.detach())

    def randn(self, *shape):
        return self(torch.randn(shape)).requires_grad_()

    def parameters(self, module):
        for each in module.parameters():
            each.data = self(each.data)
        return module


def _everywhere(patch, real, replacement):
    for name, module in list(sys.modules.items()):
        if name.startswith("rnnkit.") and vars(module).get(real.__name__) is real:
            patch.setattr(module, real.__name__, replacement)


def _forget_addresses():
    for cached in memory.allocator, engine.plan_of, passes.forward, passes.backward, layout.rectangular:
        cached.cache_clear()
    vars(memory._workspace).clear()


@contextmanager
def fenced(side, threads=1):
    """Fences rnnkit's allocations, each piece of a program's workspace, layouts, and a single kernel's arguments.

    However little work there is, it is split for this many `threads`.
    """
    fence, launch_parallel, run, lay_out = (
        Fence(side),
        calls.launch_parallel,
        engine.Plan.launch,
        layout.Layout.__init__,
    )

    def fenced_parallel(kernel, parts, *arguments):
        given = {id(each): each for each in arguments if isinstance(each, torch.Tensor | np.ndarray)}
        tensors = {key: each if torch.is_tensor(each) else torch.tensor(each) for key, each in given.items()}
        assert all(each.is_contiguous() for each in tensors.values())
        copies = {key: fence(each) for key, each in tensors.items()}
        launch_parallel(kernel, parts, *(copies.get(id(each), each) for each in arguments))
        for key, each in given.items():
            if torch.is_tensor(each):
                each.detach().numpy()[...] = copies[key].detach().numpy()
            elif each.flags.writeable:
                each[...] = copies[key].numpy()

    def fenced_launch(plan, compiled, places, tensors, outputs, tape, states, *more):
        """What is written comes from rnnkit's allocator. What is only read, such as a mask, may not."""
        states = [[each if each is None else fence(each) for each in end] for end in states]
        run(plan, compiled, places, [*map(as_it_lies, tensors)], [*map(as_it_lies, outputs)], tape, states, *more)

    def as_it_lies(tensor):
        return fence(tensor.transpose(0, 1)).transpose(0, 1) if engine._is_transposed(tensor) else fence(tensor)

    def fenced_layout(self, *arguments):
        lay_out(self, *arguments)
        self.address = fence(torch.tensor(self.table, dtype=torch.int64)).data_ptr()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_SMALL", math.inf)
        patch.setattr(memory, "_MAX_KEPT_WORKSPACE", -1)
        patch.setattr(
            memory, "_empty_strided", lambda shape, strides, dtype: fence.empty(shape, dtype).as_strided(shape, strides)
        )
        patch.setattr(assemble.Assembly, "workspace", lambda _, size: fence.empty([size]).data_ptr())
        patch.setattr(layout.Layout, "__init__", fenced_layout)
        patch.setattr(engine.Plan, "launch", fenced_launch)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.setattr(assemble, "_MIN_THREAD_WORK", 1)
        patch.setattr(assemble, "_MIN_WORKER_WORK", 1)
        _everywhere(patch, launch_parallel, fenced_parallel)
        _everywhere(patch, launch.parts_for, lambda *_: threads)
        _forget_addresses()
        try:
            yield fence
        finally:
            _forget_addresses()
