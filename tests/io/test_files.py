"""However a file was saved, every reader gives the same examples or names the cause."""

import bz2
import gzip
import io
import lzma
from dataclasses import astuple, is_dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnkit.errors import DataError, OptionError
from rnnkit.io import readers
from rnnkit.io.examples import ReadOptions
from rnnkit.io.files import read_lines, stream_lines
from rnnkit.tasks.answer.reader import read_questions
from rnnkit.tasks.music.reader import read_pieces
from rnnkit.tasks.transcribe.reader import read_utterances
from rnnkit.tasks.translate.reader import read_pairs

SAMPLES = [
    (readers.read_tagged, "a.conll", "to O\nZürich B-city\n\nfrom O\nOslo B-city\n"),
    (readers.read_tagged, "a.jsonl", '{"tokens": ["to"], "tags": ["O"]}\n{"tokens": ["Zürich"], "tags": ["B-x"]}\n'),
    (readers.read_labelled, "a.csv", 'text,label\n"café, good",yes\n"two\nlines",no\n'),
    (readers.read_labelled, "a.tsv", "text\tlabel\ncafé, good\tyes\nbad\tno\n"),
    (readers.read_labelled, "a.txt", "__label__no bad\n__label__yes café good\n"),
    (readers.read_scored, "a.csv", "text,label\ncafé,1.5\nbad,2\n"),
    (readers.read_keyworded, "a.jsonl", '{"text": "a", "keywords": []}\n{"text": "café", "keywords": ["café"]}\n'),
    (readers.read_labelled, "a.fasta", ">a label=x\n>b label=café\nACGT\nAC\n>c label=y\nGG\n"),
    (readers.read_labelled, "a.ts", "@classLabel true\n# café\n@data\n1,2:3,?:x\n5:6:y\n"),
    (readers.read_labelled, "a.csv", "id,v,label\n1,0.5,café\n1,2,café\n2,3,y\n2,4,y\n"),
    (readers.read_labelled, "a.tsv", "video\tlabel\ncafé.mp4\tx\nb.mp4\ty\n"),
    (readers.read_tagged, "a.fasta", ">a spans=x:1-2\n; café\nACGT\n"),
    (readers.read_tagged, "a.csv", "v,label\n0.5,café\n2,y\n"),
    (read_pairs, "a.tsv", "source\ttarget\nun café\ta coffee\nnon\tno\n"),
    (read_utterances, "a.csv", "audio,text\na.wav,un café\nb.wav,non\n"),
    (read_questions, "a.csv", "context,question,answer\nAl is in a café.,Who?,Al\n"),
    (read_questions, "a.txt", "1 Al went out.\n2 Al is in a café.\n3 Who?\tAl\t2\n"),
    (read_pieces, "a.jsonl", '[[60, 64], [], [62]]\n{"title": "café", "notes": [[0, 1, 60, 80, 0]]}\n'),
    (readers.read_items, "a.txt", "one\ncafé\n"),
    (readers.read_stream, "a.txt", "one\ncafé\n\nthree\n"),
]
SAVED = {
    "bom": ("", lambda text: text.encode("utf-8-sig")),
    "crlf": ("", lambda text: text.replace("\n", "\r\n").encode()),
    "cr": ("", lambda text: text.replace("\n", "\r").encode()),
    "no final newline": ("", lambda text: text[:-1].encode()),
    "gz": (".gz", lambda text: gzip.compress(text.encode())),
    "bz2": (".bz2", lambda text: bz2.compress(text.encode())),
    "xz": (".XZ", lambda text: lzma.compress(text.encode())),
}
each_sample = pytest.mark.parametrize(("read", "name", "text"), SAMPLES)


def plain(value):
    """Examples in a form that compares equal whichever folder their file was in."""
    if hasattr(value, "examples"):
        return plain(value.examples)
    if is_dataclass(value):
        return plain(astuple(value)[:3])
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.name if isinstance(value, Path) else repr(value.tolist()) if isinstance(value, np.ndarray) else value


@each_sample
@pytest.mark.parametrize("form", SAVED)
def test_same_as_the_clean_file(write, read, name, text, form):
    suffix, save = SAVED[form]
    assert plain(read(write("other/" + name + suffix, save(text)))) == plain(read(write(name, text)))


@pytest.mark.parametrize(("read", "name", "text"), SAMPLES[:-1])
def test_blank_rows_change_nothing(write, read, name, text):
    assert plain(read(write("other/" + name, f"\n \n{text}\n\n"))) == plain(read(write(name, text)))


@each_sample
@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("gbk", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_other_encodings_need_the_option(write, read, name, text, encoding, line):
    path = write("other/" + name, text.encode(encoding))
    with pytest.raises(DataError, match=rf"{name}, line [{line}2]: .*--encoding"):
        read(path)
    assert plain(read(path, ReadOptions(encoding=encoding))) == plain(read(write(name, text)))


def test_a_bad_byte_is_placed_in_a_long_file(write):
    with pytest.raises(DataError, match="line 300001:"):
        read_lines(write("long.txt", b"abcde\r\n" * 300_000 + b"caf\xe9 \n"), "utf-8")


@each_sample
def test_an_empty_file_shows_the_expected_format(write, read, name, text):
    with pytest.raises(DataError, match=r"(?s)no (examples|pieces).*\nExpected"):
        read(write(name, "\n"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt.gz", b"not compressed", "cannot be read"),
        ("a.txt.gz", gzip.compress(b"some text" * 50)[:-12], "cannot be read"),
        ("a.txt.xz", b"not compressed at all", "cannot be read"),
        ("a.xlsx", b"PK", "cannot be read as a workbook"),
    ],
)
def test_files_that_are_not_text(write, name, content, message):
    with pytest.raises(DataError, match=message):
        readers.read_items(write(name, content))


def test_missing_file_and_unknown_encoding(write):
    with pytest.raises(DataError, match="no such file"):
        readers.read_items("missing.txt")
    for encoding in ("utf-9", "zlib"):
        with pytest.raises(OptionError, match="unknown encoding"):
            readers.read_items(write("a.txt", "a"), ReadOptions(encoding=encoding))


@pytest.mark.parametrize("odd", ["\xa0", "\f", "\v", "\x1c", "\x85", "\u2028", "\u3000"])
def test_unusual_white_space_separates_nothing(write, odd):
    word = f"a{odd}b"
    assert readers.read_items(write("a.txt", f"{word}\n")).examples == [word]
    assert readers.read_tagged(write("a.conll", f"{word} X\n{odd} Y\n")).examples[0].tokens == [word, odd]
    assert readers.read_labelled(write("a.csv", f"text,label\n{word},x\n")).examples == [(word, ("x",))]
    assert readers.read_labelled(write("b.txt", f"__label__{word} {word}\n")).examples == [(word, (word,))]
    assert readers.read_labelled(write("a.jsonl", f'{{"text": "{word}", "label": 1}}')).examples == [(word, ("1",))]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("a é\r\n中\x85", max_size=30), st.integers(1, 5), st.sampled_from(["utf-8", "utf-16"]))
def test_lines_do_not_depend_on_how_bytes_arrive(text, size, encoding):
    class Trickle(io.BytesIO):
        def read1(self, _):
            return super().read1(size)

    blocks = stream_lines(Trickle(text.encode(encoding)), "pipe", encoding)
    expected = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
    assert [line for block in blocks for line in block] == expected
