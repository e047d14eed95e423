import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions
from rnnkit.io.readers import read_items, read_labelled, read_scored

ROWS = [("a fine, warm film", "good"), ("dull; far too long", "bad"), ("I loved it", "good"), ("not for me", "bad")]
EXPECTED = [(text, (label,)) for text, label in ROWS]


def table(header: str, row: str) -> str:
    return header + "".join(row.format(text=text, label=label, n=n) + "\n" for n, (text, label) in enumerate(ROWS))


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.csv", "text,label\n", '"{text}",{label}'),
        ("a.csv", "text;label\n", '"{text}";{label}'),
        ("a.csv", "sep=;\ntext;label\n", '"{text}";{label}'),
        ("a.csv", "text|label\n", "{text}|{label}"),
        ("a.csv", "text\tlabel\n", "{text}\t{label}"),
        ("a.txt", "text\tlabel\n", "{text}\t{label}"),
        ("a.tsv", "text,label\n", '"{text}",{label}'),
        ("a.tsv", '"text"\t"label"\n', '"{text}"\t"{label}"'),
        ("a.csv", "Film reviews\nExported:,2024\n\ntext,label\n", '"{text}",{label}'),
        ("a.csv", "Film reviews,\nText , LABEL\n,\n", '"{text}", {label} '),
        ("a.csv", "label, text\n", '{label}, "{text}"'),
        ("a.csv", ",stars,label,author,text\n", '{n},{n},{label},someone,"{text}"'),
        ("a.csv", "text,label,,\n", '"{text}",{label},,'),
        ("a.csv", "label,review\n", '{label},"{text}"'),
        ("a.csv", "id,sentence,verdict\n", '{n},"{text}",{label}'),
        ("a.csv", "Meinung,Urteil\n", '"{text}",{label}'),
        ("a.csv", "", '"{text}",{label}'),
        ("a.csv", "Film reviews\n", '"{text}";{label}'),
        ("a.tsv", "", "{label}\t{text}"),
        ("a.tsv", "", "{n}\t{label}\t{text}"),
        ("a.jsonl", "", '{{"Label": "{label}", "review": "{text}", "n": {n}}}'),
        ("a.txt", "", '{{"label": "{label}", "text": "{text}"}}'),
        ("a.txt", "", "{text} __label__{label}"),
    ],
)
def test_forms_of_one_table(write, name, header, row):
    assert read_labelled(write(name, table(header, row))).examples == EXPECTED


def test_the_summary_says_what_was_understood(write):
    path = write("a.csv", "My data\nlabel;review\nx;one \x1b[2J two\n;no label\nlabel;review\ny;\ny;three\n")
    assert read_labelled(path).summary() == [
        f"{path}: CSV with semicolons; read 5, kept 2, "
        "skipped 1 (repeated header), skipped 1 (no label), skipped 1 (no text)",
        "skipped 1 line(s) above the table, from 'My data'",
        "columns: input: 'review'; label: 'label'",
        r"first example: 'one \x1b[2J two' -> 'x'",
    ]


def test_two_readings_need_an_option(write):
    path = write("a.csv", table("words,verdict,mood\n", '"{text}",{label},calm'))
    with pytest.raises(DataError, match=r"'verdict', 'mood' holds the label; .* --label-column verdict"):
        read_labelled(path)
    assert read_labelled(path, ReadOptions(label_column="Verdict")).examples == EXPECTED
    assert read_labelled(path, ReadOptions(text_column="1", label_column="2")).examples == EXPECTED
    with pytest.raises(DataError, match="--label-column must be one of 'words', 'verdict', 'mood' or a number"):
        read_labelled(path, ReadOptions(text_column="words", label_column="4"))


@pytest.mark.parametrize("first", [("hello", "good"), ("the only one of its kind", "rare"), ("review", "good")])
def test_a_first_example_is_not_taken_for_a_header(write, first):
    path = write("a.tsv", table("\t".join(first) + "\n", "{text}\t{label}"))
    assert read_labelled(path).examples == [(first[0], first[1:]), *EXPECTED]


def test_a_doubtful_first_row_is_asked_about(write):
    path = write("a.tsv", "hi\tgreet\n" + "".join(f"bye {n}\t{'ab'[n % 2]}\n" for n in range(8)))
    with pytest.raises(DataError, match="line 1: cannot tell whether 'hi', 'greet' is a header"):
        read_labelled(path)


def test_a_quote_in_tsv_is_a_character(write):
    path = write("a.tsv", 'text\tlabel\n"open\tx\nmiddle\ty\nclose"\tx\n')
    assert [example.input for example in read_labelled(path).examples] == ['"open', "middle", 'close"']


def test_tsv_as_a_spreadsheet_quotes_it(write):
    def texts(*cells):
        path = write("a.tsv", "text\tlabel\n" + "".join(f"{cell}\tx\n" for cell in cells))
        return [example.input for example in read_labelled(path).examples]

    assert texts('"a ""b"" c"', "d") == ['a "b" c', "d"]
    assert texts('"a"', "d") == ['"a"', "d"]
    assert texts('"a ""b"" c"', 'd "e"') == ['"a ""b"" c"', 'd "e"']


def test_a_closing_total_is_not_an_example(write):
    dataset = read_scored(write("a.csv", "text,label\ntotal,1\ngood,2\nTotal,3\n"))
    assert dataset.examples == [("total", 1), ("good", 2)]
    assert dataset.skipped.total() == 1


def test_a_long_field_is_whole_and_the_csv_module_is_left_as_it_was(write):
    limit, text = csv.field_size_limit(), "word " * 100_000 + "end"
    assert read_labelled(write("a.csv", f'text,label\n"{text}",x\n')).examples[0].input == text
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"one\ntwo",x\nthree, four,y\n', r"line 4: expected 2 column\(s\).*found 3.*quotes"),
        ("a.tsv", "text\tlabel\none\tx\ntwo\n", r"line 3: expected 2 column\(s\).*found 1"),
        ("a.csv", 'text,label\none,x\n"two,y\nthree,x\n', "line 3: expected a quoted field to end"),
        ("a.csv", "text,label,label\none,x,y\n", "two columns are named 'label'"),
        ("a.csv", "one,x\ntext,label\ntwo,x\n", "line 1: expected the header first"),
        ("a.csv", "text,label\n", "no examples"),
        ("a.txt", "just some text\nand more\n", "line 1: expected two or more columns.*\nExpected"),
        ("a.conll", "to\tO\nOslo\tB-city\n", "cannot read CoNLL"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n{"text": "b"\n', "line 2: expected one JSON object"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n\n{"text": "b"}\n', "line 3: expected the field 'label'"),
        ("a.jsonl", '{"text": "a"}\n', "holds the label; add one"),
        ("a.jsonl", '{"text": "\\ud83d", "label": "x"}\n', "line 1, column 'text': .*lone surrogate"),
        ("a.jsonl", '{"text": {}, "label": "x"}\n', "line 1, column 'text': expected text"),
    ],
)
def test_faults_are_placed(write, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_labelled(write(name, content))


def test_numbers(write):
    def values(*cells):
        path = write("a.csv", "text;label\n" + "".join(f"x;{cell}\n" for cell in cells))
        return [example.value for example in read_scored(path).examples]

    assert values("4.5", " -2 ", "1e3", "−1", "NA", "") == [4.5, -2, 1000, -1]
    assert values("4,5", "1,234", "3") == [4.5, 1.234, 3]
    for cells in (("3", "1,234"), ("1.234", "4,5")):
        with pytest.raises(DataError, match="line 3, column 'label': cannot tell what the comma"):
            values(*cells)
    for cell in ("good", "inf", "4 stars"):
        with pytest.raises(DataError, match="line 2, column 'label': expected a finite number"):
            values(cell)


def test_a_table_gives_a_language_model_its_texts(write):
    assert read_items(write("a.csv", table("text,label\n", '"{text}",{label}'))).examples == [row[0] for row in ROWS]
    assert read_items(write("b.csv", "text\na; b\nc; d\n")).examples == ["a; b", "c; d"]
    assert read_items(write("c.csv", "Ada\nBo\n")).examples == ["Ada", "Bo"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text('ab ,;"\n\t|', max_size=8), min_size=1, max_size=5), st.sampled_from(",;"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter):
    rows = [(f"<{text}>", "x") for text in texts]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("text", "label"), *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode())
    assert read_labelled(path).examples == [(text, (label,)) for text, label in rows]
