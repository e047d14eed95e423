"""Every kernel, on odd sizes, with a guard page before each of its buffers and then with one after."""

import faulthandler
import os
import resource
import signal

import numpy as np
import pytest
import torch
from fences import SIDES, fenced
from oracles import assert_agree, floats, inexact
from random_steps import RandomStep
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map_only

from benchmarks.recurrences.catalogue import RECURRENCES
from rnnkit import nn
from rnnkit.batch import Rows
from rnnkit.compiler import assemble, spans, workspace
from rnnkit.kernels import calls, memory, packing, target
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Floats, Int
from rnnkit.nn import Ragged, sampler
from rnnkit.nn.svm import Solver, Sparse

LENGTHS = [3, 0, 1, 7, 0]
TOKENS = sum(LENGTHS)
PRECISIONS = "float32", "bfloat16"


@pytest.fixture(params=[name for name in ("native", "avx2") if name in target.runnable()])
def _both_widths(request):
    with target.use(request.param):
        yield


def check(case, *arguments, tolerance=1e-4):
    """`case(fence, *arguments)` stays in bounds on one thread and on several, and reads nothing that is unwritten."""
    results = []
    for threads in 1, 5:
        for side in SIDES:
            torch.manual_seed(0)
            with fenced(side, threads) as fence:
                results.append([each.detach().clone() for each in floats(case(fence, *arguments))])
    assert results[0]
    assert all(each.isfinite().all() for each in results[0])
    for each in results[1:]:
        assert_agree(each, results[0], tolerance)


def differentiated(results, *sources):
    results = floats(results)
    return results, torch.autograd.grad(results, sources, [torch.randn_like(each) for each in results])


def lowered(precision):
    return torch.autocast("cpu", enabled=precision == "bfloat16")


def ragged(fence, width, lengths=LENGTHS):
    return Ragged(fence.randn(sum(lengths), width), torch.tensor(lengths))


def recurrent(fence, make, precision):
    layer, results = fence.parameters(make()), []
    # Unpacked weights; shared products; groups of sequences; more than one block, chunk and slab of rows.
    for lengths in [1], [2, 1, 2], [9], LENGTHS, [8] * 65 + [3, 1]:
        x = fence.randn(max(lengths), len(lengths), 5)
        with lowered(precision):
            output, state = layer(x, lengths=lengths)
            again = layer(ragged(fence, 5, lengths), state)
        results.append(differentiated((output, again), x, *layer.parameters()))
    with lowered(precision), torch.no_grad():
        return results, layer(pack_padded_sequence(x, lengths), state)


def lstm():
    return nn.LSTM(5, 19, bidirectional=True)


def masked():
    return nn.Recurrent("lstm-norm", 5, 7, recurrent_dropout=0.2, zoneout=0.2)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("make", [lstm, masked])
def test_layers(make, precision):
    check(recurrent, make, precision, tolerance=1e-4 if precision == "float32" else 2e-2)


def scanned(fence, make):
    step, results = fence.parameters(make()), []
    # Unpacked weights; both sides of a checkpoint; more than one block.
    for lengths, reverse in ([1], False), ([33, 0, 64, 7, 32], True), ([2] * 66 + [1], False):
        if isinstance(step, RandomStep):
            arguments = step.arguments(max(lengths), len(lengths), length=len(lengths))
        else:
            arguments = step.inputs(max(lengths), len(lengths)), step.state(len(lengths)), step.context(len(lengths))
        arguments = tree_map_only(
            torch.Tensor, lambda each: fence(each).requires_grad_(each.dtype != torch.bool), arguments
        )
        found = inexact(nn.scan(step, *arguments, lengths=lengths, reverse=reverse, strict=True))
        gradients = [torch.randn_like(each) for each in found]
        results += [
            found,
            torch.autograd.grad(found, [*inexact(arguments), *step.parameters()], gradients, allow_unused=True),
        ]
    return results


@pytest.mark.parametrize(
    ("name", "size"),
    [("Mamba", 20), ("GLA", 260), ("SLSTM", 36), ("AttentionDecoder", 19), ("ONLSTM", 20), ("RSSM", 9)],
)
def test_recurrences(name, size):
    check(scanned, lambda: RECURRENCES[name](size))


def test_spans(monkeypatch):
    monkeypatch.setattr(spans, "LONG", 40)
    monkeypatch.setattr(spans, "SPAN", 33)
    check(scanned, lambda: RECURRENCES["Mamba"](20))


@pytest.mark.parametrize("seed", range(2))
def test_random_steps(seed):
    with target.use("avx2" if seed % 2 and "avx2" in target.runnable() else "native"):
        check(scanned, lambda: RandomStep(seed))


def transposed_outputs(fence):
    layer, x = fence.parameters(nn.GRU(5, 19, 2, batch_first=True)), fence.randn(67, 3, 5)
    return differentiated(layer(x), x, *layer.parameters()), layer.freeze()(x)


def test_transposed_outputs():
    check(transposed_outputs)


def snapshots(fence, make, precision):
    frozen, results = make().freeze(precision), []
    for steps, batch in (1, 1), (3, 5), (2, 67):
        x = fence.randn(steps, batch, 5)
        results += [frozen(x, frozen(x)[1]), frozen(x, lengths=[1] * batch)]
    return results, frozen(ragged(fence, 5))


@pytest.mark.usefixtures("_both_widths")
@pytest.mark.parametrize("precision", [*PRECISIONS, "int8"])
def test_snapshots(precision):
    check(snapshots, lstm, precision)


def drawing(fence, precision):
    layers = [nn.Recurrent("rnn", *sizes).freeze(precision) for sizes in ((5, 7), (7, 19))]
    draw, random = sampler.Sampler(torch.randn(19, 5), layers), np.random.default_rng(0)
    choice = sampler.SamplingRule(0.7, top_k=9, top_p=0.9, barred=18, end=0)
    tokens = [token for count in (1, 67) for row in draw(count, [18, 1], 5, choice, random) for token in row]
    return torch.tensor([*tokens, *sampler.choose(fence.randn(3, 19), choice, random)]).float()


@pytest.mark.parametrize("precision", [*PRECISIONS, "int8"])
def test_steppers_and_the_sampler(precision):
    check(drawing, precision)


def linear(fence, precision):
    results = []
    for rows, depth, columns in (1, 1, 1), (3, 17, 5), (33, 1, 65), (97, 67, 1), (515, 3, 19), (35, 1027, 7):
        layer, x = nn.Linear(depth, columns), fence.randn(rows, depth)
        with lowered(precision):
            results += [differentiated(layer(x), x, *layer.parameters()), layer.freeze(precision)(x)]
    return results


@pytest.mark.usefixtures("_both_widths")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_linear(precision):
    check(linear, precision)


def bags(fence, width):
    table, rows = fence.randn(65, width), torch.tensor([0, 64, 64, *range(1, TOKENS - 2)])
    each = (rows,), (rows, torch.tensor(LENGTHS), torch.rand(TOKENS)), (rows[:0], torch.tensor([0, 0]))
    results = [differentiated(nn.embedding_bag(table, *bag), table) for bag in each]
    return [(sums, gradient.to_dense()) for sums, (gradient,) in results]


def linear_solver(fence, width):
    random = np.random.default_rng(0)
    items = Sparse(Rows(random.integers(9, size=TOKENS), np.array(LENGTHS)), random.random(TOKENS), 9)
    terms = Sparse(Rows(np.arange(18) % 7, np.full(9, 2)), random.random(18), 7)
    targets = random.choice([-1, 1], (len(LENGTHS), width))
    return [torch.as_tensor(Solver(items, terms, targets, hinge).solve(1.0)) for hinge in (False, True)]


def pooling(fence, width):
    batches = [ragged(fence, width, lengths) for lengths in (LENGTHS, [0, 0])]
    return [differentiated(nn.max_pool(batch), batch.data) for batch in batches]


def attention(fence, width):
    queries, keys, values = (
        ragged(fence, 2 * width),
        ragged(fence, 2 * width, [0, 2, 33, 1, 0]),
        fence.randn(36, 2 * width),
    )
    return differentiated(nn.attend(queries, keys, values, 2), queries.data, keys.data, values)


def crf(fence, width):
    layer, results = nn.CRF(width), []
    for lengths in LENGTHS, [0]:
        batch = ragged(fence, width, lengths)
        batch.data.data[:1, 0] = 200  # so that sums underflow, and are done again
        loss = layer.loss(batch, torch.randint(width, [sum(lengths)]))
        results += [differentiated(loss, batch.data, layer.transitions), layer.decode(batch), layer.marginals(batch)]
    return results


def softmax(fence, width):
    logits = fence.randn(3, width)
    return differentiated(nn.cross_entropy(logits, torch.tensor([0, width // 2, width - 1]), 0.1), logits)


def dropout(fence, width):
    x = fence.randn(3, width)
    return differentiated(nn.dropout(x, 0.3), x)


def beams(fence, width):
    found = nn.beam_search(lambda beams: fence.randn(len(beams.tokens), width), torch.tensor([0, 4, 2]), 3, width - 1)
    return found.log_probs


def adamw(fence, width):
    dense, table = fence.randn(3, width), fence.randn(9, width)
    optimizer = nn.AdamW([{"params": [dense, table]}])
    for rows in [0, 8], [0, 3, 8], [8, 0, 8], []:
        dense.grad = fence(torch.randn(3, width))
        gradient = fence(torch.tensor([rows], dtype=torch.int64)), fence(torch.randn(len(rows), width))
        table.grad = torch.sparse_coo_tensor(*gradient, table.shape, check_invariants=True)
        optimizer.step(clip_norm=1.0)
        for state in optimizer._states:
            state.moments = fence(state.moments)
    return dense, table


@pytest.mark.parametrize("width", [1, 15, 19])
@pytest.mark.parametrize("case", [bags, linear_solver, pooling, attention, crf, softmax, dropout, beams, adamw])
def test_blocks(case, width):
    check(case, width)


@kernel
def touch(b: Builder, part: Int, parts: Int, values: Floats, source: Int, destination: Int) -> None:
    values[destination] = values[source]


def faults(side, action):
    """Whether `action(fence)` kills a forked child."""
    if not (child := os.fork()):
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            with fenced(side) as fence:
                action(fence)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (-signal.SIGSEGV, -signal.SIGBUS)


@pytest.mark.parametrize("make", [torch.zeros, memory.empty, lambda size: np.zeros(size, np.float32)])
def test_a_read_or_write_of_one_value_too_many_is_caught(make):
    def touching(*places):
        return lambda _: calls.launch_parallel(touch(), 1, make(7), *places)

    touching(0, 6)(None)  # compiled here, once
    for side, outside in zip(SIDES, (-1, 7), strict=True):
        assert not faults(side, touching(0, 6))
        assert faults(side, touching(outside, 0))
        assert faults(side, touching(0, outside))


def test_a_workspace_that_is_too_small_is_caught(monkeypatch):
    size = packing.packed_size
    with monkeypatch.context() as patch:
        patch.setattr(packing, "packed_size", lambda *shape: size(*shape) // 2)
        assert faults("after", lambda fence: linear(fence, "float32"))
    monkeypatch.setattr(assemble, "own_areas", lambda *sizes: ((own := workspace.own_areas(*sizes))[0], own[1] // 2))
    assert faults("after", lambda fence: recurrent(fence, lstm, "float32"))
