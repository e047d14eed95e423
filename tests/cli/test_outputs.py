"""Nothing is lost: not data, not an earlier output, and not memory."""

import filecmp
import mmap
import os
import resource
import shlex
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import rnnkit
from rnnkit.cli import main
from rnnkit.io import inputs
from rnnkit.tasks.music.notes import as_notes
from rnnkit.tasks.music.pieces import Piece

SMALL = {"hidden": 4, "embedding": 4, "epochs": 1, "quiet": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("outputs") / "model.rnn"
    rnnkit.train("classify", [("good film", "yes"), ("bad film", "no")] * 4, **SMALL).save(path)
    return str(path)


def refused(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(list(map(str, arguments)))
    return capsys.readouterr().err


def test_training_data_is_never_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for label in "ab":
        os.makedirs(f"texts/{label}")
        (tmp_path / f"texts/{label}/1.txt").write_text(f"all about {label}")
        np.save(f"{label}.npy", np.arange(5))
    (tmp_path / "list.csv").write_text("series,label\na.npy,a\nb.npy,b\n")
    os.symlink("texts/a/1.txt", "link")
    for data, output in ("texts", "texts/a/1.txt"), ("texts", "link"), ("list.csv", "a.npy"), ("list.csv", "list.csv"):
        assert "would overwrite" in refused(capsys, "train", "classify", data, "-o", output)
        assert "would overwrite" in refused(capsys, "train", "classify", data, "-o", "m", "--checkpoint", output)
    for _ in range(2):  # an earlier model is not data
        main(["train", "classify", "texts", "-o", "texts/model.rnn", "--epochs", "1", "--quiet"])
    main(["train", "classify", "list.csv", "-o", "series.rnn", "--epochs", "1", "--quiet"])
    os.symlink("a.npy", "results.txt")
    assert "would overwrite" in refused(capsys, "predict", "series.rnn", "list.csv", "-o", "results.txt")
    assert np.load("a.npy").tolist() == [0, 1, 2, 3, 4]


def test_a_late_error_leaves_the_earlier_output(model, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("id,text\n" + "1,good\n" * 6000 + "1,too,wide\n")
    (tmp_path / "out.txt").write_text("earlier")
    assert "line 6002" in refused(capsys, "predict", model, tmp_path / "in.csv", "-o", tmp_path / "out.txt")
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "out.txt"}
    assert (tmp_path / "out.txt").read_text() == "earlier"


def test_a_full_disk_is_a_message(model, tmp_path):
    """A limit on the size of files stands in for the disk."""
    script = (
        "import resource, sys; from rnnkit.cli import main; import rnnkit; rnnkit.load(sys.argv[2]).predict('a');"
        f"resource.setrlimit({resource.RLIMIT_FSIZE}, (100, 100)); main()"
    )
    with open(tmp_path / "out.txt", "wb") as output:
        command = [sys.executable, "-c", script, "predict", model]
        done = subprocess.run(command, input=b"good\n" * 200, stdout=output, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (2, b"rnnkit: standard output cannot be written: File too large\n")


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_memory_does_not_grow_with_the_file(model, tmp_path, monkeypatch, name):
    monkeypatch.setattr(inputs, "PART_LINES", 200)
    monkeypatch.setattr("rnnkit.io.files._BLOCK_BYTES", 4096)
    header, row = ("text,label\n", "good film,yes\n") if name == "in.csv" else ("", '{"text": "good film"}\n')
    peaks = []
    for count in (400, 400, 8000):
        (tmp_path / name).write_text(header + row * count)
        tracemalloc.start()
        main(["predict", model, str(tmp_path / name), "-o", str(tmp_path / "out.txt")])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len((tmp_path / "out.txt").read_text().splitlines()) == 8000
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.parametrize(
    "command", ["sample m.rnn", "predict m.rnn other.txt", "inspect m.rnn other.txt", "export m.rnn", "quantize m.rnn"]
)
def test_no_command_replaces_the_data_that_the_model_learned_from(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.txt").write_text(names := "anna\nbob\ncleo\n")
    (tmp_path / "other.txt").write_text("dora\n")
    main(["train", "lm", "names.txt", "-o", "m.rnn", "--epochs", "1", "--quiet"])
    with pytest.raises(SystemExit):
        main([*command.split(), "-o", "names.txt"])
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "names.txt").read_text() == names


COMMANDS = [
    "train lm names.txt --epochs 1 --hidden 4 --quiet",
    "quantize m.rnn",
    "export m.rnn",
    "inspect m.rnn names.txt",
    "sample m.rnn",
    "predict m.rnn names.txt",
]
LABELLED = {
    "test.csv": 'text,label\n"good,\nvery good",yes\nbad,no\n',
    "test.tsv": "good\tyes\nbad\tno\n",
    "fasttext.txt": "__label__yes good\n__label__no bad\n",
    "conll.txt": "to O\nOslo B-city\n\nbed O\n",
    "test.jsonl": '{"text": "good", "label": "yes"}\n',
    "test.json": '[\n  {"text": "good", "label": "yes"}\n]\n',
    "test.ts": "@problemName a\n@data\n1,2:yes\n",
    "wide.csv": "text,label\n".encode("utf-16").decode("latin-1"),
}


@pytest.fixture
def names(tmp_path, monkeypatch):
    """The current folder, with a small corpus and its model."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.txt").write_text("anna\nbob\ncleo\n")
    rnnkit.train("lm", "names.txt", **SMALL).save("m.rnn")
    return tmp_path


@pytest.mark.parametrize("command", COMMANDS)
def test_an_output_replaces_its_own_kind_but_no_model_and_no_labelled_data(command, names, model, capsys):
    for name, text in LABELLED.items():
        (names / name).write_text(text, "latin-1")
        assert "would overwrite" in refused(capsys, *command.split(), "-o", name)
        assert (names / name).read_text("latin-1") == text
    if not command.startswith("train"):
        shutil.copy(model, "other.rnn")
        assert "trained model" in refused(capsys, *command.split(), "-o", "other.rnn")
        assert filecmp.cmp(model, "other.rnn", shallow=False)
    (names / "out").touch()
    for _ in range(2):
        before = (names / "out").stat().st_ino
        main([*command.split(), "-o", "out"])
        assert (names / "out").stat().st_ino != before


@pytest.mark.parametrize("name", ["out.txt", "out.csv", "out.tsv", "out.jsonl"])
def test_results_replace_earlier_results(name, model, tmp_path):
    has_header = name.endswith("sv")
    for lines, flags in (3, ["--top", "2"]), (2, []), (1, ["--top", "1"]), (0, []), (3, ["--json"]), (1, ["--json"]):
        (tmp_path / "in.txt").write_text("good film\n" * lines)
        main(["predict", model, str(tmp_path / "in.txt"), "-o", str(tmp_path / name), *flags])
        assert len((tmp_path / name).read_text().splitlines()) == lines + bool(
            has_header and lines and "--json" not in flags
        )


def test_python_follows_the_same_rule(names):
    model = rnnkit.load("m.rnn")
    report, layer = rnnkit.inspect(model, "names.txt"), rnnkit.nn.GRU(2, 3)
    piece = Piece(as_notes(np.array([[0, 1, 60, 80, 0]])))
    writers = [model.export, report.save, piece.save, piece.draw, lambda path: rnnkit.export_layer(layer, path)]
    for number, write in enumerate([model.save, *writers]):
        for path in ["names.txt", "m.rnn"] if number else ["names.txt"]:
            with pytest.raises(rnnkit.ModelFileError, match="would overwrite"):
                write(path)
        write(f"out{number}")
        write(f"out{number}")
    model.quantize().save("m.rnn")  # its own int8 copy
    model.save("m.rnn")
    assert not rnnkit.load("m.rnn").int8


def test_an_output_may_be_standard_output(names, capfd):
    print("before", flush=True)
    main(["sample", "m.rnn", "-n", "3", "-o", "/dev/stdout"])
    before, *samples = capfd.readouterr().out.splitlines()
    assert (before, len(samples)) == ("before", 3)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_training_needs_no_standard_error(redirection, names):
    if "full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    command = f"{shlex.quote(sys.executable)} -m rnnkit train lm names.txt --epochs 1 -o new.rnn {redirection}"
    done = subprocess.run(command, shell=True, capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (0, b"")
    assert rnnkit.load("new.rnn").history.stopped == "all epochs were done"


def test_control_characters_in_paths_do_not_reach_the_terminal(names, capsys):
    name = "a\x1b[2Jb"
    shutil.copy("names.txt", name)
    main(["train", "lm", name, "--epochs", "1", "-o", f"{name}.rnn"])
    printed = capsys.readouterr().err + refused(capsys, "info", f"{name}.missing")
    assert "\x1b" not in printed
    assert printed.count("a\\u001b[2Jb") == 3


def test_running_out_of_memory_is_a_message_in_every_form(names, monkeypatch, capsys):
    for allocate in lambda *_: torch.empty(2**58), lambda *_: mmap.mmap(-1, 2**58):
        monkeypatch.setattr(torch.nn.Module, "load_state_dict", allocate)
        assert "out of memory" in refused(capsys, "predict", "m.rnn", "names.txt")
        assert "out of memory" in refused(capsys, "train", "lm", "names.txt", "--epochs", "1", "-o", "new.rnn")
