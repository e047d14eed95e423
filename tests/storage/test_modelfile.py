import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

from rnnkit.errors import ModelFileError
from rnnkit.storage import modelfile
from rnnkit.storage.modelfile import read_state, write_state
from rnnkit.storage.outputs import FileKind, check_output

TENSORS = {
    "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scalar": np.array(3),
    "none": np.empty((0, 4), np.float16),
}
METADATA = {"labels": ["好", "b"], "history": [{"loss": 0.1}]}
STATE = TENSORS | METADATA


@pytest.fixture
def path(tmp_path):
    write_state(tmp_path / "m.rnn", STATE)
    return tmp_path / "m.rnn"


def test_round_trip(path):
    tensors = read_state(path)
    assert {name: tensors.pop(name) for name in METADATA} == METADATA
    assert tensors.keys() == TENSORS.keys() == safetensors.numpy.load_file(path).keys()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


def test_the_same_model_gives_the_same_bytes(path):
    before = path.read_bytes()
    write_state(path, STATE)
    assert path.read_bytes() == before


def test_every_truncation_and_every_flipped_byte_is_refused(path):
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ModelFileError, match=r"m\.rnn"):
                read_state(path)


@pytest.mark.parametrize("content", [b"", b"rnnkit text", pickle.dumps({}), safetensors.numpy.save({"a": np.ones(2)})])
def test_foreign_files(write, content):
    with pytest.raises(ModelFileError, match="not an rnnkit model"):
        read_state(write("other", content))


def test_a_newer_file(path, monkeypatch):
    monkeypatch.setattr(modelfile, "FORMAT_VERSION", modelfile.FORMAT_VERSION - 1)
    with pytest.raises(ModelFileError, match="upgrade rnnkit"):
        read_state(path)


def test_a_failed_write_leaves_the_old_model_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ModelFileError, match="No space left"):
        write_state(path, {})
    assert read_state(path)["labels"] == METADATA["labels"]
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_a_link_and_private_permissions(path):
    link = path.with_name("latest.rnn")
    link.symlink_to(path)
    path.chmod(0o600)
    write_state(link, {"new": True})
    assert read_state(path) == {"new": True}
    assert path.stat().st_mode & 0o777 == 0o600


def test_paths_are_checked_before_training(write, tmp_path):
    data = write("train.csv", "text,label\n")
    check_output(tmp_path / "m.rnn", FileKind.MODEL, inputs=[data])
    assert list(tmp_path.iterdir()) == [data]
    for path, message in [(tmp_path, "not a folder"), (tmp_path / "no" / "m", "no folder"), (data, "overwrite the")]:
        with pytest.raises(ModelFileError, match=message):
            check_output(path, FileKind.MODEL, inputs=[data])
    with pytest.raises(ModelFileError, match="cannot be read"):
        read_state(tmp_path / "m.rnn")
