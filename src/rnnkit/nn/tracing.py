"""Decides whether a trace of a step can stand for the step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from rnnkit.cells import CELLS, Cell
from rnnkit.compiler import plain
from rnnkit.compiler.functions import UnsupportedError
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.trace import Trace, trace
from rnnkit.kernels.calls import readable
from rnnkit.nn.steps import Step

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_SEALED = frozenset({*CELLS.values(), torch.nn.Linear, torch.nn.LayerNorm})
_ACTIVATIONS = torch.tanh, torch.relu, torch.sigmoid
_SMALL_BUFFER = 4096  # values; a larger one is not copied on every call in case the step changes it

_last_traces: WeakKeyDictionary[Cell, tuple[object, Trace, object]] = WeakKeyDictionary()
_confirmed: set[tuple[type, tuple[bool, ...], Graph]] = set()


def trace_step(step: Step, with_gates: bool = False) -> Trace:
    """Raises UnsupportedError if the step must run in PyTorch."""
    modules: list[Module] = [step.cell]
    for module in modules:  # as `Module.modules`, in a fraction of its time
        modules += [each for each in module._modules.values() if each is not None and each not in modules]
    hooked = any(vars(module)[kind] for module in modules for kind in _HOOKS)
    if hooked or any(getattr(torch.nn.modules.module, f"_global{kind}") for kind in _HOOKS):
        raise UnsupportedError("a hook")
    if not all(kind in _SEALED or vars(kind).get("sealed") for kind in map(type, modules)):
        return _checked_trace(step, modules, with_gates)
    # These read nothing but their own attributes and parameters, so a trace holds until one is replaced.
    # Another class promises the same with `sealed = True`, which its subclasses do not inherit.
    tables = [table for module in modules for table in (module._parameters, module._buffers) if table]
    tensors = [each for table in tables for each in table.values() if each is not None]
    read = [*tensors, *modules[1:], *(value for module in modules for value in vars(module).values())]
    settings = step.input_size, step.reset, step.dropout, step.zoneout, step.training, with_gates
    key = settings, list(map(id, read)), [each.shape for each in tensors]
    if (last := _last_traces.get(step.cell)) and last[0] == key:
        return last[1]
    traced = _checked_trace(step, modules, with_gates)
    if all(each in _ACTIVATIONS for each in read if callable(each) and not isinstance(each, Module)):
        _last_traces[step.cell] = key, traced, read  # holding what was read keeps the ids its own
    return traced


def _checked_trace(step: Step, modules: list[Module], with_gates: bool) -> Trace:
    code = getattr(step.cell.forward, "__code__", None) if with_gates else None
    with _unchanged(modules):
        traced = trace(step, step.input_widths, step.cell.state_sizes, step.per_sequence, code)
    key = type(step.cell), tuple(module.training for module in modules), traced.graph
    if key not in _confirmed and readable(*traced.operands):
        _confirm(step, traced)
        _confirmed.add(key)
    return traced


@contextmanager
def _unchanged(modules: list[Module]) -> Iterator[None]:
    """A step that changes its cell must run at every step. What a trace did to the cell is undone."""
    own = [value for module in modules for name, value in vars(module).items() if "_hook" not in name]
    tables = [(each, dict(each)) for each in (*map(vars, modules), *own) if isinstance(each, dict)]
    lists = [(each, len(each)) for each in own if isinstance(each, list)]
    held = (*own, *(buffer for module in modules for buffer in module._buffers.values()))
    tensors = [each for each in held if isinstance(each, Tensor) and not each.is_inference()]
    versions = [
        (each, each._version, each.detach().clone() if each.numel() <= _SMALL_BUFFER else None) for each in tensors
    ]
    try:
        yield
    finally:
        changes = [name for table, before in tables for name in _restore(table, before)]
        for items, length in lists:
            if len(items) != length:
                del items[length:]
                changes.append("a list")
        for tensor, version, values in versions:
            if tensor._version != version:
                changes.append("a buffer")
                if values is not None:
                    tensor.data.copy_(values)
    if changes:
        raise UnsupportedError(f"a change to the cell itself ({changes[0]})")


def _restore(table: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    changed = [key for key in {*table, *before} if table.get(key, ...) is not before.get(key, ...)]
    for key in changed:
        if key in before:
            table[key] = before[key]
        else:
            del table[key]
    return changed


def _confirm(step: Step, traced: Trace) -> None:
    """Check, the first time a graph is seen, that it is what the step does to real tensors."""
    graph, generator = traced.graph, torch.Generator("cpu").manual_seed(0)
    options: dict[str, Any] = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
    inputs = [torch.randn(3, width, **options) for width in graph.inputs]
    states = [torch.rand(3, state.width, **options) for state in graph.states]
    with torch.no_grad():
        try:
            first, second = (torch.cat(list(step(inputs[0], inputs[1:], states)), 1) for _ in range(2))
        except Exception as error:  # it comes up again in the plain loop
            raise UnsupportedError(f"something that fails on tensors ({error})") from error
        expected = torch.cat(list(plain.interpreted(graph, traced.operands)(inputs, states)[1]), 1)
    if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
        raise UnsupportedError("random numbers, or a value that changes from call to call")
    if first.dtype != expected.dtype or not torch.allclose(first, expected, rtol=1e-2, atol=1e-2, equal_nan=True):
        raise UnsupportedError("something that tracing cannot see")
