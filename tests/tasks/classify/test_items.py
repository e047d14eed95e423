"""classify and regress, on synthetic text."""

import pickle
import random
from dataclasses import asdict

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeCV

import rnnkit
from rnnkit.tasks.classify.task import Classification, Classify

SMALL = {"hidden": 24, "embedding": 24, "quiet": True, "threads": 1}
FILLER = ["the", "film", "was", "rather", "and", "it", "seemed", "to", "me"]
TOPICS = {"sport": ["goal", "match"], "food": ["soup", "bread"], "money": ["bank", "loan"]}


def about(topics, rng, length=6):
    words = rng.choices(FILLER, k=length) + [rng.choice(TOPICS[topic]) for topic in topics]
    return " ".join(rng.sample(words, len(words)))


def topical(count, seed=0, length=6):
    rng = random.Random(seed)
    return [(about([topic], rng, length), topic) for topic in rng.choices(list(TOPICS), k=count)]


@pytest.mark.parametrize("options", [{}, {"unit": "char"}, {"unit": "subword"}, {"layers": 0}, {"direct": False}])
def test_classifier_learns(options, tmp_path):
    rnnkit.train("classify", topical(300), epochs=8, **SMALL, **options).save(tmp_path / "model")
    model = rnnkit.load(tmp_path / "model")
    assert model.evaluate(topical(100, seed=1))["accuracy"] > 0.95
    assert model.predict([["it", "was", "the", "soup"]])[0].label == "food"


def test_probabilities_are_ranked_and_can_be_cut_to_the_top():
    model = rnnkit.train("classify", topical(200), epochs=5, **SMALL)
    empty, result, _ = model.predict(["", "the bank was", "soup " * 3000])
    assert sum(result.probabilities.values()) == pytest.approx(1)
    assert list(result.probabilities.values()) == sorted(result.probabilities.values(), reverse=True)
    assert model.predict("the bank was", top=1).probabilities == pytest.approx(
        {"money": result.probabilities["money"]}, abs=1e-5
    )
    assert (empty.label, empty.labels, empty.probabilities) == (None, [], {})


def test_several_labels_an_item():
    rng = random.Random(0)
    data = [(about(topics, rng), topics) for topics in (rng.sample(list(TOPICS), rng.randrange(3)) for _ in range(500))]
    model = rnnkit.train("classify", data[:400], epochs=15, **SMALL)
    assert model.evaluate(data[400:])["micro_f1"] > 0.95
    both, neither = model.predict(["the goal was rather soup to me", "it was rather the film"])
    assert (sorted(both.labels), neither.labels) == (["food", "sport"], [])


def test_balance_favours_the_rare_class():
    data = [("same words", "common")] * 180 + [("same words", "rare")] * 20
    plain, balanced = (rnnkit.train("classify", data, epochs=20, balance=flag, **SMALL) for flag in (False, True))
    assert plain.predict("same words").probabilities["rare"] == pytest.approx(0.1, abs=0.05)
    assert balanced.predict("same words").probabilities["rare"] == pytest.approx(0.5, abs=0.1)


def test_one_word_decides_a_long_document():
    model = rnnkit.train("classify", topical(150, length=400), epochs=40, **SMALL)
    assert model.evaluate(topical(30, seed=1, length=1500))["accuracy"] > 0.9


def test_many_labels_and_more_of_them_later():
    def data(labels):
        return [(f"{filler} item{label}", f"label{label}") for label in labels for filler in FILLER]

    first = rnnkit.train("classify", data(range(20)), epochs=5, **SMALL)
    second = rnnkit.train("classify", data(range(60)), start_from=first, epochs=20, quiet=True)
    assert second.evaluate(data(range(60)))["accuracy"] > 0.95


def test_vectors_reach_unseen_words_and_travel_in_the_model(tmp_path):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefgh"), 8)) for _ in range(300)]
    table = rng.normal(size=(300, 5)) * 0.2 + np.arange(300)[:, None] % 2 - 0.5
    file = tmp_path / "vectors.txt"
    file.write_text("".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(words, table, strict=True)))
    data = [(f"a {word}", str(number % 2)) for number, word in enumerate(words)]
    rnnkit.train("classify", data[:200], vectors=file, epochs=10, **SMALL).save(tmp_path / "model")
    file.unlink()
    assert rnnkit.load(tmp_path / "model").evaluate(data[200:])["accuracy"] > 0.95


def review(rng):
    """A score in large units, in which "not" flips all that follows it."""
    words = rng.choices(["good", "bad", "not", *FILLER[:3]], [3, 3, 1, 1, 1, 1], k=10)
    sign, score = 1, 0
    for word in words:
        sign = -sign if word == "not" else sign
        score += sign * {"good": 1, "bad": -1}.get(word, 0)
    return " ".join(words), 5000 + 100 * score


def test_regress_beats_ridge_where_order_matters():
    rng = random.Random(0)
    train, test = [review(rng) for _ in range(2000)], [review(rng) for _ in range(300)]
    vectorizer = TfidfVectorizer(ngram_range=(1, 2))
    ridge = RidgeCV().fit(
        vectorizer.fit_transform([text for text, _ in train]).toarray(), [value for _, value in train]
    )
    errors = ridge.predict(vectorizer.transform([text for text, _ in test]).toarray()) - [value for _, value in test]
    scores = rnnkit.train("regress", train, quiet=True, threads=1, epochs=20).evaluate(test)
    assert scores["rmse"] < 0.5 * np.sqrt(np.mean(errors**2))
    assert scores["r2"] > 0.9


@pytest.mark.parametrize(
    ("task", "data", "message"),
    [
        ("classify", [("a", "x"), ("b", "x")], "at least two different labels"),
        ("regress", [("a", 1), ("b", 1.0)], "at least two different numbers"),
        ("keywords", [("some text", ["absent"])], "no keyword occurs in its text"),
    ],
)
def test_nothing_to_learn_is_refused(task, data, message):
    with pytest.raises(rnnkit.DataError, match=message):
        rnnkit.train(task, data, quiet=True)


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_result_that_is_not_yet_ranked_acts_like_one_that_is(multi_label):
    task = Classify(None, ["a", "b", "c"], [1.0] * 3, multi_label)
    scores = np.array([[1.0, 2.0, -1.0]])
    a, b, c = (1 / (1 + np.exp(-scores[0])) if multi_label else np.exp(scores[0]) / np.exp(scores).sum()).tolist()

    def fresh():
        return task.results(None, {"scores": scores})[0]

    assert list(fresh().probabilities) == ["b", "a", "c"]
    expected = Classification("b", ["b", "a"] if multi_label else ["b"], pytest.approx({"b": b, "a": a, "c": c}))
    assert fresh() == pickle.loads(pickle.dumps(fresh())) == Classification(**asdict(fresh())) == expected
    assert fresh().top(2).probabilities == fresh().top(3).top(2).probabilities == pytest.approx({"b": b, "a": a})
    assert not hasattr(fresh(), "probability")


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_regression_is_the_same_on_labels_of_any_size(scale):
    def scores(scale):
        data = [(f"{word} film", value * scale) for value, word in enumerate(FILLER)] * 7
        return rnnkit.train("regress", data, epochs=2, **SMALL).evaluate(data)

    scaled, plain = scores(scale), scores(1)
    found = scaled["r2"], scaled["rmse"] / scale, scaled["mae"] / scale, scaled["interval"]["high"] / scale
    assert found == pytest.approx((plain["r2"], plain["rmse"], plain["mae"], plain["interval"]["high"]), rel=1e-3)
