import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

from rnnkit.data import modelfile
from rnnkit.data.modelfile import read_model, write_model
from rnnkit.data.outputs import FileKind, check_output
from rnnkit.errors import ModelFileError

TENSORS = {
    "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scalar": np.array(3),
    "none": np.empty((0, 4), np.float16),
}
METADATA = {"labels": ["好", "b"], "history": [{"loss": 0.1}]}


@pytest.fixture
def path(tmp_path):
    write_model(tmp_path / "m.rnn", TENSORS, METADATA)
    return tmp_path / "m.rnn"


def test_round_trip(path):
    tensors, metadata = read_model(path)
    assert metadata == METADATA
    assert tensors.keys() == TENSORS.keys() == safetensors.numpy.load_file(path).keys()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


def test_the_same_model_gives_the_same_bytes(path):
    before = path.read_bytes()
    write_model(path, TENSORS, METADATA)
    assert path.read_bytes() == before


def test_every_truncation_and_every_flipped_byte_is_refused(path):
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ModelFileError, match=r"m\.rnn"):
                read_model(path)


@pytest.mark.parametrize("content", [b"", b"rnnkit text", pickle.dumps({}), safetensors.numpy.save({"a": np.ones(2)})])
def test_foreign_files(write, content):
    with pytest.raises(ModelFileError, match="not an rnnkit model"):
        read_model(write("other", content))


def test_a_newer_file(path, monkeypatch):
    monkeypatch.setattr(modelfile, "FORMAT_VERSION", modelfile.FORMAT_VERSION - 1)
    with pytest.raises(ModelFileError, match="upgrade rnnkit"):
        read_model(path)


def test_a_failed_write_leaves_the_old_model_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ModelFileError, match="No space left"):
        write_model(path, {}, {})
    assert read_model(path)[1] == METADATA
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_a_link_and_private_permissions(path):
    link = path.with_name("latest.rnn")
    link.symlink_to(path)
    path.chmod(0o600)
    write_model(link, {}, {"new": True})
    assert read_model(path)[1] == {"new": True}
    assert path.stat().st_mode & 0o777 == 0o600


def test_paths_are_checked_before_training(write, tmp_path):
    data = write("train.csv", "text,label\n")
    check_output(tmp_path / "m.rnn", FileKind.MODEL, inputs=[data])
    assert list(tmp_path.iterdir()) == [data]
    for path, message in [(tmp_path, "not a folder"), (tmp_path / "no" / "m", "no folder"), (data, "overwrite the")]:
        with pytest.raises(ModelFileError, match=message):
            check_output(path, FileKind.MODEL, inputs=[data])
    with pytest.raises(ModelFileError, match="cannot be read"):
        read_model(tmp_path / "m.rnn")
