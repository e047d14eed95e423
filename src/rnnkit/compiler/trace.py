"""Traces one time step of an RNN cell into a graph, by running it on one-row tensors and watching each operation.

The step cannot tell these tensors from any others, and PyTorch itself shows each result's type and which results share
memory. An operation on a *traced* tensor, one that depends on the input or the state, becomes a node of the graph.
Any other, such as `weight_norm` or the sigmoid of a parameter, runs under autograd and its result becomes an *operand*,
which the graph reads like a parameter. That is only right if it is the same at every step, so it may neither draw
random numbers nor write to a tensor that outlives the step. Nothing is patched, so other threads are not disturbed.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import _is_fwd_grad_enabled, _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.overrides import TorchFunctionMode

from rnnkit.compiler.batch_size import OPERATORS, BatchSize
from rnnkit.compiler.functions import SYNONYMS, UnsupportedError
from rnnkit.compiler.graph import Graph, Node, apply, node
from rnnkit.compiler.translate import PRODUCTS, Translator

# (input, masks, states) -> new states
StepFunction = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
FLOAT32 = torch.empty(0, dtype=torch.float32, device="cpu")  # gives a trace its default dtype and device

# Questions whose answer is the same for every batch and at every step.
_QUERIES = {"dtype", "device", "layout", "ndim", "dim", "ndimension", "is_cpu", "is_cuda", "is_floating_point"}
_AUTOGRAD_QUERIES = {"requires_grad", "grad_fn", "is_leaf"}
# These take only a type and a device from their first argument.
_NEW = {"new_zeros", "new_ones", "new_full", "new_tensor"}
# These make equal rows when their first size is the batch size.
_REPEATING = {"zeros", "ones", "full", "expand", "repeat", *_NEW}
# On integers, such as `2 * (x > 0)`, these give what they give on floats.
_EXACT_ON_INTEGERS = {"add", "sub", "mul", "neg", "abs", "sum", "where", "cat"}
# What these do to a parameter would happen once instead of at every step, and PyTorch's dispatcher does not see it.
_UNSEEN_EFFECTS = {"set", "register_hook", "retain_grad", "requires_grad_", "backward", "grad"}


class Trace(NamedTuple):
    """The result of tracing an RNN cell: its graph, the parameter tensors that it reads, and its gates by name."""

    graph: Graph
    operands: list[Tensor]
    gates: dict[str, Node]


@cache
def _parse(function: Callable[..., Any]) -> tuple[str, bool, bool]:
    """Return a PyTorch function's canonical name, whether it is in-place, and whether it swaps its two arguments."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__  # type: ignore[attr-defined]
    bare = name.strip("_")
    form = bare[0] if name.startswith("__") and bare[1:] in OPERATORS else ""
    bare = "item" if name == "__float__" else bare.removeprefix(form)
    in_place = form == "i" or (name.endswith("_") and not name.startswith("_"))
    return SYNONYMS.get(bare, bare), in_place, form == "r" or function is Tensor.where


def _leaves(values: Iterable[Any]) -> list[Any]:
    leaves = []
    for value in values:
        parts = (value.start, value.stop, value.step) if type(value) is slice else value
        leaves += _leaves(parts) if isinstance(parts, (list, tuple)) else [value]
    return leaves


def _storages(values: Iterable[Any]) -> set[int]:
    """Return the ids of the storages behind the dense tensors in `values`, to detect tensors that share memory."""
    return {x.untyped_storage()._cdata for x in _leaves(values) if isinstance(x, Tensor) and x.layout is torch.strided}


class _Tracer(TorchFunctionMode):
    def __init__(self, batch: int, like: Tensor, named_in: CodeType | None) -> None:
        super().__init__()
        self.translate = Translator(self.node_of, like.dtype)
        self._frame: FrameType | None = None
        self.refusal: UnsupportedError | None = None  # kept, since the step may catch the exception
        self._batch, self._like, self._named_in = BatchSize(batch, self.refuse), like, named_in
        self._needs_gradients, self._forward_ad = torch.is_grad_enabled(), _is_fwd_grad_enabled()
        self._saved_tensor_hooks = _top_saved_tensors_default_hooks(False)
        self.arrays: list[tuple[Any, Any]] = []  # each result of `.numpy()`, and the copy that the step got instead
        self._traced: dict[int, tuple[Tensor, Node | None]] = {}  # None once an in-place operation has outdated it
        self._writable: set[int] = set()  # the storages of traced tensors that have no views
        self._local: dict[int, Any] = {}  # those of other tensors that the step made, until the graph reads them

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or UnsupportedError(reason)
        raise self.refusal

    def placeholder(self, value: Node) -> Tensor:
        tensor = self._like.new_zeros(1, value.width)
        self._traced[id(tensor)] = tensor, value
        return tensor

    def node_of(self, value: object) -> Node | None:
        if id(value) not in self._traced:
            return None
        return self._traced[id(value)][1] or self.refuse("a tensor after a view of it was changed in place")

    def variables(self) -> Iterator[tuple[str, Node]]:
        """Yield the name and graph node of each local variable of the cell's `forward` that holds a traced tensor."""
        for name, value in self._frame.f_locals.items() if self._frame else ():
            if traced := self._traced.get(id(value), (None, None))[1]:
                yield name, traced

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name, in_place, swapped = _parse(function)
        given = _leaves((*args, *kwargs.values()))
        sized = id(self._batch) in map(id, given)
        traced = [id(each) in self._traced for each in given]
        if self._needs_gradients and self._forward_ad and not _is_fwd_grad_enabled():  # only a Function turns it off
            self.refuse("a custom autograd.Function")
        if not (sized or any(traced)):
            if function.__name__.removeprefix("__").removesuffix("__") in _UNSEEN_EFFECTS:
                self.refuse(f"{name} on a tensor that outlives the step")
            result = function(*args, **kwargs)
            if name in ("numpy", "array"):  # the dispatcher would not see a write through the array
                self.arrays.append((result, result.copy()))
                return self.arrays[-1][1]
            return result
        watcher = _pop_torch_dispatch_stack(None)
        try:
            if name in ("shape", "size"):
                shape = self._batch, args[0].shape[1]
                return shape[given[1]] if given[1:] and given[1] is not None else shape
            if name in _QUERIES or (name in _AUTOGRAD_QUERIES and not self._needs_gradients):
                return function(*args, **kwargs)
            run = partial(function, *args, **kwargs)
            if sized:  # the traced tensors have one row
                run = partial(function, *self._batch.as_one(args), **self._batch.as_one(kwargs))
            if not any(traced[1:] if name in _NEW else traced[:1] if name == "to" else traced):  # no values are read
                return self._new_rows(name, run, given) if sized else run()
            if self._needs_gradients and not torch.is_grad_enabled():
                raise UnsupportedError("torch.no_grad")
            if _top_saved_tensors_default_hooks(False) != self._saved_tensor_hooks:
                raise UnsupportedError("torch.utils.checkpoint or saved-tensor hooks")
            options = {key: value for key, value in kwargs.items() if key != "inplace"} if kwargs else kwargs
            nodes = self.translate(name, (*args[1::-1], *args[2:]) if swapped else args, options)
            return self._operation(name, run, given, nodes, in_place or kwargs.get("inplace", False))
        except UnsupportedError as error:
            self.refuse(str(error))
        except Exception as error:
            self.refuse(f"something that fails on one row ({error})")
        finally:
            _push_on_torch_dispatch_stack(watcher)

    def _read(self, arguments: Iterable[Any]) -> set[int]:
        """Forbid later writes to the untraced tensors that a graph node reads. Return its arguments' storage ids."""
        storages = _storages(arguments)
        for storage in storages:
            self._local.pop(storage, None)
        return storages

    def _new_rows(self, name: str, run: Callable[[], Tensor], given: list[Any]) -> Tensor:
        """Trace a call that creates a tensor from the batch size, such as `x.new_zeros(batch, n)`."""
        numbers = [each for each in given if isinstance(each, int | float)]
        uses = [at for at, each in enumerate(numbers) if each is self._batch]
        if name not in _REPEATING or uses != [0] or (row := run()).dim() != 2:
            raise UnsupportedError(f"{name} with the batch size")
        self._read(given)
        result = self._record(name, row.clone(), self.translate.term(row))
        if name != "expand":
            self._writable |= _storages([result])
        return result

    def _operation(self, name: str, run: partial[Any], given: list[Any], nodes: Any, in_place: bool) -> Any:
        """Run a PyTorch operation on traced tensors, and record which graph node each resulting tensor stands for."""
        if self._named_in and not self._frame:
            self._frame = sys._getframe()
            while self._frame and self._frame.f_code is not self._named_in:
                self._frame = self._frame.f_back
        if in_place:
            self._prepare_write(name, given[0])
        dtypes = {each.dtype for each in given if isinstance(each, Tensor)} if name in PRODUCTS else None
        if dtypes == {self._like.dtype} and not torch.is_autocast_enabled("cpu"):
            results = self._like.new_zeros(1, nodes.width)  # the values are never used, and would cost the most
        else:
            results = run()
        read, made = self._read(given), _storages([results])
        if not in_place:
            self._writable |= made - read
            if not run.func.__name__.startswith(("unsafe", "dropout")):
                self._writable -= made & read  # `contiguous` and `reshape` may be a view here and a copy in a batch
        pairs = zip(results, nodes, strict=True) if isinstance(nodes, tuple) else [(results, nodes)]
        for tensor, value in pairs:
            self._record(name, tensor, value)
        return results

    def _prepare_write(self, name: str, target: Tensor) -> None:
        """Refuse an in-place operation on an input, state, parameter or view; else invalidate overlapping tensors."""
        if not _storages([target]) <= self._writable:
            raise UnsupportedError(f"{name} in place on an input, a state, a parameter or a view")
        start = target.data_ptr()
        for key, (other, _) in self._traced.items():
            if other.data_ptr() < start + target.nbytes and start < other.data_ptr() + other.nbytes:
                self._traced[key] = other, None

    def _record(self, name: str, tensor: Tensor, value: Node) -> Tensor:
        exact = tensor.dtype in (self._like.dtype, torch.bool)
        if not (exact or (tensor.dtype is torch.int64 and name in _EXACT_ON_INTEGERS)):
            raise UnsupportedError(f"{name} with {tensor.dtype}")
        if tensor.shape != (1, value.width) or tensor.device != self._like.device:
            raise UnsupportedError(f"{name} with another shape or device")
        if tensor.dtype is torch.bool and value.op not in ("lt", "le", "eq"):  # True + True is True
            value = apply("where", value, 1, 0)
        self._traced[id(tensor)] = tensor, value
        return tensor

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Check an untraced ATen operator: refuse randomness, lasting writes, and traced tensors in non-Python code."""
        kwargs, name = kwargs or {}, operator._schema.name.partition("::")[2]
        if any(id(each) in self._traced for each in _leaves((*args, *kwargs.values()))):
            self.refuse(f"{name} inside code that is not Python")
        named = {each.name: value for each, value in zip(operator._schema.arguments, args, strict=False)} | {**kwargs}
        if torch.Tag.nondeterministic_seeded in operator.tags and named.get("train", named.get("training", True)):
            self.refuse(f"random numbers ({name})")
        with torch._C.DisableTorchFunction():
            written = _storages(named.get(each.name) for each in operator._schema.arguments if each.is_write)
            if not written <= self._local.keys():
                self.refuse(f"a change to the cell itself ({name} on a tensor that outlives the step)")
            result = operator(*args, **kwargs)
            # `torch.tensor` hands its new tensor to lift_fresh. So does `from_numpy`, whose storage is not resizable.
            fresh = name == "lift_fresh" and result.untyped_storage().resizable()
            self._local |= dict.fromkeys(_storages([result]) - _storages(() if fresh else named.values()), result)
        return result


def trace(
    step: StepFunction,
    inputs: Sequence[int],
    states: Sequence[int],
    per_sequence: frozenset[int] = frozenset(),
    named_in: CodeType | None = None,
    batch: int = 1,
    like: Tensor = FLOAT32,
) -> Trace:
    """Trace one time step of an RNN cell into a graph, given its input and state widths, or raise UnsupportedError.

    Its gates are the local variables of the function `named_in` that hold a sigmoid or a tanh. The step is given
    tensors of the type and device of `like`, by default float32 on the CPU, and is told that there are `batch` rows.
    """
    tracer = _Tracer(batch, like, named_in)
    x, *masks = (tracer.placeholder(node("input", (), width, at)) for at, width in enumerate(inputs))
    old = [tracer.placeholder(node("state", (), width, at)) for at, width in enumerate(states)]
    with torch.autocast("cpu", enabled=False), tracer:
        # A subclass of TorchDispatchMode would import the whole of torch.compile.
        _push_on_torch_dispatch_stack(tracer)  # type: ignore[arg-type]
        try:
            results = step(x, masks, old)
        except Exception as error:  # if the fault is the step's own, it comes up again in the plain loop
            raise tracer.refusal or UnsupportedError(f"something that fails when traced ({error})") from error
        finally:
            _pop_torch_dispatch_stack(None)
    if tracer.refusal:
        raise tracer.refusal
    if any(array.tobytes() != copy.tobytes() for array, copy in tracer.arrays):
        raise UnsupportedError("a change to the cell through a NumPy array")
    new = tuple(value for each in results if (value := tracer.node_of(each)) and each.dtype == x.dtype)
    if len(new) != len(results) or [each.width for each in new] != list(states):
        raise UnsupportedError("results that do not match its states")
    gates = {name: each for name, each in tracer.variables() if each.op in ("sigmoid", "tanh") and each not in new}
    operands = tracer.translate.operands
    shapes = tuple(tuple(operand.shape) for operand in operands)
    return Trace(Graph(tuple(inputs), per_sequence, shapes, new, new[:1]), operands, gates)
