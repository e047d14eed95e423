"""Traces one time step into a graph, and decides whether that graph can safely replace the step.

It can if the step is a pure function of its arguments and parameters. On every trace, `compiler.trace` refuses side
effects in PyTorch and `side_effects` those in Python. `probing.verify_trace` also checks each new graph once.
"""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import is_
from pathlib import Path
from types import NoneType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from rnnkit.cells import CELLS
from rnnkit.compiler.constants import with_changing_constants_as_operands
from rnnkit.compiler.geometry import FREE, replaced
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.signature import Signature, Spec
from rnnkit.compiler.trace import FLOAT32, Trace, trace
from rnnkit.kernels.calls import can_use_kernel
from rnnkit.nn.probing import OwnedStep, name_of, verify_trace
from rnnkit.nn.side_effects import has_hooks, refused_hook, run_without_side_effects
from rnnkit.nn.steps import MaskedStep

_SEALED = frozenset({*CELLS.values(), torch.nn.Linear, torch.nn.LayerNorm})
_ACTIVATIONS = torch.tanh, torch.relu, torch.sigmoid
_MODULE_TABLES = vars(Module()).keys() - {"training"}
_MANY_LENGTHS = 4

_last_traces: WeakKeyDictionary[Module, tuple[object, Trace, list[object]]] = WeakKeyDictionary()
_verified: set[Hashable] = set()


def trace_cell(
    step: MaskedStep, with_gates: bool = False, batch: int | None = None, like: Tensor | None = None
) -> Trace:
    """Trace one time step of a cell into a graph, or raise UnsupportedError if the cell cannot be compiled.

    `batch` is the batch size, by default any. `like` gives the dtype and device, by default the first weight matrix's.
    """
    modules: list[Module] = [step.owner]
    for module in modules:  # the same as `Module.modules`, but several times faster
        modules += [each for each in module._modules.values() if each is not None and each not in modules]
    if has_hooks(modules):
        raise refused_hook()
    if step.extras.contexts or not all(kind in _SEALED or vars(kind).get("sealed") for kind in map(type, modules)):
        return trace_step(step, batch, _prototype(step.owner, like), with_gates)
    # A sealed module's trace is cached until one of its attributes or parameters is replaced, so its `forward` must
    # read nothing else. A class declares this with `sealed = True`, which its subclasses do not inherit.
    tables = [table for module in modules for table in (module._parameters, module._buffers) if table]
    tensors = [each for table in tables for each in table.values() if each is not None]
    read = [*tensors, *modules[1:], *chain.from_iterable(map(dict.values, map(vars, modules)))]
    key = step.settings, with_gates, len(read), [each.shape for each in tensors]
    if (last := _last_traces.get(step.owner)) and last[0] == key and all(map(is_, read, last[2], strict=True)):
        return last[1]
    if not all(each in _ACTIVATIONS for each in read if callable(each) and not isinstance(each, Module)):
        return trace_step(step, batch, _prototype(step.owner, like), with_gates)
    traced = _trace_sealed(step, with_gates, _prototype(step.owner, like), modules, tensors)
    _last_traces[step.owner] = key, traced, read
    return traced


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, NoneType) or any(value is each for each in _ACTIVATIONS)


def _design(modules: list[Module], tensors: list[Tensor]) -> Hashable:
    """Describe sealed modules in all but their weights' values. None if they hold more than weights and settings."""
    numbers = {id(each): number for number, each in enumerate((None, *modules, *tensors))}
    described = []
    for module in modules:
        settings = tuple((name, each) for name, each in vars(module).items() if name not in _MODULE_TABLES)
        members = chain(module._parameters.items(), module._buffers.items(), module._modules.items())
        if not _is_plain(settings):
            return None
        described.append((type(module), settings, tuple((name, numbers[id(each)]) for name, each in members)))
    if not all(each.is_floating_point() for each in tensors):  # a trace reads the values of indices
        return None
    return *described, *((each.shape, each.dtype, each.device) for each in tensors)


@lru_cache(maxsize=256)
def _alike(*key: Hashable) -> list[tuple[Trace, list[int]]]:
    """Return a list that holds the trace of a design, if it has one, and which of its tensors are the operands."""
    return []


def _trace_sealed(
    step: MaskedStep, with_gates: bool, like: Tensor, modules: list[Module], tensors: list[Tensor]
) -> Trace:
    """Trace a sealed cell, or reuse the trace of one that differs only in its weights, as a frozen copy does."""
    design = _design(modules, tensors)
    known = _alike(design, step.settings, with_gates, like.dtype, like.device) if design else []
    for earlier, numbers in known[:1]:
        return earlier._replace(operands=[tensors[number] for number in numbers])
    with torch.inference_mode(False), torch.enable_grad():  # the trace may serve training later
        traced = _trace(step, step.signature, None, like, with_gates, symbolic=True)
    places = {id(each): number for number, each in enumerate(tensors)}
    if all(id(each) in places for each in traced.operands):
        known[:] = [(traced._replace(operands=[]), [places[id(each)] for each in traced.operands])]
    return traced


def _prototype(cell: Module, like: Tensor | None) -> Tensor:
    matrices = (each for each in cell.parameters() if each.dim() == 2 and each.is_floating_point())
    return (next(matrices, FLOAT32) if like is None else like).new_empty(0)


def _kind(step: OwnedStep) -> Hashable:
    return getattr(step.owner, "__code__", None) or step.owner.__class__


def _trace(
    step: OwnedStep, signature: Signature, batch: int | None, like: Tensor, with_gates: bool, symbolic: bool = False
) -> Trace:
    code = getattr(step.owner.forward, "__code__", None) if with_gates else None
    identity = None if symbolic else _kind(step)
    if identity and isinstance(step.owner, Module):
        identity = identity, id(step.owner), step.owner.training
    return with_changing_constants_as_operands(trace(step, signature, batch, like, code, symbolic, identity), like)


def _freed(specs: tuple[Spec, ...], length: int) -> tuple[Spec, ...]:
    return tuple(
        each._replace(shape=replaced(each.shape, each.shape.index(length), FREE)) if length in each.shape else each
        for each in specs
    )


def _with_a_free_axis(signature: Signature) -> Iterator[Signature]:
    """Yield the ways to read an axis of the contexts as a length that changes between calls, the likeliest first."""
    shapes = [each.shape for each in signature.contexts if len(each.shape) > 1]
    lengths = [*(size for shape in shapes for size in shape[:-1]), *(shape[-1] for shape in shapes)]
    for length in dict.fromkeys(filter(None, lengths)):
        free = signature._replace(contexts=_freed(signature.contexts, length), length=length)
        yield free
        if (states := _freed(signature.states, length)) != signature.states:  # such as the last attention weights
            yield free._replace(states=states)


@lru_cache(maxsize=1024)
def _failures(kind: Hashable) -> set[Signature]:
    """Return the readings of a free axis with which a kind of step has failed to trace."""
    return set()


@lru_cache(maxsize=1024)
def _compiled_for(kind: Hashable, inputs: tuple[Spec, ...]) -> set[tuple[Spec, ...]]:
    """Return the shapes of contexts for which a kind of step, with these inputs, has been compiled one by one."""
    return set()


def _warn_if_lengths_vary(step: OwnedStep, signature: Signature) -> None:
    if signature.contexts not in (seen := _compiled_for(_kind(step), signature.inputs)):
        seen.add(signature.contexts)
        if len(seen) == _MANY_LENGTHS:
            warnings.warn(
                f"{name_of(step)} is compiled again for each length of its context, since it uses that length as a "
                "fixed size, as a slice, a concatenation or a convolution along it does. Pad it to a few lengths.",
                skip_file_prefixes=(str(Path(__file__).parents[1]), str(Path(torch.__file__).parent)),
            )


def trace_step(step: OwnedStep, batch: int | None, like: Tensor, with_gates: bool = False) -> Trace:
    """Trace any step, with one axis of its contexts free if it allows that, or raise UnsupportedError."""
    kind = _kind(step)

    def checked(signature: Signature) -> Trace:
        traced, code = run_without_side_effects(step.owner, lambda: _trace(step, signature, batch, like, with_gates))
        key = kind, torch.is_grad_enabled(), traced.graph, code  # steps with one graph may differ in what it misses
        if (batch is None or key not in _verified) and can_use_kernel(like, *traced.operands):
            run_without_side_effects(step.owner, lambda: verify_trace(step, traced, like, batch))
            _verified.add(key)
        return traced

    signature, failed = step.signature, []
    for free in _with_a_free_axis(signature):
        with suppress(UnsupportedError):
            if free not in _failures(kind):
                traced = checked(free)
                break
        failed.append(free)
    else:
        traced = checked(signature)
        if failed:
            _warn_if_lengths_vary(step, signature)
    _failures(kind).update(failed)  # only now is it known that the free axis was the cause
    return traced
