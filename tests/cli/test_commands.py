import io
import json
import subprocess
import sys
from dataclasses import asdict

import pytest

import rnnkit
from rnnkit.cli import main

SMALL = ["--hidden", "8", "--embedding", "8", "--epochs", "20", "--threads", "1", "--no-direct"]


@pytest.fixture
def run(capsys, monkeypatch):
    def command(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return command


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "train.tsv").write_text("text\tlabel\n" + "good film\tyes\nbad film\t不\n" * 40, encoding="utf-8")
    (folder / "train.conll").write_text("to O\nOslo B-city\n\nto O\nbed O\n\n" * 40)
    for task, data in ("classify", "train.tsv"), ("tag", "train.conll"):
        main(["train", task, str(folder / data), "-o", str(folder / task), *SMALL, "--quiet"])
    return folder


def test_predict_gives_a_line_an_input(run, folder):
    lines = run("predict", folder / "classify", stdin="good film\n\nbad film").splitlines()
    assert (len(lines), lines[0], lines[2]) == (3, "yes", "不")
    assert run("predict", folder / "classify", "--top", 2, stdin="good film").split("\t")[::2] == ["yes", "不"]
    assert run("predict", folder / "tag", "-", stdin="to Oslo\n\n") == "to/O Oslo/B-city\n\n"
    assert len(run("predict", folder / "classify", folder / "train.tsv").splitlines()) == 80


@pytest.mark.parametrize("task", ["tag", "classify"])
def test_json_holds_the_fields_of_pythons_results(run, folder, task):
    text = "to Oslo \x1b[2J \x9b"
    output = run("predict", folder / task, "--json", stdin=text)
    assert json.loads(output) == asdict(rnnkit.load(folder / task).predict(text))
    assert not {"\x1b", "\x9b"} & set(output + run("predict", folder / task, stdin=text))


def test_test_and_info(run, folder):
    scores = json.loads(run("test", folder / "classify", folder / "train.tsv", "--json"))
    assert scores == rnnkit.load(folder / "classify").evaluate(folder / "train.tsv")
    text = run("test", folder / "classify", folder / "train.tsv")
    assert all(part in text for part in ("accuracy", "95% interval", "precision", "true \\ predicted"))
    text = run("info", folder / "tag")
    assert all(part in text for part in ("task: tag", "1 x 8 bidirectional gru", "--epochs 20", "valid loss"))


def test_columns_are_remembered_and_skipped_rows_counted(run, tmp_path):
    data, model = tmp_path / "data.csv", tmp_path / "model"
    data.write_text("text,label,body,mood\n" + "a,x,good,up\nb,y,bad,down\n" * 40 + "a,x,good,\n")
    run("train", "classify", data, "-o", model, "--text-column", "body", "--label-column", "mood", *SMALL)
    scores = json.loads(run("test", model, data, "--json"))
    assert (scores["accuracy"], sum(scores["skipped"].values())) == (1, 1)
    assert "skipped 1" in run("test", model, data)
    assert run("predict", model, data).startswith("up\ndown\n")


def test_sample(run, tmp_path):
    (tmp_path / "names.txt").write_text("abc\n" * 200)
    run("train", "lm", tmp_path / "names.txt", "-o", tmp_path / "lm", "--hidden", 16, "--epochs", 10)
    assert run("sample", tmp_path / "lm", "-n", 2, "--prefix", "a", "--temperature", 0.1, "--seed", 1) == "abc\nabc\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train tag missing.conll -o model", "missing.conll"),
        ("train tag broken.conll -o model", "line 3"),
        ("train tag train.conll -o train.conll", "would overwrite the data"),
        ("train tag train.conll -o nowhere/model", "no folder"),
        ("train tag train.conll -o model --hidden many", "--hidden"),
        ("train tag train.conll", "--output"),
        ("train classify train.tsv -o model --start-from tag", "is for tag, not for classify"),
        ("test train.tsv train.tsv", "not an rnnkit model"),
        ("sample tag", "can sample, and this model is for tag"),
        ("predict tag train.conll --top 2", "--top is for classify"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_a_mistake_exits_with_2_and_a_message(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder)
    (folder / "broken.conll").write_text("to O\nOslo B-city\nalone\nbed O\n")
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    out, err = capsys.readouterr()
    assert (stop.value.code, out) == (2, "")
    assert message in err


def test_a_pipe_is_answered_line_by_line_and_may_close(folder):
    command = [sys.executable, "-m", "rnnkit", "predict", folder / "classify"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"good film\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"yes\n"
        process.stdout.close()
        process.stdin.write(b"bad film\n")
        process.stdin.close()
        assert process.stderr.read() == b""


def test_demo(run):
    output = run("demo")
    names, slots = output.split("Learning to fill slots")
    assert names.count("\n  ") == 10
    assert "saurus" in names
    arrive, leave = slots.split("leave Taipei")
    assert "destination: Taipei" in arrive
    assert "departure: Taipei" in leave
