"""Tables, folders and examples in memory whose inputs are not text."""

import io
import json
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from rnnkit.errors import DataError
from rnnkit.io import formats
from rnnkit.io.examples import ReadOptions
from rnnkit.io.inputs import check_inputs, read_inputs
from rnnkit.io.readers import read_labelled, read_tagged

AUDIO, TEXT = ReadOptions(kind="audio"), ReadOptions(kind="text")
ROWS = [("a/1.wav", "one"), ("a/2.FLAC", "two"), ("b/3.wav", "one")]


def table(header, separator=","):
    return "".join(separator.join(row) + "\n" for row in [*([header] if header else []), *ROWS])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", table(("audio", "label"))),
        ("t.tsv", table(("Audio", "text"), "\t")),
        ("t.csv", table(("file", "word"))),
        ("t.csv", table(None)),
        ("t.jsonl", "".join(json.dumps({"audio": path, "text": word}) + "\n" for path, word in ROWS)),
        ("t.jsonl", "".join(json.dumps({"label": word, "path": path, "n": 1}) + "\n" for path, word in ROWS)),
    ],
)
def test_a_table_gives_unopened_paths_from_its_own_folder(write, name, content):
    path = Path(write(name, content))
    dataset = read_labelled(path)
    assert dataset.kind == "audio"
    assert dataset.examples == [(path.parent / file, (word,)) for file, word in ROWS]
    unlabelled = formats.read_records(path, replace(formats.UNLABELLED, kinds=("text", "audio")), ReadOptions())
    assert [record.input for record in unlabelled.examples] == [path.parent / file for file, _ in ROWS]


def test_text_stays_text_beside_a_column_of_links_or_of_files_that_are_not_there(write):
    rows = "text,label,image,avatar\nfine,1,http://example.org/a.jpg,a.png\ndull,0,http://example.org/b.jpg,b.png\n"
    assert [example[0] for example in read_labelled(write("t.csv", rows)).examples] == ["fine", "dull"]
    assert read_labelled(write("names.csv", table(("text", "label")))).kind == "text"


def test_a_folder_a_class_passes_over_notes(tmp_path):
    for name in ("cat/1.wav", "cat/1.txt", "dog/deep/2.mp3"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    dataset = read_labelled(tmp_path)
    assert dataset.examples == [(tmp_path / "cat/1.wav", ("cat",)), (tmp_path / "dog/deep/2.mp3", ("dog",))]
    assert (dataset.kind, dataset.skipped.total()) == ("audio", 1)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (Path("a.mp4"), "video"),
        (Path("a.png"), "image"),
        ((np.zeros(9), 8000), "audio"),
        (np.zeros((5, 2)), "series"),
        ([[1, None], [2, 3]], "series"),
        (np.zeros((5, 8, 8)), "video"),
        (np.zeros((8, 8, 3)), "image"),
        (np.array(["a", "b"]), "text"),
    ],
)
def test_the_kind_of_examples_in_memory(value, kind):
    assert read_labelled([(value, "a"), (value, "b")]).kind == kind


def test_the_shape_of_an_array_in_a_file_tells_its_kind(tmp_path, write):
    np.savez(tmp_path / "a.npz", frames=np.zeros((4, 8, 8)))
    assert read_labelled(write("t.csv", "file,label\na.npz,x\n")).kind == "video"


def test_inputs_come_from_files_folders_tables_and_standard_input(tmp_path, write, monkeypatch):
    (tmp_path / "a").mkdir()
    one, two = Path(write("a/1.wav", "")), Path(write("a/2.FLAC", ""))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{two}\n".encode())))
    paths = [two, one, tmp_path / "a", write("t.csv", table(("audio", "text"))), write("list.txt", "a/1.wav\n"), "-"]
    expected = [two, one, one, two, one, two, tmp_path / "b/3.wav", one, two]
    assert list(chain.from_iterable(read_inputs(paths, AUDIO))) == expected


def test_the_wrong_kind_is_refused(write):
    with pytest.raises(DataError, match="found audio, but this model reads text"):
        read_labelled(write("t.csv", table(("audio", "label"))), TEXT)
    with pytest.raises(DataError, match="found text, but this model reads audio"):
        read_labelled(write("t.csv", "text,label\nfine,1\ndull,0\n"), AUDIO)
    with pytest.raises(DataError, match="found names of files"):
        read_tagged(write("t.tsv", table(("audio", "label"), "\t")))
    with pytest.raises(DataError, match="found audio, but this model reads text"):
        list(read_inputs([write("sounds/a.wav", "").parent], TEXT))
    with pytest.raises(DataError, match="found one audio file"):
        list(read_inputs([write("a.wav", "")], TEXT))
    with pytest.raises(DataError, match=r"expected audio, but 'a\.png'"):
        list(read_inputs([write("a.png", "")], AUDIO))
    with pytest.raises(DataError, match=r"input 2: expected audio .* found the text 'hello'"):
        check_inputs([Path("a.wav"), "hello"], "audio")
    with pytest.raises(DataError, match="input 1: expected text"):
        check_inputs([np.zeros(3)])
    with pytest.raises(DataError, match="put a single input in a list"):
        check_inputs(np.zeros((5, 2)), "series")
    with pytest.raises(DataError, match="example 3: expected text"):
        read_labelled([("a", "x"), ("b", "y"), (Path("a.wav"), "x")])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "Question,image,label\nwhy?,a.png,so\n"),
        ("t.jsonl", '{"Question":"why?","image":"a.png","label":"so"}'),
    ],
)
def test_extra_fields_come_with_the_record(write, name, content):
    layout = replace(formats.LABELLED, input_names=("context",), extras=("question", "choices"))
    (record,) = formats.read_records(write(name, content), layout, ReadOptions()).examples
    assert (record.input.name, record.target, record.extras) == ("a.png", "so", {"question": "why?"})
