"""Kinds of table that are easily misread. Each is read rightly, or stops with an option that then works."""

import io
import json
import shlex
from datetime import datetime
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import polars as pl
import pytest
import soundfile
import xlsxwriter

from rnnkit.errors import DataError
from rnnkit.io.arrays import channel_names
from rnnkit.io.audio import read_audio
from rnnkit.io.examples import Fields, ReadOptions, Segment, Tagged
from rnnkit.io.formats import TAGGED
from rnnkit.io.inputs import read_inputs
from rnnkit.io.readers import read_labelled, read_scored, read_tagged
from rnnkit.io.schemes import Scheme
from rnnkit.tasks.answer.reader import read_questions
from rnnkit.tasks.tag.offsets import read_tagged_text
from rnnkit.tasks.transcribe.reader import read_utterances
from rnnkit.tasks.translate.reader import read_pairs

TEXTS = [f"the {thing} was {state} today" for thing in ("soup", "train", "play") for state in ("late", "fine")]
LABELS = ["bad", "good"] * 3
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
EXPECTED = [(text, (label,)) for text, label in zip(TEXTS, LABELS, strict=True)]


def table(header, row):
    return header + "\n" + "".join(row.format(n=n, **each) + "\n" for n, each in enumerate(ROWS))


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def suggested(message):
    """The options that a message spells out, as a user would copy them."""
    words, options = shlex.split(message[message.index(" --") :].partition(", or ")[0].partition("\n")[0]), {}
    for flag, value in pairwise(words):
        if flag.startswith("--"):
            options.setdefault(flag[2:].replace("-", "_"), []).append(value)
    return ReadOptions(**{name: values[0] if len(values) == 1 else values for name, values in options.items()})


def after_advice(read, source):
    with pytest.raises(DataError) as error:
        read(source)
    return read(source, suggested(str(error.value)))


DOCUMENTS = {
    "by column": {name: {str(n): row[name] for n, row in enumerate(ROWS)} for name in ("text", "label")},
    "lists": {"text": TEXTS, "label": LABELS},
    "by index": {str(n): row for n, row in enumerate(ROWS)},
    "split": {"columns": ["text", "label"], "index": [*range(6)], "data": [list(row.values()) for row in ROWS]},
    "nested records": {"bot": {"examples": [row | {"entities": []} for row in ROWS], "synonyms": [{"a": "b"}]}},
    "nested fields": [{"data": {"text": row["text"]}, "topic": {"choices": [row["label"]]}} for row in ROWS],
    "unknown names": {"posts": [{"wording": row["text"], "mood": row["label"]} for row in ROWS]},
}


@pytest.mark.parametrize("name", DOCUMENTS)
@pytest.mark.parametrize("indent", [None, 1])
def test_json_documents(write, name, indent):
    path = write("a.json", json.dumps(DOCUMENTS[name], indent=indent))
    assert read_labelled(path).examples == EXPECTED
    assert list(chain.from_iterable(read_inputs([path]))) == TEXTS


def test_a_dotted_path_picks_a_field(write):
    path = write("a.jsonl", jsonl([{"translation": {"fr": "chien", "de": "Hund", "en": "dog"}}]))
    options = ReadOptions(text_column="translation.de", label_column="en")
    assert read_pairs(path, options).examples == [("Hund", ("dog",))]


def test_questions_whose_answers_are_objects(write):
    questions = [
        {"question": "Who?", "answers": [{"text": "Al", "answer_start": 0}]},
        {"question": "Why?", "answers": []},
    ]
    nested = {"data": [{"title": "t", "paragraphs": [{"context": "Al sang.", "qas": questions}]}]}
    flat = [
        {"context": "Al sang.", "question": "Who?", "answers": {"text": ["Al"], "answer_start": [0]}},
        {"context": "Al sang.", "question": "Why?", "answers": {"text": [], "answer_start": []}},
    ]
    for path in write("a.json", json.dumps(nested)), write("a.jsonl", jsonl(flat)):
        data = read_questions(path)
        assert [(each.question, each.answers) for each in data.examples] == [("Who?", ("Al",))]
        assert data.skipped == {"no answer": 1}


def test_data_frames_and_parquet(tmp_path):
    rows = [*ROWS, {"text": None, "label": "bad"}, {"text": "no label here", "label": None}]
    pl.DataFrame(rows).write_parquet(tmp_path / "a.parquet")
    for source in pd.DataFrame(rows), pd.DataFrame(rows).convert_dtypes(), pl.DataFrame(rows), tmp_path / "a.parquet":
        data = read_labelled(source)
        assert (data.examples, data.skipped) == (EXPECTED, {"no text": 1, "no label": 1})
    with pytest.raises(DataError, match="row 2, column 'label': expected a finite number"):
        read_scored(pd.DataFrame({"text": ["a", "b"], "label": [1, "two"]}))


def test_a_workbook(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        book.add_worksheet("About").write_row(0, 0, ["Collected in May"])
        for name, shift in ("Data", 0), ("More", 7):
            sheet = book.add_worksheet(name)
            sheet.write_row(0, 0, ["Reviews"])
            sheet.write_row(2, 0, ["Sent", "Text", "Label"])
            for n, text in enumerate(TEXTS):
                sheet.write_row(3 + n, 0, [datetime(2024, 1, 1 + n), text, n % 2 + shift])
    data = read_labelled(path)
    assert data.examples == [(text, (str(n % 2),)) for n, text in enumerate(TEXTS)]
    assert "sheet(s) not read: 'About', 'More'; pick one with --sheet" in data.notes
    assert read_labelled(path, ReadOptions(sheet="more")).labels == ["7", "8"]


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.yml"])
def test_a_file_that_is_no_table_is_refused(write, name):
    with pytest.raises(DataError, match=f"{name}: (cannot be read as|its records are nested)"):
        read_labelled(write(name, "nlu:\n- intent: greet\n"))


def test_every_column_is_accounted_for(write):
    content = table("id,sent,user,text,reply,stars,label", "{n},2024-01-0{n},u{label},{text},so {text},{n}.5,{label}")
    path = write("a.csv", content)
    roles, second_text, feature = (data := read_labelled(path)).notes
    assert roles == "columns: input: 'text'; label: 'label'; group: 'user'; not used: 'id', 'sent', 'reply', 'stars'"
    assert (data.examples, data.groups) == (EXPECTED, ["ubad", "ugood"] * 3)
    assert read_labelled(path, suggested(second_text)).examples[0].input == Fields((TEXTS[0], f"so {TEXTS[0]}"), {})
    assert read_labelled(path, suggested(feature)).examples[1].input == Fields((TEXTS[1],), {"stars": 1.5})
    assert read_labelled(path, ReadOptions(ignore_column="user")).groups is None


def test_a_speaker_is_the_label_only_if_no_other_column_could_be(write):
    assert read_labelled(write("a.csv", table("text,remark,speaker", "{text},r {n} x,{label}"))).examples == EXPECTED
    assert read_labelled(write("a.csv", table("text,speaker,mood", "{text},al,{label}"))).examples == EXPECTED


def test_two_equal_texts_need_an_option(write):
    data = after_advice(read_labelled, write("a.csv", table("first one,second,label", "{text},not {text},{label}")))
    assert data.examples[0].input.texts == (TEXTS[0], f"not {TEXTS[0]}")


@pytest.mark.parametrize("cell", ["2024-01-0{n} 10:00", "R_00{n}x", "10{n}"])
def test_a_date_or_an_identifier_is_never_the_text(write, cell):
    assert read_labelled(write("a.csv", table("key,remark,mood", cell + ",{text},{label}"))).examples == EXPECTED
    with pytest.raises(DataError, match="holds the input"):
        read_labelled(write("a.csv", table("key,label", cell + ",{label}")))


def test_rows_that_describe_the_columns_are_not_examples(write):
    header = 'Respondent,Q1,Q2\nRespondent ID,What happened?,How was it?\n{"id": 0},{"id": 1},{"id": 2}'
    data = read_labelled(write("a.csv", table(header, "R_{n}x,{text},{label}")))
    assert (data.examples, data.skipped) == (EXPECTED, {"further header row": 2})


def test_rows_that_an_annotator_rejected_are_skipped():
    rows = [row | {"answer": "accept"} for row in ROWS] + [{"text": "no", "label": "good", "answer": "reject"}]
    data = read_labelled(rows)
    assert (data.examples, data.skipped.total()) == (EXPECTED, 1)
    assert len(read_labelled(rows, ReadOptions(ignore_column="answer")).examples) == 7


@pytest.mark.parametrize(
    "cells", [("[1, 0, 1]", "[0, 1, 0]"), ("[1 0 1]", "[0 1 0]"), ("1 0 1", "0 1 0"), ("[1. 0. 1.]", "[0. 1. 0.]")]
)
def test_vectors_of_zeros_and_ones_need_names(write, cells):
    path = write("a.csv", 'text,labels\nx,"{}"\ny,"{}"\n'.format(*cells))
    for source in path, [("x", np.array([1, 0, 1])), ("y", [False, True, False])]:
        assert after_advice(read_labelled, source).examples == [("x", ("label1", "label3")), ("y", ("label2",))]


def test_labels_by_number_or_by_column(write):
    expected = [("x", ("a", "c")), ("y", ("b",))]
    assert read_labelled([("x", [0, 2]), ("y", 1)], ReadOptions(label_names="a,b,c")).examples == expected
    path = write("a.csv", "text,a,b,c\nx,1,0,TRUE\ny,,1.0,0\n")
    assert read_labelled(path, ReadOptions(label_column=["a", "b", "c"])).examples == expected
    assert (
        after_advice(read_labelled, write("b.csv", "text,a,b,c\n" + "x,1,0,1\ny,0,1,0\n" * 2)).examples == expected * 2
    )
    with pytest.raises(DataError, match="example 1: --label-names has names for 0 to 1, but none for '2'"):
        read_labelled([("x", 2)], ReadOptions(label_names="a,b"))


def test_one_value_is_one_label_and_na_is_none(write):
    path = write("a.csv", "text,label\na,1\nb,1.0\nc,NA\nd,None\n")
    data = read_labelled(path)
    assert (data.labels, data.skipped) == (["1", "None"], {"no label": 1})
    assert read_labelled(path, ReadOptions(labels=["1.0", "NA"])).labels == ["1.0", "NA", "None"]


def test_a_feature_with_a_unit_is_not_taken_for_a_category(write):
    with pytest.raises(DataError, match="line 2, column 'price': expected a finite number"):
        read_labelled(
            write("a.csv", table("text,price,label", "{text},${n}.50,{label}")), ReadOptions(feature_column="price")
        )


def test_joined_labels(write):
    for cells in ("a|b", "b|c", "a|c"), ("[a, b]", "[c]"), ("a b", "a", "b"):
        assert after_advice(read_labelled, [("x", cell) for cell in cells]).examples[0].labels == ("a", "b")
    path = write("a.csv", "text,label\nx,a#b\ny,a\nz,b\n")
    assert after_advice(read_labelled, path).examples[0].labels == ("a", "b")
    assert read_labelled(path, ReadOptions(label_separator="")).examples[0].labels == ("a#b",)
    for name, content in {
        "a.txt": "__label__a, __label__b x\n__label__a,__label__b x\n",
        "b.csv": 'text,label\nx,"{""choices"": [""a"", ""b""]}"\nx,[\'a\' \'b\']\n',
    }.items():
        assert read_labelled(write(name, content)).examples == [("x", ("a", "b"))] * 2


SENTENCE = Tagged(["Al", "Ek", "'s", "in", "Oslo"], ["B-PER", "I-PER", "O", "O", "B-LOC"])
SPANS = [[0, 5, "PER"], [11, 15, "LOC"]]


def token_rows(row):
    pairs = list(enumerate(zip(*SENTENCE[:2], strict=True), 1))
    return "".join(
        row.format(s=s, n=n, word=word, tag=tag, first=f"S {s}" * (n == 1)) for s in (1, 2) for n, (word, tag) in pairs
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "sentence_id,word,tag\n" + token_rows("{s},{word},{tag}\n")),
        ("a.tsv", "sentence_id\tword\ttag\n" + token_rows("{s}\t{word}\t{tag}\n")),
        ("b.csv", "Sentence #,Word,POS,Tag\n" + token_rows("{first},{word},X,{tag}\n")),
        ("a.txt", "# a comment\n" + token_rows("{n}\t{word}\t{tag}\tO\n")),
        ("a.jsonl", jsonl([{"text": "Al Ek's in Oslo", "label": SPANS}] * 2)),
        (
            "b.jsonl",
            jsonl(
                [{"text": "Al Ek's in Oslo", "spans": [{"start": a, "end": b, "label": c} for a, b, c in SPANS]}] * 2
            ),
        ),
        ("b.tsv", "text\tentities\n" + f"Al Ek's in Oslo\t{list(map(tuple, SPANS))}\n" * 2),
        ("d.csv", "word,tag\n" + token_rows("{word},{tag}\n").replace("LOC\n", "LOC\n\n")),
        ("a.json", json.dumps([["Al Ek's in Oslo", {"entities": SPANS}]] * 2)),
        ("c.csv", "tokens;tags\n" + f"{SENTENCE.tokens};{SENTENCE.tags}\n" * 2),
    ],
)
def test_forms_of_tagged_text(write, name, content):
    assert read_tagged_text(write(name, content)).examples == [SENTENCE] * 2


def test_spans_that_do_not_fit_are_counted_or_refused():
    data = read_tagged_text([("to New Yorkers", [(3, 11, "LOC"), (7, 11, "LOC")]), ("no one here", [])])
    assert [example.tags for example in data.examples] == [["O", "B-LOC", "I-LOC"], ["O"] * 3]
    assert data.changed == {
        "span(s) widened to whole tokens": 1,
        "span(s) left out, as they are blank or overlap a longer one": 1,
    }
    for span in [0, 9, "X"], {"start": 0, "end": 1, "label": "X", "text": "to"}:
        with pytest.raises(DataError, match="example 1, column 'spans': expected offsets that count characters"):
            read_tagged_text([{"text": "to Oslo", "spans": [span]}])


def test_numbered_tags_need_names():
    rows = [{"tokens": SENTENCE.tokens, "ner_tags": [1, 2, 0, 0, 3]}]
    with pytest.raises(DataError, match="--label-names"):
        read_tagged(rows)
    assert read_tagged(rows, ReadOptions(label_names="O,B-PER,I-PER,B-LOC")).examples == [SENTENCE]


def test_tags_in_an_unknown_scheme_need_names():
    rows = [(SENTENCE.tokens, ["Begin-PER", "Inside-PER", "Other", "Other", "Begin-LOC"])]
    assert after_advice(read_tagged, rows).examples == [SENTENCE]
    assert read_tagged([(["stars"], ["B-rating_unit"])]).examples[0].tags == ["B-rating_unit"]


def test_a_second_column_of_tags_is_pointed_out(write):
    path = write("a.txt", "Al B-NP B-PER\nsang B-VP O\n")
    data = read_tagged(path)
    assert data.examples[0].tags == ["B-PER", "O"]
    assert read_tagged(path, suggested(data.notes[0])).examples[0].tags == ["B-NP", "B-VP"]


def test_tags_with_suffixes_and_a_dash_outside():
    tags = ["PER_B", "PER_I", "-", "LOC_B"]
    scheme = Scheme.detect([tags])
    assert scheme.spans(tags) == [(0, 2, "PER"), (3, 4, "LOC")]
    assert scheme.tags(scheme.spans(tags), 4) == tags


def test_a_tagger_reads_conll_in_a_plain_file(write):
    def inputs(content):
        return list(
            chain.from_iterable(
                read_inputs([write("a.txt", content)], ReadOptions(kind="text", labels=["O", "B-x"]), TAGGED)
            )
        )

    assert inputs("to O\nOslo B-x\n\nnow O\n") == [["to", "Oslo"], ["now"]]
    assert inputs("to Oslo\nto Rome\n") == ["to Oslo", "to Rome"]


def test_a_table_given_as_plain_lines_is_pointed_out(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"id,text\n1,fine\n")))
    assert list(read_inputs([])) == [["id,text", "1,fine"]]
    assert "starts like a table" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        "1,.1,.2,.3,.4\n2,.5,.6,.7,\n",
        "t0,t1,t2,t3,class\n.1,.2,.3,.4,1\n.5,.6,.7,,2\n",
        ".1,.2,.3,.4,1\n.5,.6,.7,NaN,2\n",
    ],
)
def test_a_series_along_a_row(write, content):
    path, series = write("a.csv", content), [[[0.1], [0.2], [0.3], [0.4]], [[0.5], [0.6], [0.7]]]
    assert [(each.tolist(), labels) for each, labels in read_labelled(path).examples] == [
        (series[0], ("1",)),
        (series[1], ("2",)),
    ]
    (chunk,) = read_inputs([path], ReadOptions(kind="series", channels=[""]))
    assert [each.tolist() for each in chunk] == series


def steps(name):
    rows = (f"{8 * who + at},{who},{at},{(at * 7 + who) % 5}.5,{'ab'[at // 4]}\n" for who in (1, 2) for at in range(8))
    return f"row,{name},timestamp,x,activity\n" + "".join(rows)


def test_users_and_counters_are_not_channels(write):
    data = read_tagged(write("a.csv", steps("user")))
    assert [(each.tokens.shape, channel_names(each.tokens)) for each in data.examples] == [((8, 1), ["x"])] * 2
    assert data.groups == ["1", "2"]


@pytest.mark.parametrize("cell", ["({}.5)", "{}.5-", "1 00{}", "{}.5 kg"])
def test_a_channel_of_oddly_written_numbers_is_not_taken_for_text(write, cell):
    content = "id,x,y,label\n" + "".join(f"{n // 3},{cell.format(n)},{n % 2},{'ab'[n // 3]}\n" for n in range(6))
    with pytest.raises(DataError, match="line 2, column 'x': expected a finite number"):
        read_labelled(write("a.csv", content))


def test_times_that_start_again_need_an_id(write):
    data = after_advice(read_tagged, write("a.csv", steps("watch")))
    assert [each.tokens.shape for each in data.examples] == [(8, 1)] * 2


def test_a_model_keeps_the_channels_that_it_learned(write):
    (chunk,) = read_inputs([write("a.csv", steps("id"))], ReadOptions(kind="series", channels=["row", "x"]))
    assert channel_names(chunk[0]) == ["row", "x"]


def test_files_in_another_folder_or_without_a_suffix(write):
    clips = [write(f"clips/{name}.wav", "") for name in ("a-1", "a-2")]
    write("words/1.txt", "one\n"), write("words/2.txt", '"two" too\n')
    for name, content in {
        "a.tsv": 'client_id\tpath\tsentence\nc1\ta-1.wav\tone\nc2\ta-2.wav\t"two" too\n',
        "a.csv": 'a-1|one\na-2|"two" too\n',
        "b.csv": "clips/a-1.wav,words/1.txt\nclips/a-2.wav,words/2.txt\n",
    }.items():
        assert read_utterances(write(name, content)).examples == [(clips[0], "one"), (clips[1], '"two" too')]
    copy = write("backup/a-1.wav", "")
    assert after_advice(read_utterances, copy.parent.parent / "a.tsv").examples[0].audio == copy
    with pytest.raises(DataError, match="several folders"):  # the folder of training may hold other recordings
        read_utterances(copy.parent.parent / "a.tsv", ReadOptions(media_folder="clips", remembered={"media_folder"}))


def test_a_segment_of_a_recording(write, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", samples := np.linspace(0, 0.5, 8000), 8000)
    for content in "audio,offset,duration,text\na.wav,0.25,0.5,x\n", "audio,start,end,text\na.wav,0:00.25,0:00.75,x\n":
        ((segment, _),) = read_utterances(write("a.csv", content)).examples
        ((found, _),) = read_audio(segment, 8000)
        np.testing.assert_allclose(found, samples[2000:6000], atol=1e-4)
    with pytest.raises(DataError, match="the file ends after 1 s"):
        read_audio(Segment(path, 250, 750), 8000)


@pytest.mark.parametrize("name", ["a.dict", "a.txt"])
def test_a_lexicon(write, name):
    path = write(name, ";;; a comment\nREAD  R IY1 D\nREAD(2)  R EH1 D\nA AH0 # weak\n")
    assert read_pairs(path).examples == [("READ", ("R IY1 D", "R EH1 D")), ("A", ("AH0",))]
