"""The function mode that turns each PyTorch call on a traced tensor into part of a graph."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks

from rnnkit.compiler import rules
from rnnkit.compiler.bindings import Bindings, Symbol, real_part
from rnnkit.compiler.custom_gradients import CustomGradients
from rnnkit.compiler.graph import Node
from rnnkit.compiler.purity import SHARED_NOISE, Monitor, leaves, storages
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.repetition import Record
from rnnkit.compiler.rules.values import Traced, shape_of
from rnnkit.compiler.rules.views import VIEWS
from rnnkit.compiler.signature import INTEGERS
from rnnkit.compiler.sizes import OPERATORS, Extent, Size
from rnnkit.kernels.random import Distribution

# Questions whose answer is the same for every batch and at every step.
_QUERIES = {
    "dtype",
    "device",
    "layout",
    "ndim",
    "dim",
    "ndimension",
    "is_cpu",
    "is_nested",
    "is_sparse",
    "is_cuda",
    "is_floating_point",
    "is_complex",
}
_AUTOGRAD_QUERIES = {"requires_grad", "grad_fn", "is_leaf"}
# These take only a type and a device from their first argument.
_NEW = {"new", "new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}
# On integers, such as `2 * (x > 0)`, these give what they give on floats.
_EXACT_ON_INTEGERS = {
    *("add", "sub", "mul", "neg", "abs", "sum", "cumsum", "where", "max", "min", "argmax", "argmin", "one_hot"),
    *("detach", "zeros_like", "ones_like", "cat", "stack", *VIEWS),
    *("clamp", "maximum", "minimum", "amax", "amin", "remainder", "floor_divide", "gather", "sort", "argsort"),
    *("roll", "flip", "repeat", "repeat_interleave", "broadcast_tensors", "topk"),
}
# The last result of these is a position along an axis, which cannot be large.
_POSITIONS = {"argmax", "argmin", "argsort"}
# These return their argument or a copy, depending on strides that may differ in a real batch.
_MAYBE_COPIES = {"to", "reshape", "reshape_as", "flatten", "ravel"}
_REMEDIES = {
    **dict.fromkeys(("item", "tolist", "numpy", "any", "all"), "Choose between values with torch.where, not with if"),
    **dict.fromkeys(("len", "numel"), "Take sizes from `x.shape`"),
    "embedding": "Look the embeddings up before the loop, and pass them as an input",
}


@cache
def _parse(function: Callable[..., Any]) -> tuple[str, bool, bool]:
    """Return a PyTorch function's canonical name, whether it is in-place, and whether it swaps its two arguments."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__  # type: ignore[attr-defined]
    bare = name.strip("_")
    form = bare[0] if name.startswith(("__r", "__i")) and bare[1:] in OPERATORS else ""
    bare = "item" if name in ("__float__", "__bool__", "__int__", "__index__") else bare.removeprefix(form)
    in_place = form == "i" or bare == "setitem" or (name.endswith("_") and not name.startswith("_"))
    return rules.SYNONYMS.get(bare, bare), in_place, form == "r" or function is Tensor.where


class Tracer(Monitor):
    """Traces a step that is told of `batch` rows and of a free axis of `length`. See `trace.trace` for the rest."""

    def __init__(self, batch: int | None, length: int, like: Tensor, named_in: CodeType | None, symbolic: bool) -> None:
        self.bindings = Bindings(like, batch or 1, length, self.refuse)
        super().__init__(like, self.bindings.__contains__)
        self.customs = CustomGradients(self.bindings, self._run_backward)
        self.record = Record(self.bindings.__contains__)
        self.noise: list[tuple[Distribution, Traced]] = []
        self.integers: dict[Node, bool] = {}  # the integer values, and whether each may be out of range
        self.knows_batch = self.met_function = False
        self._batch, self._named_in, self._symbolic = batch, named_in, symbolic
        self._frame: FrameType | None = None
        self._saved_tensor_hooks = _top_saved_tensors_default_hooks(False)
        self._parents: dict[int, tuple[Any, ...]] = {}  # the parent and the index of each `parent[index]`

    def _run_backward(self, backward: Callable[..., Any], *args: Any) -> Any:
        needed, self.needs_gradients = self.needs_gradients, False
        try:
            with torch.no_grad(), self.watching():
                return backward(*args)
        finally:
            self.needs_gradients = needed

    def draw(self, distribution: Distribution, sizes: Sequence[int]) -> Tensor:
        extents = self.bindings.term(sizes)
        if extents[:1] == (self._batch,) and shape_of(extents)[1] is None:
            extents, self.knows_batch = (Extent(1, batched=True), *extents[1:]), True
        shape, batch = shape_of(extents)
        if batch is None:
            self.refuse("random numbers that all sequences share", SHARED_NOISE)
        self.noise.append((distribution, self.bindings.new_leaf("input", shape, batch)))
        with torch._C.DisableTorchFunction():
            tensor = self.unwatched(self.bindings.blank, self.noise[-1][1])
            self.bindings.writable |= storages([tensor])
            self.unwatched(self.record.add, distribution, sizes, {}, tensor)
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

    def _is_traced(self, value: object, name: str) -> bool:
        is_parameter = self._symbolic and isinstance(value, Tensor) and (name in rules.RULES or name in VIEWS)
        return value in self.bindings or isinstance(value, Size) or is_parameter

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, _parse(function)[0]
        given = leaves((*args, *kwargs.values()))
        self.watcher.autograd_saves = self.is_in_function()
        if self.watcher.autograd_saves:
            self.met_function = True
            self.customs.seen += [each for each in given if isinstance(each, Tensor)]
        try:
            if self.met_function:
                self.unwatched(self.customs.attach, given)
            if any(self._is_traced(each, name) for each in given):
                result = self.unwatched(self._traced, function, tuple(args), dict(kwargs), given)
                self.unwatched(self.record.add, function, args, kwargs, result)
                return result
        except UnsupportedError as error:
            self.refuse(str(error), _REMEDIES.get(name, error.remedy))
        except Exception as error:
            self.refuse(f"something that fails when traced ({error})")
        result = self.untraced(function, args, kwargs)
        if self._symbolic and isinstance(result, Tensor) and any(isinstance(each, Tensor) for each in given):
            self.refuse(f"{name} of a parameter in a sealed cell")
        return result

    def _traced(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: Sequence[Any]) -> Any:
        bindings, name = self.bindings, _parse(function)[0]
        if name in ("shape", "size"):
            shape = torch.Size([*map(bindings.apparent_size, real_part(bindings[args[0]]).extents)])
            return shape[given[1]] if given[1:] and given[1] is not None else shape
        if name == "len" and self._batch:  # Python makes a plain integer of it
            first = real_part(bindings[args[0]]).extents[0]
            self.knows_batch |= first.batched
            return int.__index__(bindings.apparent_size(first))
        if name in _QUERIES or (name in _AUTOGRAD_QUERIES and not self.needs_gradients):
            return function(*args, **kwargs)
        if name == "is_all_true":  # how torch.distributions validates arguments
            return True
        read = given[1:] if name in _NEW else given[:1] if name == "to" else given  # the others give a type
        if not any(self._is_traced(each, "to") for each in read):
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
        if name == "new" and not all(isinstance(each, int | torch.Size) for each in args[1:]):
            raise UnsupportedError("new with data")
        if name in _NEW:
            name, args = name.removeprefix("new_") if name != "new" else "empty", args[1:]
        if name == "to":
            args, kwargs = args[:1], {}
        indexes = name in ("getitem", "setitem", "index_select")
        term = partial(self.bindings.term, indexes=indexes, identities=not self._symbolic)
        options = {key: term(value) for key, value in kwargs.items() if key != "inplace"}
        symbols = rules.translate(name, function, term((*args[1::-1], *args[2:]) if swapped else args), options)
        if self.needs_gradients and not torch.is_grad_enabled():
            detached = tuple(
                each and rules.translate("detach", torch.detach, (each,), {}) for each in leaves([symbols])
            )
            return detached if isinstance(symbols, tuple) else detached[0]
        return symbols

    def _operation(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], symbols: Any) -> Any:
        """Run a PyTorch operation on traced tensors, and record what each resulting tensor stands for."""
        bindings, (name, in_place, _) = self.bindings, _parse(function)
        given = leaves((*args, *kwargs.values()))
        if in_place or kwargs.get("inplace", False):
            return self._write(function, args, kwargs, symbols)
        dtypes = {each.dtype for each in given if isinstance(each, Tensor)}
        is_float = dtypes == {bindings.like.dtype} and not torch.is_autocast_enabled("cpu")
        if is_float and name in ("linear", "matmul", "addmm"):
            results = bindings.blank(symbols)  # the values are never used, and would cost the most
        else:
            results = function(*args, **kwargs)
        read, made = self.watcher.seal(given), storages([results])
        bindings.writable |= made - read
        if name in _MAYBE_COPIES:
            bindings.writable -= made & read
        pairs = zip(results, symbols, strict=True) if isinstance(symbols, tuple) else [(results, symbols)]
        for at, (tensor, symbol) in enumerate(pair for pair in pairs if pair[1]):
            self._check_type(name, tensor, dtypes)
            is_position = name in _POSITIONS or (at > 0 and name in ("max", "min", "sort", "topk"))
            self._note_integers(tensor, symbol, is_position or (name == "to" and dtypes == {torch.bool}))
            bindings.bind(tensor, symbol, name)
        if name == "getitem" and made == read:
            self._parents[id(results)] = args
        return results

    def _check_type(self, name: str, tensor: Tensor, given: set[torch.dtype]) -> None:
        floating = self.bindings.like.dtype
        exact = name in _EXACT_ON_INTEGERS or (name == "to" and floating not in given)
        if tensor.dtype not in (torch.bool, floating, floating.to_complex(), *INTEGERS * exact):
            raise UnsupportedError(f"{name} with {tensor.dtype}", f"Keep the step's values in {floating}")

    def _note_integers(self, tensor: Tensor, symbol: Symbol, is_small: bool = False) -> None:
        if tensor.dtype in INTEGERS and "cotangent" not in (value := real_part(symbol).node).sources:
            is_given = value.base.op in ("input", "context", "state")  # these are checked as they come in
            self.integers.setdefault(value, not is_small and not is_given and self.integers.get(value.base, True))

    def _write(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], symbol: Symbol) -> Any:
        """Run an in-place operation, which may change only a tensor that the step has computed."""
        bindings, name, target = self.bindings, _parse(function)[0], args[0]
        remedy = "Use the operation that returns a new tensor, or clone first"
        if not storages([target]) <= bindings.writable:
            raise UnsupportedError(f"{name} in place on an input, a state, a parameter or a view", remedy)
        if self.needs_gradients and not torch.is_grad_enabled() and target.requires_grad:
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
            self._note_integers(tensor, value)
            bindings.bind(tensor, value, name)
        return result
