"""Generates a low-overhead Python function that runs a frozen (inference-only) RNN on one shape of input.

At batch 1 a step takes the kernels a few microseconds, and Python loops over its tensors would take as long again.
So, as `dataclasses` does for `__init__`, the function is written out straight for the number of tensors it has.
"""

from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler.layout import Layout
from rnnkit.compiler.snapshot import Snapshot
from rnnkit.kernels.calls import is_tracing
from rnnkit.kernels.launch import threads
from rnnkit.kernels.memory import allocator, workspace

# (input, state or None) -> (output, state), or None if the arguments are not just what the kernels take
Caller = Callable[[Any, Any], tuple[Tensor, Any] | None]

_SOURCE = """
def call(x, state):
    if state is None:
        {old_states}, = [allocator(shape)().zero_() for shape in state_shapes]
    else:
        try:
            {old_nested} = state
        except (TypeError, ValueError):
            return None
    if is_tracing() or threads() != planned_threads or not ({checks}):
        return None
    {allocations}
    memory = workspace(workspace_size)
    run(pack(memory[0], {addresses}))
    return y, {new_nested}
"""
# The last test is for a tensor without memory. The size of its storage is not checked, which would be too slow.
_CHECK = (
    "type({0}) is Tensor and {0}.dtype is float32 and {0}.is_cpu and {0}.is_contiguous() and not {0}.is_neg()"
    " and ({0}_at := {0}.data_ptr()) > 4 * {0}.storage_offset()"
)


def _names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number}" for number in range(count)]


@cache
def _code(nesting: str, inner: int, masks: int) -> CodeType:
    old, new = (_names(prefix, nesting.count("{}")) for prefix in ("old", "new"))
    results = ["y", *new, *_names("inner", inner)]
    given, made = ["x", *old], [*results, *_names("mask", masks)]
    source = _SOURCE.format(
        old_states=", ".join(old),
        old_nested=nesting.format(*old),
        new_nested=nesting.format(*new),
        checks=" and ".join([*map(_CHECK.format, given), *(f"{name}.shape == {name}_shape" for name in old)]),
        allocations="; ".join(f"{name} = make_{name}()" for name in results),
        addresses=", ".join([f"{name}_at" for name in given] + [f"{name}.data_ptr()" for name in made]),
    )
    return compile(source, "<rnnkit caller>", "exec")


def caller(
    snapshot: Snapshot, layout: Layout, shape: Sequence[int], nesting: str, masks: Sequence[Tensor], transposed: bool
) -> Caller:
    """Generate a function `(x, state) -> (output, state)` that runs a frozen RNN. It trusts `x` to have `shape`.

    `nesting` spells the structure of a state, such as "({}, {})". If `transposed`, the output has its first two axes
    swapped in memory, and there may be no masks.
    """
    (program, workspace_size), states = snapshot.program(layout), snapshot.state_shapes(layout.batch)
    output, *inner = (allocator(each, transposed) for each in snapshot.output_shapes(shape[:-1]))
    run, pack = program.bind(*layout.slots(False, transposed), more=3 + 2 * len(states) + len(inner) + len(masks))
    scope: dict[str, Any] = {each.__name__: each for each in (Tensor, allocator, workspace, threads, is_tracing)}
    scope |= {"float32": torch.float32, "run": run, "pack": pack, "held": (snapshot, layout)}
    scope |= {"planned_threads": threads(), "state_shapes": states, "workspace_size": workspace_size}
    scope["make_y"] = (lambda: output().zero_()) if layout.padded else output
    for number, each in enumerate(states):
        scope |= {f"old{number}_shape": each, f"make_new{number}": allocator(each)}
    scope.update(zip(_names("make_inner", len(inner)), inner, strict=True))
    scope.update(zip(_names("mask", len(masks)), masks, strict=True))
    exec(_code(nesting, len(inner), len(masks)), scope)
    return scope.pop("call")
