"""Decides whether a layer's steps run compiled, and runs them in a plain PyTorch loop if not."""

from collections.abc import Callable, Sequence

from rnnkit.cells import CELLS
from rnnkit.compiler import plain, running
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.plain import Tensors
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.running import Direction
from rnnkit.compiler.trace import Trace
from rnnkit.errors import OptionError
from rnnkit.kernels.calls import can_use_kernel
from rnnkit.nn.probing import OwnedStep, needs_whole_batch


class NotCompiledWarning(UserWarning):
    """Warns that a step runs in plain PyTorch: correctly, but slowly."""


class NotCompiledError(OptionError):
    """Raised by `scan(..., strict=True)` for a step that cannot be compiled."""


def refusal(step: OwnedStep, error: UnsupportedError) -> str:
    name = getattr(step.owner, "__name__", type(step.owner).__name__)
    return f"{name} runs in plain PyTorch, not compiled, because it uses {error.explanation()}"


def compiled_traces[Step: OwnedStep](
    steps: Sequence[Step], directions: Sequence[Direction], layout: Layout, trace: Callable[[Step], Trace]
) -> tuple[list[Trace], str]:
    """Return each direction's trace if the layer can run on kernels. If not, return the reason, where one is owed.

    None is owed for what kernels never serve, such as other devices and floating types.
    """
    tensors = [tensor for each in directions for some in each[:3] for tensor in some]
    if not layout.total or not running.fit_kernels(tensors):
        return [], ""
    try:
        running.require_exact(tensors)
        traces = list(map(trace, steps))
    except UnsupportedError as error:
        return [], refusal(steps[0], error)
    if not can_use_kernel(*traces[0].operands, *(traces[1].operands if traces[1:] else ())):
        return [], ""
    if traces[0].graph != traces[-1].graph:
        return [], "the layer runs in plain PyTorch, not compiled, because its two directions differ."
    return traces, ""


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
