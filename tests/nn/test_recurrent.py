import copy

import pytest
import torch
from oracles import assert_agree, assert_matches_plain_loop, results_and_gradients
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

import rnnkit
from rnnkit.nn import NotCompiledWarning, Ragged, Recurrent, dropout, steps

pytestmark = pytest.mark.filterwarnings("error")


def test_every_form_of_batch_equals_its_members_alone():
    layer = Recurrent("lstm", 3, [7, 5], bidirectional=True)
    rows = [torch.randn(length, 3) for length in (2, 5, 1, 5)]
    lengths = torch.tensor([len(row) for row in rows])
    alone = [layer(row[:, None]) for row in rows]
    outputs = [output[:, 0] for output, _ in alone]
    final = [[torch.cat([state[at][number] for _, state in alone]) for number in range(2)] for at in range(4)]

    padded = torch.nn.utils.rnn.pad_sequence(rows)
    assert_agree(layer(padded, lengths=lengths), (torch.nn.utils.rnn.pad_sequence(outputs), final))
    assert_agree(layer(Ragged(torch.cat(rows), lengths)), (torch.cat(outputs), final))
    output, state = layer(pack_sequence(rows, enforce_sorted=False))
    assert_agree((unpack_sequence(output), state), (outputs, final))
    layer.batch_first = True
    assert_agree(layer(padded.transpose(0, 1), lengths=lengths)[1], final)
    assert layer.output_size == 10


def test_passing_the_state_back_continues_the_sequence():
    layer, x = Recurrent("lstm-norm", 3, 7, num_layers=2), torch.randn(6, 2, 3)
    for run in (layer, layer.freeze()):
        state, outputs = None, []
        for step in x.split(1):
            output, state = run(step, state)
            outputs.append(output)
        assert_agree((torch.cat(outputs), state), layer(x))


@pytest.mark.parametrize(("shape", "lengths"), [((0, 2, 3), None), ((4, 0, 3), None), ((4, 2, 3), [0, 0])])
def test_a_batch_with_no_positions(shape, lengths):
    layer = Recurrent("gru", 3, 5, bidirectional=True)
    state = [(torch.randn(shape[1], 5),), (torch.randn(shape[1], 5),)]
    for run in (layer, layer.freeze()):
        assert_agree(run(torch.randn(shape), state, lengths), (torch.zeros(*shape[:2], 10), state), 0)


def test_reset_starts_a_new_episode_in_both_directions(compiled_runs):
    layer, x = Recurrent("lstm", 3, 5, num_layers=2, bidirectional=True), torch.randn(7, 2, 3)
    reset = torch.zeros(7, 2, dtype=torch.bool)
    reset[3, 0] = reset[5, 1] = True  # the second lies in padding
    x[1, 0] = torch.nan  # which must not outlive its episode
    for run in (layer, layer.freeze()):
        output, _ = run(x, lengths=[7, 5], reset=reset)
        assert_agree(output[3:, :1], layer(x[3:, :1])[0])
        assert_agree(output[:5, 1:], layer(x[:5, 1:])[0])
    x[1, 0] = 1
    assert_agree(layer(x, reset=reset)[0][:3, :1], layer(x[:3, :1])[0])
    state = [(torch.randn(2, 5), torch.randn(2, 5)) for _ in range(4)]
    assert_matches_plain_loop(layer, x, state, lengths=[7, 5], reset=reset)
    assert compiled_runs.count("backward") == 2


@pytest.mark.parametrize("cell", ["lstm", "gru", "gru-classic", "jordan", "slstm", "mlstm"])
def test_masks_give_the_same_compiled_and_plain(cell, monkeypatch, compiled_runs):
    def same_for_any_type(like, shape, probability, kept):
        drawn = torch.rand(shape, generator=torch.Generator().manual_seed(len(shape)))
        return (drawn >= probability).to(like.dtype) * kept

    monkeypatch.setattr(steps, "random_mask", same_for_any_type)
    layer = Recurrent(cell, 3, 19, bidirectional=True, recurrent_dropout=0.3, zoneout=0.2)
    x, reset = torch.randn(6, 4, 3), torch.rand(6, 4) < 0.3
    assert_matches_plain_loop(layer, x, lengths=[2, 6, 0, 5], reset=reset)
    assert_matches_plain_loop(layer.eval(), x)
    assert compiled_runs.count("backward") == 2


class Adder(rnnkit.Cell):
    """h' = h + W[h, x], with W[h, x] = h: it doubles each unit that is not dropped."""

    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))
        self.register_buffer("weight", torch.eye(hidden_size, hidden_size + input_size))

    def forward(self, x, h):
        return h + torch.nn.functional.linear(torch.cat([h, x], -1), self.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_recurrent_dropout_has_one_mask_a_sequence_and_spares_the_carry(dtype):
    layer = Recurrent(Adder, 1, 500, recurrent_dropout=0.5).to(dtype)
    arguments = torch.zeros(3, 2, 1, dtype=dtype), [(torch.ones(2, 500, dtype=dtype),)]
    last = layer(*arguments)[0][-1]
    assert set(last.unique().tolist()) == {1, 27}
    assert 0.4 < (last == 1).double().mean() < 0.6
    assert not torch.equal(last[0], last[1])
    assert (layer.eval()(*arguments)[0][-1] == 8).all()


def test_recurrent_dropout_reaches_a_state_that_is_split_into_heads():
    layer, x = Recurrent("slstm", 3, 8, recurrent_dropout=0.5), torch.randn(1, 1, 3)
    layer(x, [(torch.ones(1, 8),) * 3])[0].sum().backward()
    by_unit = layer.cells[0].recurrent.grad.view(4, 4, 2, 2).abs().sum((0, 2))  # (heads, units of a head)
    assert 0 < (by_unit == 0).sum() < 8


def test_zoneout_keeps_units_at_random_and_their_expectation_in_evaluation():
    layer = Recurrent(Adder, 1, 2000, zoneout=0.25)
    arguments = torch.zeros(2, 1, 1), [(torch.ones(1, 2000),)]
    first, second = layer(*arguments)[0]
    assert (first == 1).float().mean() == pytest.approx(0.25, abs=0.04)
    assert (second == 1).float().mean() == pytest.approx(0.25**2, abs=0.02)
    assert (layer.eval()(*arguments)[0][0] == 1.75).all()


def test_dropout_is_seeded_unbiased_and_has_the_gradient_of_its_mask(threads):
    x = torch.ones(301, 333, requires_grad=True)
    results = []
    for count in (1, 3):
        threads(count)
        torch.manual_seed(5)
        results.append(dropout(x, 0.2))
    assert torch.equal(*results)
    assert results[0].unique().tolist() == [0, 1.25]
    assert results[0].mean().item() == pytest.approx(1, abs=0.01)
    assert abs(torch.corrcoef(torch.stack([results[0].flatten(), dropout(x, 0.2).flatten()]))[0, 1]) < 0.02
    assert torch.equal(torch.autograd.grad(results[0].sum(), x)[0], results[0])
    layer = Recurrent("rnn", 3, 4, num_layers=2, dropout=0.5)
    assert not torch.equal(layer(x[:5, None, :3])[0], layer(x[:5, None, :3])[0])


def test_recording_gives_each_steps_states_and_gates(compiled_runs):
    layer, x = Recurrent("lstm", 3, 5, bidirectional=True), torch.randn(4, 2, 3)
    recording = layer.record(x)
    assert_agree(recording[:2], layer(x))
    (_, c), gates = recording.states[0], recording.gates[0]
    assert list(gates) == ["input", "forget", "candidate", "output"]
    assert_agree(c[1:], gates["forget"][1:] * c[:-1] + gates["input"][1:] * gates["candidate"][1:])
    assert_agree(recording.states[1][1][0], recording.state[1][1])
    assert_matches_plain_loop(layer, x, lengths=[2, 4], call=Recurrent.record)
    assert compiled_runs.count("backward") == 1


def test_cells_of_one_design_share_a_trace_and_others_do_not(monkeypatch):
    first, second, third = (Recurrent("lstm-norm", 3, 5) for _ in range(3))
    x = torch.randn(4, 2, 3)
    next(each for each in third.modules() if isinstance(each, torch.nn.LayerNorm)).eps = 0.5
    for layer in first, third:
        assert_matches_plain_loop(layer, x)
    monkeypatch.setattr("rnnkit.nn.tracing.trace", None)
    assert_matches_plain_loop(second, x)


def test_directions_that_differ_run_apart():
    makers = iter([rnnkit.cells.GRU, rnnkit.cells.LSTM])
    layer, x = Recurrent(lambda *sizes: next(makers)(*sizes), 3, 5, bidirectional=True), torch.randn(4, 2, 3)
    with pytest.warns(NotCompiledWarning, match="its two directions"):
        assert_matches_plain_loop(layer, x)
    assert_agree(layer.freeze()(x), layer(x))


def test_gradients_of_gradients():
    def penalty(layer, x):
        (gradient,) = torch.autograd.grad(layer(x, lengths=[2, 4])[0].square().sum(), x, create_graph=True)
        return gradient

    layer, x = Recurrent("lstm-norm", 3, 5, bidirectional=True), torch.randn(4, 2, 3)
    assert_matches_plain_loop(layer, x, call=penalty, tolerance=1e-3)


def test_frozen_parameters_and_unused_results():
    layer, x = Recurrent("lstm", 3, 5), torch.randn(4, 2, 3)
    layer.cells[0].recurrent.requires_grad_(False)
    assert_matches_plain_loop(layer, x, call=lambda layer, x: layer(x)[1][0][1])


def test_autocast_rounds_the_products_and_keeps_float32():
    layer, x = Recurrent("gru", 33, 65, num_layers=2), torch.randn(9, 7, 33)
    exact = results_and_gradients(layer, x)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = results_and_gradients(layer, x)
        assert layer(x.bfloat16())[0].dtype == lowered[0][1][0][0].dtype == torch.float32
    assert_agree(lowered, exact, 2e-2)
    assert (lowered[0][0] - exact[0][0]).abs().max() > 1e-4


def test_under_torch_func():
    layer, x = Recurrent("gru", 3, 5), torch.randn(4, 2, 3)

    def loss(parameters, x):
        return torch.func.functional_call(layer, parameters, (x,), {"lengths": torch.tensor([4, 2])})[0].sum()

    parameters = dict(layer.named_parameters())
    assert_agree(torch.func.grad(loss)(parameters, x), torch.autograd.grad(loss(parameters, x), layer.parameters()))
    assert_agree(torch.func.vmap(loss, (None, 0))(parameters, x[None])[0], loss(parameters, x))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("one of rnn", lambda layer, x: Recurrent("lsmt", 3, 5)),
        ("Cell class", lambda layer, x: Recurrent(copy.copy(layer.cells[0]), 3, 5)),
        ("rnnkit.Cell", lambda layer, x: Recurrent(torch.nn.GRUCell, 3, 5)),
        ("2 hidden sizes", lambda layer, x: Recurrent("gru", 3, [5, 5], num_layers=3)),
        ("positive", lambda layer, x: Recurrent("gru", 3, 0)),
        ("zoneout", lambda layer, x: Recurrent("gru", 3, 5, zoneout=2)),
        (r"\(time, batch, 3\)", lambda layer, x: layer(x[..., :2])),
        ("expected a state", lambda layer, x: layer(x, torch.zeros(1, 2, 5))),
        ("expected a state", lambda layer, x: layer.freeze()(x, [(torch.zeros(3, 5),)])),
        ("reset of shape", lambda layer, x: layer(x, reset=torch.zeros(2, 4))),
        ("add up to 5", lambda layer, x: layer(Ragged(x[:, 0], torch.tensor([2, 3])))),
        ("batch_sizes", lambda layer, x: layer(PackedSequence(x[:, 0], torch.tensor([1, 3])))),
        ("sorted_indices", lambda layer, x: layer(PackedSequence(x[:, 0], torch.tensor([2, 2]), torch.tensor([1, 1])))),
        ("precision", lambda layer, x: layer.freeze("int4")),
    ],
)
def test_mistakes_are_named(message, call):
    with pytest.raises(rnnkit.Error, match=message):
        call(Recurrent("gru", 3, 5), torch.randn(4, 2, 3))


def test_explain_prints_each_stage():
    layer = Recurrent("gru-classic", 3, 5)
    assert "sigmoid(" in layer.explain()
    assert layer.explain("schedule").partition("each step:")[2].count("product") == 4
    assert "define external void @entry" in layer.explain("llvm")
    assert "entry:" in layer.explain("assembly")


def test_a_built_in_cell_follows_every_change():
    layer, x = Recurrent("rnn", 3, 5, zoneout=0.5).eval(), torch.randn(4, 2, 3)
    cell, settings = layer.cells[0], {"slope": 1.0}
    changes = [
        lambda: setattr(layer, "zoneout", 0.1),
        lambda: setattr(cell.input, "weight", torch.nn.Parameter(torch.randn(5, 3))),
        lambda: setattr(cell.input, "bias", None),
        lambda: setattr(cell, "recurrent", torch.nn.Linear(5, 5)),
        lambda: setattr(cell, "activation", torch.sigmoid),
        lambda: setattr(cell, "activation", lambda value: value.tanh() * settings["slope"]),
        lambda: settings.update(slope=0.5),
    ]
    for change in changes:
        layer(x)
        change()
        assert_matches_plain_loop(layer, x)


def test_a_state_can_be_detached_in_place():
    _, [(h, _), _] = Recurrent("lstm", 3, 5, bidirectional=True)(torch.randn(4, 2, 3))
    assert not h.detach_().requires_grad
