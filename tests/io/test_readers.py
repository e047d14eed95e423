"""Labels, folders and examples in memory."""

import numpy as np
import pytest

from rnnkit.errors import DataError
from rnnkit.io import readers
from rnnkit.io.examples import Labelled, ReadOptions, Tagged
from rnnkit.io.labels import require_classes, unseen_labels


def test_labels_lose_only_outer_spaces_and_case_twins_are_reported():
    written = [" good ", "Good", "very good", "好", "cafe\u0301", "café", 1, np.int64(1), 1.0, "NA", "<unk>"]
    dataset = readers.read_labelled([("x", label) for label in written])
    labels = [example.labels[0] for example in dataset.examples]
    assert labels == ["good", "Good", "very good", "好", "café", "café", "1", "1", "1", "NA", "<unk>"]
    assert dataset.notes == ["labels that differ only in case are kept apart: 'good', 'Good'"]


def test_text_is_kept_as_written():
    text = "cafe\u0301  很好吃ok"
    assert readers.read_labelled([(text, "x")]).examples[0].input == text


@pytest.mark.parametrize(
    ("name", "content", "separator"),
    [
        ("a.jsonl", '{"text": "x", "label": ["a", "b", "a"]}\n{"text": "y", "label": "a"}\n', None),
        ("a.json", '[{"text": "x", "labels": ["a", "b"]},\n {"text": "y", "labels": ["a"]}]', None),
        ("a.txt", "__label__a __label__b x\n__label__a y\n", None),
        ("a.csv", "text,label\nx,\"['a', 'b']\"\ny,['a']\n", None),
        ("a.csv", "text,label\nx,a | b\ny,a\n", "|"),
    ],
)
def test_several_labels(write, name, content, separator):
    dataset = readers.read_labelled(write(name, content), ReadOptions(label_separator=separator))
    assert dataset.examples == [Labelled("x", ("a", "b")), Labelled("y", ("a",))]


def test_a_few_joined_labels_are_pointed_out():
    dataset = readers.read_labelled([("z", "a;b"), *[("x", "a"), ("y", "b")] * 5])
    assert dataset.examples[0].labels == ("a;b",)
    assert dataset.notes == ["'a;b' looks like several labels; to split it, give --label-separator ';'"]


def test_a_folder_a_class(write, tmp_path):
    for name in ("good/1.txt", "good/deep/2.txt", "bad/1.txt", "bad/.DS_Store", ".git/x", "README"):
        write(name, f"in\r\n{name}\n")
    dataset = readers.read_labelled(tmp_path)
    files = ["bad/1.txt", "good/1.txt", "good/deep/2.txt"]
    assert dataset.examples == [(f"in\n{name}", (name.split("/")[0],)) for name in files]
    assert dataset.skipped == {"file outside a class's folder": 1}
    with pytest.raises(DataError, match="a folder for each class"):
        readers.read_labelled(tmp_path / "bad")


def test_a_folder_of_texts(write, tmp_path):
    write("a.txt", "one\n\ntwo")
    write("b/c.txt", "three\n")
    assert readers.read_items(tmp_path).examples == ["one", "two", "three"]
    assert readers.read_stream(tmp_path).examples == ["one\n\ntwo\n", "three\n"]


def test_examples_in_memory():
    sentence = Tagged(["to", "Oslo"], ["O", "B-x"], "go")
    forms = [(("to", "Oslo"), np.array(["O", "B-x "]), "go"), sentence, sentence._asdict()]
    assert [readers.read_tagged(iter([form])).examples for form in forms] == [[sentence]] * 3
    assert readers.read_labelled(zip([["a", "b"]], [{"y", "x"}], strict=True)).examples == [(["a", "b"], ("x", "y"))]
    assert readers.read_scored([("a", np.float32(2)), ("b", float("nan"))]).examples == [("a", 2.0)]
    assert readers.read_keyworded([("a b", ["b"]), ("c", [])]).examples == [("a b", ["b"]), ("c", [])]
    assert readers.read_items(["a", "", ["b", "c"]]).examples == ["a", ["b", "c"]]


@pytest.mark.parametrize(
    ("read", "examples", "message"),
    [
        (readers.read_tagged, [("ab", ["O", "O"])], "example 1: expected a list of tokens"),
        (readers.read_tagged, [(["a", 2], ["O", "O"])], "example 1: expected every token to be a string"),
        (readers.read_labelled, [("a", "x"), "ab"], r"example 2: expected .*\(input, label\) pairs"),
        (readers.read_labelled, [(b"a", "x")], "example 1: expected text"),
        (readers.read_labelled, {"a": "x"}, "expected a path or a list"),
        (readers.read_labelled, None, "expected a path or a list"),
        (readers.read_labelled, [], "no examples"),
        (readers.read_scored, [("a", [1, 2])], "example 1: expected a finite number"),
        (readers.read_keyworded, [("a b", "a")], "example 1: expected a list of keywords"),
        (readers.read_items, "some running text", "examples in memory go in a list"),
        (readers.read_stream, [["a", "b"]], "example 1: expected running text"),
    ],
)
def test_faults_in_memory(read, examples, message):
    with pytest.raises(DataError, match=message):
        read(examples)


def test_labels_that_cannot_be_learned():
    require_classes(["a", "b"], "data")
    with pytest.raises(DataError, match="data: expected at least two different labels, found only 'a'"):
        require_classes(["a", "a"], "data")
    with pytest.raises(DataError, match="all 60 differ"):
        require_classes(map(str, range(60)), "data")
    assert unseen_labels(["a"], ["c", "a", "b", "c"]) == ["b", "c"]
