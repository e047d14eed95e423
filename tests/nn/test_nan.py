"""A NaN reaches the results and gradients that it reaches in PyTorch, and no others."""

import numpy as np
import pytest
import torch
from oracles import assert_agree
from torch.nn import functional

from rnnkit import nn
from rnnkit.errors import OptionError
from rnnkit.nn import Ragged
from rnnkit.nn.sampler import Sampler, SamplingRule, choose

SIZES = [3, 1, 36]
LENGTHS, TAGS = torch.tensor(SIZES), torch.arange(40) % 5


def each_sequence(function, *tensors):
    return torch.cat([function(*parts) for parts in zip(*(each.split(SIZES) for each in tensors), strict=True)])


def crf_loss(x, transitions):
    crf = nn.CRF(5)
    del crf.transitions
    crf.transitions = transitions
    return crf.loss(Ragged(x, LENGTHS), TAGS)


# The shapes of the arguments, rnnkit's function, and PyTorch's.
BLOCKS = {
    "linear": ([(40, 5), (19, 5), (19,)], nn.linear, functional.linear),
    "linear on few rows": ([(3, 5), (19, 5), (19,)], nn.linear, functional.linear),
    "bags": (
        [(5, 19)],
        lambda table: nn.embedding_bag(table, TAGS, LENGTHS),
        lambda table: each_sequence(lambda rows: rows.sum(0, keepdim=True), table[TAGS]),
    ),
    "pooling": (
        [(40, 19)],
        lambda x: nn.max_pool(Ragged(x, LENGTHS)),
        lambda x: each_sequence(lambda rows: rows.max(0, keepdim=True).values, x),
    ),
    "attention": (
        [(40, 19)] * 3,
        lambda queries, keys, values: nn.attend(Ragged(queries, LENGTHS), Ragged(keys, LENGTHS), values),
        lambda *all_three: each_sequence(lambda q, k, v: (q @ k.T / 19**0.5).softmax(1) @ v, *all_three),
    ),
    "softmax": (
        [(40, 19)],
        lambda x: nn.cross_entropy(x, TAGS, 0.1),
        lambda x: functional.cross_entropy(x, TAGS, reduction="none", label_smoothing=0.1),
    ),
    "dropout": ([(40, 5)], lambda x: nn.dropout(x, 1.0), lambda x: functional.dropout(x, 1.0)),
    "crf": ([(40, 5), (6, 6)], crf_loss, lambda x, transitions: crf_loss(x.double(), transitions.double()).float()),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name):
    shapes, *functions = BLOCKS[name]
    for spoiled in range(len(shapes) + 1):  # each argument, and then the gradient
        arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
        seed = torch.randn_like(functions[1](*arguments))
        values = [*arguments, seed][spoiled].data.view(-1)
        values[min(7, len(values) - 1)] = torch.nan
        found = []
        for function in functions:
            result = function(*arguments)
            found.append([result, *(each.to_dense() for each in torch.autograd.grad(result, arguments, seed))])
        assert any(each.isnan().any() for each in found[1])
        assert_agree(*found)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_snapshots(precision):
    layer, x = nn.LSTM(5, 19, bidirectional=True), torch.randn(6, 3, 5)
    for spoiled in x[2, 1], layer.weight_ih_l0.data[3]:
        spoiled[0] = torch.nan
        assert_agree(layer.freeze(precision)(x), torch.nn.LSTM.forward(layer, x), 5e-2)
        spoiled[0] = 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_no_token_is_drawn_from_scores_that_pytorch_refuses(value):
    random = np.random.default_rng(0)
    with pytest.raises(OptionError, match="NaN or infinite"):
        choose(torch.tensor([[0, value, 1]]), SamplingRule(), random)
    with pytest.raises(OptionError, match="NaN or infinite"):
        Sampler(torch.full((7, 5), torch.nan), [nn.Recurrent("rnn", 5, 7).freeze()])(1, [0], 3, SamplingRule(), random)


def test_a_barred_token_is_no_nan_at_any_temperature():
    for temperature in 0, torch.inf:
        tokens = choose(torch.zeros(50, 3), SamplingRule(temperature, barred=1), np.random.default_rng(0))
        assert set(tokens) == {0, 2}
