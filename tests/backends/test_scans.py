"""`scan`, and layers with several inputs or a context, against ONNX Runtime at sizes that the tracer did not see."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves

import rnnkit
from benchmarks.recurrences.catalogue import RECURRENCES
from rnnkit.nn import Ragged


class Module(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, **inputs):
        return self.function(*self.parts, **inputs)


@pytest.fixture
def check(tmp_path):
    """Export a module, and compare the graph with it on `inputs`. `free` names the first axes of each input."""

    def check(module, inputs, free):
        shapes = {name: (*free[name], *each.shape[len(free[name]) :]) for name, each in inputs.items()}
        dtypes = {name: each.dtype for name, each in inputs.items()}
        rnnkit.export_module(module, tmp_path / "m.onnx", shapes, dtypes=dtypes)
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
        found = session.run(None, {name: each.numpy() for name, each in inputs.items()})
        with torch.no_grad():
            for result, wanted in zip(found, tree_leaves(module.eval()(**inputs)), strict=True):
                np.testing.assert_allclose(result, wanted, atol=1e-4, rtol=1e-4, strict=True)

    return check


def published(name, **options):
    """A module that scans a recurrence over named leaves, those leaves, and their free axes."""
    step = RECURRENCES[name](8)
    leaves, tree = tree_flatten([step.inputs(5, 3), step.state(3), step.context(3)])
    inputs = {f"leaf{at}": each for at, each in enumerate(leaves) if each is not None}
    axes = [[("time", "batch")], [("batch",)], [("batch", "source")]]
    counts = [each.num_leaves for each in tree.children()]
    free = dict(
        zip(inputs, (each for some, count in zip(axes, counts, strict=True) for each in some * count), strict=False)
    )

    def run(step, lengths=None, **given):
        arguments = tree.unflatten([given.get(f"leaf{at}") for at in range(len(leaves))])
        return rnnkit.scan(step, *arguments, lengths=lengths, **options)

    return Module(run, step), inputs, free


@pytest.mark.parametrize("name", ["GRUD", "Mamba", "AttentionDecoder"])
def test_a_published_recurrence_on_a_padded_batch_in_reverse(name, check):
    module, inputs, free = published(name, reverse=True)
    check(module, inputs | {"lengths": torch.tensor([5, 0, 2])}, free | {"lengths": ("batch",)})


@pytest.mark.parametrize("name", ["GLA", "LIF"])
def test_a_published_recurrence_without_lengths(name, check):
    check(*published(name))


def attending(score, x, memory):
    """Has a join and an output along the free axis, an output that is not a number, and a dict for a state."""

    def step(x, state, memory):
        pairs = torch.cat([state["h"][:, None].expand_as(memory), memory], -1)
        weights = score(pairs.tanh().flip(-1)).squeeze(-1).softmax(-1)
        h = (x + (weights[..., None] * memory).sum(1)).tanh()
        return {"weights": weights, "nothing": None, "positive": h > 0}, {"h": h}

    outputs, state = rnnkit.scan(step, x, {"h": x.new_zeros(x.shape[0], 4)}, memory, batch_first=True)
    return outputs["weights"], outputs["positive"], state


@pytest.mark.parametrize("axes", [("batch", "source"), ("batch",)])
def test_a_function_with_a_context_whose_length_is_free_or_fixed(axes, check):
    inputs = {"x": torch.randn(3, 5, 4), "memory": torch.randn(3, 6, 4)}
    check(Module(attending, nn.Linear(8, 1)), inputs, {"x": ("batch", "time"), "memory": axes})


def test_a_state_as_long_as_a_fixed_context_and_a_matrix_of_factors(check):
    def step(x, covered, context):
        memory, nothing = context
        scores = memory @ (torch.eye(4) - x[:, :, None] * x[:, None]) @ torch.diag_embed(x)
        return (x if nothing is None else -x), covered + (scores.sum(2) - covered).softmax(1)

    def run(_, x, memory):
        return rnnkit.scan(step, x, memory[..., 0], (memory, None), batch_first=True)

    inputs = {"x": torch.randn(3, 5, 4), "memory": torch.randn(3, 6, 4)}
    check(Module(run, None), inputs, {"x": ("batch", "time"), "memory": ("batch",)})


def test_a_torch_cell_on_ragged_input_and_a_step_without_a_state(check):
    def run(cell, data, lengths):
        zeros = data.new_zeros(lengths.shape[0], 3)
        output, state = rnnkit.scan(cell, Ragged(data, lengths), (zeros, zeros))
        return rnnkit.scan(lambda x, _: (x.sum(-1), None), output, None)[0].data, state

    inputs = {"data": torch.randn(7, 4), "lengths": torch.tensor([2, 0, 5])}
    check(Module(run, nn.LSTMCell(4, 3)), inputs, {"data": ("positions",), "lengths": ("batch",)})


class Timed(rnnkit.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))
        self.input = nn.Linear(input_size, hidden_size)

    def forward(self, inputs, h, context):
        x, elapsed = inputs
        weights = (context["memory"] @ h[..., None]).softmax(1)
        return (self.input(x) + (weights * context["memory"]).sum(1)).tanh() + h * torch.exp(-elapsed.abs())[:, None]


def test_a_layer_with_several_inputs_and_a_context(check):
    def run(layer, x, elapsed, memory, lengths):
        return layer((x, elapsed), lengths=lengths, context={"memory": memory})

    layer = rnnkit.nn.Recurrent(Timed, 6, 3, num_layers=2, bidirectional=True, batch_first=True)
    inputs = {"x": torch.randn(3, 5, 6), "elapsed": torch.rand(3, 5), "memory": torch.randn(3, 4, 3)}
    free = {"x": ("batch", "time"), "elapsed": ("batch", "time"), "memory": ("batch", "source"), "lengths": ("batch",)}
    check(Module(run, layer), inputs | {"lengths": torch.tensor([5, 0, 2])}, free)


def _over_time(step, state=lambda x: x[0], context=lambda x: None):
    return lambda x: rnnkit.scan(step, x, state(x), context(x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_over_time(lambda x, h: (h, h + torch.randn_like(x))), "random numbers"),
        (_over_time(lambda x, h: (h, x.cummax(1).values)), r"uses cummax \(.*test_scans.py, line"),
        (_over_time(lambda x, h: (h, h), lambda x: torch.zeros(2, 4, dtype=torch.complex64)), "real and imaginary"),
        (_over_time(lambda x, h: (torch.complex(x, h), h)), "real and imaginary"),
        (_over_time(lambda x, h: (x, h), lambda x: x.transpose(0, 1)), "a state that has a free axis"),
        (_over_time(lambda x, h: (x, h), lambda x: 0), "state must be a tensor"),
        (
            _over_time(lambda x, h, c: (c.sum(1) / (c.shape[1] + 1), h), context=lambda x: x.transpose(0, 1)),
            "fixed size",
        ),
        (lambda x: rnnkit.scan(lambda _, h: (h, h + x[0]), x, x[0]), "context="),
        (lambda x: rnnkit.scan(lambda _, h: (h, x[0] * 2 + h), x, x[0]), "context="),
        (lambda x: rnnkit.scan(lambda _, h: (h.view(x.shape[1], 2, 2), h), x, x[0]), "free size from outside"),
        (lambda x: rnnkit.nn.GRU(4, 3)(x, reset=x[..., 0] > 0), "reset="),
    ],
)
def test_what_cannot_be_exported_is_refused(function, reason, tmp_path):
    with pytest.raises(rnnkit.OptionError, match=reason):
        rnnkit.export_module(Module(function), tmp_path / "m.onnx", {"x": ("time", "batch", 4)})
    assert not list(tmp_path.iterdir())
