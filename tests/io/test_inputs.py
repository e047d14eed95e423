import io
import os
import sys
from itertools import chain

import numpy as np
import pytest

from rnnkit.errors import DataError
from rnnkit.io.inputs import check_inputs, read_inputs


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\ufeff one, two\r\n\r\n{three}\tx", [" one, two", "", "{three}\tx"]),
        ("a.txt", "__label__x one\n", ["one"]),
        ("a.txt", "", []),
        ("a.txt", '{"text": "one"}\n\n{"text": "two"}', ["one", "", "two"]),
        ("a.txt", '{"level": 3}\n{"text": "two"}', ['{"level": 3}', '{"text": "two"}']),
        ("a.csv", "label,text\nx,one\ny,\nx,three\n", ["one", "", "three"]),
        ("a.csv", 'text\n"one, two"\n\nthree\n', ["one, two", "", "three"]),
        ("a.jsonl", '{"text": "one"}\n{"text": null}\n', ["one", ""]),
        ("a.jsonl", '{"tokens": ["a", "b"]}\n', [["a", "b"]]),
        ("a.conll", "a O\nb O\n\nc O\n", [["a", "b"], ["c"]]),
        ("a.conll", "a\nb\n\nc\n", [["a", "b"], ["c"]]),
    ],
)
def test_an_input_for_each_item(write, name, content, expected):
    assert list(chain.from_iterable(read_inputs([write(name, content)]))) == expected


def test_a_pipe_is_answered_before_it_closes(monkeypatch):
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as sink:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(source))
        chunks = read_inputs([])
        sink.write(b"one\n\ntw")
        assert next(chunks) == ["one", ""]
        sink.write(b"o\n")
        assert next(chunks) == ["two"]


def test_jsonl_in_a_pipe(monkeypatch):
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as sink:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(source))
        chunks = read_inputs(["-"])
        sink.write(b'{"id": 1, "text": "one"}\n')
        assert next(chunks) == ["one"]
        sink.write(b'{"tokens": ["a", "b"]}\n')
        assert next(chunks) == [["a", "b"]]
        sink.write(b"three\n")
        with pytest.raises(DataError, match="standard input, line 3: expected one JSON object"):
            next(chunks)


def test_a_missing_file_is_found_before_any_input_is_given(write):
    with pytest.raises(DataError, match="no such file"):
        next(read_inputs([write("a.txt", "one\n"), "missing.txt"]))


def test_a_batch_in_python():
    assert check_inputs(iter(["é", "", ("a", "b"), np.array(["c"]), []])) == ["é", "", ["a", "b"], ["c"], []]
    with pytest.raises(DataError, match="input 2: expected text or a list of tokens, found None"):
        check_inputs(["a", None])
    for batch in ("abc", {"a"}, {"text": "a"}, 3):
        with pytest.raises(DataError, match="expected a list of inputs"):
            check_inputs(batch)
