"""Traces a user's step for symbolic arguments, and says why if it cannot be exported."""

import traceback
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch

from rnnkit.backends.onnx.builder import Value, unsupported
from rnnkit.compiler.refusal import UnsupportedError, is_library
from rnnkit.compiler.signature import Spec
from rnnkit.compiler.trace import Trace
from rnnkit.errors import OptionError
from rnnkit.nn.probing import OwnedStep, name_of

_LEAST_TRIAL_LENGTH = 37


def specs(values: Sequence[Value], leading: int, name: str, length: int = 0) -> tuple[Spec, ...]:
    """Describe tensors after their `leading` axes. If `length` is given, it stands in for one free axis of each."""
    if any(each.dims[leading:].count(None) > bool(length) for each in values):
        unsupported(f"a recurrence with {name}")
    return tuple(
        Spec(
            tuple(length if size is None else size for size in each.dims[leading:]),
            None if each.dtype is torch.float32 else each.dtype,
        )
        for each in values
    )


def input_specs(inputs: Sequence[Value]) -> tuple[Spec, ...]:
    return specs(inputs, 2, "an input that has a free axis other than time and batch")


def context_specs(contexts: Sequence[Value]) -> tuple[Spec, ...]:
    return specs(contexts, 1, "a context that has two free axes besides the batch", _trial_length(contexts))


def _trial_length(contexts: Sequence[Value]) -> int:
    """Choose a size for the free axis that no fixed axis has, so that the compiler can tell them apart."""
    return next(size for size in count(_LEAST_TRIAL_LENGTH) if all(size not in each.dims for each in contexts))


def exportable[Step: OwnedStep](
    step: Step, trace: Callable[[Step], Trace], contexts: Sequence[Value]
) -> tuple[Trace, Any]:
    """Trace a step, or raise OptionError. Also returns the size of the graph's free axis, which may be symbolic."""
    free = [each.size(each.dims.index(None, 1)) for each in contexts if None in each.dims[1:]]
    try:
        traced = trace(step)
        if traced.noise:
            raise UnsupportedError("random numbers", "Draw them only in training, or pass them as an input")
        if free and traced.signature.length != _trial_length(contexts):
            raise UnsupportedError("a context's free axis as a fixed size", "Give that axis a size in `shapes`")
    except UnsupportedError as error:
        if _read_a_symbol(error):
            reason = "a tensor or a free size from outside the step that depends on the graph's inputs"
            error = UnsupportedError(reason, "Pass a tensor as context=, and take sizes from `x.shape`", error.place)
        raise OptionError(f"{name_of(step)} cannot be exported, because it uses {error.explanation()}") from error
    return traced, free[0] if free else traced.signature.length


def _read_a_symbol(error: BaseException) -> bool:
    """Tell whether a step that failed to trace had a symbolic tensor in a variable, or in an attribute of a module."""
    frames = (frame for each in (error, error.__cause__) if each for frame, _ in traceback.walk_tb(each.__traceback__))
    held = [
        each for frame in frames if not is_library(frame.f_globals.get("__name__")) for each in frame.f_locals.values()
    ]
    held += [each for module in held if isinstance(module, torch.nn.Module) for each in vars(module).values()]
    return any(isinstance(each, Value) for each in held)
