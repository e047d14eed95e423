import copy
import random

import pytest
import torch
from oracles import assert_agree, results_and_gradients
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnkit.nn

KINDS = ["RNN", "GRU", "LSTM"]


def pair(kind, *args, **options):
    """Our layer, and torch's with the same weights in float64."""
    ours, theirs = getattr(rnnkit.nn, kind)(*args, **options), getattr(torch.nn, kind)(*args, **options)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs.double()


def random_state(layer, batch):
    states = tuple(torch.randn(layer.num_layers * layer._directions, batch, size) for size in layer._state_sizes)
    return states if layer.mode == "LSTM" else states[0]


def through_packing(layer, x, hx=None, *, lengths):
    packed = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    output, final = layer(packed, hx)
    return pad_packed_sequence(output, layer.batch_first, total_length=x.shape[layer.batch_first])[0], final


def check_random_case(seed, runs):
    draw = random.Random(seed)
    kind, hidden = KINDS[seed % 3], (1, 19, 130)[seed // 3 % 3]
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    options["num_layers"] = draw.choice([1, 1, 2, 3])
    if kind == "RNN":
        options["nonlinearity"] = draw.choice(["tanh", "relu"])
    if kind == "LSTM" and hidden > 1:
        options["proj_size"] = draw.choice([0, 0, 1, 7])
    ours, theirs = pair(kind, draw.choice([1, 19, 130]), hidden, **options)
    steps, batch = draw.choice([1, 2, 7, 23]), draw.choice([1, 3, 13, 70])
    x = torch.randn(*((batch, steps) if ours.batch_first else (steps, batch)), ours.input_size)
    hx = random_state(ours, batch) if draw.random() < 0.6 else None
    lengths = torch.randint(1, steps + 1, (batch,))

    assert_agree(results_and_gradients(ours, x, hx), results_and_gradients(theirs, x, hx))
    expected = results_and_gradients(theirs, x, hx, call=through_packing, lengths=lengths)
    assert_agree(results_and_gradients(ours, x, hx, lengths=lengths), expected)
    assert_agree(results_and_gradients(ours, x, hx, call=through_packing, lengths=lengths), expected)
    assert runs.count("forward") == runs.count("backward") == 3 * ours.num_layers
    with torch.no_grad():
        assert_agree(ours(x, hx, lengths), expected[0])
    assert_agree(ours.freeze()(x, hx, lengths), expected[0])


@pytest.mark.parametrize("seed", range(54))
def test_random_options_agree_with_torch(seed, compiled_runs, threads):
    threads(1 + seed % 4)
    check_random_case(seed, compiled_runs)


@pytest.mark.parametrize("seed", [100, 101, 102, 105, 106, 107])
def test_each_vector_width_agrees_with_torch(target, seed, compiled_runs):
    check_random_case(seed, compiled_runs)


@pytest.mark.parametrize(("batch", "steps", "count"), [(1, 3, 2), (1, 120, 2), (2, 9, 5), (30, 5, 6)])
def test_threads_that_share_a_product(batch, steps, count, threads):
    threads(count)
    ours, theirs = pair("LSTM", 40, 260, bidirectional=count > 2)
    x = torch.randn(steps, batch, 40)
    assert_agree(results_and_gradients(ours, x), results_and_gradients(theirs, x))


@pytest.mark.parametrize("kind", KINDS)
def test_same_initial_weights_and_dropout_as_torch(kind):
    def run(module):
        torch.manual_seed(3)
        layer = getattr(module, kind)(5, 7, num_layers=3, dropout=0.4, bidirectional=True)
        return layer.state_dict(), layer(torch.randn(6, 4, 5))

    ours, theirs = run(rnnkit.nn), run(torch.nn)
    assert list(ours[0]) == list(theirs[0])
    assert_agree(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_of_length_zero_keeps_its_state(kind, dtype):
    layer = pair(kind, 3, 4, num_layers=2, bidirectional=True)[0]
    x, hx = torch.randn(5, 3, 3), random_state(layer, 3)
    x[2:, 2] = torch.nan  # padding is never read
    expected = results_and_gradients(copy.deepcopy(layer).double(), x, hx, lengths=[5, 0, 2])
    (output, final), _ = actual = results_and_gradients(layer.to(dtype), x, hx, lengths=[5, 0, 2])
    assert_agree(actual, expected)
    assert not output[:, 1].any()
    assert not output[2:, 2].any()
    assert_agree(final[-1][..., 1, :], hx[-1][..., 1, :], 0)


@pytest.mark.parametrize("lengths", [[1, 2], [1, 2, 6], [1, -1, 2], [1.5, 2, 3], [[1, 2, 3]]])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(rnnkit.Error, match="lengths"):
        rnnkit.nn.GRU(3, 4)(torch.randn(5, 3, 3), lengths=lengths)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_infinity_spread_as_in_torch(kind, value):
    ours, theirs = pair(kind, 3, 19)
    x = torch.randn(6, 4, 3)
    x[2, 1, 0] = value
    assert_agree(results_and_gradients(ours, x), results_and_gradients(theirs, x))


def test_strided_inputs_and_weights():
    ours, theirs = pair("LSTM", 6, 5)
    ours.weight_hh_l0.data = ours.weight_hh_l0.data.T.contiguous().T
    x, hx = torch.randn(12, 4, 7).permute(2, 1, 0)[..., ::2], (torch.randn(1, 1, 5).expand(1, 4, 5),) * 2
    assert_agree(results_and_gradients(ours, x, hx), results_and_gradients(theirs, x, hx))


def test_gradients_of_the_two_biases_do_not_share_memory():
    layer = rnnkit.nn.LSTM(3, 4)
    layer(torch.randn(5, 2, 3))[0].sum().backward()
    layer.bias_ih_l0.grad.zero_()
    assert layer.bias_hh_l0.grad.any()
