"""Default hyperparameters change gradually with the data, and grow with it and with the time budget."""

from itertools import pairwise

import numpy as np
import pytest

from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.fitting import _ngram_size
from rnnkit.inputs.text.tokens import Tokenizer
from rnnkit.inputs.text.vectors.suggestion import suggested_vectors
from rnnkit.io.examples import ReadOptions
from rnnkit.tasks import task_named
from rnnkit.tasks.lm.defaults import language_defaults

WORDS = [f"w{number}" for number in range(20_000)]


def texts(count, words=300, once=0.0, length=20, unit="word"):
    """`count` texts that repeat so many `words`. The share `once` of the first 100 texts' tokens occur only once."""
    rows = [[WORDS[(row * length + at) % words] for at in range(length)] for row in range(100)]
    for place in range(round(once * 100 * length)):
        rows[place % 100][place // 100] = WORDS[-1 - place]
    return Tokenized(rows := (rows * (count // 100 + 1))[:count], rows, Tokenizer(unit))


def assert_gradual(table):
    """No number changes by more than half from one row to the next, apart from a rounding of small ones."""
    for before, after in pairwise(table):
        for name, value in before.items():
            if not isinstance(value, str | bool):
                slack = {"hidden": 32, "embedding": 32}.get(name, 1 if isinstance(value, int) else 0.05)
                assert abs(after[name] - value) <= max(0.5 * min(value, after[name]), slack), (name, before, after)


@pytest.mark.parametrize("task", ["tag", "classify", "regress", "keywords", "lm", "translate", "embed"])
def test_defaults_follow_the_amount_of_data_gradually(task):
    table = [task_named(task).defaults(texts(round(200 * 1.3**step)), {}) for step in range(20)]
    assert_gradual(table)
    assert [row["hidden"] for row in table] == sorted(row["hidden"] for row in table)


@pytest.mark.parametrize("task", ["tag", "classify", "regress", "keywords", "lm", "translate"])
def test_more_data_and_more_time_get_a_larger_network(task):
    defaults, large = task_named(task).defaults, texts(50_000)
    sizes = [
        defaults(data, budget)["hidden"] for data, budget in [(texts(500), {}), (large, {}), (large, {"minutes": 60})]
    ]
    assert sizes[0] < sizes[1] < sizes[2]


def test_no_file_size_caps_a_language_model():
    sample = texts(1000, words=2000)
    assert language_defaults(sample, {"minutes": 6000}, corpus_tokens=2 * 10**9)["hidden"] > 2000


def test_a_taggers_defaults_follow_the_share_of_rare_words_gradually():
    table = [task_named("tag").defaults(texts(100, once=share), {}) for share in np.arange(0, 0.2, 0.005)]
    assert_gradual(table)
    assert table[0]["dropout"] < table[-1]["dropout"]


def test_a_readers_defaults_follow_the_vocabulary_gradually():
    answer, table = task_named("answer"), []
    for step in range(16):
        words = WORDS[: round(70 * 1.3**step)]
        stories = [" ".join((words * 60)[at : at + 20]) + "." for at in range(0, 4000, 20)]
        data = answer.read([{"context": each, "question": "what?", "answer": "w1"} for each in stories], ReadOptions())
        inputs = list(map(answer.input_of, data.examples))
        table.append(answer.defaults(Tokenized.of(inputs, answer.fit_preprocessor(data, inputs, {})), {}))
    assert_gradual(table)
    assert table[0]["dropout"] < table[-1]["dropout"]


@pytest.mark.parametrize(("symbols", "size"), [(1, 16), (4, 11), (20, 5), (2000, 2)])
def test_a_smaller_alphabet_gets_longer_ngrams(symbols, size):
    assert _ngram_size(texts(100, words=symbols)) == size


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("where is the card that you sent", "all-MiniLM"),
        ("где моя новая карта", "multilingual"),
        ("A C G T " * 9, None),
    ],
)
def test_vectors_are_suggested_for_the_language(text, model):
    suggestion = suggested_vectors(Tokenized.of([text], Tokenizer("word")))
    assert model in suggestion if model else suggestion is None
