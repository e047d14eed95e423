"""All the stories, tones and pictures here are synthetic."""

import pickle
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import rnnkit
from rnnkit import limits
from rnnkit.tasks.answer.choices import overlap_features
from rnnkit.tasks.answer.reader import Question
from rnnkit.tasks.answer.task import _replace_audio_with_text

NAMES = ["Ann", "Bo", "Cy", "Di", "Ed"]
PLACES = ["park", "shop", "barn", "mill", "Old Town", "bus stop"]


def stories(count, seed=0, names=NAMES, places=PLACES):
    """People move about, and a question asks where one is, who may not be in the story."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        moves = [(draw.choice(names), draw.choice(places)) for _ in range(draw.randint(2, 5))]
        name = draw.choice([draw.choice(names), draw.choice(moves)[0]])
        context = [f"{who} {draw.choice(['went', 'ran'])} to the {where}." for who, where in moves]
        rows.append({"context": context, "question": f"Where is {name}?", "answer": dict(moves).get(name, "away")})
    return rows


def shopping(count, seed):
    """One or two of four choices are in the context."""
    draw, words, rows = random.Random(seed), [f"{number}item" for number in range(300)], []
    for _ in range(count):
        choices, size = draw.sample(words, 4), draw.randint(1, 2)
        context = f"It rained. We bought {' and '.join(choices[:size])}. We went home."
        question = ["What was bought?", "Which two were bought?"][size - 1]
        rows.append({"context": context, "question": question, "choices": sorted(choices), "answer": choices[:size]})
    return rows


@pytest.fixture(scope="module")
def reader():
    return rnnkit.train("answer", stories(500), hops=2, epochs=12, quiet=True)


@pytest.fixture(scope="module")
def chooser():
    return rnnkit.train("answer", shopping(160, 0), valid=shopping(30, 1), hops=1, epochs=5, quiet=True)


def test_it_answers_with_words_and_phrases_of_the_context_and_with_known_answers(reader):
    assert reader.evaluate(stories(100, 1))["accuracy"] > 0.9
    assert reader.task.features.answers == ["away"]


def test_it_answers_with_words_that_it_never_saw_about_people_that_it_never_met(reader):
    rows = stories(100, 2, ["Zoe", "Yves", "Xia", "Wim"], ["zoo", "quay", "attic", "Louvre"])
    scores = reader.evaluate(rows)
    assert scores["accuracy"] > 0.8
    assert "unseen_labels" not in scores
    assert reader.predict({"context": "Zoe went to the LOUVRE.", "question": "Where is zoe?"}).answer == "LOUVRE"


def test_it_shows_the_sentence_that_it_relied_on(reader):
    rows = [row for row in stories(60, 3) if row["answer"] in PLACES]
    found = 0
    for row, reply in zip(rows, reader.predict(rows), strict=True):
        assert all(row["context"][each.index] == each.text for each in reply.sentences)
        name = row["question"].split()[-1][:-1]
        last = max(index for index, text in enumerate(row["context"]) if text.startswith(name))
        found += reply.sentences[0].index == last
    assert found > 0.8 * len(rows)


def test_an_answer_that_cannot_be_given_is_an_error_and_is_listed(reader):
    scores = reader.evaluate([{"context": "Ann went to the park.", "question": "Where is Bo?", "answer": "unclear"}])
    assert (scores["accuracy"], scores["unseen_labels"]) == (0, ["unclear"])


def test_a_reader_of_open_questions_keeps_to_choices_when_it_is_given_some(reader):
    context = "Ann went to the park. Bo ran to the shop."
    reply = reader.predict({"context": context, "question": "Where is Ann?", "choices": ["shop", "park"]})
    assert list(reply.probabilities) == ["park", "shop"]
    assert sum(reply.probabilities.values()) == pytest.approx(1)


def test_all_the_right_choices_are_picked(chooser):
    rows = shopping(60, 2)
    scores = chooser.evaluate(rows)
    assert min(scores["accuracy"], scores["single_answer_accuracy"]) > 0.9
    assert {reply.sentences[0].index for reply in chooser.predict(rows)} == {1}
    with pytest.raises(rnnkit.Error, match="picks among choices, but none were given"):
        chooser.predict({"context": "We bought tea.", "question": "What?"})


@pytest.mark.parametrize("name", ["reader", "chooser"])
def test_a_reply_is_the_same_alone_in_a_batch_and_after_saving(name, request, tmp_path):
    model = request.getfixturevalue(name)
    empty = [{"context": context, "question": ""} for context in ("", ["", "It rained."], "?")]
    rows = [*shopping(3, 4), *(row | {"choices": ["a", "b"]} for row in empty)]
    rows += stories(4, 4) + empty if name == "reader" else []
    model.save(tmp_path / "model.rnn")
    together = model.predict(rows)
    assert (
        rnnkit.load(tmp_path / "model.rnn").predict(rows) == pickle.loads(pickle.dumps(model)).predict(rows) == together
    )
    for alone, reply in zip(map(model.predict, rows), together, strict=True):
        assert alone.probabilities == pytest.approx(reply.probabilities, abs=1e-4)
        assert [each.index for each in alone.sentences] == [each.index for each in reply.sentences]


def test_the_linear_model_scores_a_question_once_without_changing_it_or_keeping_it_alive(chooser, monkeypatch):
    task, sizes = chooser.task, []

    def counted(features, questions):
        sizes.append(len(questions))
        return overlap_features(features, questions)

    monkeypatch.setattr("rnnkit.tasks.answer.choices.overlap_features", counted)
    tokenized = task.split(task.check_inputs(shopping(5, 7)))
    outputs = chooser.backend.predict(task.batch(tokenized), task.decoding_class())
    before = [dict(vars(question)) for question in tokenized.sequences]
    assert task.results(tokenized, outputs) == task.results(tokenized, outputs)
    assert sizes == [5]
    assert [vars(question) for question in tokenized.sequences] == before
    reference = weakref.ref(tokenized.sequences[0])
    del tokenized
    assert reference() is None


def test_training_goes_on_with_new_words_and_answers(reader):
    more = [{"context": "Ann went to the park.", "question": "Why was that?", "answer": "unclear"}] * 20
    model = rnnkit.train("answer", stories(20, 5) + more, start_from=reader, epochs=4, quiet=True)
    assert model.task.features.answers == [*reader.task.features.answers, "unclear"]
    assert model.evaluate(stories(50, 6) + more[:1])["accuracy"] > 0.7


def test_what_cannot_be_learned_or_read_is_refused(reader):
    with pytest.raises(rnnkit.Error, match="at least two different answers"):
        rnnkit.train("answer", [{"context": "Ann left.", "question": "Did she?", "answer": "yes"}] * 3, quiet=True)
    with pytest.raises(rnnkit.Error, match="the most is 100,000"):
        reader.predict({"context": "a " * (limits.CONTEXT_TOKENS + 1), "question": "Why?"})
    with pytest.raises(rnnkit.Error, match="--transcriber"):
        reader.predict({"audio": (np.zeros(800), 8000), "question": "Why?"})


def _tones(draw):
    first, last = draw.permutation(["low", "mid", "high"])[:2]
    hertz = {"low": 300, "mid": 1000, "high": 2500}
    sound = np.concatenate([np.sin(np.arange(1600) * hertz[name] * np.pi / 4000) / 4 for name in (first, last)])
    return {"audio": (sound, 8000)}, {"Which came first?": first, "Which came last?": last}


def _squares(draw):
    picture, colour, side = np.zeros((32, 32, 3), np.uint8), draw.integers(3), draw.integers(2)
    picture[8:20, 2 + 16 * side : 14 + 16 * side, colour] = draw.integers(128, 256)
    return {"image": picture}, {"What colour?": ["red", "green", "blue"][colour], "Where?": ["left", "right"][side]}


@pytest.mark.parametrize("example", [_tones, _squares])
def test_it_learns_from_media_and_encodes_each_once(example):
    draw = np.random.default_rng(0)
    made = [example(draw) for _ in range(60)]
    rows = [media | {"question": text, "answer": answer} for media, asked in made for text, answer in asked.items()]
    small = {"hidden": 24, "embedding": 24, "dropout": 0.0, "learning_rate": 0.006}
    model = rnnkit.train("answer", rows[20:], valid=rows[:20], epochs=25, quiet=True, **small)
    encoded = []
    model.network.encoder.media.register_forward_hook(lambda _, inputs, __: encoded.append(len(inputs[0].lengths)))
    assert model.evaluate(rows[:20])["accuracy"] > 0.9
    assert encoded == [10]
    assert model.predict(rows[3]).probabilities == pytest.approx(model.predict(rows)[3].probabilities, abs=1e-4)


def test_a_broken_image_is_skipped_in_training_with_all_its_questions(tmp_path, capsys):
    (broken := tmp_path / "broken.png").write_bytes(b"no picture")
    draw = np.random.default_rng(0)
    pictures = [broken, *(_squares(draw)[0]["image"] for _ in range(3))]
    rows = [{"image": picture, "question": word, "answer": word} for picture in pictures for word in ("a", "b")]
    model = rnnkit.train("answer", rows, epochs=1)
    assert "skipped 2 of 8" in capsys.readouterr().err
    with pytest.raises(rnnkit.Error, match=r"broken\.png"):
        model.predict(rows)


def test_each_recording_is_transcribed_once_and_read_as_text(tmp_path):
    calls = []

    def transcribe(paths):
        calls.append(paths)
        return [f"This is {path.stem}. Goodbye." for path in paths]

    written = Question("Who?", ("Nobody.",))
    a, b = (Question("Who?", tmp_path / f"{name}.wav", "audio") for name in "ab")
    heard_a, heard_b = (Question("Who?", (f"This is {name}.", "Goodbye.")) for name in "ab")
    transcriber = SimpleNamespace(predict=lambda audio: [SimpleNamespace(text=text) for text in transcribe(audio)])
    assert _replace_audio_with_text([a, written, b, a], transcriber) == [heard_a, written, heard_b, heard_a]
    assert calls == [[a.context, b.context]]
