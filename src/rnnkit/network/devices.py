"""Where a network runs: on the CPU, or on a CUDA GPU, and in float32 on both."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rnnkit.errors import OptionError
from rnnkit.nn.cudnn import full_precision

_FLOAT_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.linspace


def device_named(name: str | torch.device) -> torch.device:
    """`cpu`, `cuda` or `cuda:N`, if this machine has it."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", str(name)):
        raise OptionError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    device, count = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= count:
        built = torch.backends.cuda.is_built()
        reason = f"PyTorch finds {count} GPU(s) here" if built else "this PyTorch was built without CUDA"
        raise OptionError(f"--device {name} cannot be used: {reason}")
    return device


def generators(device: torch.device) -> list[torch.Generator]:
    """Those that work on this device draws from."""
    if device.type != "cuda":
        return [torch.default_generator]
    current = torch.cuda.current_device()  # which also makes the GPUs' generators
    return [torch.default_generator, torch.cuda.default_generators[current if device.index is None else device.index]]


class _Float32(TorchFunctionMode):
    """Gives float32 wherever PyTorch would give its default type. Unlike that setting, it holds for one thread only."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in _FLOAT_FACTORIES and kwargs.get("dtype") is None:
            kwargs["dtype"] = torch.float32
        result = function(*args, **kwargs)
        by_default = isinstance(result, torch.Tensor) and result.dtype is torch.get_default_dtype()
        if by_default and function is not torch.Tensor.double and not _names((args, *kwargs.values()), result.dtype):
            return result.float()  # it was made from Python's numbers, or from integers
        return result


def _names(argument: Any, dtype: torch.dtype) -> bool:
    """Whether an argument may have decided that a result has this type."""
    if isinstance(argument, tuple | list):
        return any(_names(each, dtype) for each in argument)
    return isinstance(argument, np.ndarray) or getattr(argument, "dtype", argument) is dtype


@contextmanager
def float32_by_default() -> Iterator[None]:
    """Networks are float32, whatever the program has passed to `torch.set_default_dtype`."""
    with nullcontext() if torch.get_default_dtype() is torch.float32 else _Float32():
        yield


def default_device(device: torch.device) -> AbstractContextManager[Any]:
    """New tensors are made on `device`, in float32. The CPU needs no device context, which would slow it down."""
    return float32_by_default() if device.type == "cpu" else _on_gpu(device)


@contextmanager
def _on_gpu(device: torch.device) -> Iterator[None]:
    with device, float32_by_default(), full_precision("conv"):
        yield
