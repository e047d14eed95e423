"""`scan`: runs any function or module over the time steps of a batch, compiled where it can be."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import TreeSpec, keystr, tree_flatten, tree_map

from rnnkit.cells import Cell
from rnnkit.compiler import engine
from rnnkit.compiler.layout import Layout
from rnnkit.compiler.plain import Tensors
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.running import Direction
from rnnkit.compiler.signature import Signature, Spec, unflattened
from rnnkit.compiler.trace import FLOAT32
from rnnkit.errors import OptionError
from rnnkit.nn.batches import Nesting, as_float32, like, named_leaves, per_sequence, read_batches
from rnnkit.nn.execution import NotCompiledError, NotCompiledWarning, explained, in_pytorch, on_kernels
from rnnkit.nn.ragged import Lengths, Ragged
from rnnkit.nn.torch_cells import Unfused
from rnnkit.nn.tracing import trace_step
from rnnkit.symbolic import Symbolic

Leaves = Sequence[tuple[Any, Any]]  # of a tuple or dict, each after its path


def _is_batch(value: object) -> bool:
    return isinstance(value, PackedSequence | Ragged)


def _called(step: Callable[..., Any], x: Any, state: Any, *context: Any) -> Any:
    """Call a step. Cells return only their states, and the first of those is their output."""
    if isinstance(step, torch.nn.RNNCellBase):
        new = step(x, state)
        return new[0] if isinstance(new, tuple) else new, new
    if isinstance(step, Cell):
        several = isinstance(state, tuple | list)
        result = step(x, *(state if several else [state]), **dict(zip(["context"], context, strict=False)))
        results = result if isinstance(result, tuple | list) else (result,)
        new = results[bool(step.own_output_size) :]
        return results[0], new if several else new[0]
    return step(x, state, *context)


@dataclass
class FunctionStep:
    """A user's step, as a function of flat lists of tensors."""

    owner: Any
    signature: Signature = field(init=False)  # known once the tensors have been checked
    trees: tuple[TreeSpec, Nesting | None, Nesting]  # of the inputs, the context and the state
    state_paths: Sequence[Any]
    output: Any = None  # the last that it gave, for its structure

    def __call__(self, inputs: Tensors, contexts: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        x, context, state = self.trees
        old = state.unflatten(states)
        with Unfused():
            result = _called(self.owner, x.unflatten(inputs), old, *([context.unflatten(contexts)] if context else []))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise OptionError(f"a step must return (output, new state), not {_described(result)}")
        new = dict(named_leaves(result[1])[0])
        shapes = {path: getattr(each, "shape", None) for path, each in new.items()}
        if shapes != {path: each.shape for path, each in zip(self.state_paths, states, strict=True)}:
            raise OptionError(f"a step must return a state like {_described(old)}, not {_described(result[1])}")
        outputs = [each for each in tree_flatten(result[0])[0] if each is not None]
        if not all(isinstance(each, Tensor) and each.shape[:1] == inputs[0].shape[:1] for each in outputs):
            raise OptionError(f"a step's output must be tensors of shape (batch, ...), not {_described(result[0])}")
        self.output = result[0]
        return outputs, [new[path] for path in self.state_paths]


def _described(value: Any) -> str:
    return repr(
        tree_map(lambda each: f"a tensor of {tuple(each.shape)}" if isinstance(each, Tensor) else each, value)
    ).replace("'", "")[:300]


def scan(
    step: Callable[..., Any],
    inputs: Any,
    state: Any,
    context: Any = None,
    lengths: Lengths | None = None,
    reverse: bool = False,
    batch_first: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """Run `output, state = step(x, state)` over time, and return the stacked outputs and each sequence's final state.

    Inputs, state, context and output are each a tensor, or a tuple or dict of tensors. For float32 on the CPU the step
    is compiled, forward and backward. Tensors that it closes over get their gradients.

    Args:
        step: a function or a module. A `torch.nn.LSTMCell`, `GRUCell` or `RNNCell`, or a `Cell`, works as it is.
        inputs: (time, batch, ...), or (batch, time, ...) if `batch_first`; a PackedSequence; or Ragged.
        state: (batch, ...), before the first step.
        context: (batch, ...), the same at every step. If it is given, the step is called as `step(x, state, context)`.
        lengths: for padded input. The output is zero past each length; a row of length 0 keeps its state.
        reverse: run from each sequence's last step to its first.
        strict: raise NotCompiledError, in place of a warning, if the step cannot be compiled.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(scan)(step, inputs, state, context, lengths, reverse, batch_first, strict)
    if not callable(step):
        raise OptionError(f"step must be a function or a module, not {type(step).__name__}")
    batches, input_tree = tree_flatten(inputs, _is_batch)
    pairs, state_tree = named_leaves(state)
    given, context_tree = named_leaves(context) if context is not None else ([], None)
    flat = FunctionStep(step, (input_tree, context_tree, state_tree), [path for path, _ in pairs])
    outputs, final = scan_leaves(flat, batches, given, pairs, lengths, bool(reverse), batch_first, strict)
    remaining = iter(outputs)
    stacked = tree_map(lambda each: each if each is None else like(batches[0], next(remaining)), flat.output)
    return stacked, state_tree.unflatten(final)


def scan_leaves(
    step: FunctionStep, batches: Sequence[Any], given: Leaves, pairs: Leaves, lengths: Lengths | None,
    reverse: bool, batch_first: bool, strict: bool,
) -> tuple[Tensors, Tensors]:  # fmt: skip
    """Do the work of `scan` on the leaves of its inputs, of its context (`given`) and of its state (`pairs`)."""
    data = (each.data if isinstance(each, Ragged) else each for each in batches)
    for each in (*data, *(leaf for _, leaf in (*given, *pairs)), lengths):
        if isinstance(each, Symbolic):
            return each.translate(scan_leaves, step, batches, given, pairs, lengths, reverse, batch_first)
    tensors, layout = read_batches(batches, lengths, batch_first)
    states, contexts = (
        [per_sequence(each, layout.batch, name + keystr(path)) for path, each in some]
        for name, some in (("state", pairs), ("context", given))
    )
    leading = 1 if _is_batch(batches[0]) else 2
    direction = Direction([*map(as_float32, tensors)], contexts, states, reverse)
    step.signature = Signature(_specs(direction.inputs, leading), _specs(contexts, 1), _specs(states, 1))
    return _run(step, direction, layout, leading, strict)


def _specs(tensors: Tensors, leading: int) -> tuple[Spec, ...]:
    return tuple(Spec.of(each, leading) for each in tensors)


def _run(
    step: FunctionStep, direction: Direction, layout: Layout, leading: int, strict: bool
) -> tuple[Tensors, Tensors]:
    precision, reason = engine.autocast_precision(), ""
    with engine.without_autocast():
        try:
            trace = partial(trace_step, batch=layout.batch, like=FLOAT32)
            if compiled := on_kernels([step], [direction], layout, leading, precision, trace):
                (traced,), flat, (final,) = compiled
                return unflattened(flat, traced.outputs, traced.signature.length), final
        except UnsupportedError as error:
            if strict:
                raise NotCompiledError(explained(step, error, "cannot be compiled")) from None
            reason = explained(step, error)
        outputs, final, note = in_pytorch(step, direction, layout, leading)
    if reason:  # only now, since a step with a mistake in it fails above
        warnings.warn(reason + note, NotCompiledWarning, stacklevel=4)
    return outputs, final
