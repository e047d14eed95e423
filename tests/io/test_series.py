"""The same series in each format."""

import json
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnkit.errors import DataError
from rnnkit.io import formats
from rnnkit.io.examples import ReadOptions
from rnnkit.io.formats import load_series
from rnnkit.io.inputs import read_inputs
from rnnkit.io.readers import read_labelled, read_scored, read_tagged
from rnnkit.io.uea import uea_records

NAN = np.nan
SERIES = [[[1, 0.5], [2, NAN], [3, -1]], [[4, 0], [5, 1e-3]]]
TS = "# a note\n@problemName toy\n@classLabel true Up down\n@data\n"
LONG = "id,time,a,b,label\nx,0,1,.5,Up\nx,1,2,,Up\nx,2,3,-1,Up\ny,0,4,0,down\ny,1,5,1e-3,down\n"
FILES = {
    "plain.ts": TS + "1,2,3:0.5,?,-1:Up\n4,5:0,1e-3:down\n",
    "stamped.ts": TS
    + "(0,1),(1,2),(2,3):(0,.5),(1,NaN),(2,-1):Up\n(1/2/20,4),(2/2/20,5):(1/2/20,0),(2/2/20,.001):down",
    "uneven-stamps.ts": TS
    + "(9,1),(10,2),(11,3):(11,-1),(9.0,.5):Up\n"
    + "(2020-01-01 09:00:00,4),(2020-01-01 10:00:00,5):(2020-01-01T11:00+01:00,.001),(2020-01-01 09:00,0):down",
    "long.csv": LONG,
    "long.tsv": LONG.replace(",", "\t"),
    "european.csv": "Readings\n\n" + LONG.replace(",", ";").replace(".5", "0,5"),
    "shuffled.csv": ",Label,t,a,b,Series_ID,who\n0,Up,10,3,-1,7,al\n1,down,9,5,.001,8,bo\n2,Up,9,2,NA,7,al\n"
    "3,down,1,4,0,8,bo\n4,Up,1,1,0.5,7,al\n",
    "tidy.csv": "id,date,channel,value,label\n"
    + "".join(
        f"{label},2024-01-0{day},{channel},{value},{label}\n"
        for label, steps in zip(("Up", "down"), SERIES, strict=True)
        for day, step in enumerate(steps, 1)
        for channel, value in zip("ab", step, strict=True)
        if not np.isnan(value)
    ),
    "cells.csv": 'series,label\n"[[1,0.5],[2,nan],[3,-1]]",Up\n"[[4,0],[5,0.001]]",down\n',
    "rows.jsonl": '{"series":[[1,0.5],[2,null],[3,-1]],"label":"Up"}\n{"series":[[4,0],[5,0.001]],"label":"down"}',
}


def assert_series(found):
    for series, expected in zip(found, SERIES, strict=True):
        np.testing.assert_array_equal(load_series(series), expected)


def assert_read(path):
    dataset = read_labelled(path)
    assert (dataset.kind, [example.labels for example in dataset.examples]) == ("series", [("Up",), ("down",)])
    assert_series([example.input for example in dataset.examples])
    assert_series(chain.from_iterable(read_inputs([path], ReadOptions(kind="series"))))


@pytest.mark.parametrize("name", FILES)
def test_each_text_format(write, name):
    assert_read(write(name, FILES[name]))


def test_arrays_and_files_of_their_own(tmp_path, write):
    np.savez(tmp_path / "set.npz", X=[SERIES[0], [*SERIES[1], [NAN, NAN]]], y=["Up", "down"])
    assert_read(tmp_path / "set.npz")
    np.save(tmp_path / "1.npy", SERIES[0])
    write("2.csv", "time,a,b\n0,4,0\n1,5,.001\n")
    assert_read(write("list.csv", "series,label\n1.npy,Up\n2.csv,down\n"))
    files = [tmp_path / "1.npy", write("bare.csv", "4,0\n5,.001\n")]
    assert_series(chain.from_iterable(read_inputs(files, ReadOptions(kind="series"))))


def test_numbers_as_labels(write):
    path = write("t.ts", "@targetLabel true\n@data\n1,2:0.5\n3:-2\n")
    assert [example.value for example in read_scored(path).examples] == [0.5, -2]


def test_a_tag_for_each_step(tmp_path, write):
    np.savez(tmp_path / "t.npz", x=[[1, 2, 3], [4, 5, NAN]], y=[[0, 0, 1], [1, 0, 0]])
    table = "id,v,label\na,1,0\na,2,0\na,3,1\nb,4,1\nb,5,0\n"
    objects = [{"series": [1, 2, 3], "tags": [0, 0, 1]}, {"series": [4, 5], "tags": [1, 0]}]
    texts = {"t.csv": table, "t.tsv": table.replace(",", "\t"), "t.json": json.dumps(objects)}
    for source in (tmp_path / "t.npz", objects, *(write(*each) for each in texts.items())):
        found = [(example.tokens.tolist(), example.tags) for example in read_tagged(source).examples]
        assert found == [([[1], [2], [3]], ["0", "0", "1"]), ([[4], [5]], ["1", "0"])]


def test_one_long_recording_is_cut_for_tagging(write):
    examples = read_tagged(write("t.csv", "v,label\n" + "".join(f"{n},{n % 2}\n" for n in range(600)))).examples
    assert len(examples) == 3
    assert np.concatenate([example.tokens for example in examples]).ravel().tolist() == list(range(600))


def test_tables_of_words_are_not_taken_for_series(write):
    rows = "".join(f"1,{word},4,{number % 2}\n" for number, word in enumerate(["a b c", "d e f", "g h i", "j k l"]))
    assert read_labelled(write("t.csv", "id,blurb,stars,label\n" + rows)).kind == "text"
    assert read_tagged(write("t.csv", "sentence_no,word,tag\n1,to,O\n1,Rome,B-city\n")).kind == "text"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.ts", TS + "1,x:Up", "line 5: expected a number in the series, found 'x'"),
        ("t.ts", TS + "1,inf:Up", "line 5: expected finite numbers.* step 2"),
        ("t.ts", TS + "1:2:Up\n1:down", r"line 6: expected 2 channel\(s\)"),
        ("t.ts", TS + "1,2:3,4", "line 5: expected a colon and a label"),
        ("t.ts", TS + "(0,1),(1,2):3,4:Up", "line 5: expected a time stamp with every value"),
        ("t.ts", TS + "(0,1),(0,2):(0,3):Up", "line 5: a channel repeats a time stamp"),
        ("t.ts", TS + "(1/2/20,1):(2/2/20,3):Up", "line 5: expected a time such as"),
        ("t.ts", "1,2:Up", "expected a line '@data'"),
        ("t.csv", LONG.replace("x,2,3", "x,2,3o"), "line 4, column 'a': expected a finite number.* found '3o'"),
        ("t.csv", LONG.replace("-1,Up", "-1,down"), "line 2: expected one label for this series"),
        ("t.csv", LONG.replace("x,1,", "x,1/2/24,"), "line 3, column 'time': expected a finite number"),
        (
            "t.jsonl",
            '{"series":[[1,2],[3]],"label":"a"}',
            "line 1, column 'series': expected a series with as many numbers",
        ),
        ("t.npz", "not an archive", "cannot be read as a NumPy array"),
    ],
)
def test_faults_are_placed(write, name, content, message):
    with pytest.raises(DataError, match=message):
        read_labelled(write(name, content))


def test_a_pickled_array_is_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Path()], object))
    with pytest.raises(DataError, match="cannot be read as a NumPy array"):
        load_series(tmp_path / "a.npy")


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.text("12.,:?()@-e Up", max_size=12), max_size=3))
def test_any_lines_give_series_or_a_data_error(lines):
    try:
        records = uea_records([*TS.splitlines(), *lines], "t.ts", formats.LABELLED).examples
    except DataError:
        return
    assert all(record.input.ndim == 2 and record.target == "Up" for record in records)
