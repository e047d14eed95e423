import math
from collections import Counter
from itertools import groupby, product

import numpy as np
import pytest
import torch

from rnnkit.tasks.transcribe import search as module
from rnnkit.tasks.transcribe.language_model import WordLanguageModel
from rnnkit.tasks.transcribe.search import PrefixBeamSearch, ShallowFusion, prune_symbols

ALPHABET = ["", "a", "b", " "]


def _random(frames, seed, sharpness=1.5):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=(frames, 4)) * sharpness).log_softmax(1)


def _search(log_probs, beam, fusion=None):
    ordered, choices = torch.as_tensor(log_probs).sort(descending=True)
    search = PrefixBeamSearch(beam, fusion)
    search.feed(prune_symbols(ALPHABET, choices.numpy(), ordered.numpy(), beam))
    return search


def _collapsed(path):
    return "".join(ALPHABET[symbol] for symbol, _ in groupby(path))


def _enumerated(log_probs):
    """The probability of each text, summed over every path."""
    texts, table = Counter(), log_probs.exp().tolist()
    for path in product(range(4), repeat=len(table)):
        texts[_collapsed(path)] += math.prod(row[symbol] for row, symbol in zip(table, path, strict=True))
    return texts


def _log_probs_of(*frames):
    """Each frame gives the probabilities of some symbols."""
    return np.log([[frame.get(symbol, 1e-9) for symbol in ALPHABET] for frame in frames])


@pytest.mark.parametrize("weight", [0, 0.7])
@pytest.mark.parametrize(("frames", "seed"), [(1, 0), (2, 1), (5, 2), (6, 3)])
def test_without_pruning_every_text_gets_the_sum_over_its_paths(frames, seed, weight, monkeypatch):
    monkeypatch.setattr(module, "_PRUNE_RATIO", 0.0)
    log_probs, words = _random(frames, seed), WordLanguageModel({"ab": 3, "b": 1, "abba": 2}, 3)
    texts = _enumerated(log_probs)
    expected = {text: p * math.exp(weight * (0.4 * len(text) - words.cost(text))) for text, p in texts.items()}
    found = _search(log_probs, 5000, ShallowFusion(words, weight, 0.4) if weight else None).ranked()
    total = sum(expected.values())
    assert {each.text: share for each, share in found} == pytest.approx({k: v / total for k, v in expected.items()})
    best_path = log_probs.max(1).values.sum().item()
    assert {each.text: math.exp(each.log_prob + best_path) for each, _ in found} == pytest.approx(dict(texts))


def test_the_probability_of_a_committed_text_leaves_out_the_language_model():
    fusion = ShallowFusion(WordLanguageModel({"ab": 3}, 3), 0.1, 0.4)
    search = _search(_log_probs_of(*[{"a": 0.8, "b": 0.2}, {"": 1}] * 100), 8, fusion)
    assert search.committed
    assert (search.best().text, search.best().log_prob) == ("a" * 100, pytest.approx(0, abs=1e-6))  # as the best path


@pytest.mark.parametrize("seed", range(8))
def test_an_ordinary_beam_finds_the_likeliest_text(seed):
    log_probs = _random(6, seed, sharpness=2)
    assert _search(log_probs, 16).best().text == _enumerated(log_probs).most_common(1)[0][0]


@pytest.mark.parametrize("seed", range(4))
def test_a_beam_of_one_is_the_best_path(seed):
    log_probs = _random(300, seed)
    path = log_probs.argmax(1).tolist()
    starts = [at for at, symbol in enumerate(path) if symbol and (not at or path[at - 1] != symbol)]
    assert _search(log_probs, 1).best()[:2] == (_collapsed(path), starts)


def test_paths_add_up_to_beat_the_best_one():
    log_probs = _log_probs_of({"": 0.6, "a": 0.4}, {"": 0.6, "a": 0.4})
    assert [_search(log_probs, beam).best().text for beam in (1, 4)] == ["", "a"]


def test_fusion_decides_an_ambiguous_symbol_but_not_a_clear_one():
    fusion = ShallowFusion(WordLanguageModel({"ab": 50, "bb": 50}, 3), 0.5, 1.0)
    doubtful = _log_probs_of({"a": 1}, {"": 1}, {"a": 0.8, "b": 0.2})
    clear = _log_probs_of({"a": 1}, {"": 1}, {"a": 0.9999, "b": 0.0001})
    assert _search(doubtful, 8).best().text == "aa"
    assert _search(doubtful, 8, fusion).best().text == "ab"
    assert _search(clear, 8, fusion).best().text == "aa"


def test_a_symbol_is_timed_where_it_is_clearest():
    assert _search(_log_probs_of({"": 0.9, "a": 0.1}, {"": 1}, {"": 0.01, "a": 0.99}, {"b": 1}), 8).best()[:2] == (
        "ab",
        [2, 3],
    )


def test_a_long_recording_is_committed_as_it_goes():
    search = _search(_log_probs_of(*[{"a": 0.6, "b": 0.4}, {"": 1}] * 500), 8)
    assert search.best().text == "a" * 500
    assert len(search.committed) > 440
    assert {each.text[:440] for each, _ in search.ranked()} == {"a" * 440}
