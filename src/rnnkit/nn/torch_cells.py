"""Computes torch.nn's RNN, GRU and LSTM cells with rnnkit's own equations, so that the compiler can trace them."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rnnkit import cells

_EQUATIONS: dict[str, Any] = {"LSTM": cells.LSTM, "GRU": cells.GRU, "RNN_TANH": cells.Elman, "RNN_RELU": cells.Elman}
_FUSED = {f"{mode.lower()}_cell": mode for mode in _EQUATIONS}


def torch_step(mode: str, x: Any, states: Sequence[Any], weights: Sequence[Any]) -> Any:
    """Run one time step of a torch.nn RNN, GRU or LSTM. `weights` are two matrices, any biases, then any projection."""
    biases = weights[2:4] if len(weights) >= 4 else (None, None)
    maps = SimpleNamespace(
        input=partial(functional.linear, weight=weights[0], bias=biases[0]),
        recurrent=partial(functional.linear, weight=weights[1], bias=biases[1]),
        projection=partial(functional.linear, weight=weights[-1]) if len(weights) % 2 else None,
        activation=torch.relu if mode == "RNN_RELU" else torch.tanh,
    )
    return _EQUATIONS[mode].forward(maps, x, *states)


class Unfused(TorchFunctionMode):
    """A function mode that expands the fused operators of torch.nn's RNN, GRU and LSTM cells into traceable ones."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function.__name__ not in _FUSED or kwargs:
            return function(*args, **(kwargs or {}))
        mode, (x, state, *weights) = _FUSED[function.__name__], args
        return torch_step(mode, x, state if mode == "LSTM" else [state], weights)
