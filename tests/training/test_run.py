"""What a run holds out, takes over from an earlier model, and keeps of the user's text."""

import pytest

import rnnkit
from rnnkit.data.demo import travel_sentences

QUICK = {"epochs": 1, "hidden": 8, "embedding": 8, "quiet": True}
UNCHANGED = {"epochs": 1, "learning_rate": 1e-9, "quiet": True}


def test_the_validation_slice_leaves_every_type_to_train_on():
    rare = [([f"word{number}", "here"], [f"B-T{number}", "O"]) for number in range(30)]
    examples = rare + [(["just", "Bob"], ["O", "B-PER"])] * 30
    assert "unseen_labels" not in rnnkit.train("tag", examples, **QUICK).evaluate(examples)


def test_the_validation_slice_leaves_every_second_label_to_train_on():
    examples = [(f"text {number}", ["a", f"rare{number}"] if number % 2 else ["a"]) for number in range(60)]
    assert len(rnnkit.train("classify", examples, **QUICK).task.labels) == 31


def test_nothing_is_tuned_on_the_training_data():
    model = rnnkit.train("classify", [("good", "up"), ("bad", "down")] * 20, **QUICK)
    assert tuple(model.task.blend) == (0.5, 0.5)


def test_a_regressor_keeps_its_scale():
    model = rnnkit.train("regress", [("awful film", 1), ("great film", 5)] * 10, quiet=True)
    continued = rnnkit.train("regress", [("fine", 5.0), ("nice", 5.0)], start_from=model, **UNCHANGED)
    assert continued.predict("awful film").value == pytest.approx(model.predict("awful film").value, abs=0.2)


@pytest.mark.parametrize("tags", [["O", "B-L", "E-L"], ["O", "O", "O"]])
def test_a_tagger_keeps_its_scheme(tags):
    model = rnnkit.train("tag", [(["in", "New", "York", "City", "Rome"], ["O", "B-L", "M-L", "E-L", "S-L"])], **QUICK)
    assert rnnkit.train("tag", [(["in", "Hong", "Kong"], tags)], start_from=model, **UNCHANGED).task.scheme == "BMES"


def test_only_a_model_can_be_started_from():
    with pytest.raises(rnnkit.OptionError, match="start_from"):
        rnnkit.train("tag", travel_sentences(5), start_from=3)


def test_a_taggers_file_spells_out_no_token_and_no_folder(tmp_path):
    (vectors := tmp_path / "vectors.txt").write_text("mail 1 0\nto 0 1\nsend 1 1\n")
    model = rnnkit.train("tag", [(["mail", "bob@corp.com"], ["O", "B-ADDRESS"])], vectors=vectors, **QUICK)
    model.save(path := tmp_path / "model.rnn")
    assert b"bob@corp.com" not in path.read_bytes()
    assert tmp_path.name.encode() not in path.read_bytes()
    assert rnnkit.load(path).predict("mail bob@corp.com").tokens == ["mail", "bob@corp.com"]


def test_outer_spaces_do_not_change_an_items_score():
    model = rnnkit.train("lm", ["anna", "bob", "carl"], **QUICK)
    assert model.predict(" anna ") == model.predict("anna")
