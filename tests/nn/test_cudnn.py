"""The route that a GPU takes, through the same PyTorch operators on the CPU; and on a GPU, where there is one."""

import pytest
import torch
from pretend_gpu import DEVICE, PretendGPU
from torch.nn.utils.rnn import PackedSequence

from rnnkit.cells import CELLS, LSTM
from rnnkit.nn import RNN, Ragged, Recurrent, cudnn

STANDARD = ["rnn", "rnn-relu", "irnn", "gru", "lstm"]


def results(layer, x, state=None, **options):
    """The output, the final states and every gradient."""
    output, final = layer(x, state, **options)
    values = [output.data if isinstance(output, Ragged) else output, *(each for entry in final for each in entry)]
    sources = [x.data if isinstance(x, Ragged) else x, *(each for entry in state or () for each in entry)]
    return [*values, *torch.autograd.grad(sum(each.sin().sum() for each in values), [*sources, *layer.parameters()])]


@pytest.fixture
def use_operators(monkeypatch):
    """Calling it sends the CPU down the GPU's route. Returns a list that grows with each layer an operator runs."""

    def use():
        calls, run_layer = [], cudnn.run_layer
        monkeypatch.setattr(cudnn, "serves", lambda _: True)
        monkeypatch.setattr(cudnn, "run_layer", lambda *args: (calls.append(None), run_layer(*args))[1])
        return calls

    return use


@pytest.mark.parametrize("cell", STANDARD)
@pytest.mark.parametrize("form", ["padded", "ragged"])
def test_the_operators_compute_the_cells_equations(cell, form, use_operators):
    layer = Recurrent(cell, 5, [7, 3], bidirectional=form == "padded", batch_first=True).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    kind, lengths = {"dtype": torch.float64, "requires_grad": True}, torch.tensor([2, 0, 6, 1])
    if form == "padded":
        state = [tuple(torch.randn(4, size, **kind) for size in each.state_sizes) for each in layer.cells]
        given = {"x": torch.randn(4, 6, 5, **kind), "state": state, "lengths": lengths}
    else:
        given = {"x": Ragged(torch.randn(9, 5, **kind), lengths)}
    expected, calls = results(layer, **given), use_operators()
    torch.testing.assert_close(results(layer, **given), expected)
    assert len(calls) == 2


def test_what_the_operators_would_get_wrong_takes_the_loop(use_operators):
    class Own(LSTM):
        pass

    hooked = Recurrent("lstm", 3, 4)
    hooked.cells[0].input.register_forward_hook(lambda *_: None)
    layers = [Recurrent(cell, 3, 4) for cell in [*CELLS, Own, lambda *sizes: LSTM(*sizes, 2)] if cell not in STANDARD]
    layers += [hooked, Recurrent("gru", 3, 4, recurrent_dropout=0.5), Recurrent("gru", 3, 4, zoneout=0.5).eval()]
    calls, x = use_operators(), torch.randn(5, 2, 3, dtype=torch.float64)
    for layer in layers:
        layer.double()(x)
    Recurrent("lstm", 3, 4).double()(x, reset=torch.eye(5, 2))
    assert not calls


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cell", CELLS)
def test_a_gpu_agrees_with_the_cpu(cell):
    layer, x = Recurrent(cell, 5, 7, 2, bidirectional=True), torch.randn(6, 3, 5, requires_grad=True)
    expected = results(layer, x, lengths=[6, 0, 2])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = results(layer.cuda(), x.cuda(), lengths=[6, 0, 2])
    torch.testing.assert_close(actual, expected, check_device=False, atol=1e-3, rtol=1e-3)


class Watched(PretendGPU):
    """Records cuDNN's settings in the forward and the backward pass of each recurrent operator."""

    def __init__(self):
        super().__init__()
        self.precisions, self.enabled = [], []

    def record(self, *_):
        self.precisions.append(torch.backends.cudnn.rnn.fp32_precision)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.rnn_tanh:
            return super().__torch_function__(function, types, args, kwargs)
        self.record()
        self.enabled.append(torch.backends.cudnn.enabled)
        x, state = (args[0], args[2]) if args[1].dtype is torch.int64 else args[:2]
        return Operator.apply(x, self.record), state


class Operator(torch.autograd.Function):
    """Like cuDNN's, it is one node of the autograd graph."""

    @staticmethod
    def forward(ctx, x, record):
        ctx.record, output = record, x.clone()
        output.there = True
        return output

    @staticmethod
    def backward(ctx, gradient):
        ctx.record()
        return gradient, None


@pytest.mark.parametrize(("asked", "expected"), [("none", "ieee"), ("tf32", "tf32")])
def test_tf32_is_used_only_if_asked_for(asked, expected, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = asked
    layer = Recurrent("rnn", 3, 3)
    with Watched() as gpu:
        layer.to(DEVICE)(torch.randn(4, 2, 3, requires_grad=True).to(DEVICE))[0].sum().backward()
    assert gpu.precisions == [expected, expected]
    assert torch.backends.cudnn.rnn.fp32_precision == "tf32"


@pytest.mark.parametrize("steps", [65_535, 65_536])
def test_sequences_that_are_too_long_for_cudnn_avoid_it(steps):
    layer, drop_in = Recurrent("rnn", 1, 1), RNN(1, 1, batch_first=True)
    with Watched() as gpu, torch.no_grad():
        x = torch.zeros(1, steps, 1).to(DEVICE)
        layer.to(DEVICE)(x.transpose(0, 1))
        drop_in.to(DEVICE)(x)
        drop_in(x[0])
        drop_in(x, lengths=[steps])
        drop_in(PackedSequence(x[0], torch.ones(steps, dtype=torch.int64)))
    assert gpu.enabled == [steps <= 65_535] * 5
    assert torch.backends.cudnn.enabled
