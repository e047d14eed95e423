"""Where a network runs: on the CPU, or on a CUDA GPU."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from rnnkit.errors import OptionError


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


def placed(device: torch.device) -> AbstractContextManager[Any]:
    """New tensors are made on `device`. The CPU needs no context, which would slow down every operation."""
    return nullcontext() if device.type == "cpu" else device
