import random

import numpy as np
import pytest

from rnnkit.inputs.text import memo
from rnnkit.inputs.text.features import FeatureTable, HashedFeatures
from rnnkit.inputs.text.index import FeatureIndex
from rnnkit.inputs.text.tokens import Tokenizer


def arrays(inputs):
    for words, weights, phrases in (inputs.embedded, inputs.linear):
        yield from (words.values, words.lengths, weights, phrases)


@pytest.mark.parametrize("capacity", [5, 1000])
def test_recalled_features_equal_computed_ones(monkeypatch, capacity):
    rng = random.Random(0)
    texts = [["".join(rng.choices("abÉ中1", k=rng.randint(0, 3))) for _ in range(rng.randint(0, 6))] for _ in range(80)]
    tables = FeatureTable(FeatureIndex.empty(), []), FeatureTable(FeatureIndex.empty(), [[-1, 0]])
    features = HashedFeatures(Tokenizer("word"), *tables).extended(texts[:5], 1000, 1000)
    features.encode(texts[40:41])
    features = features.extended(texts[40:50], 1000, 1000)  # what was remembered is now out of date

    monkeypatch.setattr(memo, "_CAPACITY", capacity)
    recalled = [features.encode([text]) for text in texts]
    monkeypatch.setattr(memo, "_MAX_WORDS", 0)
    for text, inputs in zip(texts, recalled, strict=True):
        for ours, computed in zip(arrays(inputs), arrays(features.encode([text])), strict=True):
            np.testing.assert_array_equal(ours, computed, strict=True)
