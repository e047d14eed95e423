import io
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnkit.errors import DataError
from rnnkit.io import fasta, readers
from rnnkit.io.examples import ReadOptions
from rnnkit.io.inputs import read_inputs

SEQUENCES = ["ACGTNRYACGTA", "MKVLAAGIW*"]
CLEAN = ">one label=EI\nACGTNRYACGTA\n>two label=N\nMKVLAAGIW*\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.fasta", CLEAN),
        ("a.txt", CLEAN),
        ("a.fa", "; old comment\r\n>one|label=EI|x\r\nacgtnr\r\nyacg ta\r\n\r\n>two [LABEL=N]\r\nmkvlaagiw*"),
        ("a.faa", '>one sublabel=z label="EI"\nACGTNRYACGTA\n>label=N\nMKVLAAGIW*\n'),
    ],
)
def test_forms_of_the_same_file(write, monkeypatch, name, content):
    path = write(name, content)
    assert readers.read_labelled(path).examples == [(SEQUENCES[0], ("EI",)), (SEQUENCES[1], ("N",))]
    assert readers.read_items(path).examples == SEQUENCES
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert list(chain.from_iterable(read_inputs([path, "-"]))) == SEQUENCES * 2


def test_another_key_and_running_text(write):
    path = write("a.fa", ">a tm=61.5\nAC\n>b tm=58\nGT\n")
    assert readers.read_scored(path, ReadOptions(label_column="tm")).examples == [("AC", 61.5), ("GT", 58)]
    assert readers.read_stream(path).examples == ["AC", "GT"]


def test_quoted_prose_is_not_fasta(write):
    assert list(read_inputs([write("a.txt", "> you said\nI did not\n")])) == [["> you said", "I did not"]]


def test_tags_as_letters_or_as_spans(write):
    letters = write("a.fa", ">p label=x\nmkv\nl\n+\nCHH\nE\n")
    assert readers.read_tagged(letters).examples == [(list("MKVL"), list("CHHE"), "x")]
    assert list(read_inputs([letters])) == [["MKVL"]]
    spans = readers.read_tagged(write("b.fa", ">g spans=exon:2-3,exon:4-4\nACGTA\n>h\nAC\n")).examples
    assert [example.tags for example in spans] == [["O", "B-exon", "I-exon", "B-exon", "O"], ["O", "O"]]


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (readers.read_labelled, ">a\nACGT\n", "line 1: expected a label in the header"),
        (readers.read_items, ">a\nACGT\nAC7T\n", "line 3: expected bases or amino acids, found '7'"),
        (readers.read_items, "ACGT\n", "line 1: expected a header"),
        (readers.read_tagged, ">a\nACGT\nACGT\n", "line 1: expected tags"),
        (readers.read_tagged, ">a\nACGT\n+\nxy\n", "line 1: expected a tag for each of 4"),
        (readers.read_tagged, ">a spans=x:0-2\nACGT\n", "within 1-4"),
        (readers.read_tagged, ">a spans=x:1-2,y:2-3\nACGT\n", "do not overlap"),
        (readers.read_keyworded, CLEAN, "cannot read FASTA"),
    ],
)
def test_faults_are_placed(write, read, content, message):
    with pytest.raises(DataError, match=message):
        read(write("a.fasta", content))


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.text("acgtN", max_size=20), max_size=4), st.integers(1, 7), st.integers(1, 4))
def test_wrapping_and_blocks_change_nothing(sequences, width, block):
    wrapped = [[">", *(each[at : at + width] for at in range(0, len(each), width))] for each in sequences]
    lines = list(chain.from_iterable(wrapped))
    found = fasta.entries((lines[at : at + block] for at in range(0, len(lines), block)), "a.fa")
    assert [entry.sequence() for entry in chain.from_iterable(found)] == [each.upper() for each in sequences]
