"""Runs an RNN cell on a few random inputs, to verify its traced graph and to detect per-sequence tensors in it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rnnkit.compiler import plain
from rnnkit.compiler.functions import UnsupportedError
from rnnkit.compiler.trace import Trace
from rnnkit.nn.side_effects import run_without_side_effects
from rnnkit.nn.steps import MaskedStep

_TOLERANCE = 1e-3  # relative to the largest value; the graph may round differently from the step


def _random_arguments(step: MaskedStep, rows: int, like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Make random inputs, masks and states for one time step of a cell, without using the global random generator."""
    options: dict[str, Any] = {"generator": torch.Generator("cpu").manual_seed(0), "dtype": torch.float32}
    inputs = [torch.randn(rows, width, device="cpu", **options).to(like) for width in step.input_widths]
    return inputs, [torch.rand(rows, width, device="cpu", **options).to(like) for width in step.cell.state_sizes]


def verify_trace(step: MaskedStep, traced: Trace, like: Tensor) -> None:
    """Check a traced graph against the real cell on random data, in values and gradients, or raise UnsupportedError."""
    interpreted = plain.interpreted(traced.graph, traced.operands)

    def results(function: Any) -> list[Tensor]:
        inputs, states = _random_arguments(step, 3, like)
        sources = [each.requires_grad_() for each in (inputs[0], *states)]
        new = torch.cat(list(function(inputs, states)), 1)
        loss = (new * torch.linspace(1, 2, new.numel()).to(new).view_as(new)).sum()
        return [new, *torch.autograd.grad(loss, sources, materialize_grads=True)] if loss.requires_grad else [new]

    # These hooks hide the check from a checkpoint around the layer, whose recomputation would not repeat it.
    with torch.autocast("cpu", enabled=False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        try:
            expected = results(lambda inputs, states: step(inputs[0], inputs[1:], states))
        except Exception as error:  # the plain loop raises it again
            raise UnsupportedError(f"something that fails on a batch ({error})") from error
        actual = results(lambda *values: interpreted(*values)[1])
    for found, wanted in zip(actual, expected, strict=False):
        scale = float(wanted.detach().nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(found, wanted, rtol=0, atol=_TOLERANCE * scale + 1e-6, equal_nan=True):
            raise UnsupportedError("something that tracing cannot see")


class _OnCopies(TorchFunctionMode):
    """A PyTorch function mode that replaces pre-existing tensors by copies, so that no operation can modify them."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # holding the original keeps its id unique
        self.slice_stops: list[Any] = []  # the n of each `original[:n]`

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, tensor.clone()
        return self._copies[id(tensor)][1]

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        copies, kwargs = tree_map_only(Tensor, self._copy, (args, kwargs or {}))
        if function is Tensor.__getitem__ and copies[0] is not args[0]:
            self.slice_stops += [each.stop for each in tree_leaves(args) if isinstance(each, slice)]
        result = function(*copies, **kwargs)
        self._copies |= {id(each): (each, each) for each in tree_leaves(result) if isinstance(each, Tensor)}
        return result


def _shallow_copy(module: Module) -> Any:
    """Copy a module tree without forward hooks, sharing its tensors. Parametrized weights are computed afresh."""
    twin: Any = object.__new__(type_before_parametrizations(module))
    vars(twin).update(vars(module), _forward_hooks={}, _forward_pre_hooks={})
    vars(twin).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    twin._modules = {name: each if each is None else _shallow_copy(each) for name, each in module._modules.items()}
    vars(twin).update({name: each() for name, each in twin._modules.get("parametrizations", {}).items()})
    return twin


def needs_whole_batch(step: MaskedStep, batch: int, like: Tensor) -> bool:
    """Detect whether a cell holds a tensor with a row per sequence, such as a mask, and so needs a fixed batch size.

    A copy of such a cell fails on one row more than the batch has, or slices that tensor to the number of rows.
    """

    def error_on(rows: int) -> Exception | None:
        inputs, states = _random_arguments(step, rows, like)
        try:
            run_without_side_effects(step.cell, lambda: twin(inputs[0], inputs[1:], states))
        except Exception as error:
            return error
        return None

    with _OnCopies() as mode:
        twin = replace(step, cell=_shallow_copy(step.cell))
        errors = error_on(batch), error_on(batch + 1)
    if type(errors[0]) is not type(errors[1]) or (batch in mode.slice_stops and batch + 1 in mode.slice_stops):
        return True
    # A side effect may have stopped the step early. Then only the shapes of the cell's attributes can tell.
    held = [each for module in step.cell.modules() for each in (*vars(module).values(), *module._buffers.values())]
    return bool(errors[0]) and any(torch.is_tensor(each) and each.ndim > 1 and len(each) == batch for each in held)
