"""Validation examples are unlike those of training."""

from collections import Counter

import numpy as np

from rnnkit.io.examples import Dataset, Labelled, Tagged
from rnnkit.tasks.classify.task import Classify
from rnnkit.tasks.tag.task import Tag
from rnnkit.training.preparation import _hold_out
from rnnkit.training.progress import Progress


def split(examples, seed=0, task=Classify, **facts):
    training, validation = _hold_out(task, Dataset(examples, "", "", **facts), seed, Progress(quiet=True))
    return training.examples, validation


def labelled(labels):
    return [Labelled(f"text {number}", (label,)) for number, label in enumerate(labels)]


def test_a_sorted_set_is_shuffled_and_stratified():
    examples = labelled("a" * 800 + "b" * 150 + "c" * 49 + "d")
    train, valid = split(examples)
    assert sorted(train + valid) == sorted(examples)
    assert Counter(labels[0] for _, labels in valid) == {"a": 80, "b": 15, "c": 5}
    assert len({labels for _, labels in train[:50]}) > 1
    assert split(examples) == (train, valid) != split(examples, seed=1)


def test_equal_inputs_stay_on_one_side():
    examples = [
        each._replace(input=spelled(each.input))
        for each in labelled("ab" * 50)
        for spelled in (str, str.upper, " {}".format)
    ]
    train, valid = split(examples)
    assert len(valid) == 30
    assert {text.lower().strip() for text, _ in train}.isdisjoint(text.lower().strip() for text, _ in valid)


def test_a_group_stays_on_one_side_and_no_input_is_on_both():
    examples = labelled("ab" * 100) + [Labelled("thanks", ("a",))] * 10
    train, valid = split(examples, groups=[str(number % 10) for number in range(210)])
    assert (len(train), len(valid)) == (189, 20)
    assert len({int(text.split()[1]) % 10 for text, _ in valid}) == 1


def test_every_label_stays_in_training_even_if_it_is_a_group():
    examples = labelled(labels := "abcd" * 25)
    train, valid = split(examples, groups=list(labels))
    assert (len({labels for _, labels in train}), len(valid)) == (4, 10)


def test_one_long_series_is_split_by_time():
    pieces = [Tagged(np.full((2, 1), number), ["a", "b"]) for number in range(60)]
    _, valid = split(pieces, task=Tag, in_time_order=True)
    assert sorted(each.tokens[0, 0] for each in valid) == list(range(54, 60))
