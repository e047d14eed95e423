"""Each built-in cell against its formula, stated again in float64 NumPy."""

import numpy as np
import pytest
import torch
from oracles import assert_agree, assert_matches_plain_loop

from rnnkit.cells import CELLS, Jordan
from rnnkit.nn import Recurrent

pytestmark = pytest.mark.filterwarnings("error")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def affine(p, name, value):
    return p[f"{name}.weight"] @ value + p.get(f"{name}.bias", 0)


def joint(p, x, h, gates=1):
    """W[h, x] + b, for each gate."""
    weight = np.hstack([p["recurrent.weight"], p["input.weight"]])
    return np.split(weight @ np.concatenate([h, x]) + p["input.bias"], gates)


def normalised(p, name, value):
    return (value - value.mean()) / np.sqrt(value.var() + 1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]


def gru_simple(p, x, h):
    u, n = joint(p, x, h, 2)
    return [sigmoid(u) * np.tanh(n) + (1 - sigmoid(u)) * h]


def gru_classic(p, x, h):
    x_r, x_u, x_n = np.split(affine(p, "input", x), 3)
    h_r, h_u = np.split(affine(p, "recurrent", h), 2)
    r, u = sigmoid(x_r + h_r), sigmoid(x_u + h_u)
    return [u * np.tanh(x_n + affine(p, "candidate", r * h)) + (1 - u) * h]


def gru(p, x, h):
    x_r, x_z, x_n = np.split(affine(p, "input", x), 3)
    h_r, h_z, h_n = np.split(affine(p, "recurrent", h), 3)
    z = sigmoid(x_z + h_z)
    return [(1 - z) * np.tanh(x_n + sigmoid(x_r + h_r) * h_n) + z * h]


def lstm(p, x, h, c):
    i, f, g, o = joint(p, x, h, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def lstm_peephole(p, x, h, c):
    i, f, g, o = joint(p, x, h, 4)
    c = sigmoid(f + p["peephole_f"] * c) * c + sigmoid(i + p["peephole_i"] * c) * np.tanh(g)
    return [sigmoid(o + p["peephole_o"] * c) * np.tanh(c), c]


def lstm_coupled(p, x, h, c):
    i, g, o = joint(p, x, h, 3)
    c = (1 - sigmoid(i)) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def lstm_norm(p, x, h, c):
    total = sum(normalised(p, f"{name}_norm", affine(p, name, v)) for name, v in (("input", x), ("recurrent", h)))
    i, f, g, o = np.split(total, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(normalised(p, "cell_norm", c)), c]


FORMULAS = {
    "rnn": lambda p, x, h: [np.tanh(joint(p, x, h)[0])],
    "rnn-relu": lambda p, x, h: [np.maximum(joint(p, x, h)[0], 0)],
    "rnn-sigmoid": lambda p, x, h: [sigmoid(joint(p, x, h)[0])],
    "irnn": lambda p, x, h: [np.maximum(joint(p, x, h)[0], 0)],
    "jordan": lambda p, x, y: [np.tanh(affine(p, "output", np.tanh(joint(p, x, y)[0])))],
    "gru-simple": gru_simple,
    "gru-classic": gru_classic,
    "gru": gru,
    "lstm": lstm,
    "lstm-peephole": lstm_peephole,
    "lstm-coupled": lstm_coupled,
    "lstm-norm": lstm_norm,
}


def disturbed(layer):
    """So that no parameter is left at a value that hides a mistake."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return layer


@pytest.mark.parametrize("name", CELLS)
def test_cell_equals_its_formula(name, compiled_runs):
    layer, x = disturbed(Recurrent(name, 5, 19)), torch.randn(9, 3, 5)
    output, (final,) = layer(x)
    parameters = {key: value.double().numpy() for key, value in layer.cells[0].state_dict().items()}
    for row in range(3):
        states = [np.zeros(19)] * len(final)
        for time in range(9):
            states = FORMULAS[name](parameters, x[time, row].double().numpy(), *states)
            assert_agree(output[time, row], torch.tensor(states[0]), 1e-5)
        assert_agree([each[row] for each in final], [torch.tensor(each) for each in states], 1e-5)
    assert compiled_runs == ["forward"]


@pytest.mark.parametrize("hidden", [3, 35])
@pytest.mark.parametrize("name", CELLS)
def test_compiled_gradients_equal_autograds(name, hidden, compiled_runs):
    layer = disturbed(Recurrent(name, 5, hidden, bidirectional=True))
    state = [tuple(torch.randn(4, size) for size in cell.state_sizes) for cell in layer.cells]
    assert_matches_plain_loop(layer, torch.randn(7, 4, 5), state, lengths=[3, 7, 0, 1])
    assert compiled_runs == ["forward", "backward"]


@pytest.mark.parametrize("name", CELLS)
def test_a_new_cell_neither_dies_nor_explodes(name):
    x = torch.randn(200, 8, 32, requires_grad=True)
    last = Recurrent(name, 32, 64)(x)[0][-1]
    assert 0.01 < last.std(0).mean() < 3
    by_step = torch.autograd.grad(last.sum(), x)[0].norm(dim=(1, 2))
    assert by_step[-4] > 0.01 * by_step[-1]
    assert by_step.max() < 10 * by_step[-1]


def test_jordan_output_has_its_own_size():
    layer = Recurrent(lambda size, hidden: Jordan(size, hidden, output_size=3), 5, 19, num_layers=2)
    assert layer.output_size == 3
    assert_matches_plain_loop(layer, torch.randn(6, 2, 5))
