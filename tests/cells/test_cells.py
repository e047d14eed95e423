"""Each built-in cell against its formula, stated again in float64 NumPy."""

import numpy as np
import pytest
import torch
from oracles import assert_agree, assert_matches_plain_loop, floats, results_and_gradients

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


def min_gru(p, x, h):
    z, candidate = np.split(affine(p, "input", x), 2)
    return [(1 - sigmoid(z)) * h + sigmoid(z) * candidate]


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
    "min-gru": min_gru,
}


# The formulas below give the outputs for a whole sequence. They have no stabiliser, and where a paper has a parallel
# form they use that, so they share no state with the cells.


def silu(x):
    return x * sigmoid(x)


def rms_norm(y):
    return y / np.sqrt((y**2).mean(-1, keepdims=True) + 0.01)


def each_step(p, name, xs):
    return np.array([affine(p, name, x) for x in xs])


def convolved(p, values):
    kernels = p["convolution.weight"][::-1].T
    return silu(np.array([np.convolve(*pair)[: len(values)] for pair in zip(values.T, kernels, strict=True)]).T)


def queries_keys_values(p, xs, heads):
    """Each as (heads, time, width)."""
    return convolved(p, each_step(p, "input", xs)).reshape(len(xs), 3, heads, -1).transpose(1, 2, 0, 3)


def slstm(p, xs):
    size, width = len(p["recurrent"]) // 4, p["recurrent"].shape[1]
    head = np.arange(size) // width
    matrix = np.tile(p["recurrent"], size // width) * np.tile(head[:, None] == head, (4, 1))
    h, c, n, outputs = np.zeros(size), 0, 1, []
    for x in xs:
        i, f, z, o = np.split(affine(p, "input", x) + matrix @ h, 4)
        c, n = sigmoid(f) * c + np.exp(i) * np.tanh(z), sigmoid(f) * n + np.exp(i)
        outputs.append(h := sigmoid(o) * c / n)
    return np.array(outputs)


def mlstm(p, xs):
    i, f = np.split(each_step(p, "gates", xs).T, 2)
    q, k, v = queries_keys_values(p, xs, len(i))
    kept = sigmoid(f).cumprod(1)
    weights = np.tril(q @ k.mT / np.sqrt(k.shape[2]) * kept[:, :, None] / kept[:, None] * np.exp(i)[:, None])
    y = weights @ v / np.maximum(abs(weights.sum(2, keepdims=True)), 1)
    return each_step(p, "output", sigmoid(each_step(p, "output_gate", xs)) * np.hstack(rms_norm(y)))


def mamba(p, xs):
    u, z = np.split(each_step(p, "input", xs), 2, axis=1)
    u = convolved(p, u)
    d, b, c = np.split(each_step(p, "selection", u), [-32, -16], axis=1)
    interval, a = np.log1p(np.exp(each_step(p, "interval", d))), -np.exp(p["log_rates"]).reshape(16, -1)
    y = p["skip"] * u
    for now, then in zip(*np.tril_indices(len(xs)), strict=True):
        y[now] += (c[now] * b[then]) @ np.exp(a * interval[then + 1 : now + 1].sum(0)) * interval[then] * u[then]
    return each_step(p, "output", rms_norm(y * silu(z)))


def delta_net(p, xs):
    rate = sigmoid(each_step(p, "rate", xs)).T[..., None]
    q, k, v = queries_keys_values(p, xs, len(rate))
    q, k = (each / np.linalg.norm(each, axis=2, keepdims=True) for each in (q, k))
    written = np.linalg.solve(np.eye(len(xs)) + np.tril(rate * k @ k.mT, -1), rate * v)
    return each_step(p, "output", np.hstack(rms_norm(np.tril(q @ k.mT) @ written)))


SEQUENCE_FORMULAS = {"slstm": slstm, "mlstm": mlstm, "mamba": mamba, "delta-net": delta_net}


def disturbed(layer):
    """So that no parameter is left at a value that hides a mistake."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return layer


@pytest.mark.parametrize("name", [name for name in CELLS if name not in SEQUENCE_FORMULAS])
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


@pytest.mark.parametrize("name", SEQUENCE_FORMULAS)
def test_cell_equals_its_formula_over_a_sequence(name, compiled_runs):
    layer, x = disturbed(Recurrent(name, 5, 36)), torch.randn(9, 3, 5)
    first, state = layer(x[:5])
    output = torch.cat([first, layer(x[5:], state)[0]])
    parameters = {key: value.double().numpy() for key, value in layer.cells[0].state_dict().items()}
    for row in range(3):
        assert_agree(
            output[:, row], torch.tensor(SEQUENCE_FORMULAS[name](parameters, x[:, row].double().numpy())), 1e-5
        )
    assert compiled_runs == ["forward"] * 2


@pytest.mark.parametrize("name", ["slstm", "mlstm"])
@pytest.mark.parametrize("bias", [-200, 200])
def test_exponential_gates_do_not_overflow(name, bias):
    layer, x = disturbed(Recurrent(name, 5, 36)), torch.randn(9, 3, 5)
    cell = layer.cells[0]
    (cell.input.bias.data[:36] if name == "slstm" else cell.gates.bias.data[:2]).fill_(bias)
    assert all(each.isfinite().all() for each in floats(results_and_gradients(layer, x)))


@pytest.mark.parametrize("hidden", [3, 35])
@pytest.mark.parametrize("name", CELLS)
def test_compiled_gradients_equal_autograds(name, hidden, compiled_runs):
    layer = disturbed(Recurrent(name, 5, hidden, bidirectional=True))
    state = [tuple(torch.randn(4, *shape) for shape in cell.state_shapes) for cell in layer.cells]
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


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_a_new_gated_cell_has_a_gradient_100_steps_back(name):
    x = (0.5 * torch.randn(101, 8, 32)).requires_grad_()
    by_step = torch.autograd.grad(Recurrent(name, 32, 64)(x)[0][-1].sum(), x)[0].norm(dim=(1, 2))
    assert by_step[0] > 5e-4 * by_step[-1]  # with a bias of 1 in every unit, it is under 5e-5


def test_jordan_output_has_its_own_size():
    layer = Recurrent(lambda size, hidden: Jordan(size, hidden, output_size=3), 5, 19, num_layers=2)
    assert layer.output_size == 3
    assert_matches_plain_loop(layer, torch.randn(6, 2, 5))
