import math
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest

import rnnkit
from rnnkit.inputs.base import Tokenized
from rnnkit.options import Decoding
from rnnkit.tasks.lm.task import LanguageModel

ITEMS = ["abc", "abd", "ba"]


@pytest.fixture(scope="module")
def model():
    return rnnkit.train("lm", ITEMS * 100, hidden=24, epochs=15, quiet=True, threads=1)


def test_learns_the_distribution_of_items(model):
    assert [math.exp(result.log_prob) for result in model.predict(ITEMS)] == pytest.approx([1 / 3] * 3, abs=0.08)
    assert model.evaluate(ITEMS)["nll"] == pytest.approx(3 * math.log(3) / 11, abs=0.03)


def test_a_batch_equals_its_members(model):
    inputs = ["abc", "", "xyz", "ba"]
    alone = [model.predict(text).log_prob for text in inputs]
    assert [result.log_prob for result in model.predict(inputs)] == pytest.approx(alone, abs=1e-4)


def test_samples(model):
    assert set(model.sample(50, temperature=0.5, seed=1)) == set(ITEMS)
    assert model.sample(20, seed=2) == model.sample(20, seed=2)
    assert model.sample(2, prefix="b", temperature=0) == ["ba", "ba"]
    assert all(len(text) <= 2 and set(text) <= set("abcd") for text in model.sample(200, length=2, temperature=50))


def test_top_k_top_p_and_the_unknown_symbol(model):
    assert len(set(model.sample(30, temperature=5, top_k=1))) == 1
    assert set(model.sample(100, top_p=0.9, seed=0)) == set(ITEMS)
    assert any("<unk>" in text for text in model.sample(50, temperature=50, unknown=True, seed=0))
    assert model.sample(1, prefix="é?", length=0) == ["é?"]


def test_only_new_items(model, tmp_path):
    model.save(tmp_path / "model")
    new = rnnkit.load(tmp_path / "model").sample(30, temperature=4, only_new=True, seed=0)
    assert len(set(new) - {*ITEMS, ""}) == 30
    with pytest.raises(rnnkit.Error, match="only 0 new items of the 10"):
        model.sample(temperature=0, only_new=True)


def test_items_held_out_for_validation_are_not_new():
    names = ["".join(letters) for letters in product("abcd", repeat=3)]
    model = rnnkit.train("lm", names, epochs=1, quiet=True)
    assert model.task.new_among([*names, "ABC", "abcd"]) == ["abcd"]


@pytest.mark.parametrize(
    "options", [{"n": 0}, {"top_k": 0}, {"top_p": 0}, {"top_p": 1.5}, {"temperature": math.nan}, {"seed": -1}, {"k": 1}]
)
def test_bad_sampling_options(model, options):
    with pytest.raises(rnnkit.Error, match=next(iter(options)).replace("_", "-")):
        model.sample(**options)


def test_an_item_may_hold_line_feeds():
    model = rnnkit.train("lm", ["a\nb"] * 200, unit="char", hidden=16, quiet=True)
    assert model.sample(1, temperature=0) == ["a\nb"]


@pytest.mark.parametrize(
    ("lines", "unit", "tokens"),
    [
        (["i do n't see <unk> , u.s. 's"] * 9, "word", ["u.s.", "n't", "<unk>", ","]),
        (["Well, I see u.s. here!"] * 9, "word", ["u", ".", "s", ".", "n't", "<unk>", ","]),
        ([f"word number {number}" for number in range(9)], "char", list("u.s. n't <unk> ,")),
    ],
)
def test_the_unit_and_the_tokens_follow_the_data(lines, unit, tokens):
    tokenizer = LanguageModel.fit_tokenizer(lines, None)
    assert (tokenizer.unit, tokenizer.split("u.s. n't <unk> ,")) == (unit, tokens)


@pytest.fixture(scope="module")
def running_text():
    """Each line repeats the last word of the line before, so half of all words can only be known across lines."""
    words = np.random.default_rng(0).choice(["red", "green", "blue", "grey"], 3000)
    return "".join(f"{old} to {new}\n" for old, new in pairwise(words))


@pytest.fixture(scope="module")
def streamed(running_text):
    options = {"hidden": 32, "embedding": 16, "tied": True, "window": 8, "epochs": 8, "recurrent_dropout": 0.0}
    return rnnkit.train("lm", [running_text], stream=True, dropout=0.0, quiet=True, **options)


def test_a_stream_learns_across_lines(streamed, running_text):
    scores = streamed.evaluate([running_text])
    assert scores["tokens"] == 4 * running_text.count("\n")
    assert scores["bits_per_token"] == pytest.approx(2 / 4, abs=0.03)
    assert scores["interval"]["low"] <= scores["perplexity"] <= scores["interval"]["high"]
    (text,) = streamed.sample(1, prefix="red  to ", length=42, top_p=0.95, seed=0)
    lines = [line.split() for line in text.splitlines()]
    assert text.startswith("red  to " + lines[0][-1] + "\n")
    assert len(lines) == 11
    assert all(first[-1] == second[0] for first, second in pairwise(lines))
    with pytest.raises(rnnkit.Error, match="running text"):
        streamed.sample(only_new=True)


def test_scoring_through_windows_equals_one_pass(streamed, running_text):
    scores, whole = streamed.evaluate([running_text]), streamed.predict(running_text.removesuffix("\n"))
    assert whole.length == scores["tokens"] > 4096
    assert -whole.log_prob / whole.length == pytest.approx(scores["nll"], rel=1e-5)


def test_a_stream_model_ranks_sentences(streamed):
    right, wrong = streamed.predict(["red to blue", "red blue to"])
    assert right.log_prob > wrong.log_prob + 3


def test_training_carries_the_state_between_windows():
    """Every other window starts with an x, and only the carried state tells which letter follows that."""
    model = rnnkit.train("lm", ["axbx" * 300], stream=True, window=3, hidden=16, epochs=30, dropout=0.0, quiet=True)
    assert model.history.epochs[-1].train_loss < 0.5 * math.log(2) / 6


def test_tied_weights_are_saved_once_and_can_grow(streamed, running_text, tmp_path):
    assert [name for name, each in streamed.network.state_dict().items() if each.shape[:1] == (7,)] == [
        "encoder.embeddings",
        "head.bias",
    ]
    streamed.save(tmp_path / "model")
    assert rnnkit.load(tmp_path / "model").sample(seed=1) == streamed.sample(seed=1)
    grown = rnnkit.train("lm", [running_text.replace("grey", "pink")], start_from=streamed, epochs=2, quiet=True)
    assert grown.options.stream
    assert "pink" in grown.sample(1, seed=0)[0]


@pytest.mark.parametrize("options", [{"layers": 0}, {"layers": 2, "deep_output": 1, "tied": True}, {"unit": "subword"}])
@pytest.mark.filterwarnings("error::rnnkit.nn.recurrent.NotCompiledWarning")
def test_the_sampler_and_the_scorer_are_one_model(running_text, options):
    model = rnnkit.train("lm", [running_text[:4000]], stream=True, hidden=20, epochs=2, quiet=True, **options)
    samples = Counter(model.sample(4000, length=1, unknown=True, seed=0))
    tokenizer, tokens = model.task.features.tokenizer, model.task.features.vocabulary.tokens
    batch = model.task.batch(Tokenized(tokens, [[token] for token in tokens], tokenizer))
    log_probs, chances = model.backend.predict(batch, Decoding())["log_probs"][batch.inputs.starts], Counter()
    for token, log_prob in zip(tokens, log_probs, strict=True):
        chances[tokenizer.join([token])] += math.exp(log_prob)  # two subwords can be written alike
    assert {text: samples[text] / 4000 for text in chances} == pytest.approx(chances, abs=0.03)


@pytest.mark.parametrize("text", ["a", "\n\n\na", "one two\n"])
def test_tiny_running_texts(text):
    model = rnnkit.train("lm", [text], stream=True, epochs=2, quiet=True)
    assert math.isfinite(model.evaluate([text])["nll"])
    assert len(model.sample(3, length=5)) == 3


def test_training_cuts_a_very_long_item_and_scoring_does_not():
    items = ["abcd" * 10_000, "ab"]
    model = rnnkit.train("lm", items, hidden=8, epochs=1, quiet=True)
    batch = model.task.batch(model.task.split(items), items)
    taken = [batch.take(group) for group in batch.groups(model.options.batch_tokens, np.random.default_rng(0))]
    assert max(each.inputs.lengths.sum() for each in taken) <= 5000
    pairs = Counter(
        pair for each in taken for pair in zip(each.inputs.values, each.targets["next"].values, strict=True)
    )
    assert pairs == Counter(zip(batch.inputs.values, batch.targets["next"].values, strict=True))
    assert [part.inputs.lengths.tolist() for part in batch.parts(4096)] == [[40_001], [3]]


def test_a_model_of_subwords_writes_only_characters_that_it_saw(running_text):
    model = rnnkit.train("lm", [running_text[:400]], stream=True, unit="subword", hidden=8, epochs=1, quiet=True)
    assert set("".join(model.sample(temperature=50, seed=0))) <= set(running_text)
