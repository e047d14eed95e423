"""Runs traced steps over a batch of sequences, taking and giving tensors in the shapes that the step has for them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from rnnkit.compiler import engine, spans
from rnnkit.compiler.geometry import concrete
from rnnkit.compiler.graph import Graph, Node, add_all, apply, reduce
from rnnkit.compiler.interpreter import interpreted
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.lowering import lower
from rnnkit.compiler.plain import Step, Tensors
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.signature import INTEGERS, flattened, unflattened
from rnnkit.compiler.trace import Trace
from rnnkit.kernels import random
from rnnkit.kernels.calls import can_use_kernel
from rnnkit.kernels.memory import empty
from rnnkit.kernels.precision import Precision

_EXACT = torch.float32, torch.complex64, torch.bool
_LARGEST_INTEGER = 2**24 - 1  # float32 holds all up to here, and a count stalls at the next


class Direction(NamedTuple):
    """One direction of a layer, with all that its step is given. `initial` may be empty, for zeros."""

    inputs: Tensors
    contexts: Tensors
    initial: Tensors
    reverse: bool


def fit_kernels(tensors: Tensors) -> bool:
    """Tell whether tensors are plain ones on the CPU, and in single precision where they are floating or complex."""
    if can_use_kernel(*tensors):
        return True
    types = (
        torch.float32 if each.is_floating_point() else torch.complex64 if each.is_complex() else each.dtype
        for each in tensors
    )
    return all(can_use_kernel(each, dtype=dtype) for each, dtype in zip(tensors, types, strict=True))


def require_exact(tensors: Tensors) -> None:
    """Raise UnsupportedError unless tensors that `fit_kernels` convert to the kernels' float32 rows without loss."""
    for each in tensors:
        if not each.numel():
            raise UnsupportedError("an empty tensor", "Leave it out")
        if each.dtype not in _EXACT and not (each.dtype in INTEGERS and each.float().abs().max() <= _LARGEST_INTEGER):
            raise UnsupportedError(f"a tensor of {each.dtype}, or large integers", "Convert it to float32 or bool")


def as_function(traced: Trace, dtype: torch.dtype) -> Step:
    """Turn a trace back into a PyTorch step in the floating type `dtype`. Its noise comes after its other inputs."""
    step, (*_, states, length) = interpreted(traced.graph, traced.operands, traced.signature.length), traced.signature

    def shaped(inputs: Tensors, contexts: Tensors, old: Tensors) -> tuple[Tensors, Tensors]:
        outputs, new = step(*(flattened(each, 1, dtype) for each in (inputs, contexts, old)))
        return unflattened(outputs, traced.outputs, length), unflattened(new, states, length)

    return shaped


@lru_cache(maxsize=256)
def _checking(graph: Graph, integers: tuple[Node, ...]) -> Graph:
    """Give a graph a last output, which counts the `integers` that float32 does not hold. NaN is one of those."""
    wrong = [1 - apply("le", apply("abs", each), _LARGEST_INTEGER) for each in integers]
    count = add_all([reduce("sum", each, range(len(each.shape))) for each in wrong])
    return graph._replace(outputs=(*graph.outputs, count))


def run(
    traces: Sequence[Trace], directions: Sequence[Direction], layout: Layout, leading: int, precision: Precision
) -> tuple[Tensors, list[Tensors]]:
    """Run one or two directions, whose traces have one graph and which share their first input, on compiled kernels.

    Inputs have `leading` axes of positions. Returns the outputs, which have flat rows with the directions side by
    side, and each direction's final states. Raises UnsupportedError if an integer went out of range on the way.
    """
    graph, integers, (*_, states, length) = traces[0].graph, traces[0].integers, traces[0].signature
    lowered = lower(_checking(graph, integers) if integers else graph)
    own, initial, reverse = [], list[torch.Tensor](), []
    for traced, (inputs, contexts, old, backwards) in zip(traces, directions, strict=True):
        x, *others = flattened(inputs, leading, torch.float32)
        for distribution, noise in traced.noise:
            others.append(random.fill(empty(*x.shape[:leading], concrete(noise.node.size, length)), distribution))
        flat = flattened(contexts, 1, torch.float32) if contexts else ()
        own += others + lowered.tensors(flat, traced.operands, x, layout.batch, length)
        initial += lowered.stored(flattened(old, 1, torch.float32)) if old else ()
        reverse.append(backwards)
    in_spans = layout.longest > spans.LONG and spans.are_worthwhile(lowered.graph, [x, *own, *initial], length)
    runner = spans.run if in_spans else engine.run
    outputs, final = runner(lowered.graph, tuple(reverse), x, own, initial, layout, precision, length=length)
    if integers and outputs[-1].any():
        raise UnsupportedError("large integers, or an index out of range", "Keep integers below 2 ** 24")
    count = len(graph.states)
    finals: list[Tensors] = [
        unflattened(lowered.restored(final[at * count :][:count]), states, length) for at in range(len(reverse))
    ]
    return outputs[:-1] if integers else outputs, finals
