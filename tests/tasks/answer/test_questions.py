import io
import json

import numpy as np
import pytest

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions
from rnnkit.tasks.answer.reader import Question, check_questions, question_inputs, read_questions, split_sentences

STORIES = (
    "1 Ann went home.\n2 Where is Ann? \thome\t1\n3 Bo took it.\n4 Who has it?\tBo\t3\n1 Cy sat.\n2 Who sat?\tCy\n"
)
READ = [
    Question("Where is Ann?", ("Ann went home.",), answers=("home",)),
    Question("Who has it?", ("Ann went home.", "Bo took it."), answers=("Bo",)),
    Question("Who sat?", ("Cy sat.",), answers=("Cy",)),
]
ROW = {"context": "Ann left. Bo stayed.", "question": "Who left?", "answer": "Ann"}
ASKED = Question("Who left?", ("Ann left.", "Bo stayed."), answers=("Ann",))


@pytest.mark.parametrize("text", [STORIES, "\ufeff\n" + STORIES.replace("\n", "\r\n\r\n").strip()])
def test_a_babi_question_has_the_statements_before_it_in_its_story(write, text):
    assert read_questions(write("stories.txt", text)).examples == READ


def test_a_folder_of_stories_is_read_unless_it_mixes_training_and_testing(write):
    write("set/qa1_train.txt", STORIES)
    folder = write("set/qa2_train.txt", STORIES).parent
    assert read_questions(folder).examples == READ * 2
    write("set/qa1_test.txt", STORIES)
    with pytest.raises(DataError, match="both training and testing"):
        read_questions(folder)


@pytest.mark.parametrize(
    ("line", "message"),
    [("3 Bo left.", "starts with 1 or 2"), ("Bo left.", "starts with 1 or 2"), ("2 Who sat? Cy 1", "expected a tab")],
)
def test_a_broken_story_is_refused_with_its_line(write, line, message):
    with pytest.raises(DataError, match=f"stories.txt, line 2: .*{message}"):
        read_questions(write("stories.txt", f"1 Cy sat.\n{line}\n"))


def test_every_table_gives_the_same_question(write):
    sources = [
        [ROW],
        [ROW | {"context": ["Ann left.", "Bo stayed."], "answer": ["Ann"], "choices": None}],
        write("a.jsonl", json.dumps(ROW)),
        write("a.csv", "id,Answer,Question,Context\n1,Ann,Who left?,Ann left. Bo stayed.\n"),
        write("a.tsv", "story\tquestion\tanswer\nAnn left. Bo stayed.\tWho left?\tAnn\n"),
    ]
    for source in sources:
        assert read_questions(source).examples == [ASKED]


def test_choices_come_as_a_list_or_with_a_separator(write):
    expected = [ASKED._replace(choices=("Ann", "Bo", "3"), answers=("Ann", "3"))]
    assert read_questions([ROW | {"choices": ["Ann", "Bo", 3], "answer": ["ann", 3]}]).examples == expected
    table = write("a.csv", "context,question,choices,answer\nAnn left. Bo stayed.,Who left?,Ann|Bo|3,Ann|3\n")
    assert read_questions(table, ReadOptions(label_separator="|")).examples == expected
    with pytest.raises(DataError, match=r"line 2: expected a list of choices.*--label-separator"):
        read_questions(table)


@pytest.mark.parametrize("answer", [0, "B", "Cy"])
def test_an_answer_that_is_not_the_text_of_a_choice_is_refused(answer):
    with pytest.raises(DataError, match="example 1: expected the answer to be the text of one of the choices"):
        read_questions([ROW | {"choices": ["Ann", "Bo"], "answer": answer}])


def test_examples_without_a_question_or_an_answer_are_counted_but_inputs_are_all_kept():
    rows = [ROW, ROW | {"question": " "}, ROW | {"answer": None}, ROW | {"answer": []}, ROW | {"context": ""}]
    assert read_questions(rows).skipped == {"no question": 1, "no answer": 2, "no text": 1}
    assert len(check_questions(rows)) == 5
    with pytest.raises(DataError, match="example 1: expected a field or column named 'question'"):
        read_questions([{"context": "Ann left.", "answer": "Ann"}])


def test_media_are_found_beside_their_table(write):
    table = write("set/a.jsonl", json.dumps({"image": "cat.png", "question": "What?", "answer": "cat"}))
    assert read_questions(table).examples == [Question("What?", table.parent / "cat.png", "image", (), ("cat",))]
    assert check_questions([{"audio": (np.zeros(9), 8000), "question": "What?"}])[0].kind == "audio"


def test_inputs_come_from_stories_and_from_standard_input(write, monkeypatch):
    line = json.dumps({"context": ROW["context"], "question": ROW["question"]})
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(line.encode())))
    chunks = question_inputs([write("a.txt", "1 Cy sat.\n2 Who sat?\n"), "-"], ReadOptions(kind="text"))
    assert list(chunks) == [[READ[2]._replace(answers=())], [ASKED._replace(answers=())]]


@pytest.mark.parametrize(
    "sentences",
    [["Dr. J. Lee paid 3.50 for it.", '"Why?!"', "He left"], ["他去了厨房。", "她呢？"], []],
)
def test_sentences_end_at_their_marks_but_not_at_abbreviations(sentences):
    assert split_sentences(" ".join(sentences)) == split_sentences("\n".join(sentences)) == tuple(sentences)
