import itertools
import json
import random

import numpy as np
import pytest

import rnnkit
from rnnkit.cli import main
from rnnkit.data.demo import travel_sentences
from rnnkit.tasks.metrics.texts import common_length

TEXTS = list(dict.fromkeys(" ".join(example.tokens) for example in travel_sentences(700)))
TRAIN, TEST = TEXTS[:-50], TEXTS[-50:]


@pytest.fixture(scope="module")
def model():
    return rnnkit.train("embed", TRAIN, hidden=16, embedding=48, vector_size=128, epochs=20, quiet=True, threads=1)


def test_a_vector_decodes_to_its_text(model):
    assert model.evaluate(TEST)["reconstruction"] > 0.85
    results = model.predict(TEST, reconstruct=True)
    vectors = np.array([result.vector for result in results])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert model.decode(3 * vectors) == [result.reconstruction for result in results]
    assert model.predict(TEST[3]).vector == pytest.approx(vectors[3], abs=1e-5)
    assert model.predict(TEST[3]).reconstruction is None


@pytest.mark.parametrize("vectors", [[], [[1.0, 2.0]], np.full((1, 128), np.nan), ["text"], np.zeros(128)])
def test_decode_refuses_invalid_vectors(model, vectors):
    with pytest.raises(rnnkit.DataError, match="vectors of 128"):
        model.decode(vectors)


def test_nearest_is_a_sort_by_cosine(model):
    queries, corpus = (np.array([result.vector for result in model.predict(texts)]) for texts in (TEST, TRAIN))
    found = [[each.index for each in near] for near in model.nearest(TEST, TRAIN, 4)]
    assert found == np.argsort(-(queries @ corpus.T), kind="stable")[:, :4].tolist()
    assert [each.index for each in model.nearest(TEST[1], TEST[:2], 9)] == [1, 0]


def test_predict_decode_and_nearest_on_the_command_line(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.rnn")
    (tmp_path / "corpus.txt").write_text("\n".join(["", *TRAIN[:9]]))
    (tmp_path / "query.txt").write_text(TRAIN[4])
    for name in "vectors.npy", "vectors.jsonl":
        main(["predict", "model.rnn", "corpus.txt", "-o", name])
    vectors = np.load("vectors.npy")
    assert vectors.shape == (10, 128)
    assert vectors.tolist() == [
        json.loads(line)["vector"] for line in (tmp_path / "vectors.jsonl").read_text().splitlines()
    ]
    main(["decode", "model.rnn", "vectors.npy"])
    assert capsys.readouterr().out.splitlines() == model.decode(vectors)
    main(["nearest", "model.rnn", "corpus.txt", "query.txt", "-n", "1"])
    assert capsys.readouterr().out == f"1.0000\t{TRAIN[4]}\n\n"
    with pytest.raises(SystemExit):
        main(["predict", "model.rnn", "corpus.txt", "-o", "corpus.txt"])
    assert "overwrite" in capsys.readouterr().err


def test_decode_gives_a_line_for_each_row_and_names_a_bad_one(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rnnkit.cli.vectors._VECTORS_AT_ONCE", 2)
    model.save("model.rnn")
    vectors = model.task.vectors(model.predict(TEST[:4]))
    for count in 0, 3:
        np.save("vectors.npy", vectors[:count])
        main(["decode", "model.rnn", "vectors.npy"])
        assert capsys.readouterr().out.splitlines() == model.decode(vectors)[:count]
    vectors[3, 5] = np.nan
    np.save("vectors.npy", vectors)
    with pytest.raises(SystemExit):
        main(["decode", "model.rnn", "vectors.npy"])
    assert "vectors.npy, after row 2: " in (message := capsys.readouterr().err)
    assert "vector 2 has NaN" in message


def test_common_length_is_that_of_the_longest_shared_subsequence():
    def subsequences(tokens):
        return {each for size in range(len(tokens) + 1) for each in itertools.combinations(tokens, size)}

    rng = random.Random(0)
    for _ in range(100):
        first, second = (rng.choices("abc", k=rng.randrange(8)) for _ in range(2))
        assert common_length(first, second) == max(map(len, subsequences(first) & subsequences(second)))
