"""Traces one time step into a graph, by running it on small tensors and watching each operation.

The step cannot tell these tensors from any others, and PyTorch itself shows each result's type and which results share
memory. An operation on a *traced* tensor, one that depends on an input, a context or a state, becomes part of the
graph. Any other, such as `weight_norm` or the sigmoid of a parameter, runs under autograd and its result becomes an
*operand*, which the graph reads like a parameter. Nothing is patched, so other threads are not disturbed.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import _is_fwd_grad_enabled, _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.overrides import TorchFunctionMode

from rnnkit.compiler import rules
from rnnkit.compiler.bindings import Bindings, Symbol, parts, real_part
from rnnkit.compiler.custom_gradients import CustomGradients
from rnnkit.compiler.graph import Graph, Node
from rnnkit.compiler.noise import Noise
from rnnkit.compiler.plain import Step
from rnnkit.compiler.purity import NO_WRITES, SHARED_NOISE, Watcher, leaves, storages
from rnnkit.compiler.refusal import REWRITE, UnsupportedError, place_in
from rnnkit.compiler.rules.values import Traced, shape_of
from rnnkit.compiler.signature import Signature, Spec
from rnnkit.compiler.sizes import OPERATORS, Extent, Size
from rnnkit.kernels.random import Distribution

FLOAT32 = torch.empty(0, dtype=torch.float32, device="cpu")  # gives a trace its default dtype and device

# Questions whose answer is the same for every batch and at every step.
_QUERIES = {
    "dtype",
    "device",
    "layout",
    "ndim",
    "dim",
    "ndimension",
    "is_cpu",
    "is_cuda",
    "is_floating_point",
    "is_complex",
}
_AUTOGRAD_QUERIES = {"requires_grad", "grad_fn", "is_leaf"}
# These take only a type and a device from their first argument.
_NEW = {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}
# On integers, such as `2 * (x > 0)`, these give what they give on floats.
_EXACT_ON_INTEGERS = {
    *("add", "sub", "mul", "neg", "abs", "sum", "cumsum", "where", "max", "min", "argmax", "argmin", "one_hot"),
    *("detach", "zeros_like", "ones_like", "cat", "stack", *rules.VIEWS),
}
# These return their argument or a copy, depending on strides that may differ in a real batch.
_MAYBE_COPIES = {"to", "reshape", "reshape_as", "flatten", "ravel"}
# What these do to a parameter would happen once instead of at every step, and PyTorch's dispatcher does not see it.
_UNSEEN_EFFECTS = {"set", "register_hook", "retain_grad", "requires_grad_", "backward", "grad"}
_REMEDIES = {
    **dict.fromkeys(("item", "tolist", "numpy", "any", "all"), "Choose between values with torch.where, not with if"),
    **dict.fromkeys(("len", "numel"), "Take sizes from `x.shape`"),
    "embedding": "Look the embeddings up before the loop, and pass them as an input",
}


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


@cache
def _parse(function: Callable[..., Any]) -> tuple[str, bool, bool]:
    """Return a PyTorch function's canonical name, whether it is in-place, and whether it swaps its two arguments."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__  # type: ignore[attr-defined]
    bare = name.strip("_")
    form = bare[0] if name.startswith("__") and bare[1:] in OPERATORS else ""
    bare = "item" if name in ("__float__", "__bool__", "__int__", "__index__") else bare.removeprefix(form)
    in_place = form == "i" or bare == "setitem" or (name.endswith("_") and not name.startswith("_"))
    return rules.SYNONYMS.get(bare, bare), in_place, form == "r" or function is Tensor.where


class _Tracer(TorchFunctionMode):
    def __init__(self, batch: int | None, length: int, like: Tensor, named_in: CodeType | None, symbolic: bool) -> None:
        super().__init__()
        self.bindings = Bindings(like, batch or 1, length, self.refuse)
        self.watcher = Watcher(self.bindings.__contains__, self.refuse)
        self.customs = CustomGradients(self.bindings, self._run_backward)
        self.refusal: UnsupportedError | None = None  # kept, since the step may catch the exception
        self.noise: list[tuple[Distribution, Traced]] = []
        self.arrays: list[tuple[Any, Any]] = []  # each result of `.numpy()`, and the copy that the step got instead
        self.knows_batch = False
        self._batch, self._named_in, self._symbolic = batch, named_in, symbolic
        self._frame: FrameType | None = None
        self._needs_gradients, self._forward_ad = torch.is_grad_enabled(), _is_fwd_grad_enabled()
        self._saved_tensor_hooks = _top_saved_tensors_default_hooks(False)
        self._met_function = False
        self._parents: dict[int, tuple[Tensor, Any]] = {}  # of each `parent[index]`

    def refuse(self, reason: str, remedy: str = REWRITE) -> NoReturn:
        self.refusal = self.refusal or UnsupportedError(reason, remedy, place_in(traceback.walk_stack(None)))
        raise self.refusal

    @contextmanager
    def running(self) -> Iterator[None]:
        """Trace the PyTorch calls that are made inside the block."""
        noise = Noise(self._draw, self.bindings.like)
        with self, noise:
            _push_on_torch_dispatch_stack(self.watcher)  # type: ignore[arg-type]
            try:
                yield
            finally:
                _pop_torch_dispatch_stack(None)

    def _run_backward(self, backward: Callable[..., Any], *args: Any) -> Any:
        needed, self._needs_gradients = self._needs_gradients, False
        try:
            with torch.no_grad(), self.running():
                return backward(*args)
        finally:
            self._needs_gradients = needed

    def _draw(self, distribution: Distribution, sizes: Sequence[int]) -> Tensor:
        """Return a tensor that stands for new noise at each step."""
        if sizes and type(sizes[0]) is int and sizes[0] == self._batch and not _is_sized(sizes):
            sizes, self.knows_batch = next(self._with_batch(tuple(sizes))), True
        shape, batch = shape_of(self.bindings.term(sizes))
        if batch is None:
            self.refuse("random numbers that all sequences share", SHARED_NOISE)
        self.noise.append((distribution, self.bindings.new_leaf("input", shape, batch)))
        watcher = _pop_torch_dispatch_stack(None)
        with torch._C.DisableTorchFunction():
            tensor = self.bindings.blank(self.noise[-1][1])
            self.bindings.writable |= storages([tensor])
        _push_on_torch_dispatch_stack(watcher)
        return tensor

    def _with_batch(self, sizes: Any) -> Iterator[Any]:
        """Yield `sizes` with its first number taken as the batch size, or a multiple of it, if it may be that."""
        if sizes and isinstance(sizes[0], tuple | list):
            yield from ((each, *sizes[1:]) for each in self._with_batch(sizes[0]))
        elif sizes and type(sizes[0]) is int and self._batch and sizes[0] > 0 and sizes[0] % self._batch == 0:
            yield self.bindings.apparent_size(Extent(sizes[0] // self._batch, batched=True)), *sizes[1:]

    def variables(self) -> Iterator[tuple[str, Traced]]:
        """Yield the name and value of each local variable of the cell's `forward` that holds a traced tensor."""
        for name, value in self._frame.f_locals.items() if self._frame else ():
            if isinstance(symbol := self.bindings.get(value), Traced):
                yield name, symbol

    def results(self, tensors: Sequence[Tensor]) -> list[Symbol]:
        self.customs.attach(tensors)
        symbols: list[Symbol] = [self.bindings.term(each) for each in tensors]
        if any(real_part(each).extents[:1] != (Extent(1, batched=True),) for each in symbols):
            raise UnsupportedError("a result whose first axis is not the batch", "Take the batch size from `x.shape`")
        return symbols

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, _parse(function)[0]
        given = leaves((*args, *kwargs.values()))
        if self._needs_gradients and self._forward_ad and not _is_fwd_grad_enabled():  # only a Function turns it off
            self._met_function = True
            self.customs.seen += [each for each in given if isinstance(each, Tensor)]
        read = given[1:] if name in _NEW else given[:1] if name == "to" else given
        is_traced = any(each in self.bindings or isinstance(each, Size) for each in given)
        if self._symbolic and (name in rules.RULES or name in rules.VIEWS):
            is_traced |= any(isinstance(each, Tensor) for each in read)
        if not is_traced and not self._met_function:
            return self._untraced(function, name, args, kwargs)
        watcher = _pop_torch_dispatch_stack(None)
        try:
            self.customs.attach(given if self._met_function else ())
            if is_traced:
                return self._traced(function, tuple(args), dict(kwargs), read)
        except UnsupportedError as error:
            self.refuse(str(error), _REMEDIES.get(name, error.remedy))
        except Exception as error:
            self.refuse(f"something that fails when traced ({error})")
        finally:
            _push_on_torch_dispatch_stack(watcher)
        return self._untraced(function, name, args, kwargs)

    def _untraced(self, function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function.__name__.removeprefix("__").removesuffix("__") in _UNSEEN_EFFECTS:
            self.refuse(f"{name} on a tensor that outlives the step", NO_WRITES)
        result = function(*args, **kwargs)
        if self._symbolic and isinstance(result, Tensor) and (args or kwargs) and result.requires_grad:
            self.refuse(f"{name} of a parameter")
        if name in ("numpy", "array"):  # the dispatcher would not see a write through the array
            self.arrays.append((result, result.copy()))
            return self.arrays[-1][1]
        return result

    def _traced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], read: Sequence[Any]) -> Any:
        bindings, name = self.bindings, _parse(function)[0]
        if name in ("shape", "size"):
            shape = torch.Size([*map(bindings.apparent_size, real_part(bindings[args[0]]).extents)])
            return shape[read[1]] if read[1:] and read[1] is not None else shape
        if name in _QUERIES or (name in _AUTOGRAD_QUERIES and not self._needs_gradients):
            return function(*args, **kwargs)
        if name == "is_all_true":  # how torch.distributions validates arguments
            return True
        if not any(
            each in bindings or isinstance(each, Size) or (self._symbolic and isinstance(each, Tensor)) for each in read
        ):
            return function(*args, **kwargs)
        if _top_saved_tensors_default_hooks(False) != self._saved_tensor_hooks:
            raise UnsupportedError(
                "torch.utils.checkpoint or saved-tensor hooks", "Remove it: large values are recomputed anyway"
            )
        if self._named_in and not self._frame:
            self._frame = sys._getframe()
            while self._frame and self._frame.f_code is not self._named_in:
                self._frame = self._frame.f_back
        try:
            symbols = self._translate(function, args, kwargs)
        except UnsupportedError:  # a function may have closed over the batch size
            if name not in ("view", "reshape") or not (sizes := next(self._with_batch(args[1:]), None)):
                raise
            symbols, self.knows_batch = self._translate(function, args := (args[0], *sizes), kwargs), True
        return self._operation(function, bindings.with_real_sizes(args), bindings.with_real_sizes(kwargs), symbols)

    def _translate(self, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        name, _, swapped = _parse(function)
        if name in _NEW:
            name, args = name.removeprefix("new_"), args[1:]
        if name == "to":
            args, kwargs = args[:1], {}
        term = partial(self.bindings.term, indexes=name in ("getitem", "setitem", "index_select"))
        options = {key: term(value) for key, value in kwargs.items() if key != "inplace"}
        if (
            name == "setitem"
            and isinstance(args[1], Tensor)
            and args[1] in self.bindings
            and args[1].dtype is not torch.bool
        ):
            raise UnsupportedError("setitem with indices that the step computes")
        symbols = rules.translate(name, function, term((*args[1::-1], *args[2:]) if swapped else args), options)
        if self._needs_gradients and not torch.is_grad_enabled():
            detached = tuple(rules.translate("detach", torch.detach, (each,), {}) for each in leaves([symbols]))
            return detached if isinstance(symbols, tuple) else detached[0]
        return symbols

    def _operation(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], symbols: Any) -> Any:
        """Run a PyTorch operation on traced tensors, and record what each resulting tensor stands for."""
        bindings, (name, in_place, _) = self.bindings, _parse(function)
        given = leaves((*args, *kwargs.values()))
        if in_place := in_place or kwargs.get("inplace", False):
            return self._write(function, args, kwargs, symbols)
        dtypes = {each.dtype for each in given if isinstance(each, Tensor)}
        if (
            name in ("linear", "matmul", "addmm")
            and dtypes == {bindings.like.dtype}
            and not torch.is_autocast_enabled("cpu")
        ):
            results = bindings.blank(symbols)  # the values are never used, and would cost the most
        else:
            results = function(*args, **kwargs)
        read, made = self.watcher.seal(given), storages([results])
        bindings.writable |= made - read
        if name in _MAYBE_COPIES:
            bindings.writable -= made & read
        for tensor, symbol in (
            zip(results, symbols, strict=True) if isinstance(symbols, tuple) else [(results, symbols)]
        ):
            self._check_type(name, tensor, dtypes)
            bindings.bind(tensor, symbol, name)
        if name == "getitem" and made == read:
            self._parents[id(results)] = args
        return results

    def _check_type(self, name: str, tensor: Tensor, given: set[torch.dtype]) -> None:
        floating = self.bindings.like.dtype
        exact = name in _EXACT_ON_INTEGERS or (name == "to" and floating not in given)
        if not (
            tensor.dtype in (torch.bool, floating, floating.to_complex()) or (tensor.dtype is torch.int64 and exact)
        ):
            raise UnsupportedError(f"{name} with {tensor.dtype}", f"Keep the step's values in {floating}")

    def _write(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], symbol: Symbol) -> Any:
        """Run an in-place operation, which may change only a tensor that the step has computed."""
        bindings, name, target = self.bindings, _parse(function)[0], args[0]
        remedy = "Use the operation that returns a new tensor, or clone first"
        if not storages([target]) <= bindings.writable:
            raise UnsupportedError(f"{name} in place on an input, a state, a parameter or a view", remedy)
        if self._needs_gradients and not torch.is_grad_enabled() and target.requires_grad:
            raise UnsupportedError(f"{name} in place under torch.no_grad", remedy)
        changed = [(target, symbol)]
        if (parent := self._parents.get(id(target))) and (whole := bindings.get(parent[0])):  # as in `x[:, 0] += 1`
            arguments = whole, bindings.term(parent[1], indexes=True), symbol
            changed.append((parent[0], rules.translate("setitem", Tensor.__setitem__, arguments, {})))
        bindings.outdate(target)
        result = function(*args, **kwargs)
        self.watcher.seal((*args, *kwargs.values()))
        for tensor, value in changed:
            self._check_type(name, tensor, {bindings.like.dtype})
            bindings.bind(tensor, value, name)
        return result


def _is_sized(sizes: Sequence[int]) -> bool:
    return any(isinstance(each, Size) and each.extent.batched for each in sizes)


def _own_saved_tensors() -> AbstractContextManager[Any]:
    """Hide a trace from a checkpoint around the layer, whose recomputation may find the trace cached."""
    hooked = _top_saved_tensors_default_hooks(False)
    return (
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
        if hooked
        else nullcontext()
    )


def trace(
    step: Step,
    signature: Signature,
    batch: int | None = None,
    like: Tensor = FLOAT32,
    named_in: CodeType | None = None,
    symbolic: bool = False,
) -> Trace:
    """Trace one time step into a graph, or raise UnsupportedError.

    The step is given tensors of the type and device of `like`, and is told that there are `batch` rows. Its gates are
    the local variables of the function `named_in` that hold a sigmoid or a tanh. If `symbolic`, operations on
    parameters go into the graph too, so that the trace stays right when their values change.
    """
    with torch.autocast("cpu", enabled=False), _own_saved_tensors():
        tracer = _Tracer(batch, signature.length, like, named_in, symbolic)
        bindings, kinds = tracer.bindings, zip(("input", "context", "state"), signature[:3], strict=True)
        inputs, contexts, old = ([bindings.placeholder(op, spec) for spec in specs] for op, specs in kinds)
        try:
            with tracer.running():
                outputs, new = step(inputs, contexts, old)
        except Exception as error:  # if the fault is the step's own, it comes up again in the plain loop
            place = place_in(reversed(list(traceback.walk_tb(error.__traceback__))))
            raise tracer.refusal or UnsupportedError(
                f"something that fails when traced ({error})", place=place
            ) from error
        if tracer.refusal:
            raise tracer.refusal
        symbols = tracer.results([*new, *outputs])
    if any(array.tobytes() != copy.tobytes() for array, copy in tracer.arrays):
        raise UnsupportedError("a change to the cell through a NumPy array", NO_WRITES)
    specs = [
        Spec.of(tensor, 1)._replace(shape=real_part(each).shape[1:])
        for tensor, each in zip([*new, *outputs], symbols, strict=True)
    ]
    if tuple(specs[: len(new)]) != signature.states:
        raise UnsupportedError(
            "new states whose shapes or types are not the old ones'", "Start from states like the new ones"
        )
    states, results = (
        [part.node for each in some for part in parts(each)] for some in (symbols[: len(new)], symbols[len(new) :])
    )
    gates = {
        name: each
        for name, each in tracer.variables()
        if _is_gate(each.node) and each.node not in states and each.batch == 0
    }
    graph = Graph(
        *(tuple(bindings.sizes[op]) for op in ("input", "context", "parameter")), tuple(states), tuple(results)
    )
    return Trace(
        graph, bindings.operands, gates, signature, tuple(specs[len(new) :]), tuple(tracer.noise), tracer.knows_batch
    )


def _is_gate(value: Node) -> bool:
    return value.op in ("sigmoid", "tanh")
