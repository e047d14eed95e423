"""A step is compiled only if that gives what a loop over it gives. Otherwise it warns, and runs in that loop."""

# ruff: noqa: E501 (tables of one-line steps)

import copy
import gc
import random
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from oracles import assert_agree, results_and_gradients
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnnkit.cells import Cell
from rnnkit.compiler import graph, rules
from rnnkit.kernels import jit
from rnnkit.nn import NotCompiledWarning, Recurrent

SIZE = 6


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


class StraightThrough(torch.autograd.Function):
    """Returns its second argument, and gives the gradient to the first."""

    @staticmethod
    def forward(ctx, soft, hard):
        return hard

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@dataclass(slots=True)
class Counter:
    count: int = 0


def hidden_mean(a: Tensor) -> float:
    """Like a C++ extension, it reaches the dispatcher without passing `__torch_function__`."""
    with torch._C.DisableTorchFunction():
        return float(a.mean().detach())


calls = 0


def hooked(cell, value):
    if cell.level and torch.is_tensor(value) and value.requires_grad:
        value.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return value


def counts_in_data(cell, a, b):
    cell.clock.data += cell.level
    return a + cell.clock.clone()


def counts_in_a_global(cell, a, b):
    global calls
    calls += cell.level
    return a + calls


def counts_in_a_slot(cell, a, b):
    cell.counter.count += cell.level
    return a + cell.counter.count


def counts_in_an_array(cell, a, b):
    cell.array[0] += cell.level
    return a + float(cell.array[0])


def counts_in_its_class(cell, a, b):
    type(cell).total += cell.level
    return a + type(cell).total


def imports_its_generator(cell, a, b):
    from numpy.random import rand

    return a + cell.level * rand()


def edits(view):
    def operation(cell, a, b):
        whole = a * b
        part = view(whole)
        part += 0.005 * cell.level
        return whole + b

    return operation


def edits_an_operand(cell, a, b):
    scale = cell.unit + 0
    first = a + scale
    scale += 0.005 * cell.level
    return first + scale


def accumulates(cell, a, b):
    total = a.new_zeros(a.size(0), SIZE)
    total += a
    return total.mul_(0.5).add_(b)


def swallows_errors(cell, a, b):
    with suppress(Exception):
        return a + cell.level * b.cummax(1)[0]
    return a


def without_gradient(cell, a, b):
    with torch.set_grad_enabled(torch.is_grad_enabled() and not cell.level):
        c = b * 2
    return a + c


# Each is harmless while `cell.level` is 0, wherever that is possible, so that a check of the first trace misses it.
# fmt: off
HAZARDS = {
    "shared noise": lambda c, a, b: a + c.level * torch.randn(SIZE),
    "own torch generator": lambda c, a, b: a + c.level * torch.rand(SIZE, generator=c.torch_generator),
    "weight noise": lambda c, a, b: F.linear(a, c.matrix + c.level * torch.randn_like(c.matrix)),
    "weight dropout": lambda c, a, b: F.linear(a, F.dropout(c.matrix, 0.3, bool(c.level))),
    "numpy noise": lambda c, a, b: a + c.level * torch.from_numpy(np.random.randn(SIZE)).float(),
    "own numpy generator": lambda c, a, b: a + c.level * torch.tensor(c.numpy_generator.random(SIZE), dtype=a.dtype),
    "imported generator": imports_its_generator,
    "python choice": lambda c, a, b: a if random.random() < 1 - 0.3 * c.level else b,
    "own python generator": lambda c, a, b: a + c.level * c.python_generator.random(),
    "clipped gradient": lambda c, a, b: Clipped.apply(a) if c.level else a,
    "clipped weight": lambda c, a, b: F.linear(a, Clipped.apply(c.matrix) if c.level else c.matrix),
    "straight through": lambda c, a, b: StraightThrough.apply(a, a.sign()) if c.level else a.sign(),
    "no_grad": without_gradient,
    "hook": lambda c, a, b: hooked(c, a + b),
    "hook on a weight": lambda c, a, b: a * hooked(c, c.unit + 1),
    "isinstance": lambda c, a, b: a.detach() + b if c.level and isinstance(a, Tensor) else a + b,
    "exact type": lambda c, a, b: a.detach() + b if c.level and type(a) is Tensor else a + b,
    "dtype": lambda c, a, b: a if c.level and (a > 0).dtype == torch.bool else b,
    "sum of booleans": lambda c, a, b: a + ((a > 4 - 4 * c.level) + (b > 4 - 4 * c.level)),
    "conversion to a boolean": lambda c, a, b: a + (b * c.level).type_as(a > 0),
    "integers": lambda c, a, b: a * (2 * (b > 0) - 1),
    "inverted integers": lambda c, a, b: a + c.level * ~((b > 0) * 1),
    "truncation": lambda c, a, b: a + c.level * b.type_as((a > 0) * 1),
    "counter in .data": counts_in_data,
    "counter in a global": counts_in_a_global,
    "counter in a slot": counts_in_a_slot,
    "counter in an array": counts_in_an_array,
    "counter in the class": counts_in_its_class,
    "iterator": lambda c, a, b: a + c.level * next(c.ticks["iterator"]) if hasattr(c, "ticks") else a,
    "edit of contiguous": edits(lambda p: p.contiguous()),
    "edit of a clone": edits(lambda p: p.clone()),
    "edit of a slice": edits(lambda p: p[:, :2]),
    "edit of .data": edits(lambda p: p.data),
    "edit of an unsafe piece": edits(lambda p: p.unsafe_chunk(2, 1)[0]),
    "edit of an operand": edits_an_operand,
    "accumulator": accumulates,
    "caught error": swallows_errors,
    "extension": lambda c, a, b: a + c.level * hidden_mean(b),
    "batch size": lambda c, a, b: a + c.level * len(range(a.size(0))),
    "sum over new rows": lambda c, a, b: a + c.level * torch.ones(a.size(0), SIZE).sum(0),
    "row for each sequence": lambda c, a, b: a + (c.rows * c.level)[: a.size(0)],
}
HARMLESS = [
    lambda c, a, b: a * b.sigmoid(), lambda c, a, b: a - c.unit * b, lambda c, a, b: torch.where(a > b, a, b * c.level),
    lambda c, a, b: (a @ c.matrix).tanh_(), lambda c, a, b: a + (b.sign() - b).detach(), lambda c, a, b: a + b,
]
# fmt: on


class Drawn(Cell):
    """Applies each operation to two of the values so far."""

    total = 0

    def __init__(self, program):
        super().__init__(state_sizes=(SIZE,))
        self.program, self.level = program, 0
        self.joint = nn.Linear(3 + SIZE, 2 * SIZE)
        self.matrix, self.unit = nn.Parameter(torch.randn(SIZE, SIZE) / 3), nn.Parameter(torch.randn(SIZE))
        self.register_buffer("clock", torch.zeros(()))
        self.rows, self.counter, self.array = torch.randn(4, SIZE), Counter(), np.zeros(1)
        self.torch_generator, self.numpy_generator = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.python_generator = random.Random(0)
        if any(operation is HAZARDS["iterator"] for operation, *_ in program):
            self.ticks = {"iterator": iter(range(10**6))}

    def forward(self, x, h):
        values = list(self.joint(torch.cat([x, h], 1)).chunk(2, 1))
        for operation, first, second in self.program:
            values.append(operation(self, values[first], values[second]))
        return torch.tanh(sum(values[2:]) / len(values))


def hand_written_loop(layer, x):
    h = x.new_zeros(x.shape[1], SIZE)
    return torch.stack([h := layer.cells[0](each, h) for each in x])


def run(layer, x, call):
    global calls
    calls = Drawn.total = 0
    torch.manual_seed(1)
    np.random.seed(1)
    random.seed(1)
    return results_and_gradients(layer, x, call=call)


def is_compiled_and_right(program, compiled_runs):
    """Compare a layer with a loop over its cell, before and after its hazards take effect. True if it stays compiled."""
    layer, x = Recurrent(lambda *_: Drawn(program), 3, SIZE), torch.randn(5, 4, 3)
    twin = copy.deepcopy(layer)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for level in (0, 1):
            layer.cells[0].level = twin.cells[0].level = level
            compiled_runs.clear()
            assert_agree(run(layer, x, lambda layer, x: layer(x)[0]), run(twin, x, hand_written_loop))
            assert compiled_runs or [each.category for each in caught] == [NotCompiledWarning]
    return bool(compiled_runs)


# The tracer sees all that these do, so they need not fall back.
UNDERSTOOD = {
    *("isinstance", "exact type", "dtype", "sum of booleans", "conversion to a boolean", "integers"),
    *("edit of a clone", "edit of a slice", "accumulator", "no_grad", "clipped gradient", "straight through"),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_is_understood_or_falls_back(name, compiled_runs):
    assert is_compiled_and_right([(HAZARDS[name], 0, 1)], compiled_runs) == (name in UNDERSTOOD)


@pytest.mark.parametrize("seed", range(80))
def test_a_cell_drawn_from_the_grammar_equals_its_loop(seed, compiled_runs):
    draw, program = random.Random(seed), []
    choices = HARMLESS, [HAZARDS[name] for name in sorted(UNDERSTOOD)], list(HAZARDS.values())
    for count in range(2, draw.randint(4, 7)):
        program.append((draw.choice(draw.choice(choices)), draw.randrange(count), draw.randrange(count)))
    compiled = is_compiled_and_right(program, compiled_runs)
    assert compiled or not all(operation in choices[0] + choices[1] for operation, *_ in program)


@pytest.mark.parametrize(
    "source", [lambda: time.perf_counter_ns() % 1000 / 1000, lambda: np.random.default_rng().random()]
)
def test_a_clock_or_an_unseeded_generator_falls_back(source):
    layer = Recurrent(lambda *_: Drawn([(lambda c, a, b: a + c.level * source(), 0, 1)]), 3, SIZE)
    with pytest.warns(NotCompiledWarning, match="differs at every step"):
        layer(torch.randn(2, 1, 3))


@pytest.mark.filterwarnings("ignore::rnnkit.nn.NotCompiledWarning")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("rows", [lambda c, a: c.rows, lambda c, a: c.rows[: len(a)]])
def test_a_row_kept_for_each_sequence_meets_that_sequence(rows, packed):
    layer = Recurrent(lambda *_: Drawn([(lambda c, a, b: a + rows(c, a), 0, 1)]), 3, SIZE)
    x, lengths = torch.randn(5, 4, 3), [2, 5, 1, 4]
    real = (torch.arange(5)[:, None] < torch.tensor(lengths))[..., None]

    def call(layer, x):
        x = x.masked_fill(~real, torch.nan)
        if packed:
            return pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]
        return layer(x, lengths=lengths)[0]

    assert_agree(run(layer, x, call), run(layer, x, lambda layer, x: hand_written_loop(layer, x) * real))


@pytest.mark.filterwarnings("ignore::rnnkit.nn.NotCompiledWarning")
def test_batch_normalisation_sees_only_the_sequences_that_have_not_ended():
    layer = Recurrent(lambda *_: Drawn([(lambda c, a, b: c.norm(a), 0, 1)]), 3, SIZE)
    layer.cells[0].norm, seen = nn.BatchNorm1d(SIZE), []
    twin, x, lengths = copy.deepcopy(layer.cells[0]), torch.randn(3, 4, 3), torch.tensor([1, 3, 2, 3])
    layer.cells[0].norm.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    h = torch.zeros(4, SIZE)
    for time_step, each in enumerate(x):
        h[lengths > time_step] = twin(each[lengths > time_step], h[lengths > time_step])
    assert_agree(layer(x, lengths=lengths)[1], h)
    assert_agree(layer.cells[0].norm.state_dict(), twin.norm.state_dict())
    assert seen == [4, 3, 2]


@pytest.mark.filterwarnings("error")
def test_a_number_that_changes_on_every_call_compiles_once_more_and_leaks_nothing(monkeypatch):
    layer = Recurrent(lambda *_: Drawn([(lambda c, a, b: (a / c.level).sigmoid() * b, 0, 1)]), 3, SIZE)
    x = torch.randn(5, 4, 3)

    def anneal(levels):
        for layer.cells[0].level in levels:
            assert_agree(run(layer, x, lambda layer, x: layer(x)[0]), run(layer, x, hand_written_loop))

    def live_nodes():
        for cached in (graph.view, graph._apply, rules._translate):
            cached.cache_clear()
        gc.collect()
        return len(graph._interned)

    anneal([2.5, 2.25])
    monkeypatch.setattr(jit, "load", None)
    anneal(np.linspace(1.1, 2, 80).tolist())
    before = live_nodes()
    anneal(np.linspace(3.1, 4, 80).tolist())
    assert live_nodes() <= before
