"""Decides whether a layer's steps run compiled, and runs them in a plain PyTorch loop if not."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rnnkit.cells import CELLS
from rnnkit.compiler import plain, running
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.plain import Tensors
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.running import Direction
from rnnkit.compiler.trace import Trace
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import in_memory
from rnnkit.kernels.precision import Precision
from rnnkit.nn.probing import OwnedStep, name_of, needs_whole_batch


class NotCompiledWarning(UserWarning):
    """Warns that a step runs in plain PyTorch: correctly, but slowly."""


class NotCompiledError(OptionError):
    """Raised by `scan(..., strict=True)` for a step that cannot be compiled."""


class Compiled(NamedTuple):
    """The results of a layer's kernels, as `running.run` gives them, with each direction's trace."""

    traces: list[Trace]
    outputs: Tensors
    finals: list[Tensors]


def explained(step: OwnedStep, error: UnsupportedError, outcome: str = "runs in plain PyTorch, not compiled") -> str:
    return f"{name_of(step)} {outcome}, because it uses {error.explanation()}"


def on_kernels[Step: OwnedStep](
    steps: Sequence[Step], directions: Sequence[Direction], layout: Layout, leading: int, precision: Precision,
    trace: Callable[[Step], Trace],
) -> Compiled | None:  # fmt: skip
    """Run a layer compiled, or raise UnsupportedError. Returns None for other devices and floating types."""
    tensors = [tensor for each in directions for some in each[:3] for tensor in some]
    if not layout.total or not running.fit_kernels(tensors):
        return None
    running.require_exact(tensors)
    traces = list(map(trace, steps))
    if not in_memory([operand for each in traces for operand in each.operands]):
        return None
    if traces[1:] and traces[0].graph != traces[1].graph:
        raise UnsupportedError("other equations in each of its two directions", "Give both the same settings")
    return Compiled(traces, *running.run(traces, directions, layout, leading, precision))


def in_pytorch(
    step: OwnedStep, direction: Direction, layout: Layout, leading: int, function: plain.Step | None = None
) -> tuple[Tensors, Tensors, str]:
    """Run a step, or a `function` that stands for it, in a Python loop. Returns outputs, final states and a remark."""
    inputs, contexts, initial, reverse = direction
    ragged = 0 < layout.total < layout.batch * layout.longest
    like = next((each.real for each in (*inputs, *initial) if each.is_floating_point() or each.is_complex()), None)
    whole_batch = ragged and type(step.owner) not in CELLS.values() and needs_whole_batch(step, layout.batch, like)
    positions = inputs[0].shape[:leading]
    outputs, final = plain.loop(function or step, inputs, contexts, initial, layout, positions, reverse, whole_batch)
    remark = " It keeps a row for each sequence, so it also gets filler rows for sequences that have ended."
    return outputs, final, remark * whole_batch
