"""Traces the backward method of a `torch.autograd.Function` that a step calls.

`Function.apply` is native code that cannot be intercepted. Its forward method is traced like any other code, without
gradients. When its result is first used, that tensor's `grad_fn` leads to the backward method and to the inputs.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from rnnkit.compiler.bindings import Bindings
from rnnkit.compiler.graph import Node, is_constant, node, walk
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.values import Traced

# For each linear operation, the sets of its arguments that may depend on the gradient, if the others are not zero.
_SCALING = {"mul": [{0}, {1}], "div": [{0}], "product": [{0}, {1}]}
_ADDITIVE = {"add", "sub", "neg", "view", "join", "sum", "cumsum", "where", "detach"}


def _is_linear(rule: Node) -> bool:
    """Tell whether a gradient rule is linear in the incoming gradient, so that it may be applied to a sum of them."""
    for each in walk([rule]):
        varying = {at for at, arg in enumerate(each.args) if "cotangent" in arg.sources}
        terms = range(each.op == "where", len(each.args))
        additive = each.op in _ADDITIVE and varying == {at for at in terms if not is_constant(each.args[at], 0)}
        if varying and not (additive or varying in _SCALING.get(each.op, [])):
            return False
    return "cotangent" in rule.sources or is_constant(rule, 0)


class _Context:
    """Stands in for a Function's `ctx`, whose saved tensors come back from autograd as new objects."""

    def __init__(self, context: Any, saved: Sequence[Tensor | None]) -> None:
        self._context, self.saved_tensors = context, tuple(saved)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class CustomGradients:
    """Attaches gradient rules to the results of Functions. `traced` calls a function under the tracer."""

    def __init__(self, bindings: Bindings, traced: Callable[..., Any]) -> None:
        self._bindings, self._traced = bindings, traced
        self._first = torch._C._autograd._get_sequence_nr()  # earlier Functions ran before the step
        self._done: list[Any] = []
        self.seen: list[Tensor] = []  # the untraced tensors that a forward method has used

    def attach(self, values: Iterable[Any]) -> None:
        for each in values:
            context: Any = isinstance(each, Tensor) and each.grad_fn
            if (
                isinstance(context, BackwardCFunction)
                and context not in self._done
                and context._sequence_nr() >= self._first
            ):
                self._done.append(context)
                self._attach(each, context)

    def _inputs(self, context: Any, known: Sequence[Tensor]) -> list[Tensor]:
        """Find the tensors that a Function was given and that need a gradient, by their edges in autograd's graph."""
        by_edge = {(each.grad_fn, each.output_nr): each for each in known}
        edges = [edge for edge in context.next_functions if edge[0]]
        found = [edge[0].variable if hasattr(edge[0], "variable") else by_edge.get(edge) for edge in edges]
        inputs = [each for each in found if each is not None]
        if len(inputs) < len(edges):
            raise UnsupportedError("a custom autograd.Function with an input that it does not read")
        self.attach(inputs)
        return inputs

    def _attach(self, result: Tensor, context: Any) -> None:
        bindings = self._bindings
        known = [*self.seen, *bindings.tensors()]
        inputs, value = self._inputs(context, known), bindings.term(result)
        if len(context._input_metadata) > 1 or not isinstance(value, Traced):
            raise UnsupportedError(
                "a custom autograd.Function with several or complex results", "Return one real tensor"
            )
        by_memory = {_memory(each): each for each in known[::-1] if bindings.get(each) or each not in bindings}
        saved = [each if each is None else by_memory.get(_memory(each), each) for each in context.saved_tensors]
        incoming = bindings.new_leaf("cotangent", value.shape, value.batch)
        returned = self._traced(context._forward_cls.backward, _Context(context, saved), bindings.blank(incoming))
        gradients = returned if isinstance(returned, tuple) else (returned,)
        needed = (each for each, flag in zip(gradients, context.needs_input_grad, strict=False) if flag)
        pairs = [bindings.term(pair) for pair in zip(inputs, needed, strict=True) if pair[1] is not None]
        if any(not isinstance(each, Traced) for pair in pairs for each in pair):
            raise UnsupportedError("a custom autograd.Function of complex numbers")
        rules = [rule.node for _, rule in pairs]
        if value.batch is None and all(rule.batch is None for _, rule in pairs):
            # It runs once, in PyTorch, where its backward method gets the gradient summed over all steps.
            if not all(map(_is_linear, rules)):
                reason = "a custom autograd.Function of parameters alone, whose backward is not linear in the gradient"
                raise UnsupportedError(reason, "Apply it before the loop, if it is meant for the total gradient")
            return
        sources = [source.expanded(rule.shape, rule.batch).node for source, rule in pairs]
        custom = node("custom", (value.node, *sources, *rules), value.node.shape, incoming.node.base.attr)
        bindings.bind(result, Traced(custom, value.shape, value.batch), "a custom autograd.Function")
