import pytest
import torch
from oracles import assert_agree, assert_matches_plain_loop, results_and_gradients, scan_by_hand
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnkit
from rnnkit.nn import NotCompiledError, NotCompiledWarning, Ragged, Recurrent

pytestmark = pytest.mark.filterwarnings("error")
LENGTHS = [2, 5, 1]


def leaky(x, h):
    h = 0.5 * h + x.tanh()
    return h * h, h


def test_torchs_cells_work_as_they_are(compiled_runs):
    layer, cell, x = nn.LSTM(4, 6), nn.LSTMCell(4, 6), torch.randn(5, 3, 4)
    cell.load_state_dict({name.removesuffix("_l0"): each for name, each in layer.state_dict().items()})
    h, c = torch.randn(2, 1, 3, 6)
    output, final = layer(x, (h, c))
    assert_agree(rnnkit.scan(cell, x, (h[0], c[0])), (output, [each[0] for each in final]))
    own = Recurrent("gru", 4, 6)
    assert_agree(rnnkit.scan(own.cells[0], x, h[0]), own(x, [(h[0],)]))
    assert compiled_runs == ["forward"] * 3


def test_structures_are_kept_and_what_a_function_closes_over_gets_a_gradient():
    def call(run):
        def scanned(layer, inputs, state, context):
            batch, rates = 3, layer.bias.sigmoid()

            def step(x, state, context):
                h = torch.where(x["done"][:, None], 0, state["h"]) * rates + layer(x["values"][0]) * (
                    1 - x["values"][1]
                )
                return {"heads": h.view(batch, 2, 2), "both": (h.sum(1), h > 0)}, {
                    "count": state["count"] + context,
                    "h": h,
                }

            return run(step, inputs, state, context, lengths=LENGTHS)

        return results_and_gradients(layer, inputs, state, torch.ones(3), call=scanned)

    layer, state = nn.Linear(4, 4), {"count": torch.zeros(3), "h": torch.randn(3, 4)}
    inputs = {"values": (torch.randn(5, 3, 4), torch.randint(2, (5, 3, 1))), "done": torch.rand(5, 3) < 0.3}
    found, wanted = call(rnnkit.scan), call(scan_by_hand)
    assert_agree(found, wanted)
    assert found[0][0]["both"][1].equal(wanted[0][0]["both"][1])
    assert found[0][1]["count"].tolist() == LENGTHS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_form_of_batch(dtype):
    x, h = torch.randn(5, 3, 2, 2, dtype=dtype), torch.randn(3, 2, 2, dtype=dtype)
    output, final = scan_by_hand(leaky, x, h, lengths=LENGTHS, reverse=True)
    first = rnnkit.scan(leaky, x.transpose(0, 1), h, lengths=torch.tensor(LENGTHS), reverse=True, batch_first=True)
    assert_agree(first, (output.transpose(0, 1), final))
    packed, last = rnnkit.scan(leaky, pack_padded_sequence(x, LENGTHS, enforce_sorted=False), h, reverse=True)
    assert_agree((pad_packed_sequence(packed)[0], last), (output, final))
    rows = [torch.cat([each[:length, at] for at, length in enumerate(LENGTHS)]) for each in (x, output)]
    assert_agree(rnnkit.scan(leaky, Ragged(rows[0], torch.tensor(LENGTHS)), h, reverse=True), (rows[1], final))


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (1, 1)])
def test_the_smallest_batches(steps, batch):
    x, h = torch.randn(steps, batch, 2), torch.randn(batch, 2)
    output, final = rnnkit.scan(leaky, x, h)
    assert (output.shape, final.shape) == (x.shape, h.shape)
    assert_agree(final, scan_by_hand(leaky, x, h)[1] if steps else h)


def test_a_step_may_have_no_output_or_no_state():
    x = torch.randn(5, 3, 2, requires_grad=True)
    output, total = rnnkit.scan(lambda x, total: (None, total + x), x, torch.zeros(3, 2))
    assert output is None
    assert_agree((total, torch.autograd.grad(total.sum(), x)), (x.sum(0), torch.ones_like(x)))
    assert_agree(rnnkit.scan(lambda x, _: (x.exp(), None), x, None), x.exp())


def test_a_fallback_names_the_line_and_a_remedy_and_is_right():
    def step(x, h):
        h = h + x * per_sequence
        return h, h

    x, h, per_sequence = torch.randn(5, 3, 2), torch.randn(3, 2), torch.randn(3, 2)
    line = step.__code__.co_firstlineno + 1
    place = rf"step runs in plain PyTorch.*\(.*test_scan.py, line {line}\)\. Pass .* as `context`"
    with pytest.warns(NotCompiledWarning, match=place) as caught:
        assert_agree(rnnkit.scan(step, x, h, lengths=LENGTHS), scan_by_hand(step, x, h, lengths=LENGTHS))
    assert caught[0].filename == __file__
    with pytest.raises(NotCompiledError, match="step cannot be compiled, because it uses mul"):
        rnnkit.scan(step, x, h, strict=True)


def test_a_count_that_outgrows_float32_stays_exact():
    with pytest.warns(NotCompiledWarning, match="large integers"):
        _, count = rnnkit.scan(lambda x, count: (x, count + 1), torch.zeros(9, 1), torch.tensor([2**24 - 3]))
    assert count.item() == 2**24 + 6


class Congruential(rnnkit.Cell):
    """Its integers are small but for one product on the way."""

    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))

    def forward(self, x, h):
        return (((x > 0).cumsum(1) * 5001 + 2) * 1001 % 7).float()


def test_a_large_integer_on_the_way_stays_exact_in_a_layer():
    layer, x = rnnkit.nn.Recurrent(Congruential, 3, 3), torch.ones(1, 1, 3)
    assert_agree(layer(x)[0][0], layer.cells[0](x[0], None))
    layer, x = rnnkit.nn.Recurrent(Congruential, 6, 6), torch.ones(1, 1, 6)
    for run in layer, layer.freeze():
        with pytest.warns(NotCompiledWarning):
            assert run(x)[0][0].equal(layer.cells[0](x[0], None))


def test_a_class_out_of_range_raises_as_in_pytorch():
    def run(*classes):
        return rnnkit.scan(lambda x, _: (nn.functional.one_hot(x, 3) > 0, None), torch.tensor([classes]), None)[0]

    assert run(2, 0).tolist() == [[[False, False, True], [True, False, False]]]
    for wrong in 3, -1:
        with pytest.raises(RuntimeError, match="Class values must be"):
            run(0, wrong)


def test_a_step_is_checked_even_if_another_gave_the_same_graph():
    def run(function):
        return rnnkit.scan(lambda x, _: (function(x), None), torch.ones(2, 2, 2), None)[0]

    assert run(lambda x: x * 3).eq(3).all()
    with pytest.warns(NotCompiledWarning, match="tracing cannot see"):
        assert run(lambda x: x * (2 if type(x.shape[0]) is int else 3)).eq(2).all()


def test_a_context_or_a_state_may_hold_none():
    def step(x, state, context):
        return (x if context["mask"] is None else -x), (state[0] + context["rate"], None)

    x, h = torch.randn(5, 3, 2), torch.randn(3, 2)
    output, state = rnnkit.scan(step, x, (h, None), {"mask": None, "rate": h}, strict=True)
    assert_agree((output, state), (x, 6 * h))
    assert state[1] is None


def test_a_function_with_a_side_effect_or_a_hooked_module_runs_at_every_step():
    layer, seen, x = nn.Linear(2, 2), [], torch.randn(5, 3, 2)
    with pytest.warns(NotCompiledWarning, match="a change to"):
        rnnkit.scan(lambda x, h: (seen.append(len(x)), h + x), x, x[0])
    layer.register_forward_hook(lambda *_: seen.append(0))
    with pytest.warns(NotCompiledWarning, match="hook"):
        rnnkit.scan(lambda x, h: (h, layer(x)), x, x[0])
    assert seen == [3] * 5 + [0] * 5


def test_a_repeated_step_follows_all_that_it_reads():
    settings = {"weight": torch.randn(2, 2), "other": None, "function": torch.tanh, "index": torch.tensor([0, 1])}

    def step(x, h):
        other = settings["weight"] if settings["other"] is None else settings["other"]
        h = settings["function"](h @ settings["weight"] + x @ other)[:, settings["index"]] * settings["weight"].mean()
        return (x if settings["other"] is None else h), h

    x, h = torch.randn(5, 3, 2), torch.randn(3, 2)
    for change in (
        lambda: settings.update(weight=torch.randn(2, 2)),
        lambda: settings["weight"].mul_(2),
        lambda: settings.update(other=torch.randn(2, 2)),
        lambda: settings.update(function=torch.sin),
        lambda: settings["index"].fill_(1),
    ):
        rnnkit.scan(step, x, h)
        change()
        assert_agree(rnnkit.scan(step, x, h), scan_by_hand(step, x, h))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"state\['h'\] to be a tensor of shape \(3, \.\.\.\)", lambda x, h: rnnkit.scan(leaky, x, {"h": h[0]})),
        ("context to be a tensor", lambda x, h: rnnkit.scan(leaky, x, h, context=2.0)),
        ("the same sequences", lambda x, h: rnnkit.scan(leaky, (x, x[1:]), h)),
        ("at least one input", lambda x, h: rnnkit.scan(leaky, (), h)),
        ("lengths must lie between", lambda x, h: rnnkit.scan(leaky, x, h, lengths=[9, 1, 1])),
        (r"must return \(output, new state\)", lambda x, h: rnnkit.scan(lambda x, h: h + x, x, h)),
        (
            r"state like a tensor of \(3, 2\), not a tensor of \(3, 1\)",
            lambda x, h: rnnkit.scan(lambda x, h: (h, h[:, :1]), x, h),
        ),
        (r"output must be tensors of shape \(batch", lambda x, h: rnnkit.scan(lambda x, h: (h.sum(), h), x, h)),
    ],
)
def test_mistakes_are_named(message, call):
    with pytest.raises(rnnkit.OptionError, match=message):
        call(torch.randn(5, 3, 2), torch.randn(3, 2))


class Reader(rnnkit.Cell):
    """Has a matrix state, an output of its own, a second input and a context."""

    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=[(4, 9), 4], output_size=hidden_size)
        self.input, self.output = nn.Linear(input_size, 4), nn.Linear(9, hidden_size)

    def forward(self, inputs, memory, query, context):
        x, gap = inputs
        query = torch.tanh(self.input(x) + query)
        read = torch.einsum("bl,bld->bd", (context["keys"] @ query[..., None])[..., 0].softmax(1), context["values"])
        decay = torch.sigmoid(gap)
        memory = memory * decay[:, None, None] + query[..., None] * read[:, None]
        return self.output((query[..., None] * memory).sum(1)), memory, query


def test_a_cell_has_the_same_freedoms(compiled_runs):
    layer = Recurrent(Reader, 2, 3, num_layers=2, bidirectional=True, zoneout=0.2).eval()
    x, context = (
        (torch.randn(5, 3, 2), torch.randn(5, 3)),
        {"keys": torch.randn(3, 7, 4), "values": torch.randn(3, 7, 9)},
    )
    options = {"lengths": LENGTHS, "reset": torch.rand(5, 3) < 0.3}
    assert_matches_plain_loop(layer, x, context, call=lambda layer, x, context: layer(x, context=context, **options))
    assert compiled_runs == ["forward"] * 2 + ["backward"] * 2
    output, state = layer(x, context=context)
    assert (output.shape, state[0][0].shape) == ((5, 3, 6), (3, 4, 9))
    assert_agree(layer.freeze()(x, state, context=context), layer(x, state, context=context))
    recording = layer.record(x, context=context)
    assert_agree(
        (recording.output, recording.states[0][0][-1], recording.gates[1]["decay"]),
        (output, state[0][0], x[1].sigmoid()),
    )
