import numpy as np
import pytest
import torch

from rnnkit.cells import CELLS, Cell
from rnnkit.errors import OptionError
from rnnkit.nn import Linear, Recurrent
from rnnkit.nn.recurrent import NotCompiledWarning
from rnnkit.nn.sampler import Sampler, SamplingRule

CLASSES = 21


class Logits(Cell):
    def __init__(self, input_size, classes):
        super().__init__(state_sizes=(classes,))
        self.output = Linear(input_size, classes)

    def forward(self, x, logits):
        return 12 * self.output(x)


class Uncompilable(Logits):
    def forward(self, x, state):
        return (self.output(x) + state).cummax(1).values.tanh()


def probabilities(logits, choice):
    """By sorting, as the textbook does it."""
    logits = logits.double() / max(choice.temperature, 1e-9)
    if choice.barred is not None:
        logits[choice.barred] = -torch.inf
    values, order = logits.sort(descending=True)
    values = values[: choice.top_k].softmax(0)
    values = values[values.cumsum(0) - values < choice.top_p]
    return torch.zeros_like(logits).scatter(0, order[: len(values)], values / values.sum())


def assert_matches_a_plain_loop(cell, choice, hidden=19, rows=3, length=12):
    """Each token that was drawn must be the one whose span of the cumulative probabilities holds its uniform."""
    table, prefix = torch.randn(CLASSES, 7), [0, 5, 0]
    stack, readout = Recurrent(cell, 7, hidden, num_layers=2), Recurrent(Logits, hidden, CLASSES)
    drawn = Sampler(table, [stack.freeze(), readout.freeze()])(rows, prefix, length, choice, np.random.default_rng(1))
    uniforms = np.random.default_rng(1).random((len(prefix) - 1 + length, rows), np.float32)[len(prefix) - 1 :]
    assert len(drawn) == rows
    for tokens, numbers in zip(drawn, uniforms.T, strict=True):
        assert choice.end not in tokens
        assert len(tokens) <= length
        with torch.no_grad():
            logits = readout(stack(table[prefix + tokens][:, None])[0])[0][len(prefix) - 1 :, 0]
        for token, scores, uniform in zip([*tokens, choice.end], logits, numbers, strict=False):
            chances = probabilities(scores, choice)
            assert chances[token] > 0
            assert chances[:token].sum() - 1e-4 <= uniform <= chances[: token + 1].sum() + 1e-4


CHOICES = [
    SamplingRule(),
    SamplingRule(0.0),
    SamplingRule(2.5, barred=3, end=0),
    SamplingRule(top_k=1),
    SamplingRule(3.0, top_k=4, barred=0),
    SamplingRule(top_p=0.6),
    SamplingRule(top_p=1e-9),
    SamplingRule(2.0, top_k=6, top_p=0.7),
    SamplingRule(1e9, top_k=1000, barred=20),
]


def test_every_way_of_choosing(target):
    for choice in CHOICES:
        assert_matches_a_plain_loop("lstm", choice)


@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_runs_in_the_compiled_loop(cell, monkeypatch):
    monkeypatch.setattr("rnnkit.nn.frozen.FrozenRecurrent.__call__", None)
    monkeypatch.setattr("rnnkit.nn.sampler._STEPS", 5)
    assert_matches_a_plain_loop(cell, SamplingRule(end=0))


@pytest.mark.parametrize("rows", [1, 30])
def test_wide_layers_share_their_steps_among_threads(rows):
    assert_matches_a_plain_loop("lstm", SamplingRule(), hidden=300, rows=rows, length=4)


def test_a_cell_that_is_not_compiled():
    with pytest.warns(NotCompiledWarning):
        assert_matches_a_plain_loop(Uncompilable, SamplingRule(2.0, end=0))


def test_each_call_starts_afresh():
    sampler = Sampler(
        torch.randn(CLASSES, 7), [Recurrent("gru", 7, 9).freeze(), Recurrent(Logits, 9, CLASSES).freeze()]
    )
    first, second = (sampler(5, [0], 9, SamplingRule(), np.random.default_rng(0)) for _ in range(2))
    assert first == second


def test_counts_and_bad_arguments():
    layers, random = [Recurrent(Logits, 7, CLASSES).freeze()], np.random.default_rng(0)
    sampler = Sampler(torch.randn(CLASSES, 7), layers)
    assert list(map(len, sampler(130, [0], 2, SamplingRule(), random))) == [2] * 130
    assert sampler(2, [0], 0, SamplingRule(), random) == sampler(2, [0, 1], 0, SamplingRule(), random) == [[], []]
    for prefix, choice in ([], SamplingRule()), ([CLASSES], SamplingRule()), ([0], SamplingRule(barred=CLASSES)):
        with pytest.raises(OptionError, match="tokens from 0 to 20"):
            sampler(1, prefix, 1, choice, random)
    with pytest.raises(OptionError, match="do not fit a table"):
        Sampler(torch.randn(CLASSES - 1, 7), layers)
