import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional
from toy_tasks import Leaky

import rnnkit
from rnnkit.cells import CELLS
from rnnkit.compiler import primitives

OPERATORS = dict.fromkeys(["rnn", "rnn-relu", "rnn-sigmoid", "irnn"], "RNN") | {
    "gru": "GRU",
    "gru-classic": "GRU",
    "lstm": "LSTM",
    "lstm-peephole": "LSTM",
    "lstm-coupled": "LSTM",
}
BATCHES = [[4, 0, 7, 1, 7], [1], [0, 0]]


class Everything(rnnkit.Cell):
    """Uses every primitive, and has states that are joined from parameters, or that depend on the input alone."""

    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size, hidden_size + 2, input_size, 2))
        self.both = torch.nn.Linear(input_size + hidden_size, hidden_size)
        self.back = torch.nn.Linear(hidden_size + 2 + input_size, hidden_size)
        self.tail = torch.nn.Parameter(torch.randn(2))

    def forward(self, x, h, wide, last, total):
        a = self.both(torch.cat([x, h], 1)) + self.back(torch.cat([wide.tanh(), last], 1))
        b = torch.where(a < 0.1, functional.gelu(a), functional.softplus(-a)) + (a <= h).float() * (a == a).float()
        c = torch.maximum(b, h.detach()).clamp(max=2) / (a.abs() + 1).sqrt() - (a.sigmoid() + 1).log() * (-a * a).exp()
        c = (
            c
            + (
                a.sin()
                + h.cos().atan()
                + (a.abs() + 1) ** h.tanh()
                + (-a * a).expm1()
                + (h > 0).float().round().floor()
            )
            / 9
        )
        c = c - torch.minimum(a, h).flip(1).cumsum(1).softmax(1).roll(1, 1)
        tail = self.tail.expand(x.shape[0], -1)
        return c.tanh(), torch.cat([c, tail], 1), x, total * 0.5 + c.mean(1, keepdim=True)


def exported(layer, tmp_path, **options):
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -0.5, 0.5)
    rnnkit.export_layer(layer, path := tmp_path / "layer.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    operators = {node.op_type for node in onnx.load(path).graph.node} & {"RNN", "GRU", "LSTM", "Scan"}
    return onnxruntime.InferenceSession(path), operators


def assert_agree(session, inputs, expected, tolerance=1e-5):
    names = [each.name for each in session.get_inputs()]
    found = session.run(None, {name: each.numpy() for name, each in zip(names, inputs, strict=True)})
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted.detach(), atol=tolerance, rtol=0, strict=True)


def assert_same_as_recurrent(layer, session):
    for lengths in map(torch.tensor, BATCHES):
        x = torch.randn(max(lengths) + 1, len(lengths), layer.input_size)
        x[torch.arange(len(x))[:, None] >= lengths] = torch.nan
        x = x.transpose(0, 1) if layer.batch_first else x
        state = [tuple(torch.rand(len(lengths), *shape) for shape in cell.state_shapes) for cell in layer.cells]
        with torch.no_grad():
            output, final = layer.eval()(x, state, lengths)
        assert_agree(session, [x, lengths, *sum(state, ())], [output, *sum(final, ())], 1e-4)


@pytest.mark.parametrize("cell", [*CELLS, Leaky, Everything])
def test_every_cell_agrees_with_onnx_runtime(cell, tmp_path):
    layer = rnnkit.nn.Recurrent(cell, 3, 5, num_layers=2, bidirectional=True, dropout=0.5, recurrent_dropout=0.5)
    session, operators = exported(layer, tmp_path)
    assert layer.training
    assert operators == {OPERATORS.get(cell, "Scan")}
    assert_same_as_recurrent(layer, session)


def test_the_cell_that_is_exported_uses_every_primitive():
    used = rnnkit.nn.Recurrent(Everything, 3, 5).explain()
    assert [name for name in primitives.PRIMITIVES if f"{name}(" not in used] == ["detach", "cancelling"]  # no code


class Halved(rnnkit.cells.LSTM):
    def forward(self, x, h, c):
        return super().forward(x / 2, h, c)


def _with_another_input_map(input_size, hidden_size):
    cell = rnnkit.cells.GRU(input_size, hidden_size)
    cell.input = torch.nn.Sequential(cell.input, torch.nn.Tanh())
    return cell


@pytest.mark.parametrize(
    ("cell", "options"), [("gru", {"zoneout": 0.3}), (Halved, {"batch_first": True}), (_with_another_input_map, {})]
)
def test_a_standard_cell_that_is_changed_keeps_its_change(cell, options, tmp_path):
    layer = rnnkit.nn.Recurrent(cell, 3, [5, 7], **options)
    session, operators = exported(layer, tmp_path)
    assert operators == {"Scan"}
    assert_same_as_recurrent(layer, session)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options", "operator"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}, "LSTM"),
        ("LSTM", {"proj_size": 2, "bidirectional": True}, "Scan"),
        ("GRU", {"bias": False, "batch_first": True}, "GRU"),
        ("RNN", {"nonlinearity": "relu", "num_layers": 2}, "RNN"),
    ],
)
def test_a_drop_in_agrees_with_torch_nn(kind, options, operator, tmp_path):
    layer, original = getattr(rnnkit.nn, kind)(3, 5, **options), getattr(torch.nn, kind)(3, 5, **options)
    session, operators = exported(layer, tmp_path, lengths=False)
    original.load_state_dict(layer.state_dict())
    assert operators == {operator}
    x = torch.randn(7, 4, 3)
    with torch.no_grad():
        _, state = original(x)
        output, final = original(x, state)
    state, final = (each if kind == "LSTM" else [each] for each in (state, final))
    assert_agree(session, [x, *state], [output, *final])


@pytest.mark.parametrize("cell", ["lstm", "gru-simple"])
def test_int8_is_smaller_and_close(cell, tmp_path):
    layer, x, sizes = rnnkit.nn.Recurrent(cell, 64, 96), torch.randn(3, 2, 64) / 8, []
    for int8 in False, True:
        session, _ = exported(layer, tmp_path, lengths=False, state=False, int8=int8)
        output, state = layer(x)
        assert_agree(session, [x], [output, *state[0]], 0.02)
        sizes.append((tmp_path / "layer.onnx").stat().st_size)
    assert sizes[0] > 3 * sizes[1]


def test_what_cannot_be_exported_is_named(tmp_path):
    class Rising(Leaky):
        def forward(self, x, h):
            return super().forward(x, h).cummax(1).values

    with pytest.raises(rnnkit.OptionError, match="Rising cannot be exported, because it uses cummax"):
        rnnkit.export_layer(rnnkit.nn.Recurrent(Rising, 3, 5), tmp_path / "layer.onnx")
    with pytest.raises(rnnkit.OptionError, match=r"not a LSTM; rnnkit\.accelerate"):
        rnnkit.export_layer(torch.nn.LSTM(3, 5), tmp_path / "layer.onnx")
    assert not list(tmp_path.iterdir())
