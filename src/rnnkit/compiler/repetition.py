"""Reuses the last trace of a step, after checking that the step makes the same calls again.

The step's Python code runs on every call, so nothing that it reads can go stale, and its operations on parameters run
too. But its operations on traced tensors are only compared with a record, which is several times faster than tracing.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_fwd_grad_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks

from rnnkit.compiler.bindings import is_identity
from rnnkit.compiler.plain import Step
from rnnkit.compiler.purity import Monitor
from rnnkit.compiler.sizes import Size

_CONTAINERS = tuple, list, torch.Size


class _Traced(NamedTuple):
    number: int


class _Size(NamedTuple):
    value: int
    extent: Any


class _Changed(BaseException):
    """Stops a step that departs from its record. It is not an Exception, so the step does not catch it."""


class Describer:
    """Describes the arguments of calls so that they can be compared. Tensors are numbered as they are first met."""

    def __init__(self, traced: dict[int, int]) -> None:
        self.traced = traced  # by id
        self.fixed: dict[int, tuple[int, Tensor]] = {}  # the other tensors
        self.met_traced = False

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind in _CONTAINERS:
            return kind, *map(self, value)
        if isinstance(value, Tensor):
            if (number := self.traced.get(id(value))) is not None:
                self.met_traced = True
                return number
            number, _ = self.fixed.setdefault(id(value), (len(self.fixed), value))
            indices = value.tolist() if value.dtype is torch.int64 and value.dim() <= 1 and not value.is_meta else None
            return number, value.shape, value.dtype, value.device, value.layout, indices, is_identity(value)
        if kind is Size:
            self.met_traced = True
            return value.extent
        return (kind, self((value.start, value.stop, value.step))) if kind is slice else (kind, value)

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        modes = torch.is_grad_enabled(), _is_fwd_grad_enabled(), not _top_saved_tensors_default_hooks(False)
        return function, modes, self(args), kwargs and (*kwargs, self([*kwargs.values()]))


class Record:
    """The calls that a step made on traced tensors, with their results. `is_traced` tells those tensors from others."""

    def __init__(self, is_traced: Callable[[object], bool]) -> None:
        self.calls: list[tuple[Any, Any]] = []
        self.stand_ins: list[Tensor] = []  # an empty tensor of the type of each traced one
        self._is_traced: Any = is_traced
        self._describe: Any = Describer({})

    def _template(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            if not self._is_traced(result):
                return Tensor  # it takes only its type from a traced tensor, and is computed again
            if id(result) not in self._describe.traced:
                self._describe.traced[id(result)] = len(self.stand_ins)
                self.stand_ins.append(torch.empty(0, dtype=result.dtype, device=result.device))
            return _Traced(self._describe.traced[id(result)])
        if isinstance(result, tuple | list):
            return [type(result), *map(self._template, result)]
        return _Size(int.__index__(result), result.extent) if isinstance(result, Size) else result

    def add(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        self.calls.append((self._describe.call(function, args, kwargs), self._template(result)))

    def finish(self, results: Any, parameters: Sequence[Tensor]) -> None:
        """End the record with the step's results and the tensors that the graph reads, and let go of all tensors."""
        self.add(None, results, {}, None)
        self.parameters = [self._describe.fixed[id(each)][0] for each in parameters]
        self._describe = self._is_traced = None


class _Repeater(Monitor):
    def __init__(self, record: Record, like: Tensor) -> None:
        self._describe = Describer({id(each): number for number, each in enumerate(record.stand_ins)})
        super().__init__(like, lambda value: id(value) in self._describe.traced)
        self._record, self._calls = record, iter(record.calls)

    def _result(self, template: Any) -> Any:
        if type(template) is _Traced:
            return self._record.stand_ins[template.number]
        if type(template) is list:
            return template[0]([*map(self._result, template[1:])])
        return Size(*template, self.refuse) if type(template) is _Size else template

    def expect(self, call: Any) -> Any:
        recorded, template = next(self._calls, (None, None))
        if recorded != call:
            self._calls = iter(())
            raise _Changed
        return self._result(template)

    def draw(self, distribution: Any, sizes: Sequence[int]) -> Any:
        return self.expect(self._describe.call(distribution, sizes, {}))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        describe, kwargs, known = self._describe, kwargs or {}, len(self._describe.fixed)
        describe.met_traced = False
        if self.is_in_function():  # only a trace follows its backward method
            self.expect(function)
        call = self.unwatched(describe.call, function, args, kwargs)
        if not describe.met_traced:
            while len(describe.fixed) > known:
                describe.fixed.popitem()
            return self.untraced(function, args, kwargs)
        if describe.fixed:
            self.watcher.seal((*args, *kwargs.values()))
        result = self.expect(call)
        return self.unwatched(function, *args, **kwargs) if result is Tensor else result

    def parameters(self, step: Step) -> list[Tensor]:
        self.expect(self._describe.call(None, self.run(step, self.expect(self._describe.call(None, (), {}))), {}))
        tensors = [tensor for _, tensor in self._describe.fixed.values()]
        return [tensors[number] for number in self._record.parameters]


def repeated(step: Step, record: Record, like: Tensor) -> list[Tensor] | None:
    """Run a step against its record. Returns the tensors that the graph now reads, or None if the step has changed."""
    try:
        return _Repeater(record, like).parameters(step)
    except _Changed:
        return None
