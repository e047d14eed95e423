"""Device selection, and contexts that create tensors on the chosen device in float32."""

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
    """Parse `cpu`, `cuda` or `cuda:N`, and check that this machine has the device."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", str(name)):
        raise OptionError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    device, count = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= count:
        built = torch.backends.cuda.is_built()
        reason = f"PyTorch finds {count} GPU(s) here" if built else "this PyTorch was built without CUDA"
        raise OptionError(f"--device {name} cannot be used: {reason}")
    return device


def generators(device: torch.device) -> list[torch.Generator]:
    """The random number generators that a computation on this device draws from."""
    if device.type != "cuda":
        return [torch.default_generator]
    current = torch.cuda.current_device()  # initialises CUDA, which creates the GPUs' generators
    return [torch.default_generator, torch.cuda.default_generators[current if device.index is None else device.index]]


class _Float32(TorchFunctionMode):
    """Replaces PyTorch's default dtype with float32. Unlike `torch.set_default_dtype`, it affects one thread only."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in _FLOAT_FACTORIES and kwargs.get("dtype") is None:
            kwargs["dtype"] = torch.float32
        result = function(*args, **kwargs)
        has_default = isinstance(result, torch.Tensor) and result.dtype is torch.get_default_dtype()
        if has_default and function is not torch.Tensor.double and not _sets_dtype([*args, *kwargs.values()]):
            return result.float()  # the dtype was inferred from Python numbers, or promoted from integers
        return result


def _sets_dtype(argument: Any) -> bool:
    """Whether a torch function's argument fixes the result's dtype: a NumPy array, or one of the default dtype."""
    if isinstance(argument, tuple | list):
        return any(map(_sets_dtype, argument))
    return isinstance(argument, np.ndarray) or getattr(argument, "dtype", argument) is torch.get_default_dtype()


def float32_by_default() -> AbstractContextManager[Any]:
    """Create floating-point tensors as float32, whatever the program has passed to `torch.set_default_dtype`."""
    return nullcontext() if torch.get_default_dtype() is torch.float32 else _Float32()


def default_device(device: torch.device) -> AbstractContextManager[Any]:
    """Create new tensors on `device`, in float32. The CPU gets no device context, which would slow it down."""
    return float32_by_default() if device.type == "cpu" else _on_gpu(device)


@contextmanager
def _on_gpu(device: torch.device) -> Iterator[None]:
    with device, float32_by_default(), full_precision("conv"):
        yield
