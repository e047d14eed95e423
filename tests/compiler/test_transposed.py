"""Padded batches whose time and batch axes are swapped in memory, which the kernels read without a copy."""

import copy

import pytest
import torch
from oracles import assert_agree

from rnnkit.cells import Cell
from rnnkit.compiler import layout
from rnnkit.nn import GRU, Recurrent


class Skip(Cell):
    """Reads its input both through a product and directly."""

    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))
        self.map = torch.nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x, h):
        return (torch.tanh(self.map(torch.cat([x, h], -1))) + x,)


def swapped(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize("arrange_input", [torch.clone, swapped])
@pytest.mark.parametrize("arrange_gradient", [torch.clone, swapped])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: GRU(5, 5, 2, batch_first=True), {}),
        (lambda: Recurrent(Skip, 5, 5), {}),
        (lambda: Recurrent(Skip, 5, 5, batch_first=True), {"lengths": [2, 0, 7]}),
        (lambda: Recurrent("gru", 5, 5), {"reset": torch.eye(3, 7)}),
    ],
)
def test_results_and_gradients(make, options, arrange_input, arrange_gradient, compiled_runs):
    layer, x, gradient = make(), torch.randn(3, 7, 5), torch.randn(3, 7, 5)

    def results(layer, x, gradient):
        output = layer(x.requires_grad_(), **options)[0]
        return output, torch.autograd.grad(output, [x, *layer.parameters()], gradient)

    expected = results(copy.deepcopy(layer).double(), x.double(), gradient.double())
    assert_agree(results(layer, arrange_input(x), arrange_gradient(gradient)), expected)
    assert "backward" in compiled_runs


def test_a_transposed_table_stays_where_it_is_when_two_threads_make_it(monkeypatch):
    shared, padded, addresses = layout.padded(3, [3, 2], False), layout.padded, []

    def overtaken(*arguments):
        monkeypatch.undo()
        late = padded(*arguments)
        addresses.append(shared.slots(True)[0])
        return late

    monkeypatch.setattr(layout, "padded", overtaken)
    assert [shared.slots(True)[0]] == addresses
