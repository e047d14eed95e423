import json
import sys

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from rnnkit.errors import DataError, MissingExtraError
from rnnkit.inputs.text.vectors import read_vectors, text_file
from rnnkit.storage.modelfile import read_state, write_state
from rnnkit.storage.schema import from_state, to_state

# Centred and of unit variance already, so that standardising changes nothing.
TABLE = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], np.float32)
GLOVE = "the 1 1\nApple 1 -1\napple -1 1\n. . . -1 -1\n"
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {"[UNK]": 0, "play": 1, "##ing": 2, "##s": 3},
    },
}


def saved_and_loaded(vectors, folder):
    write_state(folder / "m.rnn", to_state(vectors))
    return from_state(read_state(folder / "m.rnn"), type(vectors))


@pytest.mark.parametrize("content", [GLOVE, "4 2\n" + GLOVE.replace("\n", " \r\n"), GLOVE.replace("1", "5e-2")])
def test_text_files(write, tmp_path, content):
    vectors = saved_and_loaded(read_vectors(write("v.txt", content)), tmp_path)
    found = vectors.embed(["THE", "apple", "pear", "Apple", ". . .", "pear"])
    np.testing.assert_array_equal(found, [[1, 1], [-1, 1], [0, 0], [1, -1], [-1, -1], [0, 0]])
    assert vectors.embed([]).shape == (0, 2)
    assert not vectors.embed(["pear"]).any()


def test_of_a_long_file_the_first_and_the_wanted_words_are_kept(write, monkeypatch):
    monkeypatch.setattr(text_file, "COMMONEST_WORDS", 2)
    vectors = read_vectors(write("v.txt", "a 1 0\nb 0 1\nc 2 2\nd 3 3\n"), keep=["D"])
    assert vectors.embed(list("abcd")).any(axis=1).tolist() == [True, True, False, True]


@pytest.mark.parametrize("line", ["b 1.0", "b 1.0 2.0 3.0", "b 1.0 nan", "b one two"])
def test_a_bad_line_is_placed(write, line):
    with pytest.raises(DataError, match="line 2: expected a word and 2 finite numbers"):
        read_vectors(write("v.vec", f"a 1.0 2.0\n{line}\n"))


@pytest.mark.parametrize(
    ("file", "dtype"), [("model.safetensors", np.float32), ("part-2.safetensors", ml_dtypes.bfloat16)]
)
def test_a_model_in_a_folder(write, tmp_path, file, dtype):
    name = "bert.embeddings.word_embeddings.weight"
    write("tokenizer.json", json.dumps(TOKENIZER))
    write(file, safetensors.numpy.save({name: TABLE.astype(dtype), "bert.embeddings.other.weight": -TABLE}))
    write("model.safetensors.index.json", json.dumps({"weight_map": {name: file}}))
    vectors = saved_and_loaded(read_vectors(tmp_path), tmp_path)
    np.testing.assert_array_equal(vectors.embed(["Play", "", "plays"]), [[1, -1], [0, 0], [0, -1]])


def test_a_name_goes_to_the_hub_and_a_mistyped_path_does_not(write, tmp_path, monkeypatch):
    write("hub/tokenizer.json", json.dumps(TOKENIZER))
    write("hub/model.safetensors", safetensors.numpy.save({"wte.weight": TABLE}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / "hub" / name)
    monkeypatch.chdir(tmp_path)
    assert read_vectors("someone/model").size == 2
    for path in ("glove.txt", "hub/other", "./model", "a/b/c"):
        with pytest.raises(DataError, match="no such file"):
            read_vectors(path)


def test_a_failed_download_names_its_cause(monkeypatch):
    def offline(*_):
        raise ConnectionError("no network\nmuch more")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(DataError, match=r"someone/model: .* not fetched from Hugging Face: no network$"):
        read_vectors("someone/model")


def test_folders_that_are_not_models(write, tmp_path):
    with pytest.raises(DataError, match=r"tokenizer\.json"):
        read_vectors(tmp_path)
    write("tokenizer.json", "{}")
    with pytest.raises(DataError, match=r"model\.safetensors"):
        read_vectors(tmp_path)
    write("model.safetensors", safetensors.numpy.save({"wte.weight": TABLE}))
    with pytest.raises(DataError, match="cannot read this Hugging Face model"):
        read_vectors(tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[vectors\]'"):
        read_vectors(tmp_path)
