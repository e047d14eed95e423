"""What `accelerate` says that it did."""

import pytest
import torch
from torch import nn

import rnnkit


class Mine(nn.GRU):
    pass


class Wrapper(rnnkit.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))
        self.inner = nn.GRUCell(input_size, hidden_size)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_each_recurrent_module_is_named_with_what_happened(capsys):
    modules = {
        "encoder": nn.Sequential(nn.Linear(2, 3), nn.LSTM(3, 4)),
        "normed": nn.utils.parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0"),
        "wide": nn.RNN(3, 4, dtype=torch.float64),
        "away": nn.RNN(3, 4, device="meta"),
        "mine": Mine(3, 4),
        "step": nn.LSTMCell(3, 4),
        "small": torch.ao.nn.quantized.dynamic.GRUCell(3, 4),
        "ours": rnnkit.nn.Recurrent(Wrapper, 3, 4),
        "frozen": rnnkit.nn.GRU(3, 4).freeze(),
    }
    model = nn.ModuleDict(modules)
    assert rnnkit.accelerate(model) is model
    out, err = capsys.readouterr()
    expected = [
        ("converted encoder.1 (LSTM), normed (GRU).", ""),
        ("converted wide (RNN), but", "float64 on cpu"),
        ("converted away (RNN), but", "float32 on meta"),
        ("left mine (Mine): a subclass", "rnnkit.nn"),
        ("left step (LSTMCell)", "rnnkit.scan"),
        ("left small (GRUCell)", "scripted or quantized"),
        ("left ours (Recurrent), frozen (FrozenDropIn): already", ""),
    ]
    for line, (start, part) in zip(err.splitlines(), expected, strict=True):
        assert line.startswith(f"rnnkit.accelerate: {start}")
        assert part in line
    assert not out
    assert [name for name, each in model.named_modules() if isinstance(each, rnnkit.nn.RNN)] == ["wide", "away"]


def test_a_model_without_recurrent_layers_and_silence(capsys):
    rnnkit.accelerate(nn.Linear(2, 3))
    assert "found no recurrent layer" in capsys.readouterr().err
    layer = rnnkit.accelerate(nn.GRU(2, 3), quiet=True)
    assert isinstance(layer, rnnkit.nn.GRU)
    assert capsys.readouterr() == ("", "")
    rnnkit.accelerate(layer)
    assert "left the model (GRU): already rnnkit's" in capsys.readouterr().err
    with pytest.raises(rnnkit.OptionError, match="Module, not a dict"):
        rnnkit.accelerate({"encoder": layer})
