"""Finds the Python state that a step can reach, in order to notice and undo what running the step does to it.

The search starts at the cell. It follows submodules, containers and closures, and every attribute and global variable
that the code found so far mentions by name. It does not read the code of the standard library, NumPy or PyTorch.
"""

import dis
import os
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from operator import is_
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module

from rnnkit.compiler.functions import UnsupportedError

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch"}
_IGNORED = {type(None), object, bool, int, float, str, torch.Tensor, torch.nn.Parameter}  # the tracer watches tensors
_MISSING = object()
_LARGEST_SEARCHED = 1000  # a container with more items holds data: it is watched, but its items are not searched
_CHANGE, _DRAW = "a change to the cell or to what it refers to", "random numbers"


class _Watch(NamedTuple):
    """One piece of state: what to call a change to it, and how to read, restore and compare it."""

    reason: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    same: Callable[[Any, Any], bool]


def _identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _same_entries(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> bool:
    return first.keys() == second.keys() and all(map(is_, first.values(), second.values()))


def _same_numbers(first: Any, second: Any) -> bool:
    """Compares arrays, and the states of random generators."""
    if isinstance(first, dict):
        return all(map(_same_numbers, first.values(), second.values()))
    if isinstance(first, np.ndarray | torch.Tensor):
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return bool(first == second)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _watch_contents(value: Any) -> _Watch | None:
    """For a container, an array or a random generator."""
    if isinstance(value, dict):
        return _Watch(_CHANGE, partial(dict, value), partial(_refill, value), _same_entries)
    if isinstance(value, list | set | deque):
        return _Watch(_CHANGE, partial(list, value), partial(_refill, value), _identical)
    if isinstance(value, np.ndarray):
        return _Watch(_CHANGE, value.copy, partial(np.copyto, value), _same_numbers)
    if isinstance(value, random.Random):
        return _Watch(_DRAW, value.getstate, value.setstate, _same_numbers)
    if isinstance(value, np.random.RandomState):
        return _Watch(_DRAW, partial(value.get_state, legacy=False), value.set_state, _same_numbers)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Watch(_DRAW, lambda: bits.state, partial(setattr, bits, "state"), _same_numbers)
    if isinstance(value, torch.Generator):
        return _Watch(_DRAW, value.get_state, value.set_state, _same_numbers)
    return None


def _watch_variables(owner: Any, variables: Mapping[str, Any] | None, names: Collection[str]) -> _Watch:
    """For some of an object's variables. `variables` is its `__dict__`, or None for slots."""

    def read() -> list[Any]:
        if variables is not None:
            return [variables.get(name, _MISSING) for name in names]
        try:
            return [getattr(owner, name, _MISSING) for name in names]
        except ValueError:  # a closure's variable that has no value yet
            return [_MISSING]

    def write(values: list[Any]) -> None:
        for name, before, now in zip(names, values, read(), strict=True):
            if before is not now and isinstance(variables, dict):
                variables.pop(name) if before is _MISSING else variables.update({name: before})
            elif before is not now:
                delattr(owner, name) if before is _MISSING else setattr(owner, name, before)

    return _Watch(_CHANGE, read, write, _identical)


@cache
def _unrepeatable() -> set[int]:
    """The ids of callables that give another value each time, and have no state that could be watched."""
    clocks = time.time, time.time_ns, time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns
    generators = random.Random, random.SystemRandom, np.random.default_rng, np.random.RandomState, np.random.Generator
    return set(map(id, (*clocks, *generators, os.urandom)))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=4096)
def _mentions(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that code uses or spells as strings, and the modules that it imports, nested functions included."""
    nested = [_mentions(each) for each in code.co_consts if isinstance(each, CodeType)]
    names = frozenset({*code.co_names, *(each for each in code.co_consts if isinstance(each, str))})
    imports = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    return names.union(*(each[0] for each in nested)), imports.union(*(each[1] for each in nested))


class _Search:
    def __init__(self, cell: Module) -> None:
        self.watches: list[_Watch] = []
        self._names = {"forward", "__call__", "__getitem__"}
        self._namespaces: dict[int, tuple[Any, Mapping[str, Any]]] = {}
        seen: dict[int, Any] = {}
        pending: list[Any] = [cell]
        while pending := [each for each in pending if type(each) not in _IGNORED and id(each) not in seen]:
            new = {id(each): each for each in pending}
            seen |= new
            pending = [child for each in new.values() for child in self._visit(each)]
            pending += [each[name] for _, each in self._namespaces.values() for name in self._names if name in each]
        self.watches += [_watch_variables(*each, self._names) for each in self._namespaces.values()]

    def _visit(self, value: Any) -> Collection[Any]:
        """Start to watch a value, and return what it refers to other than by name."""
        if id(value) in _unrepeatable() or isinstance(value, Iterator | random.SystemRandom):
            raise UnsupportedError(f"{getattr(value, '__name__', type(value).__name__)}, which differs at every step")
        if watch := _watch_contents(value):
            self.watches.append(watch)
        if isinstance(value, dict | list | tuple | set | deque):
            items = value.values() if isinstance(value, dict) else value
            return items if len(items) <= _LARGEST_SEARCHED else ()
        if isinstance(value, Module):
            self.watches.append(_watch_contents(vars(value)))  # type: ignore[arg-type]
            return [type(value), *(each for name, each in vars(value).items() if "_hook" not in name)]
        if isinstance(value, type):
            if not _is_library(value.__module__):
                self._namespaces[id(value)] = value, vars(value)
            return () if _is_library(value.__module__) else value.__bases__
        if isinstance(value, MethodType | BuiltinMethodType):
            return value.__self__, getattr(value, "__func__", None)
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property | staticmethod | classmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch":
            return ()
        if isinstance(variables := getattr(value, "__dict__", None), dict):
            self._namespaces[id(variables)] = value, variables
        if isinstance(value, ModuleType):  # this leads to the global generators of Python and NumPy
            return [getattr(value, "random", None)]
        if isinstance(value, FunctionType):
            return self._visit_function(value)
        slots = ["cell_contents"] if isinstance(value, CellType) else getattr(type(value), "__slots__", ())
        self.watches.append(watch := _watch_variables(value, None, slots))
        return [None if _is_library(type(value).__module__) else type(value), *watch.read()]

    def _visit_function(self, function: FunctionType) -> Collection[Any]:
        imports: Collection[str] = ()
        if not _is_library(function.__globals__.get("__name__")):
            names, imports = _mentions(function.__code__)
            self._names |= names
            self._namespaces[id(function.__globals__)] = function, function.__globals__
        imported = [sys.modules.get(name) for each in imports for name in (each, each.partition(".")[0])]
        return [function.__closure__, function.__defaults__, function.__kwdefaults__, *imported]


@contextmanager
def undoing_side_effects(cell: Module) -> Iterator[list[str]]:
    """Restores the Python state that `cell` can reach on leaving, and then lists what had changed.

    Raises UnsupportedError on entering if the cell can reach something that cannot be restored, such as an iterator.
    """
    states = [(watch, watch.read()) for watch in _Search(cell).watches]
    changes: list[str] = []
    try:
        yield changes
    finally:
        for watch, before in states:
            if not watch.same(before, watch.read()):
                watch.write(before)
                changes.append(watch.reason)
