"""Files that once gave a traceback, a warning, a wrong result or a long wait."""

import io
import time

import numpy as np
import pytest

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.inputs.text.vectors import read_vectors
from rnnkit.io.formats import load_series
from rnnkit.io.readers import read_labelled
from rnnkit.tasks.answer.reader import read_questions
from rnnkit.tasks.music.reader import read_pieces

pytestmark = pytest.mark.filterwarnings("error")


def npy(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def npz(labels):
    np.savez(file := io.BytesIO(), x=np.zeros((len(labels), 3)), y=labels)
    return file.getvalue()


def midi(wait):
    track = b"\0\x90\x3c\x40" + wait + b"\x80\x3c\0"
    return b"MThd\0\0\0\6\0\0\0\1\0\x60MTrk" + len(track).to_bytes(4) + track


def read(reader, path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    start = time.process_time()
    try:
        return reader(path)
    finally:
        assert time.process_time() - start < 3


SPARSE = "id,time,sensor,value,label\n" + "".join(f"1,{at},s{at},1,a\n" for at in range(400))
REFUSED = {
    "short-header.tsv": (read_labelled, "x\ty\n" + "a fine film\t\t1\n" * 2, "line 1: expected 3 col"),
    "deep-list.csv": (read_labelled, f"text,label\na,['a'{'+-' * 3000}'a']", "line 2, .*expected a list of quoted"),
    "nul.jsonl": (read_labelled, r'{"audio": "~\u0000/a.wav", "label": 1}', "line 1, .*expected audio"),
    "surrogate.jsonl": (read_labelled, r'{"audio": "\ud800.wav", "label": 1}', "line 1, .*expected audio"),
    "no-time.csv": (read_labelled, "id,t,x,label\n1,2,0,a\n1,nan,0,a\n1,1,0,a", "line 3, .*expected a time"),
    "sparse.csv": (read_labelled, SPARSE, "line 2: .* found 400 steps of 400 channels"),
    "sparse.ts": (read_labelled, f"@classLabel true\n@data\n{'1,' * 399}{'1:' * 400}a", "400 steps of 400 channels"),
    "hollow.npy": (load_series, npy((10**12, 0)), "found an empty array"),
    "overflow.npy": (load_series, npy((10**30,)), "cannot be read"),
    "latin.npz": (read_labelled, npz([b"caf\xe9"]), "UTF-8"),
    "brackets.fa": (read_labelled, f">{'[label=' * 30_000}\nAC", "expected a label"),
    "long-wait.mid": (read_pieces, midi(b"\xff" * 200 + b"\0"), "longer than the format allows"),
    "endless-wait.mid": (read_pieces, midi(b"\xff" * 1_000_000 + b"\0"), "does not end"),
    "too-large.vec": (read_vectors, "a 1e39 1", "line 1: expected a word and 2 finite"),
    "wide.vec": (read_vectors, f"1 {10**20}\na 1.5 2", "line 2: expected a word"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_quick_refusal(name, folder, monkeypatch):
    monkeypatch.setattr(limits, "ARRAY_BYTES", 1_000_000)
    reader, content, message = REFUSED[name]
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(reader, folder / name, content)


def test_labels_as_bytes_are_utf8(folder):
    assert read(read_labelled, folder / "a.npz", npz(["café".encode()])).examples[0].labels == ("café",)


def test_a_table_of_many_columns_takes_linear_time(folder):
    assert read(load_series, folder / "a.csv", "1," * 30_000 + "1").shape == (1, 30_001)


def test_a_column_of_very_long_numbers(folder):
    rows = "".join(f"{'9' * 5000}{number},film number {number},a\n" for number in range(7))
    assert read(read_labelled, folder / "a.csv", rows).examples[0] == ("film number 0", ("a",))


def test_a_name_in_the_header_beyond_the_last_column_is_not_read(folder):
    rows = "a,b,c,question\n" + "Ada went far away,1\nBo came back home,2\n" * 2 + "Cy sat down here,1,,question"
    with pytest.raises(DataError, match="line 6: expected 2 column"):
        read(read_questions, folder / "a.csv", rows)
