"""The drop-ins' `reset=`, against torch.nn's layers run on each episode alone."""

import copy
from itertools import pairwise

import pytest
import torch
from oracles import assert_agree, results_and_gradients
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnkit
from rnnkit.nn import Ragged

LENGTHS = [6, 2, 5]
RESET = torch.tensor([[0, 0, 1, 1, 0, 1], [1, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0]]).T.bool()
LAYERS = [
    ("RNN", {"nonlinearity": "relu", "bias": False}),
    ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
]


def make(kind, options):
    """Our layer, torch's with the same weights in float64, an input, an initial state, and the flags."""
    theirs = getattr(torch.nn, kind)(4, 5, **options)
    ours = rnnkit.accelerate(copy.deepcopy(theirs), quiet=True)
    states = tuple(torch.randn(ours.num_layers * ours._directions, 3, size) for size in ours._state_sizes)
    reset = RESET.T if ours.batch_first else RESET
    return ours, theirs.double(), torch.randn(*reset.shape, 4), states if kind == "LSTM" else states[0], reset


def by_episode(layer, x, hx):
    paired, x = layer.mode == "LSTM", x.transpose(0, 1) if layer.batch_first else x
    states = hx if paired else [hx]
    backward = (torch.arange(len(states[0])) % (1 + layer.bidirectional) == 1)[:, None]
    outputs, finals = [], []
    for row, length in enumerate(LENGTHS):
        pieces, ends = [], []
        for start, stop in pairwise([0, *(at for at in range(1, length) if RESET[at, row]), length]):
            reached = torch.where(backward, stop == length, ~RESET[start, row])  # by the initial state
            initial = tuple(each[:, row] * reached for each in states)
            output, final = layer(x[start:stop, row], initial if paired else initial[0])
            pieces.append(output)
            ends.append(final if paired else [final])
        outputs.append(torch.cat(pieces))
        finals.append([torch.where(backward, first, last) for first, last in zip(ends[0], ends[-1], strict=True)])
    final = tuple(torch.stack(each, 1) for each in zip(*finals, strict=True))
    return torch.nn.utils.rnn.pad_sequence(outputs, layer.batch_first), final if paired else final[0]


def padded(layer, x, hx):
    return layer(x, hx, LENGTHS, reset=RESET.T if layer.batch_first else RESET)


def packed(layer, x, hx):
    reset = pack_padded_sequence(RESET, LENGTHS, enforce_sorted=False)
    output, final = layer(pack_padded_sequence(x, LENGTHS, layer.batch_first, enforce_sorted=False), hx, reset=reset)
    return pad_packed_sequence(output, layer.batch_first)[0], final


def ragged(layer, x, hx):
    inside = torch.arange(6) < torch.tensor(LENGTHS)[:, None]
    rows = (x if layer.batch_first else x.transpose(0, 1))[inside]
    output, final = layer(Ragged(rows, torch.tensor(LENGTHS)), hx, reset=RESET.T[inside])
    return torch.nn.utils.rnn.pad_sequence(output.data.split(LENGTHS), layer.batch_first), final


@pytest.mark.parametrize("call", [padded, packed, ragged])
@pytest.mark.parametrize(("kind", "options"), LAYERS)
def test_each_episode_runs_alone(kind, options, call, compiled_runs):
    ours, theirs, x, hx, _ = make(kind, options)
    expected = results_and_gradients(theirs, x, hx, call=by_episode)
    assert_agree(results_and_gradients(ours, x, hx, call=call), expected)
    assert compiled_runs.count("forward") == compiled_runs.count("backward") == ours.num_layers
    assert_agree(call(ours.freeze(), x, hx), expected[0])
    assert_agree(results_and_gradients(ours.double(), x, hx, call=call), expected)
    assert len(compiled_runs) == 2 * ours.num_layers


@pytest.mark.parametrize(("kind", "options"), LAYERS)
def test_a_rectangle_and_one_sequence(kind, options):
    ours, _, x, _, reset = make(kind, options)
    axis, frozen = int(not ours.batch_first), ours.freeze()
    expected = copy.deepcopy(ours).double()(x.double(), reset=reset)[0]
    assert_agree(frozen(x), ours(x))  # it now has a call that is ready for this shape, without resets
    for layer in ours, frozen:
        assert_agree(layer(x, reset=reset)[0], expected)
        assert_agree(layer(x.select(axis, 0), reset=reset.select(axis, 0).tolist())[0], expected.select(axis, 0))


def test_another_device_and_torch_fx():
    ours, _, x, hx, reset = make(*LAYERS[1])

    class Agent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.memory = ours

        def forward(self, x, hx, reset):
            return self.memory(x, hx, reset=reset)

    assert_agree(torch.fx.symbolic_trace(Agent())(x, hx, reset), ours(x, hx, reset=reset))
    output, final = ours.to("meta")(x.to("meta"), reset=reset)
    assert (output.device.type, output.shape, final.shape) == ("meta", (3, 6, 10), hx.shape)


@pytest.mark.parametrize(
    ("shape", "hx", "reset", "message"),
    [
        ((6, 3, 4), None, RESET.T, r"reset of shape \(6, 3\), not \(3, 6\)"),
        ((6, 4), None, RESET, r"reset of shape \(6,\), not \(6, 3\)"),
        ((6, 3, 4), None, "yes", "reset to be booleans"),
        ((6, 3, 4), torch.zeros(1, 2, 5), RESET, "initial states"),
        ((6, 4), torch.zeros(1, 1, 5), RESET[:, 0], "initial states"),
    ],
)
def test_bad_arguments_are_refused(shape, hx, reset, message):
    layer = rnnkit.nn.GRU(4, 5)
    for each in layer, layer.freeze():
        with pytest.raises(rnnkit.OptionError, match=message):
            each(torch.randn(shape), hx, reset=reset)
