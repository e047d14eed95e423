"""Runs a cell's Python code and stops it just before its first side effect. Nothing is ever undone.

1. A static search finds the objects that the cell can reach, and the names under which it reaches them. It follows
   submodules, containers, closures, and each attribute or global variable that the bytecode found so far mentions.
   It reads only the nearest functions in advance. Any other is read when the cell calls it, so that a cell which uses
   a large package pays only for the part that runs.
2. If that bytecode could write to one of those objects, or load a stateful one such as a random generator, it runs
   under `sys.settrace`, which stops it at that instruction. This affects only the calling thread.
3. The containers are compared before and after, which catches writes by library code such as `heapq.heappush`.

Names are spelled as in `bytecode`, so that `self.time` is not mistaken for the module `time`.
"""

import os
import re
import sys
import threading
import traceback
from collections import UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import isroutine
from operator import is_, itemgetter
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy.random  # NumPy imports it lazily, and the search must find it among NumPy's attributes
import torch
from torch.nn import Module

from rnnkit.compiler.purity import NO_WRITES
from rnnkit.compiler.refusal import UnsupportedError, is_library, place_in
from rnnkit.nn import bytecode

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_own_hooks, _global_hooks = itemgetter(*HOOKS), itemgetter(*(f"_global{kind}" for kind in HOOKS))

_MUTATION = "a change to the cell or to an object that it refers to"
_STATEFUL = re.compile(r"_?(time|datetime|random|numpy\.random|secrets|uuid|queue|multiprocessing|asyncio|socket)\b")
_SKIPPED = {type(None), object, bool, int, float, str, torch.Tensor, torch.nn.Parameter}  # the tracer guards tensors
_SETTERS = "store global", "setattr", "delattr", "vars", ".__setattr__", ".register_buffer", ".register_parameter"
_LIFECYCLE = re.compile("init|new|setattr|delattr|state|copy|repr")  # special methods that no operator calls
_WRAPPED: dict[Any, list[str]] = {
    MethodType | BuiltinMethodType: ["__self__", "__func__"],
    property | staticmethod | classmethod: ["fget", "__func__"],
    partial: ["func", "args", "keywords"],
    UserList | UserDict: ["data"],
}
_MAX_SEARCHED_ITEMS = 1000  # a larger container is compared, but its items are not searched
_MAX_READ_AHEAD = 32  # functions that are read before the cell runs


class _Stop(BaseException):
    """Raised to abort a cell's code before a side effect. It is not an Exception, so the cell does not catch it."""


def has_hooks(modules: Iterable[Module]) -> bool:
    """Tell whether calling any of these modules would run a hook."""
    return any(_global_hooks(vars(torch.nn.modules.module))) or any(map(any, map(_own_hooks, map(vars, modules))))


def refused_hook(place: str = "") -> UnsupportedError:
    return UnsupportedError("a hook", "Remove it, or use torch.nn.utils.parametrizations for a weight", place)


def _is_stateful(value: Any) -> bool:
    """Tell whether merely using a value may change it or give a new result, as with a clock, iterator or queue."""
    if isinstance(value, ModuleType):
        return bool(_STATEFUL.match(value.__name__))
    owners = value.__mro__ if isinstance(value, type) else [value] if isroutine(value) else type(value).__mro__
    known = isinstance(value, Iterator | torch.Generator) or value is os.urandom
    return known or any(_STATEFUL.match(str(getattr(each, "__module__", ""))) for each in owners)


def _contents(container: Any) -> Any:
    if isinstance(container, numpy.ndarray):
        return container.tobytes()
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _differs(before: Any, after: Any) -> bool:
    return (
        before != after
        if type(before) is bytes
        else len(before) != len(after) or not all(map(is_, before, after, strict=True))
    )


class _Guard:
    """Finds the Python objects that a cell's code can reach, and stops that code before it modifies any of them."""

    def __init__(self, cell: object) -> None:
        self.forbidden = dict.fromkeys(_SETTERS, _MUTATION)  # names that must not be executed, each with the reason
        self._containers: list[tuple[str, Any]] = []
        self._before: list[Any] = []  # the contents of each container before the cell could change it
        self._mentioned = {".forward", ".backward"}
        self._unmentioned: defaultdict[str, list[Any]] = defaultdict(list)  # the values of all other attributes
        self._unread: defaultdict[int, list[tuple[str, FunctionType]]] = defaultdict(list)  # by the id of their code
        self._functions_found = 0
        self.code: set[CodeType] = set()  # of the user's functions that have been read
        self._sources: set[int] = set()  # the id of each function's globals, which tells its frames from others
        self._reached: dict[tuple[str, int], Any] = {}
        self._refusal: UnsupportedError | None = None
        self._hooked = False  # whether a module that it can reach has a hook
        self._search([("", cell)])

    def _search(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Record every object reachable from `roots`, which are (name, object) pairs, breadth first."""
        pending = list(roots)
        for name, value in pending:
            if type(value) not in _SKIPPED and (name, id(value)) not in self._reached:
                self._reached[name, id(value)] = value
                pending += self._visit(name, value)
        for name in self.forbidden.keys() - self._mentioned - {*_SETTERS}:
            if name.startswith("."):  # no code spells this attribute, but `getattr` could be given its name
                self.forbidden["getattr"] = self.forbidden[name]

    def _visit(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Record one object that the cell can reach, and return the objects that it refers to, with their names."""
        if isinstance(value, (dict, list, set, deque, numpy.ndarray)):
            self._containers.append((name, value))
        if isinstance(value, (dict, list, set, deque, tuple)):
            items = value.values() if isinstance(value, dict) else value
            return [(name, each) for each in list(items)] if len(items) <= _MAX_SEARCHED_ITEMS else ()
        if isinstance(value, Module):
            self._hooked = self._hooked or (HOOKS[0] in vars(value) and has_hooks([value]))
            self._containers.append((".__dict__", vars(value)))
            own = vars(value).copy().items()  # another thread may be adding to it
            return [("", type(value)), *[(f".{key}", each) for key, each in own if "_hook" not in key]]
        if _is_stateful(value):
            self.forbidden[name] = f"`{name.split()[-1].lstrip('.') if name else value}`, which differs at every step"
            return ()
        if isinstance(value, FunctionType):
            return self._visit_function(name, value)
        return self._visit_class(name, value) if isinstance(value, type) else self._visit_object(name, value)

    def _visit_namespace(self, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the attributes whose names occur in the bytecode read so far, and defer the others until theirs do."""
        for key, value in list(namespace.items()):
            if type(value) not in _SKIPPED:
                if (name := f".{key}") in self._mentioned:
                    yield name, value
                else:
                    self._unmentioned[name].append(value)

    def _visit_class(self, name: str, kind: type) -> Iterator[tuple[str, Any]]:
        if not is_library(kind.__module__):
            yield from self._visit_namespace(vars(kind))
            yield from ((name, base) for base in kind.__bases__)
            for key, each in vars(kind).copy().items():
                special = key[:2] == "__" and callable(each) and not key.startswith("__annotate")
                if special and (name or not _LIFECYCLE.search(key)):
                    yield f".{key}", each

    def _visit_object(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, BuiltinMethodType) and f".{value.__name__}" in bytecode.MUTATORS and not value.__module__:
            self.forbidden[name] = _MUTATION
        if not (isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch"):
            slots = {key: getattr(value, key, None) for key in getattr(type(value), "__slots__", ())}
            own = getattr(value, "__dict__", None)
            yield from self._visit_namespace(slots | own if isinstance(own, dict) else slots)
            wrapped = [key for kind, keys in _WRAPPED.items() if isinstance(value, kind) for key in keys]
            yield from [("", type(value)), *((name, getattr(value, key, None)) for key in wrapped)]

    def _visit_function(self, name: str, function: FunctionType) -> Iterable[tuple[str, Any]]:
        if not is_library(function.__globals__.get("__name__")):
            self._functions_found += 1
            if self._functions_found > _MAX_READ_AHEAD:
                self._unread[id(function.__code__)].append((name, function))
                return ()
        return self._read_function(name, function)

    def _read_function(self, name: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, library = function.__code__, is_library(function.__globals__.get("__name__"))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.forbidden[f"store {variable}"] = _MUTATION
            with suppress(ValueError):  # the variable has no value yet
                yield name if library else f"local {variable}", cell.cell_contents
        if library:
            return
        names = bytecode.mentions(code)
        self._mentioned |= names
        self.code.add(code)
        self._sources.add(id(function.__globals__))
        yield from self._visit_namespace(vars(function))
        yield from ((key, each) for key in names for each in self._unmentioned.pop(key, ()))
        yield from ((key, function.__globals__[key]) for key in names if key in function.__globals__)
        yield from ((key, sys.modules.get(key[7:], ModuleType(key[7:]))) for key in names if key[:7] == "import ")
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        yield from ((f"local {key}", each) for key, each in (*defaults, *(function.__kwdefaults__ or {}).items()))

    def _writes_to_reachable_object(self, frame: FrameType, names: list[str], target: list[str]) -> bool:
        is_local = bool(target) and target[0].startswith("local ")
        root = frame.f_locals.get(target[0].removeprefix("local ")) if is_local else None
        if "store item" in names:
            return any(name in target or each is root for name, each in self._containers)
        return not is_local or len(target) > 1 or any(each is root for each in self._reached.values())

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "call" and (unread := self._unread.pop(id(frame.f_code), None)):
            self._search(child for name, function in unread for child in self._read_function(name, function))
            self._before += [_contents(each) for _, each in self._containers[len(self._before) :]]
        if frame.f_code is Module._call_impl.__code__ and has_hooks([frame.f_locals["self"]]):
            self._refusal = refused_hook(place_in(traceback.walk_stack(frame)))
            raise _Stop
        if id(frame.f_globals) not in self._sources:
            return None
        frame.f_trace, frame.f_trace_opcodes = self._on_event, True
        if event == "opcode":
            names, target = bytecode.instructions(frame.f_code)[frame.f_lasti]
            reasons = [self.forbidden[name] for name in names if name in self.forbidden]
            if reasons or (target is not None and self._writes_to_reachable_object(frame, names, target)):
                reason = [*reasons, _MUTATION][0]
                remedy = (
                    NO_WRITES
                    if reason is _MUTATION
                    else "Compute its values before the loop, and pass them as an input"
                )
                self._refusal = UnsupportedError(reason, remedy, place_in([(frame, frame.f_lineno)]))
                raise _Stop
        return self._on_event

    def run[T](self, function: Callable[[], T], always_trace: bool = False) -> tuple[T, list[str]]:
        """Call `function`, refusing side effects. Return its result and the names of containers that changed."""
        self._before, previous = [_contents(each) for _, each in self._containers], sys.gettrace()
        writable = "store item" in self._mentioned and any(name in self._mentioned for name, _ in self._containers)
        risky = not self._mentioned.isdisjoint([*self.forbidden, "store attribute", "getattr"])
        if traced := always_trace or writable or risky or self._unread or self._hooked:
            sys.settrace(self._on_event)
        try:
            with suppress(_Stop):
                result = function()
        finally:
            if traced:
                sys.settrace(previous)
        if self._refusal:
            raise self._refusal
        pairs = zip(self._containers, self._before, strict=True)
        return result, [name for (name, each), contents in pairs if _differs(contents, _contents(each))]


def run_without_side_effects[T](cell: object, function: Callable[[], T]) -> tuple[T, frozenset[CodeType]]:
    """Call `function`, which runs the code of `cell`. Raises UnsupportedError if that code has a side effect.

    Returns the result, and the code of the user's functions that the cell can reach.
    """
    guard = _Guard(cell)
    result, changed = guard.run(function)
    if changed and threading.active_count() == 1:
        raise UnsupportedError(_MUTATION, NO_WRITES)
    if changed:  # perhaps by another thread: the cell is pure if it runs again without loading those containers
        guard.forbidden |= dict.fromkeys(changed, _MUTATION)
        result, _ = guard.run(function, always_trace=True)
    return result, frozenset(guard.code)
