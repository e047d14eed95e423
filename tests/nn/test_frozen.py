import copy
import io
import pickle
import warnings

import pytest
import torch
from oracles import assert_agree

from rnnkit.cells import CELLS, Cell
from rnnkit.nn import GRU, LSTM, Linear, Ragged, Recurrent

TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "int8": 5e-2}


@pytest.mark.parametrize("cell", CELLS)
def test_each_cell_in_each_precision(cell):
    layer, x = Recurrent(cell, 21, 35), torch.randn(8, 5, 21)
    errors = []
    for precision, tolerance in TOLERANCES.items():
        result = layer.freeze(precision)(x, lengths=[8, 3, 0, 1, 8])
        assert_agree(result, expected := layer(x, lengths=[8, 3, 0, 1, 8]), tolerance)
        errors.append((result[0] - expected[0]).abs().max())
    assert errors[0] < errors[1] / 10
    assert errors[0] < errors[2] / 10


@pytest.mark.parametrize("precision", TOLERANCES)
def test_each_target_in_each_precision(target, precision, threads):
    threads(2)
    layer, x = LSTM(21, 330), torch.randn(5, 2, 21)
    assert_agree(layer.freeze(precision)(x), layer(x), TOLERANCES[precision])


def test_a_snapshot_does_not_follow_the_layer():
    layer, x = GRU(3, 5, num_layers=2, dropout=0.5), torch.randn(4, 2, 3)
    frozen = layer.freeze()
    before = layer.eval()(x)
    for parameter in layer.parameters():
        parameter.data.zero_()
    for each in (frozen.train(), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert_agree(each(x), before)
    assert not frozen(x.requires_grad_())[0].requires_grad


@pytest.mark.parametrize("shape", [(1, 2, 3), (1, 3)])
def test_a_step_at_a_time_leaves_earlier_results_alone(shape):
    layer, xs = LSTM(3, 5, num_layers=2), torch.randn(200, *shape)
    frozen, state, results = layer.freeze(), None, []
    for x in xs:
        output, state = frozen(x, state)
        results.append((output, state))
    assert_agree((torch.cat([output for output, _ in results]), state), layer(xs.flatten(0, 1)))
    assert_agree(results[0], layer(xs[0]))


def test_wrong_arguments_fail_as_in_the_layer():
    frozen, x = LSTM(3, 5).freeze(), torch.randn(1, 2, 3)
    h, c = frozen(x)[1]
    with pytest.raises(RuntimeError, match="Expected hidden"):
        frozen(x, (h, c[:, :1]))
    with pytest.raises(ValueError, match=r"type.*float64"):
        frozen(x.double())


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_ragged_batch_of_one_sequence(batch_first):
    layer = Recurrent("lstm", 5, 7, bidirectional=True, batch_first=batch_first)
    frozen, x = layer.freeze(), Ragged(torch.randn(4, 5), torch.tensor([4]))
    state = None
    for _ in range(2):
        expected = layer(x, state)
        output, state = frozen(x, state)
        torch.testing.assert_close((output, state), expected)


class Residual(Cell):
    """Reads its input in the loop, also after it has written its output."""

    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size, hidden_size))
        self.map = torch.nn.Linear(hidden_size, hidden_size)

    def forward(self, x, h, c):
        h = torch.tanh(x + c)
        return h, self.map(h) + x


@pytest.mark.parametrize(
    ("cell", "widths", "bidirectional", "buffers"),
    [
        ("gru", [9] * 5, False, 1),
        ("gru", [9] * 5, True, 2),
        ("lstm", [4, 9, 4, 4, 9], False, 2),
        (Residual, [9] * 4, False, 2),
    ],
)
def test_a_deep_stack_reuses_its_buffers(cell, widths, bidirectional, buffers):
    layer, x = Recurrent(cell, 9, widths, bidirectional=bidirectional), torch.randn(70, 3, 9)
    frozen = layer.freeze()
    assert_agree(frozen(x, lengths=[70, 2, 45]), layer(x, lengths=[70, 2, 45]))
    assert len(frozen._snapshot(reset=False).output_shapes([1])) == buffers


def test_a_subclass_with_its_own_forward_is_refused():
    class Doubling(GRU):
        def forward(self, x):
            return super().forward(2 * x)

    with pytest.raises(ValueError, match="forward of its own"):
        Doubling(3, 5).freeze()


def weight_normed():
    with warnings.catch_warnings(action="ignore"):
        return torch.nn.utils.weight_norm(GRU(3, 5), "weight_hh_l0")


@pytest.mark.parametrize(
    "make", [lambda: LSTM(3, 5, 2), lambda: Recurrent("gru", 3, 5), lambda: Linear(3, 5), weight_normed]
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_checkpoint_restores_a_frozen_layer(make, precision):
    layer, file = make(), io.BytesIO()
    saved, fresh = (torch.nn.Sequential(each.freeze(precision)) for each in (layer, make()))
    x = torch.randn(4, 3) if isinstance(layer, Linear) else torch.randn(4, 2, 3)
    fresh(x)
    torch.testing.assert_close(saved.state_dict(), torch.nn.Sequential(layer).state_dict())
    torch.save(saved.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for each in (fresh, copy.deepcopy(fresh)):
        assert_agree(each(x), saved(x), tolerance=0)


def test_a_checkpoint_that_does_not_fit_a_frozen_layer_is_refused():
    model = torch.nn.ModuleDict({"gru": GRU(3, 5).freeze()})
    weights = model.state_dict()
    with pytest.raises(RuntimeError, match=r"(?s)gru: .*size mismatch for bias_hh_l0"):
        model.load_state_dict(weights | {"gru.bias_hh_l0": torch.zeros(2)})
    weights["gru.other"] = weights.pop("gru.bias_hh_l0")
    assert model.load_state_dict(weights, strict=False) == (["gru.bias_hh_l0"], ["gru.other"])
