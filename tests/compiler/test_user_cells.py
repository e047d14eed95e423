"""What a user may write in a step: it is compiled and right, or it warns once and is right."""

# ruff: noqa: E501 (a table of one-line steps)

import copy
import random
import warnings

import oracles
import pytest
import torch
from oracles import assert_agree, assert_matches_plain_loop
from torch import nn
from torch.nn import functional as F

from rnnkit.cells import Cell
from rnnkit.compiler import rules
from rnnkit.nn import LSTM, NotCompiledWarning, Recurrent

pytestmark = pytest.mark.filterwarnings("error")
SIZE = 19


class Wrapped(Cell):
    """Applies `function(cell, a, b)` to two values that depend on the input and the state."""

    def __init__(self, function):
        super().__init__(state_sizes=(SIZE,))
        self.function = function
        self.joint = nn.Linear(4 + SIZE, 2 * SIZE)
        self.matrix = nn.Parameter(torch.randn(SIZE, SIZE) / 5)
        self.unit = nn.Parameter(torch.randn(SIZE))
        self.scalar = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("fixed", torch.rand(1, SIZE))

    def forward(self, x, h):
        a, b = (2 * self.joint(torch.cat([x, h], dim=1))).chunk(2, dim=-1)
        return 0.5 * self.function(self, a, b)


def layer_of(function):
    return Recurrent(lambda *_: Wrapped(function), 4, SIZE)


def in_place(cell, a, b):
    total = a + b
    total *= cell.unit
    total += 1
    return total.tanh_()


def module(instance):
    return lambda cell, a, b: instance(a)


# fmt: off
COMPILED = {
    "functions": lambda c, a, b: torch.sigmoid(a) * torch.tanh(b) + torch.relu(a) - torch.abs(b) + torch.neg(a),
    "methods": lambda c, a, b: a.sigmoid().mul(b.tanh()).add(a.relu(), alpha=0.5).sub(abs(b)).div(3),
    "functional": lambda c, a, b: F.sigmoid(a) * F.tanh(b) + F.relu(a) + F.silu(b) - F.gelu(a) + F.logsigmoid(b),
    "softplus": lambda c, a, b: F.softplus(a * 60).tanh() + F.softplus(b, beta=2, threshold=3),
    "exp and log": lambda c, a, b: torch.exp(-a * a) + (b.exp() + 1).log() + torch.log1p(a.abs()) + 2 ** b.tanh(),
    "powers": lambda c, a, b: torch.sqrt(a**2 + 1) - torch.rsqrt(b.square() + 1) + (b.pow(2) + 1) ** -1 + a.tanh() ** 3,
    "clamp": lambda c, a, b: a.clamp(-0.5, 0.5) + torch.clamp(b, min=0) + a.clip(max=c.unit) + b.clamp_max(0.1),
    "extremes": lambda c, a, b: torch.minimum(a, b) + a.maximum(c.unit) + torch.max(a, b) - torch.min(a, a),
    "where": lambda c, a, b: torch.where(a > b, a, 0.0) + a.where((b <= 0) & ~(a == b), b) + (a >= 0).float() * b,
    "masked": lambda c, a, b: a.masked_fill((b < 0) | (a != a), 1.0) + torch.sign(b) * a,
    "lerp": lambda c, a, b: torch.lerp(a, b, 0.25) + a.lerp(b, b.sigmoid()) + torch.addcmul(a, a, c.unit, value=0.1),
    "division": lambda c, a, b: a / (1 + b * b) + 1 / (2 + a.tanh()) + torch.div(a, 4) + c.unit / (b.abs() + 1),
    "parameters": lambda c, a, b: c.unit * a + (c.scalar - b) * c.fixed + torch.sigmoid(c.unit) + c.unit[:1] * a,
    "matrices": lambda c, a, b: a @ c.matrix + torch.mm(b, c.matrix.T) + F.linear(a, c.matrix) - torch.addmm(c.unit, b, c.matrix),
    "chained maps": lambda c, a, b: F.linear(F.linear(a, c.matrix).tanh() * b, c.matrix[:, :SIZE], c.unit),
    "split": lambda c, a, b: torch.cat(a.split([3, 15, 1], -1)[::-1], -1) * torch.hstack(torch.split(b, 7, dim=1)[::-1]),
    "slices": lambda c, a, b: torch.cat([a[:, 5:], b[..., :4], b.narrow(1, -1, 1)], 1) * a[:, 2:3].sigmoid(),
    "reductions": lambda c, a, b: a - a.mean(-1, keepdim=True) + (a * b).sum(dim=1, keepdim=True).tanh(),
    "layer norm": lambda c, a, b: F.layer_norm(a, (SIZE,), c.unit) + F.layer_norm(torch.cat([a, b], 1), [2 * SIZE])[:, 3:22],
    "filled": lambda c, a, b: torch.ones_like(a) - b + torch.zeros(a.size(0), SIZE) + a.new_ones(a.shape) * a.shape[-1] / 40,
    "detach": lambda c, a, b: a + (a.sign() - a).detach() + b.data,
    "in place": in_place,
    "in place on pieces": lambda c, a, b: torch.cat([each.sigmoid_() for each in (a * b).unsafe_chunk(3, 1)], 1),
    "keywords": lambda c, a, b: torch.concatenate(a.split(split_size=5, dim=1), axis=1) - b.mean(axis=1, keepdims=True),
    "scaled product": lambda c, a, b: torch.addmm(b, a, mat2=c.matrix, beta=0.5, alpha=2) + b.matmul(other=c.matrix),
    "uneven pieces": lambda c, a, b: torch.cat(a.tensor_split(4, 1)[::-1], 1) + torch.cat(b.hsplit([2, 9])[::-1], 1),
    "made to size": lambda c, a, b: torch.ones(a.size(0), SIZE, device=a.device) * a + torch.zeros_like(b, dtype=b.dtype),
    "expanded": lambda c, a, b: c.unit.expand_as(a) * a + c.unit.expand(b.size(0), -1) * c.fixed.repeat(a.shape[0], 1),
    "own norm": lambda c, a, b: (a - a.mean(1, True).expand_as(a)) / a.std(1, keepdim=True) + b.var(-1, False, True),
    "flat spread": lambda c, a, b: (0 * a).std(1, keepdim=True).expand(-1, SIZE) + b,
    "no change": lambda c, a, b: +a.view(-1, SIZE).flatten(1) + b.reshape(b.size(0), -1).to(a.device).view_as(a),
    "more": lambda c, a, b: F.glu(torch.cat([a, b], 1)) + F.selu(a) + F.prelu(b, c.unit) + a.addcdiv(b, 2 + a.tanh()),
    "type checks": lambda c, a, b: a if isinstance(a, torch.Tensor) and torch.is_tensor(b) else b,
    "weights converted": lambda c, a, b: a @ c.matrix.type_as(a) + c.unit.to(b) * b.new_tensor(2),
    "ignores its inputs": lambda c, a, b: torch.zeros_like(a) + c.unit,
    **{
        repr(each): module(each)
        for each in (
            nn.Sigmoid(), nn.Tanh(), nn.ReLU(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Softplus(), nn.ELU(0.5),
            nn.LeakyReLU(0.2), nn.Hardtanh(), nn.ReLU6(), nn.Hardsigmoid(), nn.Softsign(), nn.Mish(), nn.Dropout(0),
            nn.LayerNorm(SIZE, elementwise_affine=False), nn.RMSNorm(SIZE, 1e-6, elementwise_affine=False),
        )
    },
}
# fmt: on


@pytest.mark.parametrize("name", COMPILED)
def test_spelling_is_compiled(name, compiled_runs):
    assert_matches_plain_loop(layer_of(COMPILED[name]), torch.randn(4, 3, 4), lengths=[4, 1, 3])
    assert compiled_runs == ["forward", "backward"]


NOT_COMPILED = [
    ("cummax", lambda c, a, b: torch.cummax(a, 1)[0]),
    ("linalg_solve", lambda c, a, b: torch.linalg.solve(c.matrix + 3 * torch.eye(SIZE), a.T).T),
    ("batch dimension", lambda c, a, b: a - b.mean(0, keepdim=True)),
    ("batch size", lambda c, a, b: a / a.size(0)),
    ("batch size", lambda c, a, b: a if a.size(0) == 1 else b),
    ("any", lambda c, a, b: a if (a > 0).any() else b),
    ("mixes or drops sequences", lambda c, a, b: a.T.reshape(-1).view_as(b)),
    ("mixes or drops sequences", lambda c, a, b: a + b[0]),
    ("across the sequences", lambda c, a, b: (a @ b.T) @ b / 9),
    ("boolean mask", lambda c, a, b: a[:, torch.ones(SIZE, dtype=torch.bool)]),
]


@pytest.mark.parametrize(("named", "function"), NOT_COMPILED)
def test_other_steps_warn_once_and_are_right(named, function, compiled_runs):
    layer, x = layer_of(function), torch.randn(4, 3, 4)
    with pytest.warns(NotCompiledWarning, match=named) as caught:
        assert_matches_plain_loop(layer, x)
    with warnings.catch_warnings(action="error"):
        assert layer(x)[0].shape == (4, 3, SIZE)
    assert [each.filename for each in caught] == [oracles.__file__]
    assert f"({__file__}, line {function.__code__.co_firstlineno}). " in str(caught[0].message)
    assert not compiled_runs
    assert_agree(layer.freeze()(x), layer(x))


@pytest.mark.parametrize("name", ["detach", "neg"])
def test_a_wrong_translation_is_noticed_in_values_or_gradients(name, monkeypatch):
    monkeypatch.setitem(rules.RULES, name, lambda input: input)
    monkeypatch.setattr(rules, "_translate", rules._translate.__wrapped__)
    with pytest.warns(NotCompiledWarning, match="cannot see"):
        assert_matches_plain_loop(layer_of(lambda c, a, b: a + 0.01 * getattr(b, name)()), torch.randn(4, 3, 4))


def test_noise_is_drawn_at_every_step():
    layer = layer_of(lambda c, a, b: 0 * a + 1e-4 * torch.randn(SIZE))
    with pytest.warns(NotCompiledWarning, match="random"):
        output = layer(torch.randn(2, 1, 4))[0]
    assert (output[0] != output[1]).all()


def test_hooks_see_every_step():
    layer, seen = Recurrent("gru", 4, 5), []
    handle = layer.cells[0].recurrent.register_forward_hook(lambda module, args, output: seen.append(output.shape))
    with pytest.warns(NotCompiledWarning, match="hook"):
        layer(torch.randn(3, 2, 4))
    assert seen == [(2, 15)] * 3
    handle.remove()
    assert "product" in layer.explain("schedule")


def test_nothing_that_the_step_reads_goes_stale(compiled_runs):
    settings = {"factor": 1.0}
    layer = layer_of(lambda c, a, b: (a if c.training else b) * settings["factor"] + c.unit)
    x = torch.randn(4, 3, 4)
    changes = [
        layer.eval,
        lambda: settings.update(factor=0.25),
        lambda: layer.cells[0].unit.data.mul_(2),
        lambda: nn.utils.parametrizations.weight_norm(layer.cells[0].joint),
    ]
    for change in changes:
        layer(x)
        change()
        assert_matches_plain_loop(layer, x)
    assert compiled_runs.count("backward") == len(changes)


def test_wrong_results_are_explained():
    layer = layer_of(lambda c, a, b: a[:, :3])
    with pytest.raises(ValueError, match=r"state_sizes \(19,\).*\(2, 3\)"):
        layer(torch.randn(3, 2, 4))


class RandomCell(Cell):
    """A seeded sequence of operations, each on values chosen from those before it."""

    UNARY = (torch.tanh, torch.sigmoid, F.silu, F.softplus, torch.neg, lambda a: a * 0.5 + 0.1)
    BINARY = (torch.add, torch.sub, torch.maximum, lambda a, b: a * b.tanh(), lambda a, b: a / (1 + b * b))

    def __init__(self, input_size, seed):
        draw = random.Random(seed)
        super().__init__(state_sizes=[draw.choice([1, 5, 16, 21]) for _ in range(draw.randint(1, 3))])
        self.parts, self.units, self.program = nn.ModuleList(), nn.ParameterList(), []
        widths = [input_size, *self.state_sizes]
        for _ in range(draw.randint(3, 14)):
            first = draw.randrange(len(widths))
            kind, width = (
                draw.choice(["unary", "binary", "binary", "map", "map", "cat", "cut", "unit", "norm", "mean"]),
                widths[first],
            )
            second = draw.choice([at for at, other in enumerate(widths) if other in (width, 1) or kind == "cat"])
            detail = draw.choice(self.UNARY if kind == "unary" else self.BINARY)
            if kind in ("map", "norm"):
                detail = len(self.parts)
                normed = kind == "norm" and width > 4
                self.parts.append(
                    nn.LayerNorm(width, 0.1) if normed else nn.Linear(width, width := draw.choice(widths))
                )
            elif kind == "cut":
                start = draw.randrange(width)
                detail = slice(start, start + (width := draw.randint(1, width - start)))
            elif kind == "unit":
                detail = len(self.units)
                self.units.append(torch.randn(width))
            self.program.append((kind, first, second, detail))
            widths.append(width + widths[second] if kind == "cat" else 1 if kind == "mean" else width)
        self.ends = []
        for size in self.state_sizes:
            fitting = [at for at, width in enumerate(widths) if width == size]
            self.ends.append(draw.choice(fitting[-2:]) if draw.random() < 0.5 else None)
        self.last = nn.Linear(sum(widths[-3:]), sum(self.state_sizes))

    def forward(self, *values):
        values = list(values)
        for kind, first, second, detail in self.program:
            a, b = values[first], values[second]
            match kind:
                case "unary" | "binary":
                    values.append(detail(a) if kind == "unary" else detail(a, b))
                case "map" | "norm":
                    values.append(self.parts[detail](a))
                case "cat" | "cut":
                    values.append(torch.cat([a, b], -1) if kind == "cat" else a[:, detail])
                case "unit" | "mean":
                    values.append(a * self.units[detail] if kind == "unit" else a.mean(1, keepdim=True))
        mapped = self.last(torch.cat(values[-3:], 1)).split(self.state_sizes, 1)
        return tuple(other if end is None else values[end] for end, other in zip(self.ends, mapped, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_random_cell_agrees_with_its_plain_loop(seed, compiled_runs):
    layer = Recurrent(lambda size, _: RandomCell(size, seed), 5, 1, bidirectional=seed % 2)
    state = [tuple(torch.randn(3, size) for size in cell.state_sizes) for cell in layer.cells]
    x = torch.randn(4, 3, 5)
    assert_matches_plain_loop(layer, x, state, lengths=[2, 4, 3])
    assert compiled_runs == ["forward", "backward"]
    assert_agree(layer.freeze()(x, state), layer(x, state))


class SharedWeights(Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))
        self.map = nn.Linear(hidden_size, hidden_size)

    def forward(self, x, h):
        return torch.tanh(self.map(x) + self.map(h))


def test_threads_add_to_a_shared_weights_gradient_in_turn(threads):
    threads(2)
    layer, x = Recurrent(SharedWeights, 130, 130), torch.randn(40, 30, 130)
    for _ in range(5):
        assert_matches_plain_loop(layer, x)


class AroundTorch(Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size, hidden_size))
        self.first = nn.RNNCell(input_size, hidden_size, bias=False, nonlinearity="relu")
        self.second, self.third = nn.GRUCell(hidden_size, hidden_size), nn.LSTMCell(hidden_size, hidden_size)

    def forward(self, x, h, c):
        return self.third(self.second(self.first(x, h), h), (h, c))


def test_torchs_cells_inside_a_cell(compiled_runs):
    layer, x = Recurrent(AroundTorch, 4, 5), torch.randn(3, 2, 4)
    state = torch.zeros(2, 5), torch.zeros(2, 5)
    for step in x:
        state = layer.cells[0](step, *state)
    assert_agree(layer(x)[1], state)
    assert_matches_plain_loop(layer, x)
    assert compiled_runs.count("backward") == 1
    layer.recurrent_dropout = 0.9
    assert not torch.allclose(layer(x)[0][-1], state[0], atol=1e-4)
    assert compiled_runs.count("forward") == 3


def counts_in_an_attribute(cell, a, b):
    cell.steps = getattr(cell, "steps", 0) + 1
    return a if cell.steps % 8 else b


def counts_in_a_buffer(cell, a, b):
    cell.fixed.add_(1)
    return a / cell.fixed.clone()


def keeps_its_values(cell, a, b):
    cell.log.append(a)
    return a / len(cell.log)


@pytest.mark.parametrize("function", [counts_in_an_attribute, counts_in_a_buffer, keeps_its_values])
def test_a_step_that_changes_its_cell_runs_every_time(function):
    layer, x = layer_of(function), torch.randn(12, 3, 4)
    layer.cells[0].log = []
    twin, h = copy.deepcopy(layer.cells[0]), torch.zeros(3, SIZE)
    with pytest.warns(NotCompiledWarning, match="change to the cell"):
        output = layer(x)[0]
    assert_agree(output, torch.stack([h := twin(step, h) for step in x]))


def test_noise_in_training_is_noticed_after_evaluation():
    layer = layer_of(lambda c, a, b: F.linear(a, F.dropout(c.matrix, 0.5, c.training)))
    layer.eval()(torch.randn(2, 1, 4))
    with pytest.warns(NotCompiledWarning, match="random"):
        layer.train()(torch.randn(2, 1, 4))


def test_a_default_device_does_not_stop_compilation(compiled_runs):
    with torch.device("cpu"):
        Recurrent("gru", 2, 17)(torch.randn(3, 1, 2))
        LSTM(2, 17)(torch.randn(3, 1, 2))
    assert compiled_runs == ["forward"] * 2
