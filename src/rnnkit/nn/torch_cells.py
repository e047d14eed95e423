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


def _is_one_step(x: Any, *args: Any) -> bool:
    """Tell whether these are the arguments of `torch.lstm` or its like for one direction and a single time step."""
    if not isinstance(args[1], list | tuple) or not isinstance(args[2], bool):  # a packed sequence has one more
        return False
    *_, bidirectional, batch_first = args
    length = x.shape[batch_first]
    return not bidirectional and type(length) is int and length == 1


def _one_step(
    mode: str, x: Any, state: Any, weights: Sequence[Any], has_biases: bool, layers: int, dropout: float,
    training: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Any, ...]:  # fmt: skip
    x, new, count = x.squeeze(int(batch_first)), [], len(weights) // layers
    for layer in range(layers):
        old = [each[layer] for each in (state if mode == "LSTM" else [state])]
        x = functional.dropout(x, dropout, training) if layer else x
        result = torch_step(mode, x, old, weights[layer * count :][:count])
        new.append(result if mode == "LSTM" else [result])
        x = new[-1][0]
    return x.unsqueeze(int(batch_first)), *map(torch.stack, zip(*new, strict=True))


class Unfused(TorchFunctionMode):
    """A function mode that expands the fused operators of torch.nn's RNN, GRU and LSTM cells into traceable ones.

    So it does for a whole layer that is given a single time step, as in a decoder.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function.__name__.upper() in _EQUATIONS and not kwargs and _is_one_step(*args):
            return _one_step(function.__name__.upper(), *args)
        if function.__name__ not in _FUSED or kwargs:
            return function(*args, **(kwargs or {}))
        mode, (x, state, *weights) = _FUSED[function.__name__], args
        return torch_step(mode, x, state if mode == "LSTM" else [state], weights)
