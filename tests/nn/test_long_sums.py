"""Gradients that are sums over very many positions. Equal terms make rounding errors add up the fastest."""

import copy

import pytest
import torch
from oracles import assert_agree

from rnnkit import nn

POSITIONS = 2**21


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.GRU(2, 3), (4, POSITIONS // 4, 2)),
        (lambda: nn.Recurrent("lstm-peephole", 2, 3), (4, POSITIONS // 4, 2)),
        (lambda: nn.Linear(2, 3), (1, POSITIONS, 2)),
    ],
)
def test_a_batch_of_equal_sequences(make, shape):
    def gradients(layer, x):
        output = layer(x)
        loss = (output if torch.is_tensor(output) else output[0]).sum()
        return torch.autograd.grad(loss * 0.7 / x.shape[1], [*layer.parameters()])

    layer, x = make(), torch.randn(shape[0], 1, shape[2])
    assert_agree(gradients(layer, x.expand(shape)), gradients(copy.deepcopy(layer).double(), x.double()), 5e-6)


def test_one_long_sequence():
    layer = nn.RNN(1, 1, nonlinearity="relu")
    layer.load_state_dict({name: torch.full_like(each, "_ih" in name) for name, each in layer.state_dict().items()})
    (layer(torch.ones(POSITIONS, 1, 1))[0] * 0.1).sum().backward()
    for each in layer.weight_ih_l0, layer.bias_ih_l0:
        assert each.grad.item() == pytest.approx(0.1 * POSITIONS, rel=5e-6)


@pytest.mark.parametrize(("depth", "columns"), [(515, 3), (3, 1030)])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_layer_that_is_wider_than_its_totals(depth, columns, precision, threads):
    threads(1)
    layer = nn.Linear(depth, columns)
    x, gradient = (torch.randint(-3, 4, (33_000, width)).float() for width in (depth, columns))  # all sums are exact
    with torch.autocast("cpu", enabled=precision == "bfloat16"):
        output = layer(x)
    output.backward(gradient)
    assert torch.equal(layer.weight.grad, gradient.T @ x)
    assert torch.equal(layer.bias.grad, gradient.sum(0))


def test_the_transitions_of_a_crf():
    def gradient(crf, copies):
        batch = nn.Ragged(scores.repeat(copies, 1).to(crf.transitions.dtype), torch.full((copies,), 4))
        return torch.autograd.grad(crf.loss(batch, tags.repeat(copies)) / copies, crf.transitions)

    crf, scores, tags = nn.CRF(3), torch.randn(4, 3), torch.tensor([0, 2, 2, 1])
    assert_agree(gradient(crf, POSITIONS // 8), gradient(copy.deepcopy(crf).double(), 1), 5e-6)
