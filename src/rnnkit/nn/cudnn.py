"""Runs cells on PyTorch's own recurrent operators, which call cuDNN on a GPU."""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnkit import cells
from rnnkit.compiler.layout import Layout

_ELMAN = cells.Elman, cells.ElmanRelu, cells.IRNN
_BY_ACTIVATION: dict[Any, Any] = {torch.tanh: torch.rnn_tanh, torch.relu: torch.rnn_relu}

PackedRun = Callable[[PackedSequence, list[Tensor]], Sequence[Tensor]]
"""The type of a function that runs an RNN: (PackedSequence, initial states) -> (output data, *final states)."""


_MAX_STEPS = 65_535  # cuDNN refuses longer sequences


class _Override:
    """A context manager that overrides a process-wide PyTorch setting for as long as any thread is inside it."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
        self._read, self._write, self._value = read, write, value
        self._lock, self._users, self._before = threading.Lock(), 0, None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = self._read()
                self._write(self._value)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._write(self._before)


# The setters in torch.backends refuse to work after `torch.backends.disable_global_flags()`.
_DISABLED = _Override(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled, False)
_IEEE = {
    operation: _Override(
        partial(torch._C._get_fp32_precision_getter, "cuda", operation),
        partial(torch._C._set_fp32_precision_setter, "cuda", operation),
        "ieee",
    )
    for operation in ("rnn", "conv")
}


def full_precision(operation: str) -> AbstractContextManager[None]:
    """Return a context that turns off TF32 for cuDNN's "rnn" or "conv", unless the user allowed TF32 in matmuls."""
    return nullcontext() if torch.backends.cuda.matmul.fp32_precision == "tf32" else _IEEE[operation]


def any_length(steps: int) -> AbstractContextManager[None]:
    """Return a context that disables cuDNN if sequences of `steps` time steps exceed its limit on length."""
    return _DISABLED if steps > _MAX_STEPS else nullcontext()


def serves(x: Tensor) -> bool:
    return x.is_cuda


def operator_for(cell: Any) -> Any:
    """Return the PyTorch RNN operator equal to `cell`, such as `torch.lstm`; None for a custom or hooked cell."""
    for module in cell.modules():
        is_standard = module is cell or type(module) is torch.nn.Linear
        if module._forward_hooks or module._forward_pre_hooks or not is_standard:
            return None
    if type(cell) in _ELMAN:
        return _BY_ACTIVATION.get(cell.activation)
    if type(cell) is cells.LSTM and cell.projection is None:
        return torch.lstm
    return torch.gru if type(cell) is cells.GRU else None


def run_layer(
    directions: Sequence[Any], x: Tensor, initial: Sequence[tuple[Tensor, ...]], layout: Layout
) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
    """Run one layer on PyTorch's fused RNN operator, given a cell per direction. Empty initial states mean zeros."""
    operator, sizes = operator_for(directions[0]), directions[0].state_sizes
    weights = []
    for cell in directions:
        maps = cell.input, cell.recurrent
        weights += [each.weight for each in maps]
        weights += [each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in maps]

    def run(packed: PackedSequence, states: list[Tensor]) -> Sequence[Tensor]:
        given = packed.data, packed.batch_sizes, states if operator is torch.lstm else states[0], weights
        precision = full_precision("rnn")
        with precision, warnings.catch_warnings():  # the weights stay the cells' own parameters, and cuDNN copies them
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            # With biases, one layer and no dropout. cuDNN has a backward pass only in its training mode.
            results = operator(*given, True, 1, 0.0, torch.is_grad_enabled(), len(directions) == 2)
        if node := results[0].grad_fn:  # cuDNN's backward pass reads the setting again
            node.register_prehook(lambda _: precision.__enter__())
            node.register_hook(lambda *_: precision.__exit__(None, None, None))
        return results

    zeros = tuple(x.new_zeros(layout.batch, size) for size in sizes)
    stacked = [torch.stack(each) for each in zip(*(own or zeros for own in initial), strict=True)]
    output, final = run_packed(run, x, stacked, layout, len(directions) * sizes[0])
    return output, list(zip(*final, strict=True))


def run_packed(
    run: PackedRun, x: Tensor, states: list[Tensor], layout: Layout, width: int
) -> tuple[Tensor, list[Tensor]]:
    """Pack a batch's non-empty sequences into a PackedSequence, call the RNN `run` on it, and unpack the results.

    Each state is (layers and directions, batch, size). The output is laid out as `x` is, with `width` features.
    """
    output = x.new_zeros(x.shape[:-1].numel(), width)
    if steps := layout.steps():
        rows = torch.tensor(np.concatenate(steps), device=x.device)
        active = torch.tensor(layout.order[: len(steps[0])], device=x.device)
        packed = PackedSequence(x.flatten(0, -2)[rows], torch.tensor([len(each) for each in steps], device="cpu"))
        with any_length(len(steps)):
            result, *final = run(packed, [state[:, active] for state in states])
        output = output.index_copy(0, rows, result.to(output.dtype))
        states = [old.index_copy(1, active, new.to(old.dtype)) for old, new in zip(states, final, strict=True)]
    return output.view(*x.shape[:-1], width), states
