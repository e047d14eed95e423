"""What holds for a table holds whichever task reads it."""

import csv
import io
from itertools import chain

import pytest

from rnnkit.errors import DataError
from rnnkit.io.inputs import read_inputs
from rnnkit.io.readers import read_labelled, read_scored
from rnnkit.tasks.answer.reader import read_questions
from rnnkit.tasks.transcribe.reader import read_utterances
from rnnkit.tasks.translate.reader import TRANSLATED, read_pairs

ODD = '"a\xa0b\x0cc\x85d\u2028e'
TABLES = {
    "classify": (read_labelled, [["text", "label"], [ODD, "x"], ["fine, warm", "y"]]),
    "regress": (read_scored, [["text", "label"], [ODD, "1"], ["fine, warm", "2"]]),
    "video": (read_labelled, [["video", "label"], [ODD + ".mp4", "x"], ["a, b.mp4", "y"]]),
    "series": (read_labelled, [["id", "v", "label"], *[["a", "1", ODD]] * 2, *[["b", "2", "y"]] * 2]),
    "translate": (read_pairs, [["source", "target"], [ODD, "one"], ["zwei, drei", "two, three"]]),
    "transcribe": (read_utterances, [["audio", "text"], ["a.wav", ODD], ["b.wav", "two, three"]]),
    "answer": (read_questions, [["context", "question", "answer"], [ODD, "Who?", "a"], ["Bo, Al.", "Who?", "Al"]]),
}
each_table = pytest.mark.parametrize(("read", "rows"), TABLES.values(), ids=TABLES)


def as_csv(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


FORMS = {
    "tsv, where a quote is ordinary": lambda rows: ("a.tsv", "".join("\t".join(row) + "\n" for row in rows)),
    "semicolons": lambda rows: ("a.csv", as_csv(rows, ";")),
    "title": lambda rows: ("a.csv", "Exported on Monday\n\n" + as_csv(rows)),
    "header in capitals": lambda rows: ("a.csv", as_csv([[name.upper() for name in rows[0]], *rows[1:]])),
    "other order": lambda rows: ("a.csv", as_csv([row[::-1] for row in rows])),
    "extra column": lambda rows: ("a.csv", as_csv([["by", *rows[0]], *(["me", *row] for row in rows[1:])])),
    "outer spaces": lambda rows: ("a.csv", as_csv([[*row[:-1], f"{row[-1]} "] for row in rows])),
}


@each_table
@pytest.mark.parametrize("form", FORMS)
def test_same_as_the_clean_table(write, read, rows, form):
    clean = read(write("clean.csv", as_csv(rows))).examples
    assert len(clean) == 2
    assert repr(read(write(*FORMS[form](rows))).examples) == repr(clean)


@each_table
def test_a_row_of_the_wrong_width_is_placed(write, read, rows):
    with pytest.raises(DataError, match=rf"a\.csv, line {len(rows) + 1}: expected {len(rows[0])} column"):
        read(write("a.csv", as_csv([*rows, [*rows[-1], "more"]])))


@each_table
def test_the_wrong_format_shows_the_right_one(write, read, rows):
    with pytest.raises(DataError, match="cannot read CoNLL columns\nExpected"):
        read(write("a.conll", "to O\nOslo B-city\n"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "cat\tK AE T\nhouse\tHH AW S\n"),
        ("a.csv", "en,xx\ncat,K AE T\nhouse,HH AW S\n"),
        ("a.csv", "id,spelling,sounds\n1,cat,K AE T\n2,house,HH AW S\n"),
        ("a.jsonl", '{"en": "cat", "xx": "K AE T"}\n{"en": "house", "xx": "HH AW S"}\n'),
    ],
)
def test_of_two_unnamed_texts_the_first_is_the_source(write, name, content):
    path = write(name, content)
    assert read_pairs(path).examples == [("cat", ("K AE T",)), ("house", ("HH AW S",))]
    assert list(chain.from_iterable(read_inputs([path], schema=TRANSLATED))) == ["cat", "house"]


def test_pairs_that_can_be_read_two_ways_are_refused(write):
    with pytest.raises(DataError, match="is a header or an example"):
        read_pairs(write("a.tsv", "German\tEnglish\nEin Hund rennt.\tA dog runs.\n"))
    with pytest.raises(DataError, match="cannot tell which of the columns"):
        read_pairs(write("a.tsv", "Go.\tVa !\tGeh!\nHi.\tSalut.\tHallo.\n"))
