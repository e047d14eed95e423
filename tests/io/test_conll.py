import pytest

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions, Tagged
from rnnkit.io.readers import read_tagged

EXPECTED = [Tagged(["#", "#tag", "Oslo"], ["O", "O", "B-city"]), Tagged(['"'], ["O"])]
CONLLU = """\
# sent_id = 1
# text = del 10 000 #
1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_
1\tde\tde\tADP\tsp\t_\t3\tcase\t_\t_
2\tel\tel\tDET\tda\t_\t3\tdet\t_\t_
2.1\tgone\tgo\tVERB\tv\t_\t_\t_\t_\t_
3\t10 000\t10 000\tNUM\tz\t_\t0\troot\t_\t_
4\t#\t#\tSYM\tf\t_\t3\tpunct\t_\t_
"""


@pytest.mark.parametrize(
    "content",
    [
        '# O\n#tag O\nOslo B-city\n\n" O\n',
        '#\tO\n#tag\tO \nOslo\t\tB-city\t\n\t\n\n"\tO\n',
        '  #    O\n#tag   O\nOslo\tB-city\n \n" O\n',
        '-DOCSTART- -X- -X- O\n\n# O\n#tag O\nOslo B-city\n-DOCSTART-\n" O\n',
        '-DOCSTART- O\n# SYM O\n#tag X O\nOslo NNP B-city\n\n" SYM O\n',
        '1 # O\n2 #tag O\n3 Oslo B-city\n\n1 " O\n',
        'O #\nO #tag\nB-city Oslo\n\nO "\n',
        'Tag\tToken\tpos\nO\t#\tX\nO\t#tag\tX\nB-city\tOslo\tX\n\nO\t"\tX\n',
    ],
)
@pytest.mark.parametrize("name", ["a.conll", "a.tsv"])
def test_forms_of_one_file(write, name, content):
    assert read_tagged(write(name, content)).examples == EXPECTED


def test_with_tabs_a_token_may_hold_or_be_a_space(write):
    assert read_tagged(write("a.txt", "New York\tB-x\n \tO\nto\tO\n")).examples[0].tokens == ["New York", " ", "to"]


def test_an_option_picks_the_tag_column(write):
    path = write("a.conll", "to TO O\nOslo NNP B-city\n")
    assert read_tagged(path, ReadOptions(label_column="2")).examples[0].tags == ["TO", "NNP"]


@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
def test_conllu(write, name):
    path = write(name, CONLLU)
    assert read_tagged(path).examples == [Tagged(["de", "el", "10 000", "#"], ["ADP", "DET", "NUM", "SYM"])]
    assert read_tagged(path, ReadOptions(label_column="XPOS")).examples[0].tags == ["sp", "da", "z", "f"]
    with pytest.raises(DataError, match="column 6 holds no tags"):
        read_tagged(path, ReadOptions(label_column="feats"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "to O\n\nOslo\nnow O\n", r"line 3: expected 2 column\(s\).*found 1"),
        ("a.conll", "to O\nNew York B-x\nnow O\n", r"line 2: expected 2 column\(s\).*found 3"),
        ("a.conll", "# id = 1\nto O\nnow O\n", "line 1: .*only CoNLL-U and .* have comments"),
        ("a.conllu", CONLLU + "5\tshort\n", "line 9: expected CoNLL-U's 10 columns"),
        ("a.txt", "one\ntwo\n", "line 1: expected a token and a tag"),
        ("a.tsv", "text\tlabel\na fine film\tgood\na dull film\tbad\n", "found whole texts\nExpected CoNLL"),
        ("a.csv", "text,label\na,b\n", "--id-column\nExpected CoNLL"),
        ("a.conll", "a B-x\nb I-x\n\n" * 60 + "c O\nd 0\n", "line 181: .*token 2 of this sentence; found '0'"),
        (
            "a.jsonl",
            '{"tokens": ["a", "b"], "tags": ["O"]}',
            r"line 1, column 'tags': expected a tag for each of 2 token\(s\)",
        ),
        ("a.jsonl", '{"tokens": "ab", "tags": ["O", "O"]}', "line 1, column 'tokens': expected a list of tokens"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": "OO"}', "line 1, column 'tags': expected a list of tags"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [null]}', "line 1, column 'tags': expected a label"),
    ],
)
def test_faults_are_placed(write, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_tagged(write(name, content))


def test_a_file_without_blank_lines_is_cut_at_full_stops(write):
    sentence = Tagged(["See", "St", ".", "Louis", "."], ["O", "B-city", "I-city", "I-city", "O"])
    data = read_tagged(
        write("a.conll", "".join(f"{token} {tag}\n" for token, tag in zip(*sentence[:2], strict=True)) * 50)
    )
    assert data.examples == [sentence] * 50
    assert "cut into 50" in data.notes[0]


def test_a_file_without_blank_lines_or_punctuation_is_cut_between_spans(write):
    examples = read_tagged(write("a.conll", "to O\nNew B-city\nYork I-city\n" * 100)).examples
    assert [token for example in examples for token in example.tokens] == ["to", "New", "York"] * 100
    assert all(len(example.tags) < 45 and example.tags[0] != "I-city" for example in examples)


@pytest.mark.parametrize(("name", "text"), [("a.conllu", CONLLU), ("a.conll", "1 to O\n2 Oslo B-city\n")])
def test_numbered_tokens_need_no_blank_lines(write, name, text):
    assert read_tagged(write(name, text * 3)).examples == read_tagged(write(name, text)).examples * 3
