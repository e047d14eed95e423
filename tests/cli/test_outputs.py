"""Nothing is lost: not data, not an earlier output, and not memory."""

import os
import resource
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import rnnkit
from rnnkit.cli import main
from rnnkit.data import parts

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
        assert "overwrite the data" in refused(capsys, "train", "classify", data, "-o", output)
        assert "overwrite the data" in refused(capsys, "train", "classify", data, "-o", "m", "--checkpoint", output)
    for _ in range(2):  # an earlier model is not data
        main(["train", "classify", "texts", "-o", "texts/model.rnn", "--epochs", "1", "--quiet"])
    main(["train", "classify", "list.csv", "-o", "series.rnn", "--epochs", "1", "--quiet"])
    os.symlink("a.npy", "results.txt")
    assert "overwrite the data" in refused(capsys, "predict", "series.rnn", "list.csv", "-o", "results.txt")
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
    monkeypatch.setattr(parts, "PART_LINES", 200)
    monkeypatch.setattr("rnnkit.data.files._BLOCK_BYTES", 4096)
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
    (tmp_path / "old.txt").write_text("an earlier output\n")
    main(["train", "lm", "names.txt", "-o", "m.rnn", "--epochs", "1", "--quiet"])
    with pytest.raises(SystemExit):
        main([*command.split(), "-o", "names.txt"])
    assert "training data" in capsys.readouterr().err
    assert (tmp_path / "names.txt").read_text() == names
    main([*command.split(), "-o", "old.txt"])
    assert (tmp_path / "old.txt").read_bytes() != b"an earlier output\n"
