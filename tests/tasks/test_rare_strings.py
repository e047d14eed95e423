"""A string that occurs once in the training data is not stored in the model, and can still be read and written."""

import numpy as np
import pytest
from toy_speech import utterances
from toy_tasks import SENTENCES, SMALL, TEXTS, story

import rnnkit
from rnnkit.inputs.text.vocabulary import UNKNOWN
from rnnkit.storage.modelfile import read_onnx, read_state

SECRETS = ["Zq7hunterKX", "4929173550268841", "ΩЖΔЯΘ"]
PLANTED = f"use {' and '.join(SECRETS)}"
LINES = [*TEXTS[:20] * 8, PLANTED]
DATA = {
    "lm": LINES,
    "embed": LINES,
    "translate": [(f"{text} {'so ' * (at // 20)}", text) for at, text in enumerate(LINES)],
    "classify": [(text, str("leave" in text)) for text in LINES],
    "regress": [(text, len(text)) for text in LINES],
    "keywords": [(text, text.split()[1:2]) for text in LINES],
    "tag": [*SENTENCES, (PLANTED.split(), ["O"] * len(PLANTED.split()))],
    "answer": [*map(story, range(12)), {"context": PLANTED, "question": "Use what?", "answer": SECRETS[0]}],
}


def strings_in(state):
    """Every string of a saved state. A list of tokens is also joined, in case their order spells something."""
    if isinstance(state, np.ndarray):
        yield state.tobytes().decode(errors="ignore")
    elif isinstance(state, str):
        yield state
    elif isinstance(state, dict | list):
        found = [text for part in (state.values() if isinstance(state, dict) else state) for text in strings_in(part)]
        yield from [*found, "".join(found)]


def assert_keeps_no(secrets, path, state):
    contents = [path.read_bytes().decode(errors="ignore"), *strings_in(state["task"])]
    parts = {secret[at : at + 5] for secret in secrets for at in range(len(secret) - 4)}
    assert not [part for part in parts if any(part in text for text in contents)]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        *((task, {}) for task in DATA),
        *((task, {"unit": unit}) for task in ("lm", "embed") for unit in ("word", "subword", "char")),
        ("lm", {"stream": True}),
        ("translate", {"unit": "word", "target_unit": "word"}),
        ("classify", {"unit": "subword"}),
    ],
    ids=str,
)
def test_a_model_file_holds_no_string_that_occurred_once(task, options, tmp_path):
    model = rnnkit.train(task, DATA[task], valid=DATA[task][:3], **SMALL | options | {"epochs": 1})
    model.save(path := tmp_path / "model.rnn")
    assert_keeps_no(SECRETS, path, read_state(path))


@pytest.mark.parametrize("unit", ["word", "subword"])
def test_further_training_and_export_store_none_either(unit, tmp_path):
    pytest.importorskip("onnx")
    first = rnnkit.train("lm", TEXTS, unit=unit, **SMALL)
    rnnkit.train("lm", LINES, valid=LINES[:3], start_from=first, epochs=1, quiet=True).export(
        path := tmp_path / "m.onnx"
    )
    assert_keeps_no(SECRETS, path, read_onnx(path)[1])


def test_a_transcriber_counts_the_words_that_occurred_once_and_does_not_list_them(tmp_path):
    spoken = utterances(12)
    spoken[0] = (max((audio for audio, _ in spoken), key=lambda audio: len(audio[0])), "qwzyx")
    rnnkit.train("transcribe", spoken, **SMALL | {"epochs": 1}).save(path := tmp_path / "model.rnn")
    assert_keeps_no(["qwzyx"], path, read_state(path))
    assert rnnkit.load(path).task.singletons >= 1


@pytest.mark.parametrize("task", ["lm", "embed"])
@pytest.mark.parametrize("unit", ["word", "subword"])
def test_rare_strings_are_spelled_and_not_lost(task, unit, tmp_path):
    rnnkit.train(task, LINES, valid=LINES[:3], unit=unit, **SMALL | {"epochs": 1}).save(tmp_path / "model.rnn")
    features = rnnkit.load(tmp_path / "model.rnn").task.features
    for text in (PLANTED, "use Zq7X and 9294"):
        numbers = list(features.vocabulary.numbers(features.tokenizer.split(text)))
        assert UNKNOWN not in numbers
        assert features.tokenizer.join(features.vocabulary.decode(numbers)) == text


def test_a_spelled_word_counts_once_towards_perplexity():
    model = rnnkit.train("lm", LINES, valid=LINES[:3], unit="word", **SMALL | {"epochs": 1})
    spelled, whole = model.predict([f"leave {SECRETS[0]}", "leave leave"])
    assert spelled.length == whole.length == 3
    assert spelled.log_prob < whole.log_prob - len(SECRETS[0])
