import random
from unicodedata import normalize

import pytest

import rnnkit
from rnnkit.data.demo import travel_sentences
from rnnkit.io.schemes import Scheme

SMALL = {"hidden": 32, "embedding": 24, "quiet": True, "threads": 1}


@pytest.fixture(scope="module")
def travel():
    return rnnkit.train("tag", travel_sentences(1200), epochs=10, quiet=True, threads=1)


def slots(result):
    return [(span.label, span.text) for span in result.spans]


def test_context_decides_the_slot(travel):
    arrive, leave = travel.predict(["arrive Taipei on November 2", "leave Taipei on November 2"])
    assert slots(arrive) == [("destination", "Taipei"), ("arrival_date", "November 2")]
    assert slots(leave) == [("departure", "Taipei"), ("departure_date", "November 2")]
    scores = travel.evaluate(travel_sentences(200, seed=1))
    assert scores["f1"] > 0.9
    assert scores["interval"]["low"] <= scores["f1"] <= scores["interval"]["high"]


def test_offsets_index_the_users_own_text(travel):
    text = normalize("NFD", "  leave \t Bogotá on November\u00a02 ")
    result = travel.predict(text)
    assert [text[span.start : span.end] for span in result.spans] == [normalize("NFD", "Bogotá"), "November\u00a02"]
    assert all(0 < span.confidence <= 1 for span in result.spans)
    assert result.tags == travel.predict(normalize("NFC", text)).tags


def test_a_batch_equals_its_members(travel):
    inputs = ["", ["leave", "Oslo"], *(" ".join(example.tokens) for example in travel_sentences(700, seed=2)), " ", []]
    results = travel.predict(inputs)
    assert results[0].tags == results[-1].tags == results[-2].spans == []
    for number in 0, 1, 2, 400, 701, 703:
        alone = travel.predict([inputs[number]])[0]
        assert (alone.tokens, alone.tags, slots(alone)) == (
            results[number].tokens,
            results[number].tags,
            slots(results[number]),
        )
        assert [s.confidence for s in alone.spans] == pytest.approx(
            [s.confidence for s in results[number].spans], abs=1e-4
        )


@pytest.mark.parametrize("name", ["BIO", "IOB1", "IO", "BIOES", "BMES", "BILOU", "BIO B_*", "unprefixed"])
def test_even_an_untrained_tagger_is_legal_in_the_users_scheme(name):
    scheme, rng = Scheme(name), random.Random(0)
    tags = scheme.tags([(0, 3, "A"), (3, 4, "A"), (6, 8, "B"), (9, 10, "B")], 18)
    model = rnnkit.train("tag", [(rng.choices("abcd", k=18), tags)] * 4, epochs=1, learning_rate=1e-9, **SMALL)
    results = model.predict([rng.choices("abcd", k=size) for size in range(1, 40)])
    assert any(result.spans for result in results)
    for result in results:
        chunks = scheme.spans(result.tags)
        assert scheme.tags(chunks, len(result.tags)) == result.tags
        assert slots(result) == [(label, " ".join(result.tokens[start:end])) for start, end, label in chunks]


def test_plain_tags_and_unseen_words():
    rng = random.Random(0)

    def sentence():
        endings = rng.choices(["ing", "tion", "ly"], k=5)
        words = ["".join(rng.choices("bcdkmprs", k=5)) + ending for ending in endings]
        return words, [{"ing": "VERB", "tion": "NOUN", "ly": "ADV"}[ending] for ending in endings]

    model = rnnkit.train("tag", [sentence() for _ in range(100)], **SMALL)
    assert model.evaluate([sentence() for _ in range(50)])["accuracy"] > 0.98


def test_chinese_needs_no_segmenter():
    def example(name, city):
        return list(f"{name}住在{city}"), ["B-PER", "E-PER", "O", "O", "B-LOC", "E-LOC"]

    data = [example(name, city) for name in ("张三", "李四", "王五") for city in ("北京", "上海", "台北")]
    model = rnnkit.train("tag", data, epochs=15, **SMALL)
    assert model.options.unit == "char"
    assert slots(model.predict("李三住在上海")) == [("PER", "李三"), ("LOC", "上海")]


def test_intent_and_slots_in_one_model():
    data = [(*example[:2], "both" if len(set(example.tags)) > 4 else "one") for example in travel_sentences(600)]
    model = rnnkit.train("tag", data[:500], epochs=25, **SMALL)
    scores = model.evaluate(data[500:])
    assert scores["f1"] > 0.85
    assert scores["label_accuracy"] > 0.8
    result = model.predict("leave Taipei")
    assert result.label == "one"
    assert sum(result.probabilities.values()) == pytest.approx(1)


def test_labels_that_training_lacks_are_listed_errors():
    valid = [(["a", "b", "c", "d"], ["B-X", "O", "B-NEW", "I-NEW"]), (["a", "a"], ["B-X", "I-X"])]
    model = rnnkit.train("tag", [(["a", "b"], ["B-X", "O"])] * 8, valid=valid, epochs=2, **SMALL)
    scores = model.evaluate(valid)
    assert scores["unseen_labels"] == ["NEW"]
    assert scores["per_label"]["NEW"]["recall"] == 0


def test_starting_from_a_model_keeps_it_and_adds_words_and_labels(travel):
    new = [(["fly", "with", airline], ["O", "O", "B-airline"]) for airline in ("Zipair", "Qantas", "Aeroflot")] * 10
    inputs = [example.tokens for example in travel_sentences(30, seed=3)]
    before = travel.predict(inputs)
    untouched = rnnkit.train("tag", new, start_from=travel, epochs=1, learning_rate=1e-9, quiet=True)
    assert [result.tags for result in untouched.predict(inputs)] == [result.tags for result in before]
    model = rnnkit.train("tag", new + travel_sentences(40), start_from=travel, epochs=12, quiet=True)
    assert slots(model.predict("fly with Qantas")) == [("airline", "Qantas")]
    assert model.evaluate(travel_sentences(100, seed=1))["f1"] > 0.85
    assert travel.predict(inputs) == before
    with pytest.raises(rnnkit.OptionError, match="--hidden is 7, but the model to start from has 128"):
        rnnkit.train("tag", new, start_from=travel, hidden=7)
