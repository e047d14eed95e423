"""Experiments that run a step on a few random rows, to learn what tracing cannot tell."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rnnkit.compiler import plain
from rnnkit.compiler.functions import UnsupportedError
from rnnkit.compiler.trace import Trace
from rnnkit.nn.side_effects import undoing_side_effects
from rnnkit.nn.steps import Step

_TOLERANCE = 1e-3  # a share of the largest value; the graph may round differently from the step


def _random_rows(step: Step, rows: int, like: Tensor, seed: int) -> list[Tensor]:
    """The input, the masks and the states."""
    options: dict[str, Any] = {"generator": torch.Generator("cpu").manual_seed(seed), "dtype": torch.float32}
    inputs = [torch.randn(rows, width, device="cpu", **options) for width in step.input_widths]
    states = [torch.rand(rows, width, device="cpu", **options) for width in step.cell.state_sizes]
    return [each.to(like) for each in (*inputs, *states)]


def confirm(step: Step, traced: Trace, like: Tensor) -> None:
    """Raise UnsupportedError unless a graph gives the step's values, and its gradients for the input and the states."""
    count, interpreted = len(step.input_widths), plain.interpreted(traced.graph, traced.operands)

    def results(function: Any) -> list[Tensor]:
        values = _random_rows(step, 3, like, seed=0)
        sources = [each.requires_grad_() for each in (values[0], *values[count:])]
        new = torch.cat(list(function(values[:count], values[count:])), 1)
        loss = (new * torch.linspace(1, 2, new.numel()).to(new).view_as(new)).sum()
        return [new, *torch.autograd.grad(loss, sources, materialize_grads=True)] if loss.requires_grad else [new]

    try:
        expected = results(lambda inputs, states: step(inputs[0], inputs[1:], states))
    except Exception as error:  # it comes up again in the plain loop
        raise UnsupportedError(f"something that fails on a batch ({error})") from error
    for found, wanted in zip(results(lambda *values: interpreted(*values)[1]), expected, strict=False):
        scale = float(wanted.detach().nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(found, wanted, rtol=0, atol=_TOLERANCE * scale + 1e-6, equal_nan=True):
            raise UnsupportedError("something that tracing cannot see")


class _OnCopies(TorchFunctionMode):
    """Gives every operation copies of the tensors that were made elsewhere, so that it cannot change the originals."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # holding the original keeps its id unique

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, tensor.clone()
        return self._copies[id(tensor)][1]

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, self._copy, (args, kwargs or {}))
        result = function(*args, **kwargs)
        self._copies |= {id(each): (each, each) for each in tree_leaves(result) if isinstance(each, Tensor)}
        return result


def _without_hooks(module: Module) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _forward_hooks={}, _forward_pre_hooks={})
    twin._modules = {name: each if each is None else _without_hooks(each) for name, each in module._modules.items()}
    return twin


def mixes_sequences(step: Step, batch: int, like: Tensor) -> bool:
    """Whether one row's result depends on the other rows, as in batch normalisation. The step leaves no trace."""
    step, first_rows = replace(step, cell=_without_hooks(step.cell)), []
    count, devices = len(step.input_widths), [like.device] * (like.device.type == "cuda")
    with suppress(Exception), torch.no_grad():  # a fault of the step's own comes up again in the plain loop
        for seed in (1, 2):
            rows = zip(_random_rows(step, 1, like, 0), _random_rows(step, batch - 1, like, seed), strict=True)
            values = [torch.cat(each) for each in rows]
            with undoing_side_effects(step.cell), torch.random.fork_rng(devices), _OnCopies():
                first_rows.append(torch.cat(list(step(values[0], values[1:count], values[count:])), 1)[0])
    return len(first_rows) == 2 and not torch.allclose(first_rows[0], first_rows[1], rtol=0, atol=0, equal_nan=True)
