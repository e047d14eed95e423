"""Traces one time step into a graph, by running it on small tensors and watching each operation.

The step cannot tell these tensors from any others, and PyTorch itself shows each result's type and which results share
memory. An operation on a *traced* tensor, one that depends on an input, a context or a state, becomes part of the
graph. Any other, such as `weight_norm` or the sigmoid of a parameter, runs under autograd and its result becomes an
*operand*, which the graph reads like a parameter. Nothing is patched, so other threads are not disturbed.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks

from rnnkit.compiler.bindings import as_operands, parts, real_part
from rnnkit.compiler.graph import Graph, Node
from rnnkit.compiler.plain import Step, Tensors
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.repetition import Record, repeated
from rnnkit.compiler.rules.values import Traced
from rnnkit.compiler.signature import Signature, Spec
from rnnkit.compiler.sizes import Extent
from rnnkit.compiler.tracer import Tracer
from rnnkit.kernels.random import Distribution

FLOAT32 = torch.empty(0, dtype=torch.float32, device="cpu")  # gives a trace its default dtype and device


class Trace(NamedTuple):
    """A traced step: its graph, the tensors that the graph reads as parameters, and its gates by name.

    The graph's last inputs are `noise`, which the caller draws.
    """

    graph: Graph
    operands: list[Tensor]
    gates: dict[str, Traced]
    signature: Signature
    outputs: tuple[Spec, ...]
    noise: tuple[tuple[Distribution, Traced], ...]
    knows_batch: bool  # whether the step has the batch size as a plain number, and so fits no other
    integers: tuple[Node, ...]  # integers that it computes, which are right only if they stay small and are not NaN


def _own_saved_tensors() -> AbstractContextManager[Any]:
    """Hide a trace from a checkpoint around the layer, whose recomputation may find the trace cached."""
    if not _top_saved_tensors_default_hooks(False):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


@lru_cache(maxsize=256)
def _last(*key: Hashable) -> list[tuple[Trace, Record]]:
    """Return a list that holds the latest trace that was made under `key`, if there is one."""
    return []


def _finished(tracer: Tracer, signature: Signature, outputs: Tensors, new: Tensors) -> Trace:
    bindings, tensors = tracer.bindings, [*new, *outputs]
    tracer.customs.attach(tensors)
    symbols = list(map(bindings.term, tensors))
    if any(real_part(each).extents[:1] != (Extent(1, batched=True),) for each in symbols):
        raise UnsupportedError("a result whose first axis is not the batch", "Take the batch size from `x.shape`")
    specs = [Spec(real_part(each).shape[1:], Spec.of(own, 1).dtype) for own, each in zip(tensors, symbols, strict=True)]
    if tuple(specs[: len(new)]) != signature.states:
        raise UnsupportedError("new states of other shapes or types than the old", "Start from states like the new")
    states = tuple(part.node for each in symbols[: len(new)] for part in parts(each))
    results = tuple(part.node for each in symbols[len(new) :] for part in parts(each))
    sizes = bindings.sizes
    graph = Graph(tuple(sizes["input"]), tuple(sizes["context"]), tuple(sizes["parameter"]), states, results)
    variables = ((name, each) for name, each in tracer.variables() if each.batch == 0 and each.node not in states)
    gates = {name: each for name, each in variables if each.node.op in ("sigmoid", "tanh")}
    operands, noise = as_operands(bindings.parameters, bindings.like.dtype), tuple(tracer.noise)
    integers = tuple(each for each, unbounded in tracer.integers.items() if unbounded)
    return Trace(graph, operands, gates, signature, tuple(specs[len(new) :]), noise, tracer.knows_batch, integers)


def trace(
    step: Step,
    signature: Signature,
    batch: int | None = None,
    like: Tensor = FLOAT32,
    named_in: CodeType | None = None,
    symbolic: bool = False,
    identity: Hashable = None,
) -> Trace:
    """Trace one time step into a graph, or raise UnsupportedError.

    The step is given tensors of the type and device of `like`, and is told that there are `batch` rows. Its gates are
    the local variables of the function `named_in` that hold a sigmoid or a tanh. If `symbolic`, operations on
    parameters go into the graph too, so that the trace stays right when their values change. Steps with an equal
    `identity` are likely to do the same, so the earlier trace is tried first.
    """
    modes = like.dtype, like.device, torch.get_default_dtype(), torch.is_grad_enabled()
    last = _last(identity, signature, batch, modes) if identity and not named_in else []
    with (
        torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext(),
        _own_saved_tensors(),
    ):
        for earlier, record in last[:1]:
            if (parameters := repeated(step, record, like)) is not None:
                return earlier._replace(operands=as_operands(parameters, like.dtype))
        tracer = Tracer(batch, signature.length, like, named_in, symbolic)
        kinds = zip(("input", "context", "state"), signature[:3], strict=True)
        arguments = [[tracer.bindings.placeholder(op, spec) for spec in specs] for op, specs in kinds]
        tracer.record.add(None, (), {}, arguments)
        results = tracer.run(step, arguments)
        traced = _finished(tracer, signature, *results)
    if not tracer.met_function:
        tracer.record.finish(results, tracer.bindings.parameters)
        last[:] = [(traced._replace(operands=[]), tracer.record)]
    return traced
