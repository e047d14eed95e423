"""Runs a step on a few random inputs, to verify its traced graph and to detect per-sequence tensors in it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rnnkit.compiler.geometry import concrete
from rnnkit.compiler.noise import Noise
from rnnkit.compiler.plain import Step, Tensors
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.running import as_function
from rnnkit.compiler.signature import Signature, Spec, flattened
from rnnkit.compiler.trace import FLOAT32, Trace
from rnnkit.nn.side_effects import HOOKS, run_without_side_effects

_TOLERANCE = 1e-3  # relative to the largest value; the graph may round differently from the step
_ROWS = 3


class OwnedStep(Protocol):
    """A time step on flat lists of tensors. Its `owner` is the user's module or function, whose code it runs."""

    owner: Any

    @property
    def signature(self) -> Signature: ...

    def __call__(self, inputs: Tensors, contexts: Tensors, states: Tensors) -> tuple[Tensors, Tensors]: ...


def name_of(step: OwnedStep) -> str:
    return getattr(step.owner, "__name__", type(step.owner).__name__)


def _random_arguments(signature: Signature, rows: int, like: Tensor, signed: bool = True) -> list[list[Tensor]]:
    """Make random inputs, contexts and states for one time step, without using the global random generator."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(spec: Spec, signed: bool) -> Tensor:
        dtype = torch.complex64 if spec.parts == 2 else torch.float32
        values = (torch.randn if signed else torch.rand)(
            rows, *spec.sizes(signature.length), dtype=dtype, device="cpu", generator=generator
        )
        values = values if spec.parts == 2 or not spec.dtype else values.abs() > 0.3
        return values.to(like.device, spec.dtype or like.dtype)

    return [[draw(spec, signed and at < 2) for spec in specs] for at, specs in enumerate(signature[:3])]


def _noise(traced: Trace, rows: int, like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Draw a trace's noise. Returns it with a leading axis of rows, as its graph takes it, and as its step does."""
    generator, by_row, as_drawn = torch.Generator("cpu").manual_seed(1), [], []
    for kind, each in traced.noise:
        shape, axis = [concrete(size, traced.signature.length) for size in each.shape], each.batch or 0
        draw = torch.rand if kind == "uniform" else torch.randn
        by_row.append(draw(rows, *shape, dtype=torch.float32, device="cpu", generator=generator).to(like))
        as_drawn.append(by_row[-1].movedim(0, axis).flatten(axis, axis + 1).clone())
    return by_row, as_drawn


def verify_trace(step: OwnedStep, traced: Trace, like: Tensor, batch: int | None) -> None:
    """Check a traced graph against the real step on random data, in values and gradients, or raise UnsupportedError."""
    rows = batch if batch and traced.knows_batch else _ROWS

    def real(*arguments: Tensors) -> tuple[Tensors, Tensors]:
        drawn = iter(_noise(traced, rows, like)[1])
        with Noise(lambda *_: next(drawn), like):
            return step(*arguments)

    def graph(inputs: Tensors, *others: Tensors) -> tuple[Tensors, Tensors]:
        return as_function(traced, like.dtype)([*inputs, *_noise(traced, rows, like)[0]], *others)

    def results(function: Step, signed: bool) -> list[Tensor]:
        arguments = _random_arguments(traced.signature, rows, like, signed)
        sources = [
            each.requires_grad_()
            for some in arguments
            for each in some
            if each.is_floating_point() or each.is_complex()
        ]
        flat = flattened((each for some in function(*arguments) for each in some), 1, like.dtype)
        if not (varying := [each for each in flat if each.requires_grad and torch.is_grad_enabled()]):
            return flat
        weights = [torch.linspace(1, 2, each.numel()).to(each).view_as(each) for each in varying]
        return [
            *flat,
            *flattened(torch.autograd.grad(varying, sources, weights, materialize_grads=True), 1, like.dtype),
        ]

    # These hooks hide the check from a checkpoint around the layer, whose recomputation would not repeat it.
    with torch.autocast("cpu", enabled=False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        for signed in (True, False):  # some steps need positive inputs
            try:
                expected = results(real, signed)
            except Exception as error:
                if not signed:  # the plain loop raises it again
                    raise UnsupportedError(f"something that fails on a batch ({error})") from error
            else:
                if not signed or all(each.isfinite().all() for each in expected):
                    break
        actual = results(graph, signed)
    scale = max((float(each.detach().nan_to_num(0, 0, 0).abs().max()) for each in expected), default=0)
    for found, wanted in zip(actual, expected, strict=False):
        own = max(float(wanted.detach().nan_to_num(0, 0, 0).abs().max()) * _TOLERANCE, scale * 1e-6)
        if not torch.allclose(found, wanted, rtol=0, atol=own + 1e-6, equal_nan=True):
            remedy = "Its trace and a real step disagree: look for a size used as a number, or code outside PyTorch"
            raise UnsupportedError("something that tracing cannot see", remedy)


class _OnCopies(TorchFunctionMode):
    """A PyTorch function mode that replaces pre-existing tensors by copies, so that no operation can modify them."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # holding the original keeps its id unique
        self.slice_stops: list[Any] = []  # the n of each `original[:n]`

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, tensor.clone()
        return self._copies[id(tensor)][1]

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        copies, kwargs = tree_map_only(Tensor, self._copy, (args, kwargs or {}))
        if function is Tensor.__getitem__ and copies[0] is not args[0]:
            self.slice_stops += [each.stop for each in tree_leaves(args) if isinstance(each, slice)]
        result = function(*copies, **kwargs)
        self._copies |= {id(each): (each, each) for each in tree_leaves(result) if isinstance(each, Tensor)}
        return result


def _shallow_copy(module: Module) -> Any:
    """Copy a module tree without hooks, sharing its tensors. Parametrized weights are computed afresh."""
    twin: Any = object.__new__(type_before_parametrizations(module))
    vars(twin).update(vars(module), **{kind: {} for kind in HOOKS})
    vars(twin).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    twin._modules = {name: each if each is None else _shallow_copy(each) for name, each in module._modules.items()}
    vars(twin).update({name: each() for name, each in twin._modules.get("parametrizations", {}).items()})
    return twin


def needs_whole_batch(step: OwnedStep, batch: int, like: Tensor | None) -> bool:
    """Detect whether a step holds a tensor with a row per sequence, such as a mask, and so needs a fixed batch size.

    A copy of such a step fails on one row more than the batch has, or slices that tensor to the number of rows.
    """

    def error_on(rows: int) -> Exception | None:
        arguments = _random_arguments(step.signature, rows, FLOAT32 if like is None else like)
        try:
            run_without_side_effects(twin.owner, lambda: twin(*arguments))
        except Exception as error:
            return error
        return None

    with _OnCopies() as mode:
        twin = copy.copy(step)
        twin.owner = _shallow_copy(step.owner) if isinstance(step.owner, Module) else step.owner
        errors = error_on(batch), error_on(batch + 1)
    if type(errors[0]) is not type(errors[1]) or (batch in mode.slice_stops and batch + 1 in mode.slice_stops):
        return True
    # A side effect may have stopped the step early. Then only the shapes of a module's attributes can tell.
    if not isinstance(step.owner, Module):
        return bool(errors[0])
    held = [each for module in step.owner.modules() for each in (*vars(module).values(), *module._buffers.values())]
    return bool(errors[0]) and any(torch.is_tensor(each) and each.ndim > 1 and len(each) == batch for each in held)
