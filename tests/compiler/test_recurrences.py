"""Published and random recurrences are compiled, and give what a loop over them gives."""

import pytest
import torch
from oracles import (
    assert_agree,
    assert_matches_plain_loop,
    assert_scan_matches_loop,
    floats,
    results_and_gradients,
    scan_by_hand,
)
from random_steps import RandomStep

import rnnkit
from benchmarks.recurrences.catalogue import RECURRENCES
from rnnkit.compiler import schedule, spans, tiling
from rnnkit.compiler.checkpoints import SEGMENT
from rnnkit.kernels import jit

RANDOM = [name for name, kind in RECURRENCES.items() if kind.is_random]
LENGTHS = [SEGMENT + 1, SEGMENT + 4, 0, 5]  # on both sides of a checkpoint


def made(name, steps, batch, size=20):
    step = RECURRENCES[name](size)
    return step, step.inputs(steps, batch), step.state(batch), step.context(batch)


@pytest.mark.parametrize("name", [name for name in RECURRENCES if name not in RANDOM])
def test_a_published_recurrence_equals_its_loop(name):
    arguments = made(name, max(LENGTHS), len(LENGTHS))
    for reverse in False, True:
        assert_scan_matches_loop(*arguments, lengths=LENGTHS, reverse=reverse)


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_recurrence_has_the_distribution_of_its_loop(name):
    step, *arguments = made(name, 4, 1)
    copies = torch.utils._pytree.tree_map(lambda x: x.expand(4, 8000, -1), arguments[0])
    state = torch.utils._pytree.tree_map(lambda x: x.expand(8000, -1), arguments[1])
    with torch.no_grad():
        results = [floats(run(step, copies, state)[1]) for run in (rnnkit.scan, scan_by_hand)]
    for found, wanted in zip(*results, strict=True):
        assert ((found.mean(0) - wanted.mean(0)).abs() < 0.08 * wanted.std(0)).all()  # five standard errors
        torch.testing.assert_close(found.std(0), wanted.std(0), rtol=0.08, atol=0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", RANDOM)
def test_a_random_recurrence_has_the_gradient_of_its_own_noise(name, reverse):
    step, *arguments = made(name, 6, 3)

    def call(step, *arguments):
        torch.manual_seed(7)
        return rnnkit.scan(step, *arguments, lengths=[6, 2, 4], reverse=reverse, strict=True)

    def loss():
        generator = torch.Generator().manual_seed(1)
        results = floats(call(step, *arguments))
        return sum((each.double() * torch.randn(each.shape, generator=generator)).sum() for each in results)

    sources, gradients = [*floats(arguments), *step.parameters()], results_and_gradients(step, *arguments, call=call)[1]
    with torch.no_grad():
        for source, gradient in zip(sources, gradients, strict=True):  # finite differences along each gradient
            shift = 1e-3 * gradient / gradient.norm()
            ends = [(source.add_(change), loss())[1] for change in (shift, -2 * shift, shift)]
            assert float(ends[0] - ends[1]) / 2e-3 == pytest.approx(float(gradient.norm()), rel=2e-2)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_step_equals_its_loop(seed):
    step = RandomStep(seed)
    assert_scan_matches_loop(step, *step.arguments(SEGMENT + 2, 3), lengths=[SEGMENT + 2, 2, 7], reverse=seed % 2)


@pytest.mark.parametrize(("name", "size"), [("SelectiveScan", 768), ("GLA", 384), ("DeltaNet", 256), ("MLSTM", 256)])
def test_a_state_that_is_split_into_tiles(name, size, monkeypatch, threads):
    passes = []
    monkeypatch.setattr(
        schedule, "split_into_tiles", lambda work, sizes: (tiling.split_into_tiles(work, sizes), passes.append(work))
    )
    threads(2)
    assert_scan_matches_loop(*made(name, SEGMENT + 2, 2, size), lengths=[3, SEGMENT + 2], reverse=name == "GLA")
    assert all(work.tiles > 1 for work in passes if work.phase.is_large)
    assert any(work.replay for work in passes)


@pytest.mark.parametrize("name", ["SelectiveScan", "GLA", "MLSTM", "DeltaNet"])
def test_a_matrix_state_is_not_kept_for_the_backward_pass(name):
    step, *arguments = made(name, 10 * SEGMENT, 2, 256)
    given, saved = {each.untyped_storage().data_ptr() for each in (*floats(arguments), *step.parameters())}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: (saved.append(each), each)[1], lambda each: each):
        rnnkit.scan(step, *arguments[:1], torch.utils._pytree.tree_map(torch.Tensor.requires_grad_, arguments[1]))
    kept = max(each.nbytes for each in saved if each.untyped_storage().data_ptr() not in given)
    assert kept < 10 * SEGMENT * sum(each.nbytes for each in floats(arguments[1])) / 7


@pytest.fixture
def short_spans(monkeypatch, compiled_runs):
    monkeypatch.setattr(spans, "LONG", 20)
    monkeypatch.setattr(spans, "SPAN", 16)
    return compiled_runs


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["Mamba", "DeltaNet"])
def test_long_sequences_are_trained_in_spans(name, reverse, short_spans):
    assert_scan_matches_loop(*made(name, max(LENGTHS) + 1, len(LENGTHS), 48), lengths=LENGTHS, reverse=reverse)
    assert short_spans == ["backward"] * 3


def test_spans_of_a_layer_in_both_directions_and_their_second_derivative(short_spans):
    def second(layer, x):
        return torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)

    layer, x = rnnkit.nn.Recurrent("mamba", 3, 8, bidirectional=True, batch_first=True), torch.randn(2, 21, 3)
    assert_matches_plain_loop(layer, x, lengths=[9, 21])
    assert short_spans == ["backward"] * 4
    assert_matches_plain_loop(layer, x, call=second)


def test_the_length_of_a_memory_changes_without_compiling(monkeypatch):
    step = RECURRENCES["AttentionDecoder"](20)
    for step.length in 7, 1, 20, 33, 16:
        assert_scan_matches_loop(step, step.inputs(5, 7), step.state(7), step.context(7), lengths=[5, 3, 1, 0, 5, 2, 4])
        monkeypatch.setattr(jit, "load", None)


@pytest.mark.parametrize("name", ["Mamba", "LIF", "AttentionDecoder", "LRU"])
def test_a_gradient_can_be_differentiated(name):
    def call(run):
        def second(step, *arguments):
            output = floats(run(step, *arguments))[0]
            return torch.autograd.grad(output.square().sum(), floats(arguments[0]), create_graph=True)

        return results_and_gradients(*problem, call=second)

    problem = made(name, 4, 3)
    assert_agree(call(rnnkit.scan), call(scan_by_hand))


def test_other_instruction_sets(target):
    assert_scan_matches_loop(*made("Mamba", 3, 2, 12))
