"""Traces one time step of a recurrent cell into a graph, and decides whether that graph can safely replace the cell.

It can if the step is a pure function of its input, states and parameters. On every trace, `compiler.trace` refuses side
effects in PyTorch and `side_effects` those in Python. `probing.verify_trace` also checks each new graph once.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from rnnkit.cells import CELLS, Cell
from rnnkit.compiler.constants import with_changing_constants_as_operands
from rnnkit.compiler.functions import UnsupportedError
from rnnkit.compiler.graph import Graph
from rnnkit.compiler.trace import FLOAT32, Trace, trace
from rnnkit.kernels.calls import can_use_kernel
from rnnkit.nn.probing import verify_trace
from rnnkit.nn.side_effects import run_without_side_effects
from rnnkit.nn.steps import MaskedStep

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_SEALED = frozenset({*CELLS.values(), torch.nn.Linear, torch.nn.LayerNorm})
_ACTIVATIONS = torch.tanh, torch.relu, torch.sigmoid

_last_traces: WeakKeyDictionary[Cell, tuple[object, Trace, object]] = WeakKeyDictionary()
_verified: set[tuple[type, bool, Graph]] = set()


def trace_step(
    step: MaskedStep, with_gates: bool = False, batch: int | None = None, like: Tensor | None = None
) -> Trace:
    """Trace one time step of a cell into a graph, or raise UnsupportedError if the cell cannot be compiled.

    `batch` is the batch size, by default any. `like` gives the dtype and device, by default the first weight matrix's.
    """
    modules: list[Module] = [step.cell]
    for module in modules:  # the same as `Module.modules`, but several times faster
        modules += [each for each in module._modules.values() if each is not None and each not in modules]
    hooked = any(vars(module)[kind] for module in modules for kind in _HOOKS)
    if hooked or any(getattr(torch.nn.modules.module, f"_global{kind}") for kind in _HOOKS):
        raise UnsupportedError("a hook")
    if not all(kind in _SEALED or vars(kind).get("sealed") for kind in map(type, modules)):
        return _checked_trace(step, with_gates, batch, like)
    # A sealed module's trace is cached until one of its attributes or parameters is replaced. Its `forward` must read
    # nothing else and use each parameter as it is: a derived operand such as `self.a.sigmoid()` would go stale.
    # A class declares this with `sealed = True`, which its subclasses do not inherit.
    tables = [table for module in modules for table in (module._parameters, module._buffers) if table]
    tensors = [each for table in tables for each in table.values() if each is not None]
    read = [*tensors, *modules[1:], *(value for module in modules for value in vars(module).values())]
    settings = step.input_size, step.reset, step.dropout, step.zoneout, step.training, with_gates
    key = settings, list(map(id, read)), [each.shape for each in tensors]
    if (last := _last_traces.get(step.cell)) and last[0] == key:
        return last[1]
    if not all(each in _ACTIVATIONS for each in read if callable(each) and not isinstance(each, Module)):
        return _checked_trace(step, with_gates, batch, like)
    traced = _trace(step, with_gates, None, _prototype(step.cell, like))
    _last_traces[step.cell] = key, traced, read  # holding the objects keeps their ids unique
    return traced


def _prototype(cell: Cell, like: Tensor | None) -> Tensor:
    matrices = (each for each in cell.parameters() if each.dim() == 2)
    return (next(matrices, FLOAT32) if like is None else like).new_empty(0)


def _trace(step: MaskedStep, with_gates: bool, batch: int | None, like: Tensor) -> Trace:
    code = getattr(step.cell.forward, "__code__", None) if with_gates else None
    traced = trace(step, step.input_widths, step.cell.state_sizes, step.per_sequence, code, batch or 1, like)
    return with_changing_constants_as_operands(traced, like)


def _checked_trace(step: MaskedStep, with_gates: bool, batch: int | None, like: Tensor | None) -> Trace:
    like = _prototype(step.cell, like)
    traced = run_without_side_effects(step.cell, lambda: _trace(step, with_gates, batch, like))
    key = type(step.cell), torch.is_grad_enabled(), traced.graph
    if (batch is None or key not in _verified) and can_use_kernel(like, *traced.operands):
        run_without_side_effects(step.cell, lambda: verify_trace(step, traced, like))
        _verified.add(key)
    return traced
