"""A file read in parts gives what it gives whole."""

from itertools import chain

import pytest

from rnnkit.errors import DataError
from rnnkit.io import files, formats
from rnnkit.io.examples import ReadOptions

FILES = {
    "a.csv": ("Title\nlabel,text\n", 'x,"two\nlines, {}"\n\n', "x,too,wide\n"),
    "b.csv": ("text\n", "item {}\n\n", '"open"ly\n'),
    "a.tsv": ("text\tlabel\n", '"{} inches\tx\n', "x\ty\tz\n"),
    "b.tsv": ("text\tlabel\n" + "plain\tx\n" * 30, '"a ""{}"""\tx\n', "x\ty\tz\n"),
    "a.jsonl": ("", '{{"text": "item {}"}}\n', "{\n"),
    "a.conll": ("tag word\n", "O to\nB-x {}\n\n", "O a b\n"),
    "a.conllu": ("# first\n", "1\tw{}\t_\tX\t_\t_\t_\t_\t_\t_\n\n", "1\tshort\n"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("large", [0, files._LARGE_BYTES])
def test_the_same_records_and_the_same_errors(write, name, large, monkeypatch):
    monkeypatch.setattr(files, "_LARGE_BYTES", large)

    def read(content, size):
        return list(formats.record_parts(write(name, content), formats.UNLABELLED, ReadOptions(), size))

    top, row, fault = FILES[name]
    text = top + "".join(map(row.format, range(90)))
    found, (whole,) = read(text, 7), read(text, None)
    assert len(found) > 2
    assert list(chain.from_iterable(part.examples for part in found)) == whole.examples
    for size in 7, None:
        with pytest.raises(DataError, match=f"line {len(text.splitlines()) + 1}:"):
            read(text + fault, size)
