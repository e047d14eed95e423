"""Scores against seqeval and scikit-learn, and intervals against the normal approximation."""

import json
import math
import random

import numpy as np
import pytest
from seqeval.metrics import accuracy_score, classification_report
from sklearn import metrics as oracle

from rnnkit.io.schemes import Scheme
from rnnkit.tasks import metrics

NAMES = {"f1": "f1-score", "precision": "precision", "recall": "recall", "support": "support"}


def assert_rows_equal(ours, theirs):
    for label, row in ours.items():
        assert row == pytest.approx({name: theirs[label][NAMES[name]] for name in row}), label


@pytest.mark.parametrize(("name", "seed"), [("BIO", 0), ("BIO", 1), ("BIO", 2), ("BIOES", 3)])
def test_span_scores_equal_seqevals(name, seed):
    rng, tagset = random.Random(seed), Scheme(name).tagset(["PER", "ARGM-LOC", "X"])
    gold = [rng.choices(tagset, k=rng.randint(1, 9)) for _ in range(200)]  # many are illegal
    predicted = [[tag if rng.random() < 0.8 else rng.choice(tagset) for tag in tags] for tags in gold]
    scores = metrics.tag_scores(gold, predicted, Scheme(name))
    report = classification_report(gold, predicted, output_dict=True)
    assert len(scores["per_label"]) == 3
    assert_rows_equal(scores["per_label"], report)
    assert_rows_equal({"micro avg": {key: scores[key] for key in ("f1", "precision", "recall")}}, report)
    assert scores["accuracy"] == pytest.approx(accuracy_score(gold, predicted))
    assert scores["interval"]["low"] < scores["f1"] < scores["interval"]["high"]


def test_plain_tags_and_no_spans():
    assert metrics.tag_scores([["N", "N", "V", "V"]], [["N", "N", "N", "V"]], Scheme("plain"))["f1"] == 0.75
    scores = metrics.tag_scores([["O"], []], [["O"], []], Scheme("BIO"))
    assert (scores["f1"], scores["accuracy"], scores["interval"]["high"]) == (0, 1, 0)


def test_class_scores_equal_scikit_learns():
    rng = random.Random(0)
    gold, predicted = rng.choices("abcd", k=300), rng.choices("abce", k=300)  # training lacked d
    scores = json.loads(json.dumps(metrics.class_scores(gold, predicted)))
    report = oracle.classification_report(gold, predicted, output_dict=True, zero_division=0)
    assert_rows_equal(scores["per_label"], report)
    assert (scores["accuracy"], scores["macro_f1"]) == pytest.approx(
        (report["accuracy"], report["macro avg"]["f1-score"])
    )
    assert scores["confusion"] == {"labels": list("abcde"), "counts": oracle.confusion_matrix(gold, predicted).tolist()}


def test_multilabel_scores_equal_scikit_learns():
    gold, predicted = np.random.default_rng(0).random((2, 200, 3)) < 0.4
    scores = metrics.multilabel_scores(*([np.array(list("abc"))[row] for row in side] for side in (gold, predicted)))
    assert scores["accuracy"] == pytest.approx(oracle.accuracy_score(gold, predicted))
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(oracle.f1_score(gold, predicted, average=average))


def test_regression_scores_equal_scikit_learns():
    gold, predicted = np.random.default_rng(0).normal(size=(2, 50))
    scores = metrics.regression_scores(gold, predicted)
    assert scores["rmse"] == pytest.approx(oracle.root_mean_squared_error(gold, predicted))
    assert scores["mae"] == pytest.approx(oracle.mean_absolute_error(gold, predicted))
    assert scores["r2"] == pytest.approx(oracle.r2_score(gold, predicted))
    assert metrics.regression_scores([0.1] * 3, [1, 2, 3])["r2"] == 0


def test_keyphrases_match_whatever_their_case_and_spacing():
    scores = metrics.keyword_scores([["Neural  net", "café"], ["a", "b"]], [["neural net", "CAFE\u0301"], ["c"]])
    assert (scores["precision"], scores["recall"]) == (2 / 3, 2 / 4)


def test_language_scores_weigh_tokens_not_items():
    scores = metrics.language_scores([3 * math.log(1 / 2), math.log(1 / 32)], [3, 1])
    assert (scores["bits_per_token"], scores["perplexity"]) == pytest.approx((2, 4))
    assert metrics.language_scores([-1.0], [1])["interval"] is None


@pytest.mark.parametrize("items", [1000, 20_000])
def test_the_interval_has_the_width_that_theory_gives(items):
    gold, predicted = ["a"] * items, ["a", "a", "a", "b"] * (items // 4)
    interval = metrics.class_scores(gold, predicted)["interval"]
    half = 1.96 * math.sqrt(0.75 * 0.25 / items)
    assert (interval["low"], interval["high"]) == pytest.approx((0.75 - half, 0.75 + half), abs=0.15 * half)
    assert metrics.class_scores(gold, predicted)["interval"] == interval


def test_the_confusion_matrix_of_many_labels_is_bounded_and_has_the_largest_confusions():
    labels = list(map(str, range(3000)))
    confusion = metrics.class_scores([*labels, "998", "998"], [*labels, "999", "999"], interval=False)["confusion"]
    assert len(confusion["labels"]) == len(confusion["counts"]) == 1000
    assert confusion["counts"][confusion["labels"].index("998")][confusion["labels"].index("999")] == 2
