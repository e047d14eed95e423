import itertools

import pytest
import torch

from rnnkit.errors import DataError, OptionError
from rnnkit.nn import CRF, Ragged
from rnnkit.nn.crf_reference import Lattice


def random_crf(tags, scale=1.0, legal=1.0):
    """Tag 0 may always start, follow itself and end, so that every length has a legal path."""
    start, transitions, end = torch.rand(tags) < legal, torch.rand(tags, tags) < legal, torch.rand(tags) < legal
    start[0] = transitions[0, 0] = end[0] = True
    crf = CRF(tags, start=start.numpy(), transitions=transitions, end=end)
    torch.nn.init.normal_(crf.transitions, std=scale)
    return crf


def random_emissions(lengths, tags, scale=1.0):
    return Ragged((torch.randn(sum(lengths), tags) * scale).requires_grad_(), torch.tensor(lengths, dtype=torch.int64))


def enumerate_paths(crf, emissions):
    """Every legal path of one sequence, and its log-probability."""
    boundary, paths, scores = crf.num_tags, [], []
    for path in itertools.product(range(boundary), repeat=len(emissions)):
        moves = [boundary, *path], [*path, boundary]
        if crf.allowed[moves].all():
            paths.append(path)
            scores.append(crf.transitions.double()[moves].sum() + emissions.double()[range(len(path)), path].sum())
    return torch.tensor(paths), torch.stack(scores).log_softmax(0)


def assert_matches_enumeration(dtype, tags, scale, legal):
    crf = random_crf(tags, scale, legal).to(dtype)
    data, lengths = random_emissions([3, 0, 1, 4, 2, 0], tags, scale)
    emissions = Ragged(data.to(dtype), lengths)
    gold, best, marginals, loss = [], [], [], 0
    for sequence in filter(len, data.split(lengths.tolist())):
        paths, log_probabilities = enumerate_paths(crf, sequence)
        chosen = torch.randint(len(paths), ())
        gold.append(paths[chosen])
        loss = loss - log_probabilities[chosen]
        best.append(paths[log_probabilities.argmax()])
        marginals.append((torch.nn.functional.one_hot(paths, tags) * log_probabilities.exp()[:, None, None]).sum(0))
    best, marginals = torch.cat(best), torch.cat(marginals).detach().to(dtype)
    close = {"rtol": 1e-5, "atol": 1e-5 + 1e-6 * scale}

    actual = crf.loss(emissions, torch.cat(gold))
    torch.testing.assert_close(actual, loss.to(dtype), **close)
    gradients = [torch.autograd.grad(3 * each, [data, crf.transitions]) for each in (actual, loss)]
    torch.testing.assert_close(*gradients, **close)
    torch.testing.assert_close(crf.marginals(emissions).data, marginals, **close)
    decoded = crf.decode(emissions)
    assert decoded.tags.tolist() == best.tolist()
    torch.testing.assert_close(decoded.confidences, marginals[range(len(best)), best], **close)


CASES = [(1, 1, 1), (3, 1, 1), (3, 2, 0.6), (3, 40, 0.6), (3, 60, 1), (3, 3000, 0.6)]


def test_kernels_match_enumeration(target, monkeypatch):
    monkeypatch.delattr(Lattice, "_sweep")
    for case in CASES:
        assert_matches_enumeration(torch.float32, *case)


def test_plain_path_matches_enumeration():
    for case in CASES:
        assert_matches_enumeration(torch.float64, *case)


def assert_matches_plain_path(crf, emissions, tolerance):
    tags = torch.zeros(len(emissions.data), dtype=torch.int64)
    results = []
    for dtype in torch.float32, torch.float64:
        batch = emissions._replace(data=emissions.data.to(dtype))
        loss = crf.to(dtype).loss(batch, tags)
        gradients = torch.autograd.grad(loss, [emissions.data, crf.transitions])
        results.append([each.double() for each in (loss, *gradients, crf.marginals(batch).data, *crf.decode(batch))])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("tags", [15, 16, 130])
def test_many_tags_on_several_threads(target, tags, monkeypatch):
    monkeypatch.setattr("rnnkit.nn.crf.parts_for", lambda work, grain: 3)
    for scale in 1, 50:
        assert_matches_plain_path(
            random_crf(tags, scale, 0.3), random_emissions([9, 0, 1, 14, 5, 0], tags, scale), 2e-4
        )


def test_a_long_sequence_keeps_its_precision():
    assert_matches_plain_path(random_crf(3, 2, 0.8), random_emissions([1500], 3, 10), 1e-4)


def test_a_path_that_starts_out_hopeless_can_still_win():
    crf = CRF(2, transitions=torch.eye(2, dtype=torch.bool))
    emissions = Ragged(torch.tensor([[0.0, -500], [0, -500], [-1001, 0]]), torch.tensor([3]))
    decoded = crf.decode(emissions)
    assert decoded.tags.tolist() == [1, 1, 1]
    torch.testing.assert_close(decoded.confidences, torch.ones(3).sigmoid())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_empty_batches_nan_and_illegal_paths(dtype):
    crf = CRF(2, start=[True, False], end=[False, True]).to(dtype)
    for lengths in [], [0, 0]:
        empty = Ragged(torch.zeros(0, 2, dtype=dtype, requires_grad=True), torch.tensor(lengths, dtype=torch.int64))
        loss = crf.loss(empty, torch.zeros(0, dtype=torch.int64))
        assert loss == 0
        assert not torch.autograd.grad(loss, crf.transitions)[0].any()
        assert crf.decode(empty).tags.tolist() == []

    data = torch.zeros(4, 2, dtype=dtype)
    with pytest.raises(DataError, match="from the boundary to tag 1"):
        crf.loss(Ragged(data, torch.tensor([2, 2])), torch.tensor([0, 1, 1, 1]))
    with pytest.raises(DataError, match="no sequence of 1 tags is legal"):
        crf.decode(Ragged(data, torch.tensor([0, 3, 1])))

    data[0, 0] = torch.nan
    spoiled = Ragged(data, torch.tensor([2, 2]))
    assert crf.loss(spoiled, torch.tensor([0, 1, 0, 1])).isnan()
    assert crf.decode(spoiled).confidences.isnan().tolist() == [True, True, False, False]
    assert set(crf.decode(spoiled).tags.tolist()) <= {0, 1}


@pytest.mark.parametrize(
    ("width", "lengths", "tags", "message"),
    [
        (2, [3], [0, 0, 0], r"shape \(tokens, 3\)"),
        (3, [2], [0, 0, 0], "add up to the 3 tokens"),
        (3, [4, -1], [0, 0, 0], "0 or more"),
        (3, [3], [0, 0], "a.* tag for each of 3 tokens"),
        (3, [3], [0, 3, 0], "tags from 0 to 2"),
        (3, [3], [0, -1, 0], "tags from 0 to 2"),
    ],
)
def test_bad_arguments(width, lengths, tags, message):
    with pytest.raises(OptionError, match=message):
        CRF(3).loss(Ragged(torch.zeros(3, width), torch.tensor(lengths)), torch.tensor(tags))
