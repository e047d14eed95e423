"""Users' own modules against ONNX Runtime, at sizes that the tracer did not see."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toy_tasks import Leaky

import rnnkit


class Module(nn.Module):
    """Applies a function to the output (batch, time, 6) of a recurrent layer."""

    def __init__(self, function, cell="gru"):
        super().__init__()
        self.function, self.rnn = function, rnnkit.nn.Recurrent(cell, 4, 3, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.function(self.rnn(x)[0])


class Channels(nn.Sequential):
    def forward(self, y):
        return super().forward(y.transpose(1, 2))


def _edited(y):
    y = y.clone()
    y[:, 0] = 2
    y += 1
    return y.relu_()


FUNCTIONS = {
    "last step": lambda y: y[:, -1],
    "pooling": lambda y: torch.cat([y.mean(1), y.max(dim=1).values, y.amin(1), y.logsumexp(1)], dim=-1),
    "attention": lambda y: torch.einsum("bts,bsd->btd", (y @ y.mT / y.size(-1) ** 0.5).softmax(-1), y),
    "reshapes": lambda y: y.reshape(y.size(0), -1, 2, 3).permute(0, 2, 1, 3).flatten(2).unsqueeze(0).squeeze(0),
    "free sizes": lambda y: torch.zeros(y.shape[0], y.shape[1], 1) + torch.arange(y.shape[1])[:, None] / y.shape[1],
    "masks": lambda y: torch.where(y > 0, y, -y).masked_fill(y < -0.2, 3.0)[y != 0],
    "pieces": lambda y: torch.stack(y.chunk(3, -1)).flip(0).roll(1, 2).cumsum(2).repeat(1, 2, 1, 1),
    "indexing": lambda y: y[torch.arange(y.shape[0]), y[..., 0].argmax(1)].gather(1, y[:, 0].topk(2).indices),
    "activations": lambda y: F.gelu(y) + F.silu(y) * F.elu(y) - F.softplus(y) + F.leaky_relu(y, 0.2).clamp(-0.1, 0.1),
    "padding": lambda y: F.normalize(F.pad(y, (1, 0, 0, 2)) + 0.1, dim=-1).log_softmax(1),
    "in place": _edited,
    "shape in place": lambda y: (y[:, 0] * 1).unsqueeze_(1).sum(-1),
    "no bias": nn.Sequential(nn.LayerNorm(6, bias=False), nn.LayerNorm(6, elementwise_affine=False)),
    "default axis": lambda y: F.softmax(y, None, _stacklevel=3),
    "integer mask": lambda y: y.masked_fill(torch.logical_not((y > 0).long()), 0),
    "attributes": lambda y: -y if hasattr(y, "batch_sizes") or y.is_nested else y,
    "global pooling": lambda y: F.max_pool1d(y.transpose(1, 2), y.size(1)),
    "dense": nn.Sequential(
        nn.LayerNorm(6), nn.Dropout(), nn.Linear(6, 5), nn.ReLU(inplace=True), rnnkit.nn.Linear(5, 2)
    ),
    "convolution": Channels(nn.Conv1d(6, 4, 3, padding=2), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.MaxPool1d(2)),
    "dict": lambda y: {"first": y[:, 0], "rest": (y.sum(), y.sigmoid())},
}


def assert_agree(module, path, inputs):
    found = onnxruntime.InferenceSession(path).run(None, {name: each.numpy() for name, each in inputs.items()})
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module.eval()(**inputs))
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4, rtol=0, strict=True)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_module_exports_for_any_batch_size_and_length(name, tmp_path):
    module = Module(FUNCTIONS[name], Leaky if name == "pooling" else "gru")
    rnnkit.export_module(module, tmp_path / "m.onnx", {"x": ("batch", "time", 4)})
    assert module.training
    for shape in (1, 1, 4), (3, 7, 4):
        assert_agree(module, tmp_path / "m.onnx", {"x": torch.randn(shape)})


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(20, 4), rnnkit.nn.LSTM(4, 5, 2, batch_first=True)

    def forward(self, tokens, lengths):
        return self.lstm(self.embedding(tokens), lengths=lengths)


def test_a_drop_in_with_lengths(tmp_path):
    shapes, dtypes = (
        {"tokens": ("batch", "time"), "lengths": ("batch",)},
        dict.fromkeys(["tokens", "lengths"], torch.long),
    )
    rnnkit.export_module(module := Tagger(), tmp_path / "m.onnx", shapes, dtypes=dtypes)
    assert_agree(module, tmp_path / "m.onnx", {"tokens": torch.randint(20, (3, 6)), "lengths": torch.tensor([6, 1, 4])})


def _aliased(y):
    view = y[:, 0]
    y += 1
    return view


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda y: y if y.sum() > 0 else -y, "values or free sizes in Python"),
        (lambda y: y[len(y) - 1], "len"),
        (torch.fft.rfft, "no ONNX translation"),
        (_aliased, "another view"),
        (lambda y: torch.zeros(6).__setitem__(slice(None), y[0, 0]), "in place"),
        (lambda y: y * 2 if torch.is_tensor(y) else y, "computes differently"),
        (lambda y: y.squeeze(1), "computes differently"),
        (lambda y: F.normalize(y, p=torch.inf), "computes differently"),
    ],
)
def test_what_a_graph_cannot_express_is_refused(function, reason, tmp_path):
    with pytest.raises(rnnkit.OptionError, match=reason):
        rnnkit.export_module(Module(function), tmp_path / "m.onnx", {"x": ("batch", "time", 4)})
    assert not list(tmp_path.iterdir())


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.last = rnnkit.nn.GRU(4, 3), None

    def forward(self, x, h):
        y, self.last = self.gru(x, h)
        return {"y": y, "h": self.last}


def test_a_state_output_is_renamed_and_the_module_is_left_alone(tmp_path):
    rnnkit.export_module(module := Streaming(), path := tmp_path / "m.onnx", {"x": ("t", "b", 4), "h": (1, "b", 3)})
    assert module.last is None
    assert [each.name for each in onnxruntime.InferenceSession(path).get_outputs()] == ["y", "next_h"]
    assert_agree(module, path, {"x": torch.randn(5, 2, 4), "h": torch.randn(1, 2, 3)})
