import itertools
import math
import zlib

import pytest
import torch

from rnnkit.nn import beam_search

END, BARRED = 0, 1


def logits_after(item, prefix, classes):
    """A language model that depends on everything before."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr((item, prefix)).encode()))
    return 2 * torch.randn(classes, generator=generator)


def search(limits, width, classes, penalty=1.0):
    rows = [(item, ()) for item in range(len(limits))]

    def step(beams):
        nonlocal rows
        if beams.position:
            pairs = zip(beams.parents.tolist(), beams.tokens.tolist(), strict=True)
            rows = [(rows[parent][0], (*rows[parent][1], token)) for parent, token in pairs]
        assert [item for item, _ in rows] == torch.repeat_interleave(beams.counts).tolist()
        return torch.stack([logits_after(*row, classes) for row in rows])

    found = beam_search(step, torch.tensor(limits), width, END, BARRED, penalty)
    tokens = (tuple(each.tolist()) for each in found.tokens.split(found.lengths.tolist()))
    pairs = zip(tokens, found.log_probs.tolist(), strict=True)
    return [list(itertools.islice(pairs, count)) for count in found.counts.tolist()]


def log_prob(item, tokens, classes):
    return sum(logits_after(item, tokens[:at], classes).log_softmax(0)[token].item() for at, token in enumerate(tokens))


def assert_same(found, expected, penalty):
    expected = sorted(expected, key=lambda pair: -pair[1] / (len(pair[0]) + 1) ** penalty)
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
    assert [score for _, score in found] == pytest.approx([score for _, score in expected], abs=1e-4)


@pytest.mark.parametrize("penalty", [0.0, 0.6, 1.0])
def test_a_beam_that_holds_everything_ranks_every_sequence(penalty):
    limits, classes = [3, 0, 2], 5
    for item, found in enumerate(search(limits, 40, classes, penalty)):
        every = [each for n in range(limits[item] + 1) for each in itertools.product(range(2, classes), repeat=n)]
        assert_same(found, [(tokens, log_prob(item, (*tokens, END), classes)) for tokens in every], penalty)


@pytest.mark.parametrize(("width", "classes"), [(1, 6), (3, 6), (5, 41)])
def test_a_narrow_beam_keeps_the_best_of_all_continuations(width, classes, threads):
    limits = [6, 1, 4, 6]
    for item, found in enumerate(search(limits, width, classes)):
        growing, finished = [()], []
        while growing:
            allowed = [END] if len(growing[0]) == limits[item] else [END, *range(2, classes)]
            longer = {(*each, token): 0 for each in growing for token in allowed}
            scores = {each: log_prob(item, each, classes) for each in longer}
            kept = sorted(scores, key=scores.get, reverse=True)[: width - len(finished)]
            finished += [(each[:-1], scores[each]) for each in kept if each[-1] == END]
            growing = [each for each in kept if each[-1] != END]
        assert_same(found, finished, 1.0)


@pytest.mark.parametrize(("logits", "lengths"), [([-50, 0, 9], [7]), ([math.nan] * 3, []), ([-math.inf, 0, 0], [])])
def test_no_model_runs_without_end(logits, lengths):
    found = beam_search(lambda beams: torch.tensor([logits] * len(beams.tokens)), torch.tensor([7]), 1, END, BARRED)
    assert found.lengths.tolist() == lengths
