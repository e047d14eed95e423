import random

import pytest

import rnnkit


def document(rng):
    first, second = ("".join(rng.choices("bcdfgh", k=4)) + ending for ending in ("al network", "ism"))
    return f"On {first.capitalize()}\nWe study the {first}, and it is a kind of {second}.", [first, second]


@pytest.fixture(scope="module")
def model():
    rng = random.Random(0)
    return rnnkit.train("keywords", [document(rng) for _ in range(200)], hidden=24, epochs=10, quiet=True, threads=1)


def test_finds_unseen_phrases(model):
    rng = random.Random(1)
    assert model.evaluate([document(rng) for _ in range(30)])["f1"] > 0.95


def test_phrases_are_ranked_distinct_and_as_written(model):
    text = "On Neural  network\nWe study the Neural network, and it is a kind of bdfgism."
    empty, result, short = model.predict(["", text, "On"])
    assert sorted(result.keywords) == ["Neural network", "bdfgism"]
    assert result.confidences == sorted(result.confidences, reverse=True)
    assert min(result.confidences) >= model.task.threshold
    assert empty.keywords == short.keywords == []


def test_a_document_gets_the_same_confidences_alone_and_in_a_batch(model):
    texts = ["We study the bcdfal network and the bcdfal", "network We study the hhgfism", "", "bcdfal network"]
    for alone, together in zip(map(model.predict, texts), model.predict(texts), strict=True):
        assert alone.keywords == together.keywords
        assert alone.confidences == pytest.approx(together.confidences, abs=1e-5)


def test_a_word_can_be_a_keyword_for_being_repeated():
    def repeating(rng):
        words = rng.sample([first + second for first in "bcdfghjk" for second in "aeiou"], 12)
        return " ".join(rng.sample(words + words[:1] * 2, 14)), words[:1]

    rng = random.Random(0)
    model = rnnkit.train("keywords", [repeating(rng) for _ in range(300)], hidden=8, quiet=True, threads=1)
    assert model.evaluate([repeating(rng) for _ in range(30)])["f1"] > 0.9
