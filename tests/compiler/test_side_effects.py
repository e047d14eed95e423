"""Tracing a step must neither perform its side effects nor disturb other threads, and must not refuse needlessly."""

import copy
import heapq
import itertools
import queue
import random
import sys
import time
from collections import UserDict, UserList
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from oracles import assert_agree, assert_matches_plain_loop, results_and_gradients
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from rnnkit.cells import Cell, Elman
from rnnkit.compiler import trace
from rnnkit.nn import NotCompiledWarning, Recurrent, bytecode

falls_back = pytest.mark.filterwarnings("ignore::rnnkit.nn.NotCompiledWarning")
SIZE, LENGTHS = 4, [2, 5, 1, 4]


class Wrapped(Cell):
    """An Elman cell whose new state passes through `function(cell, h)`, unless that returns no tensor."""

    def __init__(self, function, attributes):
        super().__init__(state_sizes=(SIZE,))
        self.joint, self.function, self.debug = nn.Linear(3 + SIZE, SIZE), function, False
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, h):
        h = self.joint(torch.cat([x, h], 1)).tanh()
        result = self.function(self, h)
        return result if torch.is_tensor(result) else h


def layer_of(function, **attributes):
    return Recurrent(lambda *_: Wrapped(function, attributes), 3, SIZE)


def loop_over_active_rows(cell, x):
    h = x.new_zeros(len(LENGTHS), SIZE)
    for time_step, each in enumerate(x):
        active = (torch.tensor(LENGTHS) > time_step).nonzero()[:, 0]
        h = h.index_copy(0, active, cell(each[active], h[active]))
    return h


class Recorder:
    def __init__(self):
        self.items = []

    def __setitem__(self, key, value):
        self.items.append(value)

    def __iadd__(self, value):
        self.items += [value]
        return self


def assigns_an_item(cell, h):
    cell.sink[id(h)] = h


def adds_in_place(cell, h):
    sink = cell.sink
    sink += h


def extends_in_place(cell, h):
    cell.sink += [h]


def appends_through_an_alias(cell, h):
    log = cell.sink["log"]
    log.append(h)


def assigns_through_an_alias(cell, h):
    log, key = cell.sink, id(h)
    log[key] = h


def drain(sink):
    return [sink.get() for _ in range(sink.qsize())]


# For each: how to make the object, the step that writes to it, and how to list what was written.
WRITES = {
    "Queue": (queue.Queue, lambda c, h: c.sink.put(h), drain),
    "SimpleQueue": (queue.SimpleQueue, lambda c, h: c.sink.put(h), drain),
    "UserList": (UserList, lambda c, h: c.sink.append(h), list),
    "UserDict": (UserDict, assigns_an_item, lambda sink: list(sink.values())),
    "own __setitem__": (Recorder, assigns_an_item, lambda sink: sink.items),
    "own __iadd__": (Recorder, adds_in_place, lambda sink: sink.items),
    "list +=": (list, extends_in_place, list),
    "nested list": (lambda: {"log": []}, lambda c, h: c.sink["log"].append(h), lambda sink: sink["log"]),
    "alias": (lambda: {"log": []}, appends_through_an_alias, lambda sink: sink["log"]),
    "item of an alias": (dict, assigns_through_an_alias, lambda sink: list(sink.values())),
    "bound method": (lambda: [].append, lambda c, h: c.sink(h), lambda sink: sink.__self__),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_happens_once_per_time_step_and_sees_no_filler_rows(name):
    make, write, written = WRITES[name]
    layer, x = layer_of(write, sink=make()), torch.randn(5, 4, 3)
    with pytest.warns(NotCompiledWarning):
        layer(x, lengths=LENGTHS)
    found, layer.cells[0].sink = written(layer.cells[0].sink), make()
    loop_over_active_rows(layer.cells[0], x)
    assert_agree(found, written(layer.cells[0].sink))


@pytest.mark.parametrize("other_threads", [False, True])
def test_a_write_inside_a_library_function_falls_back(other_threads, compiled_runs):
    layer = layer_of(lambda c, h: heapq.heappush(c.heap, 1), heap=[])
    with ThreadPoolExecutor(1) as pool:
        if other_threads:
            pool.submit(int).result()
        with pytest.warns(NotCompiledWarning, match="change to the cell"):
            layer(torch.randn(5, 4, 3))
    assert len(layer.cells[0].heap) == 5 + 1  # as documented, the trace adds one
    assert not compiled_runs


def test_a_nonlocal_variable_counts_time_steps():
    count = 0

    def counts(cell, h):
        nonlocal count
        count += 1

    with pytest.warns(NotCompiledWarning, match="change to the cell"):
        layer_of(counts)(torch.randn(5, 4, 3), lengths=LENGTHS)
    assert count == 5


class Counting(Elman):
    """Only the built-in `forward` names the method that has the side effect."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        del self.activation
        self.count = 0

    def activation(self, h):
        self.count += 1
        return h.tanh()


def test_a_side_effect_that_a_built_in_forward_calls_happens_once_per_time_step():
    layer = Recurrent(Counting, 3, SIZE)
    with pytest.warns(NotCompiledWarning, match="change to the cell"):
        layer(torch.randn(5, 4, 3))
    assert layer.cells[0].count == 5


def large_package(ending):
    """A chain of 1000 functions. `f0(h, depth)` calls the first `depth` of them, the last of which runs `ending`."""
    package = ModuleType("large_package")
    source = "def f{0}(h, depth):\n if depth > {0} + 1: return f{1}(h, depth)\n if {0} == 99: {2}\n return h * 2\n"
    lines = [source.format(at, at + 1, ending if at == 99 else "pass") for at in range(1000)]
    exec("import heapq, random\nlog = []\n" + "".join(lines), vars(package))
    return package


def test_only_the_part_of_a_large_package_that_runs_is_read(monkeypatch, compiled_runs):
    read, mentions = set(), bytecode.mentions
    monkeypatch.setattr(bytecode, "mentions", lambda code: read.add(code) or mentions(code))
    layer, x = layer_of(lambda c, h: c.package.f0(h, 100), package=large_package("pass")), torch.randn(5, 4, 3)
    assert_agree(layer(x, lengths=LENGTHS)[1], loop_over_active_rows(layer.cells[0], x))
    assert compiled_runs == ["forward"]
    assert 100 <= len(read) < 110


@pytest.mark.parametrize(
    ("ending", "writes"), [("log.append(1)", 5), ("heapq.heappush(log, 1)", 5 + 1), ("random.random()", 0)]
)
def test_a_side_effect_deep_in_a_large_package_falls_back(ending, writes):
    package = large_package(ending)
    with pytest.warns(NotCompiledWarning, match=r"change to the cell|differs at every step"):
        layer_of(lambda c, h: package.f0(h, 100))(torch.randn(5, 4, 3))
    assert len(package.log) == writes


class Interleaved(TorchFunctionMode):
    """Runs `work` on another thread during every `tanh`, as a data loader may while PyTorch has released the GIL."""

    def __init__(self, pool, work):
        super().__init__()
        self.pool, self.work, self.results = pool, work, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.tanh:
            self.results.append(self.pool.submit(self.work).result())
        return function(*args, **(kwargs or {}))


def run_beside_a_thread(layer, work):
    """The results of all calls of `work`."""
    trace._last.cache_clear()  # a step that only repeats an earlier trace computes no tanh
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with Interleaved(pool, work) as mode:
            layer(torch.randn(5, 4, 3), lengths=LENGTHS)
    assert mode.results
    return [*mode.results, work()]


@falls_back
@pytest.mark.parametrize(
    "draw", [np.random.rand, random.random, lambda: torch.rand(2, dtype=torch.float64).sum().item()]
)
@pytest.mark.parametrize("step_draws", [False, True])
def test_random_numbers_of_another_thread_are_not_repeated(draw, step_draws):
    layer = layer_of(lambda c, h: h * draw() if c.debug else h * np.pi, debug=step_draws)
    numbers = run_beside_a_thread(layer, draw)
    assert len(set(numbers)) == len(numbers)
    assert layer._warned == step_draws


@falls_back
@pytest.mark.parametrize("use", ["none", "read", "write"])
def test_items_that_another_thread_appends_are_kept(use):
    shared = []
    steps = {"none": lambda c, h: c.debug and shared.append(h), "read": lambda c, h: len(shared)}
    layer = layer_of(steps.get(use, lambda c, h: shared.append(h)), history=shared)
    calls = run_beside_a_thread(layer, lambda: shared.append(None))
    assert sum(each is None for each in shared) == len(calls)
    assert len(shared) - len(calls) == (5 if use == "write" else 0)
    assert layer._warned == (use != "none")


def test_an_attribute_that_another_thread_sets_is_kept():
    layer = layer_of(lambda c, h: h, progress=0)
    calls = run_beside_a_thread(layer, lambda: setattr(layer.cells[0], "progress", layer.cells[0].progress + 1))
    assert layer.cells[0].progress == len(calls)


def disabled_branch(cell, h):
    if cell.debug:
        print(time.time(), np.random.default_rng().random(), next(cell.ticks), file=sys.stderr)
        cell.last = h
    return h * cell.time


def scales_a_new_tensor(cell, h):
    k = torch.tensor(1.0)
    k *= 0.5
    return h * k


def writes_to_its_own_objects(cell, h):
    pieces, named, scratch = [], {}, SimpleNamespace()
    for size in cell.sizes:
        pieces.append(h[:, :size] * cell.sizes[0])
    named["all"] = scratch.all = torch.cat([last := each for each in pieces], 1)
    return named["all"] + scratch.all + last


PURE = {
    "unused iterator and file": lambda c, h: h,
    "attribute named time": lambda c, h: h * c.time,
    "disabled branch": disabled_branch,
    "disabled expression": lambda c, h: h + (np.random.randn() if c.debug else 1),
    "read-only numpy": lambda c, h: h * torch.from_numpy(c.table.numpy()) + float(np.asarray(c.table).sum()),
    "in place on a new tensor": scales_a_new_tensor,
    "in place after Dropout(0)": lambda c, h: c.dropout(h * 2).relu_(),
    "straight-through weight": lambda c, h: h * (c.joint.bias + (c.joint.bias.sign() - c.joint.bias).detach()),
    "local containers": writes_to_its_own_objects,
}


@pytest.mark.parametrize("name", PURE)
def test_a_pure_step_is_compiled(name, compiled_runs):
    attributes = {"time": 0.5, "table": torch.rand(SIZE), "dropout": nn.Dropout(0.0), "sizes": [SIZE - 1, 1]}
    layer, x = layer_of(PURE[name], ticks=itertools.count(), **attributes), torch.randn(5, 4, 3)
    expected = loop_over_active_rows(layer.cells[0], x)
    with open(__file__) as layer.cells[0].file:
        assert_agree(layer(x, lengths=LENGTHS)[1], expected)
    assert compiled_runs == ["forward"]


def test_the_trace_function_of_a_debugger_is_put_back():
    previous, debugger = sys.gettrace(), lambda *_: None
    sys.settrace(debugger)
    try:
        layer_of(disabled_branch, time=1, ticks=itertools.count())(torch.randn(2, 1, 3))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)


def counts_through_numpy(cell, h):
    cell.table.numpy()[0] += 1
    return h * cell.table.clone()


def counts_through_torch(cell, h):
    return h * torch.from_numpy(cell.array).add_(1).clone()


@pytest.mark.parametrize("function", [counts_through_numpy, counts_through_torch])
def test_a_write_to_memory_shared_with_numpy_falls_back(function):
    layer, x = layer_of(function, table=torch.ones(SIZE), array=np.ones(SIZE, np.float32)), torch.randn(5, 4, 3)
    twin = copy.deepcopy(layer.cells[0])
    with pytest.warns(NotCompiledWarning, match="change to the cell"):
        assert_agree(layer(x, lengths=LENGTHS)[1], loop_over_active_rows(twin, x))


def test_a_checkpoint_inside_a_step_falls_back():
    layer = layer_of(lambda c, h: checkpoint(lambda h: h * c.joint.bias.exp(), h, use_reentrant=False))
    with pytest.warns(NotCompiledWarning, match="checkpoint|autograd.Function"):
        assert_matches_plain_loop(layer, torch.randn(5, 4, 3))


def test_a_checkpoint_around_a_layer_is_compiled(compiled_runs):
    layer, x = layer_of(lambda c, h: h * c.joint.bias.exp() + h.abs()), torch.randn(5, 4, 3)
    found = results_and_gradients(layer, x, call=lambda layer, x: checkpoint(layer, x, use_reentrant=False))
    assert_agree(found, results_and_gradients(layer, x))
    assert compiled_runs.count("backward") == 2


@falls_back
@pytest.mark.parametrize("norm", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_a_cached_parametrization_keeps_its_gradient_and_its_buffers(norm):
    layer, x = layer_of(lambda c, h: h), torch.randn(5, 4, 3).double()
    norm(layer.cells[0].joint)
    twin = copy.deepcopy(layer.double().cells[0])
    with parametrize.cached():
        layer(x, lengths=LENGTHS)[1][0][0].sum().backward()
    with parametrize.cached():
        loop_over_active_rows(twin, x).sum().backward()
    assert_agree([each.grad for each in layer.parameters()], [each.grad for each in twin.parameters()])
    assert_agree(layer.cells[0].state_dict(), twin.state_dict())


def accumulates_a_penalty(cell, h):
    cell.penalty += h.pow(2).sum()
    cell.last = h


@falls_back
@pytest.mark.parametrize("start", [0.0, torch.zeros(())])
def test_a_statistic_counts_only_the_sequences_that_have_not_ended(start):
    layer, x = layer_of(accumulates_a_penalty, penalty=start * 1), torch.randn(5, 4, 3)
    twin = copy.deepcopy(layer.cells[0])
    for _ in range(2):
        layer(x, lengths=LENGTHS)
        loop_over_active_rows(twin, x)
    assert_agree(layer.cells[0].penalty, twin.penalty)


def makes_its_rows(cell, h):
    if cell.made is None:
        cell.made = torch.arange(len(h))[:, None] / 10
    return h + cell.made


PER_SEQUENCE = {
    "made in the first step": makes_its_rows,
    "cut from a larger tensor": lambda c, h: h + c.spare[: len(h)],
    "batch in the second axis": lambda c, h: h + c.rows.expand(2, -1, -1).mean(0),
    "after a side effect": lambda c, h: h + 0 * random.random() + c.rows[: len(h)],
}


@pytest.mark.parametrize("name", PER_SEQUENCE)
def test_a_cell_with_a_row_per_sequence_gets_the_whole_batch(name):
    rows = {"rows": torch.randn(4, SIZE), "spare": torch.randn(9, SIZE), "made": None}
    layer, x = layer_of(PER_SEQUENCE[name], **rows), torch.randn(5, 4, 3)
    twin, h = copy.deepcopy(layer.cells[0]), torch.zeros(4, SIZE)
    for time_step, each in enumerate(x):
        h = torch.where(torch.tensor(LENGTHS)[:, None] > time_step, twin(each, h), h)
    with pytest.warns(NotCompiledWarning, match="row for each sequence"):
        assert_agree(layer(x, lengths=LENGTHS)[1], h)
